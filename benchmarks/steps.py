"""Whole training steps on a learner alone, with nothing between their micro-batches."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mtgrpo_jax.episode import Episode, Metrics, Task, Turn
from mtgrpo_jax.learn.advantages import Group
from mtgrpo_jax.learn.losses import Objective
from mtgrpo_jax.learn.passes import finish
from mtgrpo_jax.learn.samples import (
    Sample,
    needs_predictions,
    sft_samples,
    target_columns,
    to_samples,
    with_predictions,
    without_zero_advantages,
)
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.spec import Weights


def read_groups(path: Path) -> list[list[Episode]]:
    """A step's file in `episodes/`, with what an update needs of episodes that have no branches."""
    episodes = []
    for line in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        edges = np.flatnonzero(np.diff([0, *line["sampled"], 0])).reshape(-1, 2).tolist()
        turns = [Turn(start, end, reward=paid) for (start, end), paid in zip(edges, line["turn_rewards"], strict=True)]
        kept = {name: line[name] for name in ("group", "index", "token_ids", "logprobs", "reward", "end_reason")}
        episodes.append(Episode(Task(line["task_id"], []), turns=turns, **kept))
    return [list(group) for _, group in itertools.groupby(episodes, lambda episode: episode.group)]


def grpo_samples(learner: Learner, groups: Sequence[Group]) -> list[Sample]:
    config = learner.config
    samples = to_samples(groups, config)
    if samples and needs_predictions(config):
        episodes = list(itertools.chain(*groups))
        samples = with_predictions(samples, finish(learner.predict(samples)), episodes, config.algo)
    return without_zero_advantages(samples, config.algo)


def grpo_step(learner: Learner, groups: Sequence[Group], step: int, rate: float) -> Metrics:
    return finish(learner.update(grpo_samples(learner, groups), step, rate))


def sft_step(learner: Learner, episodes: Sequence[Episode], step: int, rate: float) -> Metrics:
    return finish(learner.sft_update(sft_samples(episodes), step, rate))


def clip_gradient(learner: Learner, groups: Sequence[Group]) -> tuple[Weights, Metrics]:
    """The gradient of PPO's loss alone, at temperature 1, and its metrics."""
    samples = grpo_samples(learner, groups)
    return finish(learner.accumulate(target_columns(samples), learner.passes.pack(samples), Objective("clip"), 1.0, 1))
