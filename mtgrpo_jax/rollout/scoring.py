"""Finds the rewards that the settings name, and scores finished episodes with them."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtgrpo_jax.config import EnvConfig, JudgeConfig
from mtgrpo_jax.episode import Episode, Task, Turn
from mtgrpo_jax.errors import Report, UserError, did_you_mean, refuse, reporting
from mtgrpo_jax.rollout.environment import Environment, load_named
from mtgrpo_jax.rollout.rewards import BUILT_IN, well_formed
from mtgrpo_jax.rollout.user_calls import blaming, call, source_of
from mtgrpo_jax.tools import ToolFault

logger = logging.getLogger(__name__)

# These are quick and never block, so they need no thread.
_OURS = (*(built_in.reward for built_in in BUILT_IN.values()), Environment.success)


@dataclass(frozen=True)
class _Reward:
    name: str
    function: Callable[..., Any]
    weight: float = 1.0


class Scorer:
    """`given` are further rewards that the settings may name."""

    def __init__(
        self,
        config: EnvConfig,
        environment: Environment,
        given: Mapping[str, Callable[..., Any]] | None = None,
        report: Report = refuse,
        judge: JudgeConfig | None = None,
    ) -> None:
        known = {name: built_in.reward for name, built_in in BUILT_IN.items()}
        with reporting(report), blaming(environment.rewards, "The environment's rewards() failed"):
            known |= environment.rewards()
        known |= given or {}
        self._outcome = _resolve("env.rewards", config.rewards, config.reward_weights, known, report)
        self._turn = _resolve("env.turn_rewards", config.turn_rewards, config.turn_reward_weights, known, report)
        chosen = _resolve("env.success", [config.success] if config.success else [], (), known, report)
        self._success = chosen[0] if chosen else _Reward("success", environment.success)
        self._report = report
        self._timeout = config.reward_timeout
        used = [reward.function for reward in (*self._outcome, self._success)]
        self._objections = {name: built_in.objection for name, built_in in BUILT_IN.items() if built_in.reward in used}
        self.pays_for_tools = "expected_tools" in self._objections
        has_rule = bool(config.success) or getattr(environment.success, "__func__", None) is not Environment.success
        self._success_notice = "" if has_rule else _success_notice(self._outcome)

    def check(self, task: Task) -> str | None:
        """Why the chosen built-in rewards cannot score this task, if so. It warns once if success is ill-defined."""
        if self._success_notice and not (task.answers or task.extra.get("expected_tools")):
            logger.warning("Task %s has no answer, so %s", task.id, self._success_notice)
            self._success_notice = ""
        for name, objection in self._objections.items():
            if reason := objection(task):
                return f"The reward {name} {reason}."
        return None

    async def score(self, episode: Episode) -> None:
        """Fills in rewards and success. Raises `ToolFault` if a reward is late, or raises that itself."""
        for turn in episode.turns[:-1]:  # the last one got no reply
            turn.rewards = {reward.name: await self._value(reward, episode, turn) for reward in self._turn}
            turn.reward = _weighted(self._turn, turn.rewards)
        episode.rewards = {reward.name: await self._value(reward, episode) for reward in self._outcome}
        episode.reward = _weighted(self._outcome, episode.rewards)
        # A judge that serves as both is not asked twice.
        paid = [episode.rewards[reward.name] for reward in self._outcome if reward.function == self._success.function]
        episode.success = (paid[0] if paid else await self._value(self._success, episode)) > 0

    async def score_group(self, episodes: Sequence[Episode]) -> None:
        """Adds the group rewards to a task's scored episodes. Raises `ToolFault` if the group cannot be scored."""

    async def _value(self, reward: _Reward, episode: Episode, *turn: Turn) -> float:
        if getattr(reward.function, "__func__", reward.function) in _OURS:
            return float(reward.function(episode))
        with reporting(self._report):
            return await self._users_value(reward, episode, *turn)
        return 0.0

    async def _users_value(self, reward: _Reward, episode: Episode, *turn: Turn) -> float:
        what = f"The reward {reward.name} failed on task {episode.task.id}"
        try:
            async with asyncio.timeout(self._timeout):
                value = await call(reward.function, episode, *turn, what=what)
        except TimeoutError:
            raise ToolFault(f"The reward {reward.name} ran past env.reward_timeout={self._timeout:g} s.") from None
        if not _is_finite(value):
            file, line = source_of(reward.function)
            raise UserError(f"{what}: {file}:{line}: it returned {value!r:.80}, which is not a finite number.")
        return float(value)


def _success_notice(rewards: Sequence[_Reward]) -> str:
    """Why the last resort of `Environment.success`, a reward above 0, would mislead with these outcome rewards."""
    advice = "Set env.success to the reward that means a task is solved."
    if not rewards:
        return f"with only turn rewards success_rate stays at 0. {advice}"
    if len(rewards) == 1 and rewards[0].function is not well_formed:
        return ""
    total = " + ".join(reward.name for reward in rewards)
    return f"success_rate counts every episode in which {total} is above 0, even if it solves nothing. {advice}"


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _weighted(rewards: Sequence[_Reward], values: Mapping[str, float]) -> float:
    return math.fsum(reward.weight * values[reward.name] for reward in rewards)


def _resolve(
    setting: str,
    specs: Sequence[str],
    weights: Sequence[float],
    known: Mapping[str, Callable[..., Any]],
    report: Report,
) -> list[_Reward]:
    short_names = [spec.rpartition(":")[2] for spec in specs]
    rewards = []
    for spec, name, weight in zip(specs, short_names, [*weights, *[1.0] * len(specs)], strict=False):
        with reporting(report):
            if specs.count(spec) > 1:
                raise UserError(f"{setting} names {spec} twice.")
            rewards.append(_Reward(name if short_names.count(name) == 1 else spec, _find(setting, spec, known), weight))
    return rewards


def _find(setting: str, spec: str, known: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    if spec not in known and ":" not in spec:
        names = ", ".join(known)
        raise UserError(f"{setting}: {spec} is neither file.py:function nor one of {names}.{did_you_mean(spec, known)}")
    function = known[spec] if spec in known else load_named(spec, setting)
    if not callable(function) or isinstance(function, type):
        raise UserError(f"{setting}: {spec} is not a function.")
    arguments = ("episode", "turn") if setting == "env.turn_rewards" else ("episode",)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        taken = ", ".join(inspect.signature(function).parameters)
        raise UserError(f"{setting}: {spec} must take ({', '.join(arguments)}), but takes ({taken}).") from None
    return function
