"""Stores episodes a line at a time. A training step's are written beside the next step, within a limit on disk."""

import contextlib
import itertools
import logging
import math
import os
import random
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mtgrpo_jax.episode import Episode
from mtgrpo_jax.monitor.episode_lines import EpisodeMasker, Record, as_line
from mtgrpo_jax.report.metrics import parsed
from mtgrpo_jax.report.selection import episode_files
from mtgrpo_jax.report.tasks import file_lines, parsed_up_to_ids
from mtgrpo_jax.system.files import whole_file

logger = logging.getLogger(__name__)

FOLDERS = {"grpo": "episodes", "eval": "eval"}

_FEWEST_BYTES = 8  # that a token takes in a line
_NO_BRANCHES = b'"branches": []}\n'

_Group = list[tuple[Episode, Record]]  # each episode with its user values


class DiskLimit(NamedTuple):
    """The most bytes that the training episodes of a run of `steps` steps take."""

    size: float = math.inf
    steps: int = 1

    def share(self, step: int, used: int) -> float:
        """The bytes that a step may store, after earlier steps have stored `used`.

        That is an even part of what is left, or what the steps so far have not used of their parts, if that is more.
        So where one group is larger than a part, every few steps store one.
        """
        if step >= self.steps:
            return self.size - used
        return max((self.size - used) / (self.steps - step + 1), self.size * step / self.steps - used)


class _NoGroupFits(Exception):
    pass


class EpisodeFiles:
    """A work folder's `episodes/` and `eval/`. Only one step's episodes wait to be written, so memory is bounded."""

    def __init__(self, workdir: Path, masker: EpisodeMasker) -> None:
        self.limit = DiskLimit()
        self._workdir = workdir
        self._masker = masker
        self._used = 0  # bytes in episodes/
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="episode-files")
        self._writing: Future[None] | None = None

    def path(self, phase: str, step: int) -> Path:
        return self._workdir / FOLDERS[phase] / f"step_{step:06d}.jsonl"

    def first(self, phase: str, step: int, count: int) -> list[Record]:
        """Reads a step's first episodes for their text. They may lack their ids."""
        with contextlib.closing(file_lines(self.path(phase, step))) as lines:
            records = (parsed_up_to_ids(line) if line.endswith(_NO_BRANCHES) else parsed(line) for line in lines)
            return list(itertools.islice(filter(None, records), count))

    def drop_after(self, last: dict[str, int]) -> None:
        """Removes each phase's files after its `last` step, and what a killed run was writing."""
        self.wait()
        for phase, folder in FOLDERS.items():
            later = [path for step, path in episode_files(self._workdir / folder) if step > last[phase]]
            for path in [*later, *(self._workdir / folder).glob(".step_*.jsonl.partial")]:
                path.unlink()
        self._used = stored_bytes(self._workdir)

    def write_evaluation(self, step: int, episodes: Sequence[Episode]) -> None:
        """Stores them all, at once: a resumed run takes an evaluation's line of metrics to mean that they are there."""
        with whole_file(self.path("eval", step)) as file:
            file.writelines(as_line(self._masker.record(episode)) for episode in episodes)

    def start_writing(self, step: int, episodes: Sequence[Episode]) -> None:
        self.wait()
        groups = [
            [(episode, self._masker.user_values(episode)) for episode in group]
            for _, group in itertools.groupby(episodes, lambda episode: episode.group)
        ]
        self._writing = self._writer.submit(self._write_step, step, groups)

    def check(self) -> None:
        """Raises the error of a write that has failed, without waiting."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Returns once all episodes are stored. The error of a failed write is raised once."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        with self._writer:
            self.wait()

    def _write_step(self, step: int, groups: list[_Group]) -> None:
        """Stores all groups if they fit the step's share. If not, it stores them in a seeded order while they fit."""
        share = self.limit.share(step, self._used)
        may_all_fit = _FEWEST_BYTES * sum(len(each.token_ids) for group in groups for each, _ in group) <= share
        try:
            with whole_file(self.path("grpo", step)) as file:
                stored = self._write_while_they_fit(file, groups, share) if may_all_fit else 0
                if stored < len(groups):
                    file.seek(0)
                    stored = self._write_while_they_fit(file, random.Random(step).sample(groups, len(groups)), share)
                if not stored:
                    raise _NoGroupFits
                size = file.truncate()
                os.fsync(file.fileno())  # a checkpoint may follow, and must not outlive them if the power fails
            self._used += size
        except _NoGroupFits:
            pass
        if stored < len(groups) and self.limit.size:
            logger.info("Step %d stored %d of its %d groups (train.keep_episodes_gib).", step, stored, len(groups))

    def _write_while_they_fit(self, file: BinaryIO, groups: Iterable[_Group], share: float) -> int:
        """Returns the number of whole groups that it wrote, and leaves the file's position after them."""
        count = 0
        for group in groups:
            start = file.tell()
            for episode, user_values in group:
                line = as_line(self._masker.record(episode, user_values))
                if file.tell() + len(line) > share:
                    file.seek(start)
                    return count
                file.write(line)
            count += 1
        return count


def stored_bytes(workdir: Path) -> int:
    """What the work folder's training episodes take."""
    return sum(path.stat().st_size for _, path in episode_files(workdir / FOLDERS["grpo"]))
