"""Scores finished episodes with the rewards that the settings name. A reward's None means "not for this task"."""

import asyncio
import contextlib
import functools
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtgrpo_jax.config import EnvConfig, JudgeConfig
from mtgrpo_jax.episode import Episode, Task, Turn
from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.rollout.environment import Environment, overrides, with_default_rewards
from mtgrpo_jax.rollout.failures import EpisodeError
from mtgrpo_jax.rollout.rewards import BUILT_IN, trl, well_formed
from mtgrpo_jax.rollout.rewards.judge import Judge
from mtgrpo_jax.rollout.rewards.lookup import Reward, find_rewards
from mtgrpo_jax.rollout.user_calls import UserCodeError, call, source_of
from mtgrpo_jax.tools import ToolFault

logger = logging.getLogger(__name__)

# These are quick and never block, so they need no thread.
_OURS = tuple(built_in.reward for built_in in BUILT_IN.values())
_FULL_REWARD = 1 - 1e-9  # parts that add up to 1 may fall short of it by rounding


class Scorer:
    """`given` are further rewards that the settings may name. `mixed` says that the tasks come from several sources.

    With several sources or a group reward, a built-in reward passes over the tasks that lack what it needs. Otherwise
    such a task is a mistake in the file, and `check` refuses it. `has_tools` says that the run offers tools.
    """

    def __init__(
        self,
        config: EnvConfig,
        environment: Environment,
        given: Mapping[str, Callable[..., Any]] | None = None,
        judge: JudgeConfig | None = None,
        *,
        mixed: bool = False,
        has_tools: bool = False,
    ) -> None:
        config = with_default_rewards(config, environment)
        self.rewards = find_rewards(config, environment, given or {}, judge or JudgeConfig())
        self._outcome, self._turn, self._group, chosen = self.rewards
        own_rule = [Reward("success", environment.success)] if overrides(environment, "success") else []
        self._success_rules = [*chosen, *own_rule]  # the first that applies decides
        self._sole_reward = _sole_reward(self._outcome)
        self._environment = environment
        self._timeout = config.reward_timeout
        self._has_tools = has_tools
        trl_rewards = [reward for reward in (*self._outcome, *self._group, *chosen) if reward.is_trl]
        self._needed_columns = {} if mixed else {each.name: trl.required_columns(each.function) for each in trl_rewards}
        self._may_pass_over = mixed or bool(config.group_rewards)
        used = [reward.function for reward in (*self._outcome, *chosen)]
        self._built_ins = {name: built_in for name, built_in in BUILT_IN.items() if built_in.reward in used}
        self.pays_for_tools = "expected_tools" in self._built_ins
        self.rubric = next((each.function.rubric for each in self._group if isinstance(each.function, Judge)), "")
        self._noticed: set[tuple[str, str]] = set()  # each a reward, and a source in which it passed over a task

    def check(self, task: Task) -> str | None:
        """Why the chosen rewards cannot score this task, if that is known beforehand."""
        for name, columns in self._needed_columns.items():
            if missing := trl.missing_columns(columns, task):
                return (
                    f"The reward {name} needs the column {missing[0]}, and the task has none. "
                    "Add it, if only as null, or give that parameter a default."
                )
        for name, built_in in self._built_ins.items():
            if not (reason := built_in.objection(task)):
                continue
            if not (self._may_pass_over and (self._turn or self._paying(task) or not self._outcome)):
                return f"The reward {name} {reason}."
            self._notice_passing_over(name, task, reason)
        return None

    def has_success_rule(self, task: Task) -> bool:
        """Whether anything can say that an episode has solved this task."""
        rules = filter(None, (*self._success_rules, self._sole_reward))
        return bool(task.answers) or any(not self._passes_over(rule, task) for rule in rules)

    def require_success(self, tasks: Iterable[Task], what: str) -> None:
        """Refuses `what`, which goes by success, if no task has a rule for that."""
        if not any(map(self.has_success_rule, tasks)):
            raise UserError(
                f"{what} goes by success, but nothing says when a task is solved: the tasks have no answers, and there "
                "is no single outcome reward. Name a reward that is above 0 only then: --config.env.success=NAME"
            )

    async def score(self, episode: Episode) -> None:
        """Fills in rewards, and success unless that waits for group rewards. A late reward raises `EpisodeError`."""
        if episode.error:
            return
        with Problems() as problems:
            for turn in _answered_turns(episode):
                turn.rewards = await self._values(self._turn, problems, episode, turn)
                turn.reward = _weighted(self._turn, turn.rewards)
            episode.rewards = await self._values(self._outcome, problems, episode)
        episode.reward = _weighted(self._outcome, episode.rewards)
        if not self._group:
            await self._conclude(episode)

    async def score_group(self, episodes: Sequence[Episode], mask: Callable[[str], str] = str) -> None:
        """Adds the group rewards to a task's scored episodes. Raises `ToolFault` if the group cannot be scored.

        `mask` hides secrets in what the judge is sent.
        """
        if not (self._group and episodes):
            return
        columns = {}
        with Problems() as problems:
            for reward in self._group:
                with _collecting(problems):
                    columns[reward.name] = await self._group_values(reward, episodes, mask)
        for at, episode in enumerate(episodes):
            episode.rewards |= {name: value for name, column in columns.items() if (value := column[at]) is not None}
            episode.reward = _weighted([*self._outcome, *self._group], episode.rewards)
            await self._conclude(episode)

    async def _conclude(self, episode: Episode) -> None:
        """Decides whether the episode is a success, once it has all its rewards."""
        asked = [*self._outcome, *self._group, *self._turn]
        # An episode that ends with its first turn has no turn to reward, whatever its task.
        any_reward_could_apply = not self._turn or bool(_answered_turns(episode))
        has_reward = bool(episode.rewards) or any(turn.rewards for turn in episode.turns)
        # TRL pays 0 then, and its own accuracy_reward returns None for an answer that it cannot parse.
        if asked and any_reward_could_apply and not (has_reward or any(reward.is_trl for reward in asked)):
            blamed = next((reward for reward in asked if reward.function not in _OURS), asked[0])
            raise _wrong(blamed, episode.task, "it returned None, and no other reward applies to the task")
        episode.success = await self._succeeded(episode)

    async def _succeeded(self, episode: Episode) -> bool | None:
        """By `env.success`, else the environment's rule, else the only outcome reward, else the task's answers."""
        for rule in self._success_rules:
            # A reward that serves as both is not asked twice.
            paid = [reward.name for reward in (*self._outcome, *self._group) if reward.function == rule.function]
            if (value := episode.rewards.get(paid[0]) if paid else await self._value(rule, episode)) is not None:
                return value > 0
        if self._sole_reward and self._sole_reward.name in episode.rewards:
            return episode.rewards[self._sole_reward.name] >= _FULL_REWARD
        # A rule that gave no verdict, perhaps for lack of a `return`, must not take its episode out of the rate.
        return bool(Environment.success(self._environment, episode)) if self.has_success_rule(episode.task) else None

    def _paying(self, task: Task) -> list[Reward]:
        """The outcome and group rewards that may apply to the task."""
        return [reward for reward in (*self._outcome, *self._group) if not self._passes_over(reward, task)]

    def _passes_over(self, reward: Reward, task: Task) -> bool:
        return self._may_pass_over and any(
            built_in.reward is reward.function and built_in.objection(task) for built_in in self._built_ins.values()
        )

    def _notice_passing_over(self, name: str, task: Task, reason: str) -> None:
        if (name, task.source) not in self._noticed:
            self._noticed.add((name, task.source))
            place = f"task {task.id} of {task.source}" if task.source else f"task {task.id}"
            logger.warning("The reward %s is left out for %s, and for any like it: it %s.", name, place, reason)

    async def _values(
        self, rewards: Sequence[Reward], problems: Problems, episode: Episode, *turn: Turn
    ) -> dict[str, float]:
        values = {}
        for reward in rewards:
            with _collecting(problems):
                if (value := await self._value(reward, episode, *turn)) is not None:
                    values[reward.name] = value
        return values

    async def _value(self, reward: Reward, episode: Episode, *turn: Turn) -> float | None:
        if reward.function in _OURS:
            return None if self._passes_over(reward, episode.task) else float(reward.function(episode))
        if reward.is_trl:
            return (await self._trl_values(reward, [episode]))[0]
        return self._number(reward, episode.task, await self._ask(reward, episode.task, episode, *turn))

    async def _group_values(
        self, reward: Reward, episodes: Sequence[Episode], mask: Callable[[str], str]
    ) -> Sequence[float | None]:
        if isinstance(reward.function, Judge):  # it has time-outs of its own, which leave out its queue
            return await reward.function(episodes, mask)
        if reward.is_trl:
            return await self._trl_values(reward, episodes)
        task, handed = episodes[0].task, list(episodes)
        values = await self._ask(reward, task, handed)
        if len(handed) != len(episodes) or not all(map(operator.is_, handed, episodes)):
            raise _wrong(reward, task, "it changed the list of episodes, whose order its values must have")
        values = [None] * len(episodes) if values is None else values
        return [self._number(reward, task, value) for value in _one_for_each(episodes, reward, values)]

    async def _trl_values(self, reward: Reward, episodes: Sequence[Episode]) -> list[float | None]:
        task, columns = episodes[0].task, trl.arguments_for(reward.function, episodes, has_tools=self._has_tools)
        values = _one_for_each(episodes, reward, await self._ask(reward, task, **columns))
        return [self._number(reward, task, None if _is_nan(value) else value) for value in values]

    async def _ask(self, reward: Reward, task: Task, /, *arguments: Any, **columns: Any) -> Any:
        function = functools.partial(reward.function, **columns) if columns else reward.function
        try:
            async with asyncio.timeout(self._timeout):
                return await call(function, *arguments, what=_failed(reward, task))
        except TimeoutError:
            late = f"The reward {reward.name} ran past env.reward_timeout={self._timeout:g} s."
            raise EpisodeError(late) from None

    def _number(self, reward: Reward, task: Task, value: Any) -> float | None:
        if value is None:  # which is also what a function gives that lacks its `return`
            self._notice_passing_over(reward.name, task, "returned None")
            return None
        if not _is_finite(value):
            raise _wrong(reward, task, f"it returned {value!r:.80}, which is not a finite number")
        return float(value)


def _answered_turns(episode: Episode) -> list[Turn]:
    """Those that get turn rewards. The last one does only if it ended the episode, or had calls run that might."""
    were_run = episode.end_reason == "max_turns" and episode.turns[-1].ran_calls
    return episode.turns if episode.end_reason == "done" or were_run else episode.turns[:-1]


def _sole_reward(outcome: Sequence[Reward]) -> Reward | None:
    """The run's only outcome reward, unless that is a penalty or pays for form alone. A weight of 0 only logs one."""
    paid = [reward for reward in outcome if reward.weight]
    is_sole = len(paid) == 1 and paid[0].weight > 0 and paid[0].function is not well_formed
    return paid[0] if is_sole else None


@contextlib.contextmanager
def _collecting(problems: Problems) -> Iterator[None]:
    """Goes on after a reward's error, so that `mtgrpo doctor` can list them all."""
    try:
        yield
    except UserCodeError as error:
        problems.add(error)
    except (EpisodeError, ToolFault):
        if not problems.errors:  # a later reward's time-out must not hide an error that stops the run
            raise


def _failed(reward: Reward, task: Task) -> str:
    return f"The reward {reward.name} failed on task {task.id}"


def _wrong(reward: Reward, task: Task, problem: str) -> UserCodeError:
    file, line = source_of(reward.function)
    return UserCodeError(_failed(reward, task), f"{file}:{line}: {problem}.")


def _one_for_each(episodes: Sequence[Episode], reward: Reward, values: Any) -> Sequence[Any]:
    """Checks that a reward has returned a list with a value for each episode."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        raise _wrong(reward, episodes[0].task, f"it returned {values!r:.80}, which is not a list of numbers")
    if len(values) != len(episodes):
        raise _wrong(reward, episodes[0].task, f"it returned {len(values)} values for {len(episodes)} episodes")
    return values


def _is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and math.isnan(value)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _weighted(rewards: Sequence[Reward], values: Mapping[str, float]) -> float:
    return math.fsum(reward.weight * values[reward.name] for reward in rewards if reward.name in values)
