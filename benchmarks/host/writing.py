"""The writing of a step's episodes, with and without a secret in each prompt.

`held_up_s` is the time for which the step waits, and `cpu_s` counts the writing that goes on beside the next one too.
"""

import asyncio
import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.host.measuring import Figures, Size, cpu_seconds, peak_gb
from benchmarks.host.own_loop import play_in_our_loop
from benchmarks.host.workload import Workload
from mtgrpo_jax.config import TrainConfig
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.learn.samples import note_advantages, to_samples
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.system.masking import Masker

RUN_STEPS = 500
_SECRET = "sk-bench-3f9a1c7e5b2d8046"
_PLAYED = 32  # episodes; the step repeats them, since rollouts are timed elsewhere


def all_episodes(size: Size) -> Figures:
    return _with_and_without_secret(size, is_limited=False)


def within_the_limit(size: Size) -> Figures:
    """The first of 500 steps, under the default `train.keep_episodes_gib`."""
    return _with_and_without_secret(size, is_limited=True)


def played_step(size: Size) -> tuple[list[Episode], Any]:
    """Returns a step's trained episodes, each with the secret in its prompt, and their tokenizer."""
    workload = Workload(dataclasses.replace(size, episodes=min(size.episodes, _PLAYED)), tools=20)
    for task in workload.tasks:
        task.messages[0]["content"] += f" The key is {_SECRET}."
    groups, _ = asyncio.run(play_in_our_loop(workload, Environment()))
    note_advantages([episode for group in groups for episode in group], to_samples(groups, workload.config))
    numbers = range(size.episodes // size.group_size)
    step = [dataclasses.replace(each, group=number) for number in numbers for each in groups[number % len(groups)]]
    return step, workload.tokenizer


def _with_and_without_secret(size: Size, *, is_limited: bool) -> Figures:
    episodes, tokenizer = played_step(size)
    before, figures = peak_gb(), Figures()
    for prefix, secrets in {"": [], "secret_": [_SECRET]}.items():
        with tempfile.TemporaryDirectory() as folder:
            records = Records(Path(folder), Progress({}), mask=Masker(secrets), tokenizer=tokenizer)
            if is_limited and hasattr(records, "episodes"):  # earlier commits have no limit
                limit = TrainConfig().keep_episodes_gib * 2**30
                records.episodes.limit = records.episodes.limit._replace(size=limit, steps=RUN_STEPS)
            figures |= {prefix + name: value for name, value in _timed(records, episodes).items()}
            figures["file_gb"] = sum(path.stat().st_size for path in Path(folder).glob("episodes/*")) / 1e9
    return figures | {"more_memory_gb": peak_gb() - before}


def _timed(records: Records, episodes: Sequence[Episode]) -> Figures:
    figures: Figures = {}
    with cpu_seconds(figures, "cpu_s"), contextlib.closing(records):
        start = time.perf_counter()
        records.write("grpo", 1, {"episodes": len(episodes), "unscored": 0}, episodes)
        figures["held_up_s"] = time.perf_counter() - start
    return figures
