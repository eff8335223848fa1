"""How each task fared, from all the episode files and not only the groups that the page holds."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mtgrpo_jax.report.groups import QUESTION_LENGTH, question_of
from mtgrpo_jax.report.intervals import Outcomes
from mtgrpo_jax.report.metrics import parsed
from mtgrpo_jax.report.selection import files_by_phase

MAX_READ_BYTES = 10_000_000_000  # of episode files, from the newest step backwards
MAX_LISTED = 500  # unsolved tasks of each phase

_IDS = b', "token_ids": ['


class _Attempt(NamedTuple):
    """A scored episode."""

    source: str | None  # format 1 has none
    task: str
    group: int
    question: str
    success: bool


@dataclasses.dataclass(slots=True)
class _Tally:
    step: int  # the last
    question: str
    episodes: int = 0
    solved: bool = False


def held_out_outcomes(workdir: Path, step: int) -> Outcomes:
    """By keys that are the same in every evaluation and format: the source's place, the id and the question."""
    by_task = collections.defaultdict(list)
    sources: dict[str | None, int] = {}
    keys: dict[int, tuple[int, str, str]] = {}  # by group, since an agent may word each episode's question anew
    for attempt in filter(None, map(_attempt, _lines(workdir / "eval" / f"step_{step:06d}.jsonl"))):
        key = sources.setdefault(attempt.source, len(sources)), attempt.task, attempt.question
        by_task[keys.setdefault(attempt.group, key)].append(attempt.success)
    return by_task


def unsolved_tasks(workdir: Path) -> dict[str, Any]:
    """For each phase, the tasks that have scored episodes and no successful one. Those tried most come first.

    `since` is the oldest step that was read, if older ones were not.
    """
    files = [(step, phase, path) for phase, found in files_by_phase(workdir).items() for step, path in found]
    lines = ((step, phase, line) for step, phase, path in sorted(files, reverse=True) for line in _lines(path))
    tallies: dict[str, dict[tuple[str | None, str], _Tally]] = {"grpo": {}, "eval": {}}
    left, since = MAX_READ_BYTES, None
    for step, phase, line in lines:
        if (left := left - len(line)) < 0:
            since = step
            break
        if attempt := _attempt(line):
            first = _Tally(step, attempt.question[:QUESTION_LENGTH])
            tally = tallies[phase].setdefault((attempt.source, attempt.task), first)
            tally.episodes += 1
            if attempt.success:
                tally.solved, tally.question = True, ""
    phases = {phase: _unsolved(found) for phase, found in tallies.items() if found}
    return {"phases": phases, "since": since, "limit": MAX_READ_BYTES}


def _unsolved(tallies: dict[tuple[str | None, str], _Tally]) -> dict[str, Any]:
    """Lines of format 1 name no source. If the later lines of their phase all name the same, they came from that."""
    sources = {source for source, _ in tallies if source is not None}
    only = sources.pop() if len(sources) == 1 else ""
    tasks: dict[tuple[str, str], _Tally] = {}
    for (source, task), tally in tallies.items():
        if (newer := tasks.setdefault((only if source is None else source, task), tally)) is not tally:
            newer.episodes, newer.solved = newer.episodes + tally.episodes, newer.solved or tally.solved
    unsolved = sorted((key for key in tasks if not tasks[key].solved), key=lambda key: -tasks[key].episodes)
    listed = [{"source": key[0], "task": key[1]} | dataclasses.asdict(tasks[key]) for key in unsolved[:MAX_LISTED]]
    return {"tried": len(tasks), "unsolved": len(unsolved), "listed": listed, "onlySource": only}


def _lines(path: Path) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=1 << 20) as file:
        yield from file


def _attempt(line: bytes) -> _Attempt | None:
    """Most of a line is the ids and their values, which come last and are not parsed.

    If a tool's arguments have a key of the same name, the part before it is no whole object, and all is parsed.
    """
    record = parsed(line[:end] + b"}") if (end := line.find(_IDS)) > 0 else {}
    record = record if "success" in record else parsed(line)
    with contextlib.suppress(LookupError, TypeError, AttributeError):  # half written, or not an episode
        if record["reward"] is not None:
            task, source = str(record["task_id"]), record.get("source")
            return _Attempt(source, task, record["group"], question_of(record), bool(record["success"]))
    return None
