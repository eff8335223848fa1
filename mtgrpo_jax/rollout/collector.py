"""Keeps groups of episodes in flight, and hands the trainer those of its next step."""

import asyncio
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Episode, Task
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.rollout.curriculum import Curriculum
from mtgrpo_jax.rollout.failures import (
    MIN_FAILED_BATCHES,
    MIN_FAILED_GROUPS,
    ErrorWatch,
    commonest,
    rank_errors_last,
    stop_if_nearly_all_failed,
)
from mtgrpo_jax.rollout.runner import Runner
from mtgrpo_jax.sampling.protocol import EpisodeKey
from mtgrpo_jax.system.concurrency import cancel_all, gather_or_cancel
from mtgrpo_jax.tasks import Mix

logger = logging.getLogger(__name__)

Group = list[Episode]

_EVALUATED_AT_ONCE = 256
_SKIPS_PER_YIELD = 64  # tasks skipped before yielding to the event loop

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0  # seconds between batches, while no episode gets a score
_PATIENCE_AT_THE_START = 20.0  # seconds; before the first score, a wrong setting is likelier than an outage


class Cursor(NamedTuple):
    """How far a run has come in the stream of tasks. A group's number is the position of its task there."""

    next: int = 0
    pending: Sequence[int] = ()  # handed out, and not trained on yet
    skipped: int = 0  # for their prompts' length
    streaks: bytes = b""  # the curriculum's record


class Batch(NamedTuple):
    groups: list[Group]
    replaced: list[Group]  # had no signal
    cursor: Cursor  # from which a run goes on once this batch is trained on
    idle: float  # seconds before it in which the sampler had nothing to do
    sources: Sequence[str] = ()  # of all the run's training tasks
    curriculum: Mapping[str, float] = {}  # its metrics


class _Flight(NamedTuple):
    number: int
    version: int  # of the sampler's weights when it began
    task: asyncio.Task[Group]


class Collector:
    """Plays groups on the event loop. At most `max_staleness + 1` steps' groups are in flight or waiting.

    After each batch but the last, `prepare` is told the task of each episode that the next one will start.
    """

    def __init__(
        self,
        config: Config,
        runner: Runner,
        tasks: Sequence[Task],
        cursor: Cursor,
        *,
        fits: Callable[[Task], bool],
        has_signal: Callable[[Group], bool],
        prepare: Callable[[Iterable[Task]], None] | None = None,
    ) -> None:
        self._config = config
        self._runner = runner
        self._has_signal = has_signal
        self._prepare = prepare
        self._tasks = mix = tasks if isinstance(tasks, Mix) else Mix({"": tasks})
        self._row = functools.partial(mix.row, seed=config.seed, shuffle=config.data.shuffle)
        self._fits = functools.lru_cache(4096)(lambda row: fits(mix[row]))
        self._curriculum = Curriculum(config.data, config.seed, len(mix), cursor.streaks, len(mix.held_out))
        self._replace_rounds = 0 if config.teacher.is_set else config.algo.replace_rounds
        if config.teacher.is_set and config.algo.replace_rounds:
            logger.warning("With a teacher, groups with equal rewards teach too, so algo.replace_rounds is not used.")
        self._next, self._skipped = cursor.next, cursor.skipped
        self._pending = [number for number in cursor.pending if self._row(number) not in mix.held_out]
        self._flights: list[_Flight] = []  # oldest first
        self._last_finish = time.monotonic()
        self._has_scored = False
        self._handed_out_again: set[int] = set()
        self._errors = ErrorWatch()

    async def batch(self, version: int, steps_left: int) -> Batch:
        """Returns the groups for updating the weights `version`, which the sampler has. Some episode has a score."""
        idle = time.monotonic() - self._last_finish if all(flight.task.done() for flight in self._flights) else 0.0
        size = self._config.train.groups_per_step
        ahead = size * min(self._config.rollout.max_staleness, steps_left - 1)
        groups, replaced = await self._take_scored(size, ahead, version), list[Group]()
        for _ in range(self._replace_rounds):
            if flat := [group for group in groups if not self._has_signal(group)]:
                kept = [group for group in groups if self._has_signal(group)]
                take = self._take if kept else self._take_scored
                groups, replaced = kept + await take(len(flat), ahead, version), replaced + flat
        self._errors.check(groups + replaced, is_last=steps_left == 1)
        # Rank against the whole batch. Within a group whose best reward is 0, an error would cost nothing.
        rank_errors_last([episode for group in groups for episode in group])
        # A new group takes one round of the event loop to start its episodes, and they take one to ask the sampler.
        # Without this, an update of one micro-batch could begin first, and the embedded sampler would sit it out.
        for _ in range(2):
            await asyncio.sleep(0)
        pending = [flight.number for flight in self._flights] + self._pending
        groups.sort(key=lambda group: group[0].group)
        cursor = Cursor(self._next, pending, self._skipped, self._curriculum.streaks)
        batch = Batch(groups, replaced, cursor, idle, self._tasks.sources, self._curriculum.metrics())
        if self._prepare and steps_left > 1:
            self._prepare(await self._coming_tasks(size * min(self._config.rollout.max_staleness + 1, steps_left - 1)))
        return batch

    async def abandon(self) -> None:
        await cancel_all(flight.task for flight in self._flights)

    async def _coming_tasks(self, flights: int) -> list[Task]:
        """Draws the groups that will bring those in flight up to this many, and returns the task of each episode."""
        count = max(0, flights - len(self._flights))
        while len(self._pending) < count:
            self._pending.append(await self._next_number())
        tasks = (self._tasks[self._row(number)] for number in self._pending[:count])
        return [task for task in tasks for _ in range(self._config.rollout.group_size)]

    async def _take_scored(self, count: int, ahead: int, version: int) -> list[Group]:
        """Takes further groups until some episode has a score. The tasks that it passes over are handed out once more.

        If it gives up, no batch has moved the run's cursor past them, so a resumed run starts with them.
        """
        patience = self._config.tools.fault_patience
        patience = patience if self._has_scored else min(patience, _PATIENCE_AT_THE_START)
        passed_over, faults, pause = list[int](), list[str](), _FIRST_PAUSE
        while True:
            groups = await self._take(count, ahead, version)
            if any(episode.scored for group in groups for episode in group):
                break
            is_first = not passed_over
            passed_over += [group[0].group for group in groups]
            faults += [episode.fault for group in groups for episode in group]
            if is_first:
                deadline = time.monotonic() + patience
                logger.warning("No episode of a batch got a score, so it takes no step. %s", describe_commonest(faults))
            left = deadline - time.monotonic()
            if left <= 0 and len(passed_over) >= max(MIN_FAILED_BATCHES * count, MIN_FAILED_GROUPS):
                limit = f" for {patience:g} s (tools.fault_patience)" if self._has_scored else ""
                raise RunStopped(
                    f"No episode got a score{limit}, so there is nothing to learn. {describe_commonest(faults)}"
                )
            await asyncio.sleep(min(pause, max(left, 0)))
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._has_scored = True
        self._pending += [number for number in passed_over if number not in self._handed_out_again]
        self._handed_out_again.update(passed_over)
        return groups

    async def _take(self, count: int, ahead: int, version: int) -> list[Group]:
        """The oldest finished groups. It waits for a slow group only if leaving it would exceed max_staleness."""
        while len(self._flights) < count + ahead:
            number = self._pending.pop(0) if self._pending else await self._next_number()
            self._flights.append(_Flight(number, version, asyncio.create_task(self._group(number))))
        size, bound = self._config.train.groups_per_step, self._config.rollout.max_staleness
        while True:
            finished = {flight.number: flight.task.result() for flight in self._flights if flight.task.done()}
            taken = dict(itertools.islice(finished.items(), count))
            rest = [flight for flight in self._flights if flight.number not in taken]
            in_time = all(version + 1 + n // size <= flight.version + bound for n, flight in enumerate(rest))
            if len(taken) == count and in_time:
                self._flights = rest
                # Note them here and not as each finishes, so that timing never decides which tasks are skipped.
                self._curriculum.note((self._row(number), group) for number, group in taken.items())
                return list(taken.values())
            running = [flight.task for flight in self._flights if flight.number not in finished]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

    async def _next_number(self) -> int:
        """The next position in the stream whose task is not held out, retired or too long."""
        first = self._next
        while True:
            number, self._next = self._next, self._next + 1
            row = self._row(number)
            if row not in self._tasks.held_out and not self._curriculum.skips(row, number, passed=number - first):
                if self._fits(row):
                    return number
                self._skipped += 1
                if self._next >= max(len(self._tasks), 1000) and 2 * self._skipped > self._next:
                    count = f"{self._skipped} of {self._next}"
                    raise UserError(f"{count} prompts were longer than rollout.max_prompt_tokens.")
            if (self._next - first) % _SKIPS_PER_YIELD == 0:
                await asyncio.sleep(0)

    async def _group(self, number: int) -> Group:
        config, task = self._config, self._tasks[self._row(number)]
        # The step stays out of the key: with overlap it is not known yet, and the number is unique anyway.
        keys = (EpisodeKey(config.seed, "grpo", 0, number, index) for index in range(config.rollout.group_size))
        group = await gather_or_cancel(self._runner.run(task, key, config.rollout.temperature) for key in keys)
        await self._runner.score_group(group)
        self._last_finish = time.monotonic()
        return group


async def play_groups(
    runner: Runner, tasks: Sequence[Task], first: EpisodeKey, samples: int, temperature: float
) -> list[Group]:
    """Plays `samples` episodes for each task. An unscored one gets a second try. Groups count up from `first.group`."""
    room = asyncio.Semaphore(_EVALUATED_AT_ONCE)  # an episode's deadline should not run while it queues
    played: dict[tuple[int, int], Episode] = {}

    async def play(number: int, index: int) -> None:
        key = first._replace(group=first.group + number, number=index)  # the same in each try, so luck is drawn once
        async with room:
            played[number, index] = await runner.run(tasks[number], key, temperature)

    async def play_group(number: int, *, is_last_try: bool) -> None:
        """Plays those that have no score yet. Group rewards follow at once, since they keep the episodes open."""
        indices = [index for index in range(samples) if lacks_score(number, index)]
        await gather_or_cancel(play(number, index) for index in indices)
        if indices and (is_last_try or not any(lacks_score(number, index) for index in indices)):
            await runner.score_group([played[number, index] for index in range(samples)])

    def lacks_score(number: int, index: int) -> bool:
        return (number, index) not in played or not played[number, index].scored

    await gather_or_cancel(play_group(number, is_last_try=False) for number in range(len(tasks)))
    if any(lacks_score(*pair) for pair in played):
        await asyncio.sleep(_FIRST_PAUSE)
        await gather_or_cancel(play_group(number, is_last_try=True) for number in range(len(tasks)))
    return [[played[number, index] for index in range(samples)] for number in range(len(tasks))]


async def evaluate(
    config: Config, runner: Runner, tasks: Sequence[Task], step: int, samples: int = 1, *, is_baseline: bool = False
) -> list[Episode]:
    """Plays `samples` episodes for each task, whose index is their `group`. An unscored one gets a second try.

    At step 0, it stops the run if nearly all end with the same error, which is most likely a bug in the user's code.
    It does not for a baseline, since the model that is compared with it may get past that error.
    """
    first = EpisodeKey(config.seed, "eval", step, 0, 0)
    groups = await play_groups(runner, tasks, first, samples, config.eval.temperature)
    episodes = [episode for group in groups for episode in group]
    if step == 0 and not is_baseline:
        errors = [episode.error for episode in episodes if episode.turns]  # the others had no room, or no reply
        stop_if_nearly_all_failed(errors, f"{len(errors)} held-out episodes", "their score would say little")
    rank_errors_last(episodes)
    _mention_failures(episodes)
    return episodes


def _mention_failures(episodes: Sequence[Episode]) -> None:
    start = f"of {len(episodes)} held-out episodes"
    if faults := [episode.fault for episode in episodes if not episode.scored]:
        logger.warning(
            "%d %s got no score in two tries, and count as failed. %s", len(faults), start, describe_commonest(faults)
        )
    if errors := [episode.error for episode in episodes if episode.error]:
        example = describe_commonest(errors, "error")
        logger.warning("%d %s ended with an error, and count as failed. %s", len(errors), start, example)


def describe_commonest(problems: Sequence[str], what: str = "fault") -> str:
    text, times = commonest(problems)
    return f"The commonest {what}, in {times} of {len(problems)} episodes: {text}"
