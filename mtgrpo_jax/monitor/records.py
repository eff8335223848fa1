"""What a run writes as it goes: `metrics.jsonl` and the episodes, which it also hands to each monitor."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from mtgrpo_jax.episode import Episode, Metrics
from mtgrpo_jax.monitor import Monitor
from mtgrpo_jax.monitor.console import StepLog
from mtgrpo_jax.monitor.episode_files import FOLDERS, EpisodeFiles
from mtgrpo_jax.monitor.episode_lines import EpisodeMasker
from mtgrpo_jax.monitor.health import Health
from mtgrpo_jax.monitor.tensorboard import SHOWN_EPISODES, EventFile
from mtgrpo_jax.monitor.trackers import Trackers
from mtgrpo_jax.report.metrics import read_lines
from mtgrpo_jax.system.files import write_text, writing_to


class _Progress(Protocol):
    sft_step: int
    grpo_step: int


class Records:
    """Writes a run's records. It first drops those after the checkpoint `progress`, as those steps are taken again.

    `mask` hides secrets in the episodes' text, both here and for the trackers, and with `tokenizer` in their ids.
    """

    def __init__(
        self, workdir: Path, progress: _Progress, *, mask: Callable[[str], str] = str, tokenizer: Any = None
    ) -> None:
        self.episodes = EpisodeFiles(workdir, EpisodeMasker(mask, tokenizer))
        self._workdir = workdir
        self._text_masker = EpisodeMasker(mask)
        self._health = Health(workdir / "export_best")
        self._path = workdir / "metrics.jsonl"
        resumed = bool(progress.sft_step or progress.grpo_step)
        self._reopen(sft=progress.sft_step, grpo=progress.grpo_step, eval=progress.grpo_step if resumed else -1)
        self._trackers = Trackers(workdir, resumed=resumed, mask=mask)

    def _reopen(self, **last: int) -> None:
        """Keeps each phase up to its `last` step."""
        kept = [line for line in read_lines(self._path) if line["step"] <= last[line["phase"]]]
        self.lines = {phase: [line for line in kept if line["phase"] == phase] for phase in last}
        self._events = EventFile(self._workdir / "tensorboard")
        self._monitors: list[Monitor] = [self._events, StepLog()]
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in kept))
        for line in kept:
            shown = self.episodes.first(line["phase"], line["step"], SHOWN_EPISODES) if line["phase"] in FOLDERS else []
            self._events.write(line, shown)
        self.episodes.drop_after(last)

    def write(self, phase: str, step: int, metrics: Metrics, episodes: Sequence[Episode] = ()) -> None:
        """A GRPO step's episodes are stored in the background, and are there after `episodes.wait()`."""
        shown = list(map(self._text_masker.record, episodes[:SHOWN_EPISODES]))
        if episodes and phase == "eval":
            self.episodes.write_evaluation(step, episodes)
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        line = {"step": step, "phase": phase, **finite, "timestamp": round(time.time(), 3)}
        with writing_to(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self.lines[phase].append(line)
        if episodes and phase == "grpo":
            self.episodes.start_writing(step, episodes)
        for monitor in self._monitors:
            monitor.write(line | metrics, shown)
        self._trackers.write(line, episodes)
        if phase == "grpo":
            self._health.check(self.lines[phase], episodes)
        elif phase == "eval":
            self._health.check_held_out(self.lines[phase])

    def forget_evaluations(self, since: int = 0) -> None:
        """Drops the evaluations from step `since` on, so that they are made again. That is the run's last GRPO step."""
        if any(line["step"] >= since for line in self.lines["eval"]):
            self._events.close()
            self._reopen(sft=len(self.lines["sft"]), grpo=since, eval=since - 1)

    def close(self) -> None:
        with contextlib.closing(self._trackers), contextlib.closing(self.episodes):
            for monitor in self._monitors:
                monitor.close()
