"""Chooses the groups that a page of limited size shows, in an order that is evenly spread wherever it stops."""

import collections
import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from mtgrpo_jax.report.groups import StoredGroup, find_token_text, packed_group

T = TypeVar("T")

_NAME = re.compile(r"step_([0-9]+)\.jsonl")
_GROUP = re.compile(rb'"group":\s*(-?\d+)')  # inside a JSON string, these quotes would have backslashes
_READ_PER_BYTE = 20  # of episode files for each byte of the page: bounds the time where episodes compress very well
_TRAINING_SHARE = 3  # bytes of training groups for each byte of held-out ones, while there are both
_MISSES = 8  # groups that do not fit before the page counts as full, so that one huge group does not end the choice


@dataclasses.dataclass
class _Supply:
    phase: str
    steps: int
    groups: Iterator[StoredGroup]
    share: int
    used: int = 0
    drained: bool = False
    too_large: int = 0


def select_episodes(workdir: Path, model_name: str, budget: int, only_sources: dict[str, str]) -> dict[str, Any]:
    """Chooses groups that take at most `budget` bytes as JSON. `only_sources` has that of each phase with just one."""
    training, held_out = files_by_phase(workdir).values()
    tokens = find_token_text(workdir, model_name) if training or held_out else None
    supplies = [
        _Supply("grpo", len(training), drawn_groups(training, in_order=False), _TRAINING_SHARE),
        # Evaluations list their tasks in one order, so their first groups can be compared from step to step.
        _Supply("eval", len(held_out), drawn_groups(held_out, in_order=len(held_out) > 1), 1),
    ]
    groups, unreadable = [], 0
    while left := [supply for supply in supplies if not supply.drained and supply.too_large < _MISSES]:
        supply = min(left, key=lambda supply: supply.used / supply.share)
        if not (stored := next(supply.groups, None)):
            supply.drained = True
        elif not (group := packed_group(stored, supply.phase, tokens, only_sources.get(supply.phase, ""))):
            unreadable += 1
        elif (size := max(len(as_json(group)) + 1, sum(map(len, stored.lines)) // _READ_PER_BYTE)) > budget:
            supply.too_large += 1
        else:
            groups.append(group)
            supply.used, budget = supply.used + size, budget - size
    return {
        "groups": sorted(groups, key=lambda group: (-group["step"], group["phase"] == "eval", group["number"])),
        "phases": {supply.phase: {"steps": supply.steps, "whole": not supply.too_large} for supply in supplies},
        "unreadable": unreadable,
        "hasTokens": tokens is not None,
    }


def as_json(value: Any) -> str:
    """Returns JSON in ASCII, without the character that could end a script element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def files_by_phase(workdir: Path) -> dict[str, list[tuple[int, Path]]]:
    training, held_out = episode_files(workdir / "episodes"), episode_files(workdir / "eval")
    if not (training or held_out) and (collected := workdir / "episodes.jsonl").is_file():  # from `mtgrpo collect`
        held_out = [(0, collected)]
    return {"grpo": training, "eval": held_out}


def episode_files(folder: Path) -> list[tuple[int, Path]]:
    """Returns each file with its step, in the order of the steps."""
    return sorted((int(name[1]), path) for path in folder.glob("step_*") if (name := _NAME.fullmatch(path.name)))


def drawn_groups(files: Sequence[tuple[int, Path]], *, in_order: bool) -> Iterator[StoredGroup]:
    """Each file gives one group before any gives a second: from its start if `in_order`, else from all over it."""
    waiting = collections.deque((step, _groups(path, in_order)) for step, path in _spread(files))
    while waiting:
        step, groups = waiting.popleft()
        if lines := next(groups, None):
            yield StoredGroup(step, lines)
            waiting.append((step, groups))


def _spread(items: Sequence[T]) -> Iterator[T]:
    """The last, the first, the middle, the quarters, and so on."""
    yield from items[-1:]
    yield from items[:-1][:1]
    gaps = collections.deque([(1, len(items) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if low < high:
            middle = (low + high) // 2
            yield items[middle]
            gaps += [(low, middle), (middle + 1, high)]


def _groups(path: Path, in_order: bool) -> Iterator[list[bytes]]:
    """Takes a group from the middle of each range of bytes that is left. No file stays open between two groups."""
    with contextlib.suppress(FileNotFoundError):  # a resumed run removes the steps that it takes again
        first = path.stat()
        gaps = collections.deque([(0, first.st_size)])
        while gaps:
            low, high = gaps.popleft()
            if low >= high:
                continue
            with path.open("rb") as file:
                if not os.path.samestat(first, os.fstat(file.fileno())):
                    return
                start = low if in_order else _next_start(file, (low + high) // 2, high)
                start = start if start < high else low
                lines = _group_at(file, start, high)
            if not lines:  # the file has shrunk
                return
            gaps += [(low, start), (start + sum(map(len, lines)), high)]
            yield lines


def _next_start(file: BinaryIO, position: int, end: int) -> int:
    """Where a group begins after `position`, which may be in the middle of a line and of a group."""
    file.seek(position)
    position += len(file.readline())
    return position + sum(map(len, _group_at(file, position, end)))


def _group_at(file: BinaryIO, position: int, end: int) -> list[bytes]:
    """The lines from there on that have the same group."""
    file.seek(position)
    lines: list[bytes] = []
    while file.tell() < end and (line := file.readline()):
        if lines and _group_of(line) != _group_of(lines[0]):
            break
        lines.append(line)
    return lines


def _group_of(line: bytes) -> bytes | None:
    return found[1] if (found := _GROUP.search(line)) else None
