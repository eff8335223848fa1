"""Finds the reward functions that the settings name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mtgrpo_jax.config import EnvConfig, JudgeConfig
from mtgrpo_jax.errors import Problems, UserError, did_you_mean
from mtgrpo_jax.rollout.environment import Environment, load_named
from mtgrpo_jax.rollout.rewards import BUILT_IN
from mtgrpo_jax.rollout.rewards.judge import NAME as JUDGE
from mtgrpo_jax.rollout.rewards.judge import Judge
from mtgrpo_jax.rollout.rewards.trl import has_trl_signature
from mtgrpo_jax.rollout.user_calls import wrap_user_errors

Functions = Mapping[str, Callable[..., Any]]

_ARGUMENTS = {"env.turn_rewards": ("episode", "turn"), "env.group_rewards": ("episodes",)}


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float = 1.0
    is_trl: bool = False  # it has TRL's signature


class Rewards(NamedTuple):
    outcome: list[Reward]
    turn: list[Reward]
    group: list[Reward]
    success: list[Reward]  # the one that env.success names, if any


def find_rewards(config: EnvConfig, environment: Environment, given: Functions, judge: JudgeConfig) -> Rewards:
    """Looks each name up among the `given` functions, the environment's and the built-in ones, in that order."""
    known: dict[str, Callable[..., Any]] = {name: built_in.reward for name, built_in in BUILT_IN.items()}
    with wrap_user_errors(environment.rewards, "The environment's rewards() failed"):
        known |= environment.rewards()
    known |= given

    def resolve(
        setting: str, specs: Sequence[str], weights: Sequence[float] = (), beside: Sequence[str] = ()
    ) -> dict[str, Reward]:
        """Returns the rewards by their spec. `beside` are other specs whose values are kept in the same dict."""
        rewards = {}
        short_names = [spec.rpartition(":")[2] for spec in (*specs, *beside)]
        for spec, name, weight in zip(specs, short_names, [*weights, *[1.0] * len(specs)], strict=False):
            with problems.catching():
                if specs.count(spec) > 1:
                    raise UserError(f"{setting} names {spec} twice.")
                if spec in beside:
                    raise UserError(f"env.rewards and env.group_rewards both name {spec}. Keep one of them.")
                function = _find(setting, spec, known, judge)
                shown_name = name if short_names.count(name) == 1 else spec
                rewards[spec] = Reward(shown_name, function, weight, is_trl=has_trl_signature(function))
        return rewards

    with Problems() as problems:
        if JUDGE in given and JUDGE in config.group_rewards and _is_set(judge):
            problems.add(
                "judge.url, judge.model and judge.rubric are for the built-in judge, whose name your function takes."
            )
        outcome = resolve("env.rewards", config.rewards, config.reward_weights, config.group_rewards)
        turn = resolve("env.turn_rewards", config.turn_rewards, config.turn_reward_weights)
        group = resolve("env.group_rewards", config.group_rewards, config.group_reward_weights, config.rewards)
        by_name = {reward.name: reward for reward in (*outcome.values(), *group.values())}  # as the metrics call them
        if config.success in config.group_rewards:
            success = [reward for spec, reward in group.items() if spec == config.success]
        elif config.success not in known and config.success in by_name:
            success = [by_name[config.success]]
        else:
            success = list(resolve("env.success", [config.success] if config.success else []).values())
    return Rewards(list(outcome.values()), list(turn.values()), list(group.values()), success)


def _is_set(judge: JudgeConfig) -> bool:
    return bool(judge.url or judge.model or judge.rubric)


def _find(setting: str, spec: str, known: Functions, judge: JudgeConfig) -> Callable[..., Any]:
    is_for_groups = setting == "env.group_rewards"
    if spec == JUDGE and is_for_groups and (spec not in known or _is_set(judge)):
        return Judge(judge)
    if spec == JUDGE and spec not in known:
        raise UserError(f"{setting}: judge scores whole groups, so name it in env.group_rewards.")
    if spec not in known and ":" not in spec:
        names = list(dict.fromkeys([JUDGE, *(n for n in known if n not in BUILT_IN)]) if is_for_groups else known)
        listed = ", ".join(names)
        raise UserError(
            f"{setting}: {spec} is neither file.py:function nor one of {listed}.{did_you_mean(spec, names)}"
        )
    function = known[spec] if spec in known else load_named(spec, setting)
    if not callable(function) or isinstance(function, type):
        raise UserError(f"{setting}: {spec} is not a function.")
    if has_trl_signature(function):
        if setting == "env.turn_rewards":
            raise UserError(
                f"{setting}: {spec} has TRL's signature, which scores whole episodes. Name it in env.rewards."
            )
        return function
    arguments, signature = _ARGUMENTS.get(setting, ("episode",)), inspect.signature(function)
    try:
        fits = "episode" not in signature.bind(*arguments).arguments or not is_for_groups
    except TypeError:
        fits = False
    if not fits:
        taken = ", ".join(signature.parameters)
        raise UserError(f"{setting}: {spec} must take ({', '.join(arguments)}), but takes ({taken}).")
    return function
