"""How each task fared, from all the episode files and not only the groups that the page holds."""

import collections
import contextlib
import dataclasses
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mtgrpo_jax.old_formats import upgrade_episode
from mtgrpo_jax.report.groups import question_of
from mtgrpo_jax.report.intervals import Outcomes
from mtgrpo_jax.report.metrics import Line, parsed
from mtgrpo_jax.report.selection import files_by_phase

MAX_READ_BYTES = 10_000_000_000  # of episode files, from the newest step backwards
QUESTION_LENGTH = 200  # characters, in the list of unsolved tasks
MAX_LISTED = 500  # unsolved tasks of each phase

_TaskKey = tuple[str | None, str, str | None]  # the source, the id and the digest

_IDS = b', "token_ids": ['


class _Attempt(NamedTuple):
    source: str | None
    task: str
    digest: str | None  # tells tasks with one id apart
    group: int
    question: str
    is_scored: bool
    success: bool | None  # None without a rule of success


@dataclasses.dataclass(slots=True)
class _Tally:
    step: int  # the last
    question: str
    episodes: int = 0
    solved: bool = False


def held_out_outcomes(workdir: Path, step: int) -> Outcomes:
    """Returns each task's successes by its index, since ids may repeat. An unscored episode has failed."""
    by_task = collections.defaultdict(list)
    for attempt in _held_out_attempts(workdir, step):
        if attempt.success is not None:
            by_task[attempt.group].append(attempt.success)
    return by_task


def first_source(workdir: Path, phase: str, step: int) -> str | None:
    """The source of that step's first stored episode."""
    path = workdir / ("eval" if phase == "eval" else "episodes") / f"step_{step:06d}.jsonl"
    return next((attempt.source for attempt in map(_attempt, file_lines(path)) if attempt), None)


def held_out_questions(workdir: Path, step: int) -> dict[int, tuple[str, str]]:
    """The id and the question of each task that has a scored episode, by its index in the held-out set."""
    attempts = _held_out_attempts(workdir, step)
    return {attempt.group: (attempt.task, attempt.question) for attempt in attempts if attempt.is_scored}


def _held_out_attempts(workdir: Path, step: int) -> Iterator[_Attempt]:
    return filter(None, map(_attempt, file_lines(workdir / "eval" / f"step_{step:06d}.jsonl")))


def unsolved_tasks(workdir: Path) -> dict[str, Any]:
    """For each phase, the tasks that have scored episodes and no successful one. Those tried most come first.

    `since` is the oldest step that was read, if older ones were not. `stored` counts each training step's episodes.
    """
    files = [(step, phase, path) for phase, found in files_by_phase(workdir).items() for step, path in found]
    lines = ((step, phase, line) for step, phase, path in sorted(files, reverse=True) for line in file_lines(path))
    tallies: dict[str, dict[_TaskKey, _Tally]] = {"grpo": {}, "eval": {}}
    left, since = MAX_READ_BYTES, None
    stored = collections.Counter[int]()
    for step, phase, line in lines:
        if (left := left - len(line)) < 0:
            since = step
            break
        stored[step] += phase == "grpo"
        if (attempt := _attempt(line)) and attempt.is_scored and attempt.success is not None:
            first = _Tally(step, attempt.question[:QUESTION_LENGTH])
            tally = tallies[phase].setdefault((attempt.source, attempt.task, attempt.digest), first)
            tally.episodes += 1
            if attempt.success:
                tally.solved, tally.question = True, ""
    phases = {phase: _unsolved(found) for phase, found in tallies.items() if found}
    return {"phases": phases, "since": since, "limit": MAX_READ_BYTES, "stored": stored}


def _unsolved(tallies: dict[_TaskKey, _Tally]) -> dict[str, Any]:
    """Lists the unsolved tasks. A tally without a source or digest joins one that has them, if only one fits."""
    sources = {source for source, _, _ in tallies if source is not None}
    only = sources.pop() if len(sources) == 1 else ""
    digests = collections.defaultdict(list)
    for source, task, digest in tallies:
        if digest:
            digests[source, task].append(digest)
    tasks: dict[_TaskKey, _Tally] = {}
    for (source, task, digest), tally in tallies.items():
        source = only if source is None else source
        if not digest and len(digests[source, task]) == 1:
            (digest,) = digests[source, task]
        if (newer := tasks.setdefault((source, task, digest), tally)) is not tally:
            newer.episodes, newer.solved = newer.episodes + tally.episodes, newer.solved or tally.solved
    unsolved = sorted((key for key in tasks if not tasks[key].solved), key=lambda key: -tasks[key].episodes)
    listed = [{"source": key[0], "task": key[1]} | dataclasses.asdict(tasks[key]) for key in unsolved[:MAX_LISTED]]
    return {"tried": len(tasks), "unsolved": len(unsolved), "listed": listed, "onlySource": only}


def file_lines(path: Path) -> Generator[bytes, None, None]:
    with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=1 << 20) as file:
        yield from file


def parsed_up_to_ids(line: bytes) -> Line:
    """Parses an episode's line without its ids, their values and its branches, which come last and are most of it.

    If a tool's arguments have a key of the same name, the part before it is no whole object, and all is parsed.
    """
    record = parsed(line[:end] + b"}") if (end := line.find(_IDS)) > 0 else {}
    return record if "success" in record else parsed(line)


def _attempt(line: bytes) -> _Attempt | None:
    with contextlib.suppress(LookupError, TypeError, AttributeError):  # half written, or not an episode
        record = upgrade_episode(parsed_up_to_ids(line))
        return _Attempt(
            source=record["source"],
            task=str(record["task_id"]),
            digest=record["task_digest"] or None,
            group=record["group"],
            question=question_of(record),
            is_scored=record["reward"] is not None,
            success=None if record["success"] is None else bool(record["success"]),
        )
    return None
