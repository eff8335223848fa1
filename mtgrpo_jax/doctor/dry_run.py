"""Tries the hooks, the rewards and the user's agent on scripted episodes, with no model and no call to any tool."""

import contextlib
import copy
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from mtgrpo_jax.agents import Agent, AgentRunner, make_runner
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Conversation, Episode, Message, Task
from mtgrpo_jax.errors import EpisodeError, Problems
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.rewards import judge
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.run.data import Data
from mtgrpo_jax.run.prompts import Prompts
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling
from mtgrpo_jax.system.concurrency import gather_or_cancel
from mtgrpo_jax.system.sandbox.folder import EpisodeFolder
from mtgrpo_jax.tools import ToolFault, ToolPool, ToolResult, ToolSession

_TASKS = 3  # of each source
_UNUSUAL_TASKS, _SEARCHED_TASKS = 12, 5000  # likewise
_TOOLS = 32
_AGENT_SECONDS = 60.0  # for an episode whose replies take no time
_NO_TOOL = "no_such_tool"


class DryRun:
    """Each task gets its answer, an empty reply, and a call that fails: an untrained model gives all of those."""

    def __init__(self, prompts: Prompts, data: Data, scorer: Scorer, agent: Agent | None, pool: ToolPool) -> None:
        self._config = prompts.config
        self._prompts = prompts
        self._data = data
        self._agent = agent
        self._pool = _OfflinePool(pool)
        self._has_judge = bool(self._config.judge.url and judge.NAME in self._config.env.group_rewards)
        self._scorer = _without_judge(self._config, prompts.environment) if self._has_judge else scorer
        self._problems = Problems()

    async def run(self, *, with_rollouts: bool) -> str:
        """Says what was tried, or raises the problems that it found.

        An agent may need real replies. If `with_rollouts` are to follow, its failing on scripted ones is no problem.
        """
        scored, agents_faults = 0, list[str]()
        with self._problems:
            for number, task in enumerate(_chosen_tasks(self._data, only_first=bool(self._agent))):
                group = await self._play(task, number)
                if self._pool.was_called:
                    return "not tried, since the environment itself calls tools; --rollouts tries them"
                if not number:
                    await self._try_each_tool(group)
                for episode in group:
                    if not (cause := episode.fault or episode.error):
                        scored += 1
                    elif self._agent and episode.turns:
                        agents_faults.append(cause)
                    elif self._prompts.fits(task):
                        outcome = "failed" if episode.error else "got no score"
                        self._problems.add(f"A scripted episode {outcome}: {cause}")
                if self._agent and not scored:
                    break
            if agents_faults and not (scored or with_rollouts):
                self._problems.add(
                    f"The agent's episodes all failed with scripted replies, for which doctor allows it up to "
                    f"{_AGENT_SECONDS:g} s. If it needs real replies, --rollouts tries those. {agents_faults[0]}"
                )
        found = f"tried on {scored} scripted episodes"
        if self._agent:
            found += " of your agent"
        if self._has_judge:
            found += ", but for the judge, which --rollouts asks"
        if agents_faults:
            found += f". {len(agents_faults)} more failed: {agents_faults[0]}"
        return found

    async def _play(self, task: Task, number: int) -> list[Episode]:
        """A group of episodes, one for each script."""
        rollout, scripts = self._config.rollout, _scripts(task, with_tools=bool(self._pool.schemas))
        if self._agent:
            rollout = dataclasses.replace(rollout, episode_timeout=min(rollout.episode_timeout, _AGENT_SECONDS))
        runner = make_runner(
            dataclasses.replace(self._config, rollout=rollout),
            self._agent,
            chat=self._prompts.chat,
            sampler=_Script(self._prompts.chat, scripts),
            pool=self._pool,
            environment=self._prompts.environment,
            scorer=self._scorer,
        )

        async def attempt(index: int) -> Episode | None:
            with self._problems.catching():
                return await runner.run(task, EpisodeKey(self._config.seed, "eval", 0, number, index), temperature=1.0)
            return None

        try:
            group = list(filter(None, await gather_or_cancel(map(attempt, range(len(scripts))))))
        finally:
            if isinstance(runner, AgentRunner):
                await runner.close()
        with self._problems.catching():
            await runner.score_group(group)
        return group

    async def _try_each_tool(self, group: list[Episode]) -> None:
        """Scores the failed call again under each tool's name, since a reward may read the calls of one tool only."""
        # A reward that needs the episode's folder could not be asked again, since that is gone.
        failed = [episode for episode in group if episode.scored and episode.calls and not episode.folder]
        for episode, schema in itertools.product(failed, self._pool.schemas[:_TOOLS]):
            renamed = copy.copy(episode)  # not deep, since an environment may keep a connection in the task
            renamed.turns = list(map(copy.copy, episode.turns))
            for turn in renamed.turns:
                turn.calls = [dataclasses.replace(call, name=schema["function"]["name"]) for call in turn.calls]
            with self._problems.catching(), contextlib.suppress(EpisodeError, ToolFault):
                await self._scorer.score(renamed)


def _without_judge(config: Config, environment: Environment) -> Scorer:
    """A judge costs money, so zeros stand in for its scores."""
    return Scorer(config.env, environment, {judge.NAME: lambda episodes: [0.0] * len(episodes)})


def _chosen_tasks(data: Data, *, only_first: bool) -> Iterator[Task]:
    """The first few of each source, and then those unlike any before them, for which an agent would take too long."""
    sources: list[Iterable[Task]] = [*data.tasks.parts.values()] if data.tasks else [data.eval_tasks]
    first = [task for tasks in sources for task in itertools.islice(tasks, _TASKS)]
    yield from first
    seen = set(map(_pattern, first))
    for tasks in [] if only_first else [*sources, data.eval_tasks]:
        # Reversed, so that the first task of each pattern is the one that stays.
        by_pattern = {_pattern(task): task for task in reversed(list(itertools.islice(tasks, _SEARCHED_TASKS)))}
        unusual = sorted(by_pattern.keys() - seen, key=lambda pattern: (len(pattern), pattern))[:_UNUSUAL_TASKS]
        seen.update(unusual)
        yield from map(by_pattern.__getitem__, unusual)


def _pattern(task: Task) -> str:
    """How its answer is written, and which columns it has: 1,500 and 27.5 differ, but 27.5 and 3.25 do not."""
    answer = re.sub(r"[^\W\d](?:[^\W\d]| )*", "a", re.sub(r"\d+", "0", next(iter(task.answers), "")))
    columns = (f"{name}: {type(value)}" for name, value in task.extra.items() if not isinstance(value, str) or value)
    return repr((answer, sorted(columns)))


def _scripts(task: Task, *, with_tools: bool) -> list[list[Message]]:
    answer: Message = {"role": "assistant", "content": next(iter(task.answers), "I do not know.")}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": _NO_TOOL, "arguments": {}}}]}
    failing = [call, {"role": "tool", "name": _NO_TOOL, "content": ""}, answer]
    return [failing] * with_tools + [[answer], [{"role": "assistant", "content": ""}]]


class _Script:
    """A sampler that says each episode's replies, and then the last one again."""

    def __init__(self, chat: Chat, scripts: list[list[Message]]) -> None:
        self._turns: list[Iterator[list[int]]] = []
        for replies in scripts:
            shown = chat.demonstration(Conversation([{"role": "user", "content": "?"}, *replies]))
            turns = [shown.token_ids[turn.start : turn.end] for turn in shown.turns]
            self._turns.append(itertools.chain(turns, itertools.repeat(turns[-1])))

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        said = next(self._turns[key.number])[: sampling.max_tokens]
        return Generation(said, [0.0] * len(said), 0)

    def release(self, key: EpisodeKey) -> None:
        pass


class _OfflinePool:
    """The pool as an episode uses it, with sessions that reach no server."""

    def __init__(self, pool: ToolPool) -> None:
        self.pool = pool
        self.tools = pool.tools
        self.schemas = pool.schemas
        self.mask = pool.mask
        self.folders = pool.folders
        self.was_called = False  # by the environment, since the scripts name no real tool

    def session(self, folder: EpisodeFolder | None = None) -> ToolSession:
        return _OfflineSession(self, folder)


class _OfflineSession(ToolSession):
    def __init__(self, offline: _OfflinePool, folder: EpisodeFolder | None) -> None:
        super().__init__(offline.pool.shared, folder)
        self._offline = offline

    def start_ahead(self) -> None:
        """No call would follow."""

    async def call(self, name: str, arguments: dict[str, Any], *, hidden: bool = False) -> ToolResult:
        if name == _NO_TOOL:
            return ToolResult(f"There is no tool {name}.", ok=False)
        self._offline.was_called = True
        raise ToolFault("doctor calls no tool")
