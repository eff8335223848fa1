"""Tries the hooks, the rewards and the user's agent on scripted episodes, with no model and no call to any tool."""

import asyncio
import contextlib
import copy
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, cast

from mtgrpo_jax.agents import AgentRunner, HiddenColumns
from mtgrpo_jax.episode import Conversation, Episode, Message, Task
from mtgrpo_jax.errors import Report, reporting
from mtgrpo_jax.rollout.environment import with_default_rewards
from mtgrpo_jax.rollout.episodes import EpisodeRunner
from mtgrpo_jax.rollout.failures import EpisodeError
from mtgrpo_jax.rollout.rewards import judge
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.run.inputs import Inputs
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling
from mtgrpo_jax.system.concurrency import BackgroundLoop, gather_or_cancel
from mtgrpo_jax.tools import ToolFault, ToolPool, ToolResult, ToolSession

_TASKS = 3  # of each source
_UNUSUAL_TASKS, _SEARCHED_TASKS = 12, 5000  # likewise
_TOOLS = 32
_AGENT_SECONDS = 60.0  # for an episode whose replies take no time
_NO_TOOL = "no_such_tool"
_NOT_CALLED = "doctor calls no tool"


async def try_rewards(inputs: Inputs, report: Report, *, with_rollouts: bool = False) -> str:
    """Each task gets its answer, an empty reply, and a call that fails: an untrained model gives all of those.

    An agent may need real replies. If `with_rollouts` are to follow, its failing on scripted ones is no problem.
    """
    # On a loop of their own, as in a run, so that one that blocks is named and not waited for.
    patience = max(inputs.config.env.reward_timeout, inputs.config.tools.call_timeout)
    with contextlib.closing(BackgroundLoop(patience)) as loop:
        return await asyncio.wrap_future(loop.submit(_try_rewards(inputs, report, with_rollouts)))


async def _try_rewards(inputs: Inputs, report: Report, with_rollouts: bool) -> str:
    scorer, scored, agents_faults = _without_judge(inputs, report), 0, list[str]()
    for number, task in enumerate(_chosen_tasks(inputs)):
        group = await _play(inputs, scorer, task, number, report)
        if not number:
            await _try_each_tool(inputs, scorer, group)
        for episode in group:
            problem = episode.fault or episode.error
            problem = problem.replace(f"rollout.episode_timeout={_AGENT_SECONDS:g} s", "doctor's minute")
            scored += not problem
            if _NOT_CALLED in problem:
                return "not tried, since the environment itself calls tools; --rollouts tries them"
            if problem and inputs.agent and episode.turns:
                agents_faults.append(problem)
            elif problem and inputs.fits(task):
                report(f"A scripted episode {'failed' if episode.error else 'got no score'}: {problem}")
        if inputs.agent and not scored:
            break
    if agents_faults and not (scored or with_rollouts):
        advice = "If it needs real replies, --rollouts tries those."
        report(f"The agent's episodes all failed with scripted replies. {advice} {agents_faults[0]}")
    found = f"tried on {scored} scripted episodes" + " of your agent" * bool(inputs.agent)
    found += ", but for the judge, which --rollouts asks" * (scorer is not inputs.scorer)
    if agents_faults and (scored or with_rollouts):
        found += f". {len(agents_faults)} more failed: {agents_faults[0]}"
    return inputs.pool.mask(found)


def _chosen_tasks(inputs: Inputs) -> Iterator[Task]:
    """The first of each source, then those unlike any before them. An agent would take too long for the latter."""
    sources: list[Iterable[Task]] = [*inputs.tasks.parts.values()] if inputs.tasks else [inputs.eval_tasks]
    first = [task for tasks in sources for task in itertools.islice(tasks, _TASKS)]
    yield from first
    seen = set(map(_pattern, first))
    for tasks in [] if inputs.agent else [*sources, inputs.eval_tasks]:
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


async def _try_each_tool(inputs: Inputs, scorer: Scorer, group: list[Episode]) -> None:
    """Scores the failed call again under each tool's name, since a reward may read the calls of one tool only."""
    failed = [episode for episode in group if episode.scored and episode.calls]
    for episode, schema in itertools.product(failed, inputs.pool.schemas[:_TOOLS]):
        renamed = copy.copy(episode)  # not deep, since an environment may keep a connection in the task
        renamed.turns = list(map(copy.copy, episode.turns))
        for turn in renamed.turns:
            turn.calls = [dataclasses.replace(call, name=schema["function"]["name"]) for call in turn.calls]
        with contextlib.suppress(EpisodeError, ToolFault):  # the scorer reports a reward's errors
            await scorer.score(renamed)


def _without_judge(inputs: Inputs, report: Report) -> Scorer:
    """A judge costs money, so zeros stand in for its scores."""
    config, is_made = inputs.config, False
    if not (config.judge.url and judge.NAME in config.env.group_rewards):
        return inputs.scorer

    def new_problem(problem: str) -> None:
        if is_made:  # until then it repeats what making the run's scorer has reported
            report(problem)

    zeros = {judge.NAME: lambda episodes: [0.0] * len(episodes)}
    scorer = Scorer(with_default_rewards(config.env, inputs.environment), inputs.environment, zeros)
    is_made = True
    return scorer


async def _play(inputs: Inputs, scorer: Scorer, task: Task, number: int, report: Report) -> list[Episode]:
    """A group of episodes, one for each script."""
    config, scripts = inputs.config.rollout, _scripts(task, with_tools=bool(inputs.pool.schemas))
    parts: dict[str, Any] = {
        "chat": inputs.chat,
        "sampler": _Script(inputs, scripts),
        "pool": cast(ToolPool, _Offline(inputs.pool)),
        "environment": inputs.environment,
        "scorer": scorer,
    }
    brief = dataclasses.replace(config, episode_timeout=min(config.episode_timeout, _AGENT_SECONDS))
    hidden = HiddenColumns(inputs.config.data)
    runner = AgentRunner(brief, inputs.agent, hidden, **parts) if inputs.agent else EpisodeRunner(config, **parts)

    async def attempt(index: int) -> Episode | None:
        with reporting(report):
            return await runner.run(task, EpisodeKey(inputs.config.seed, "eval", 0, number, index), temperature=1.0)
        return None

    try:
        group = list(filter(None, await gather_or_cancel(map(attempt, range(len(scripts))))))
    finally:
        if isinstance(runner, AgentRunner):
            await runner.close()
    with reporting(report):
        await runner.score_group(group)
    return group


def _scripts(task: Task, *, with_tools: bool) -> list[list[Message]]:
    answer: Message = {"role": "assistant", "content": next(iter(task.answers), "I do not know.")}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": _NO_TOOL, "arguments": {}}}]}
    failing = [call, {"role": "tool", "name": _NO_TOOL, "content": ""}, answer]
    return [failing] * with_tools + [[answer], [{"role": "assistant", "content": ""}]]


class _Script:
    """A sampler that says each episode's replies, and then the last one again."""

    def __init__(self, inputs: Inputs, scripts: list[list[Message]]) -> None:
        self._turns: list[Iterator[list[int]]] = []
        for replies in scripts:
            shown = inputs.chat.demonstration(Conversation([{"role": "user", "content": "?"}, *replies]))
            turns = [shown.token_ids[turn.start : turn.end] for turn in shown.turns]
            self._turns.append(itertools.chain(turns, itertools.repeat(turns[-1])))

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        said = next(self._turns[key.number])[: sampling.max_tokens]
        return Generation(said, [0.0] * len(said), 0)

    def release(self, key: EpisodeKey) -> None:
        pass


class _Offline:
    """The pool as an episode uses it, with sessions that reach no server."""

    def __init__(self, pool: ToolPool) -> None:
        self.tools, self.mask, self._pool = pool.tools, pool.mask, pool

    def session(self) -> ToolSession:
        return _OfflineSession(self._pool)


class _OfflineSession(ToolSession):
    async def call(self, name: str, arguments: dict[str, Any], *, hidden: bool = False) -> ToolResult:
        if name == _NO_TOOL:
            return ToolResult(f"There is no tool {name}.", ok=False)
        raise ToolFault(_NOT_CALLED)
