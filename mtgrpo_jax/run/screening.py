"""Plays each training task several times, as training would, to find those whose rewards differ."""

import asyncio
import itertools
import logging
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.learn.advantages import has_signal, outcome_reward
from mtgrpo_jax.monitor.console import steps_with_bar
from mtgrpo_jax.rollout.collector import Group, describe_commonest, play_groups
from mtgrpo_jax.rollout.failures import MIN_FAILED_GROUPS, stop_if_nearly_all_failed
from mtgrpo_jax.run.screen_log import ScreenLog, TaskScore
from mtgrpo_jax.sampling.protocol import EpisodeKey
from mtgrpo_jax.system.concurrency import cancel_all

if TYPE_CHECKING:  # it imports JAX
    from mtgrpo_jax.run.session import Session

logger = logging.getLogger(__name__)

_STEPS_AT_ONCE = 2  # the groups of this many training steps are in flight


class _Player:
    """Keeps groups in flight on the event loop, so that the sampler never waits for a slow one."""

    def __init__(self, session: "Session", rows: Sequence[int]) -> None:
        self._session = session
        self._rows = iter(rows)
        self._flights: set[asyncio.Task[Group]] = set()
        self.at_once = _STEPS_AT_ONCE * session.config.train.groups_per_step

    async def finished(self) -> list[Group]:
        """Waits for at least one group, whose episodes have its row as their `group`. One that is too long is empty."""
        for row in itertools.islice(self._rows, self.at_once - len(self._flights)):
            self._flights.add(asyncio.create_task(self._play(row)))
        done, _ = await asyncio.wait(self._flights, return_when=asyncio.FIRST_COMPLETED)
        groups = [flight.result() for flight in done]
        self._flights -= done
        return groups

    async def abandon(self) -> None:
        await cancel_all(self._flights)

    async def _play(self, row: int) -> Group:
        session, rollout = self._session, self._session.config.rollout
        task = session.data.tasks[row]
        if not session.prompts.fits(task):
            return []
        key = EpisodeKey(session.config.seed, "grpo", 0, row, 0)  # by the row, so that a stop changes no episode
        [group] = await play_groups(session.runner, [task], key, rollout.group_size, rollout.temperature)
        return group


class _FaultWatch:
    """Stops once no task has got a score for `patience` seconds. Before the first score, a few tasks are enough."""

    def __init__(self, patience: float, *, has_scored: bool) -> None:
        self._patience = patience
        self._deadline = time.monotonic() + patience * has_scored
        self._in_a_row = 0
        self.faults: list[str] = []  # one for each task without a score

    def note(self, fault: str) -> None:
        if not fault:
            self._in_a_row = 0
            self._deadline = time.monotonic() + self._patience
            return
        self.faults.append(fault)
        self._in_a_row += 1
        if self._in_a_row >= MIN_FAILED_GROUPS and time.monotonic() >= self._deadline:
            raise RunStopped(f"{self._in_a_row} tasks in a row got no score. {describe_commonest(self.faults)}")


def play_tasks(session: "Session", rows: Sequence[int], log: ScreenLog) -> None:
    """Adds to `log` the score of each of these rows that it lacks, unless the task is too long or meets a fault."""
    missing = [row for row in rows if row not in log.scores]
    player = _Player(session, missing)
    watch = _FaultWatch(session.config.tools.fault_patience, has_scored=bool(log.scores))
    too_long, endings, errors = 0, list[str](), list[str]()
    # Crashed episodes finish first, so errors are judged only once all the first groups have had their time.
    judged_at = 0 if log.scores else min(len(missing), 2 * player.at_once)
    try:
        for count, group in enumerate(_with_bar(session, player, len(missing)), 1):
            too_long += not group
            if group:
                watch.note(fault := next((episode.fault for episode in group if not episode.scored), ""))
                log.add([] if fault else [_score(group, session)])
            errors += [episode.error for episode in group if episode.error]
            if count <= judged_at:
                endings += [episode.error for episode in group]
            if count == judged_at:
                stop_if_nearly_all_failed(endings, f"the first {len(endings)} episodes", "their scores say little")
    finally:
        session.loop.finish(player.abandon())

    if too_long:
        logger.warning("%d prompts are longer than rollout.max_prompt_tokens, so they were not played.", too_long)
    if errors:
        logger.warning(
            "%d episodes ended with an error, and failed. %s", len(errors), describe_commonest(errors, "error")
        )
    if watch.faults and not log.scores:
        raise RunStopped(f"No task got a score. {describe_commonest(watch.faults)}")
    if watch.faults:
        logger.warning(
            "%d tasks got no score in two tries, and are left out. The same command plays them again. %s",
            len(watch.faults), describe_commonest(watch.faults),
        )  # fmt: skip


def _with_bar(session: "Session", player: _Player, count: int) -> Iterator[Group]:
    """Each group as it finishes. The bar counts rounds of groups, since single ones finish in bursts."""
    done = 0
    for step in steps_with_bar("Screen", 0, math.ceil(count / player.at_once)):
        while done < min(step * player.at_once, count):
            groups = session.wait_for(player.finished())
            done += len(groups)
            yield from groups


def _score(group: Group, session: "Session") -> TaskScore:
    verdicts = [episode.success for episode in group if episode.success is not None]
    rewards = list(map(outcome_reward, group))
    return TaskScore(
        row=group[0].group,
        successes=sum(verdicts) if verdicts else None,
        mean_reward=statistics.fmean(rewards),
        best_reward=max(rewards),
        can_teach=has_signal(group, session.config.algo),
    )
