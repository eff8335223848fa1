"""The learner that took episodes and called `pause`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mtgrpo_jax.config import AlgoConfig, Config, RolloutConfig
from mtgrpo_jax.episode import Episode, Metrics
from mtgrpo_jax.learn import gae, samples, trees
from mtgrpo_jax.learn import update as current
from mtgrpo_jax.learn.advantages import Group
from mtgrpo_jax.learn.losses import Objective
from mtgrpo_jax.learn.passes import T, Yielding, finish
from mtgrpo_jax.model.spec import ModelSpec, Weights


class Ladder(trees.Buckets):
    rungs = property(lambda self: self.sizes)


@dataclass
class Update:
    episodes: list[Episode]
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    def per_episode(self, column: str) -> list[np.ndarray]:
        return np.split(self.columns[column], np.cumsum(samples.sampled_counts(self.episodes))[:-1])

    def without_zero_advantages(self) -> "Update":
        useful = samples.worth_training(self.episodes, self.per_episode("advantage"))
        kept = np.repeat(useful, samples.sampled_counts(self.episodes))
        return Update(list(itertools.compress(self.episodes, useful)), {k: x[kept] for k, x in self.columns.items()})


def _unbranched(groups: Sequence[Group]) -> list[Episode]:
    episodes = list(itertools.chain(*groups))
    if any(episode.branches for episode in episodes):
        raise ValueError("This takes one sequence for each episode. For branches use to_samples and Learner.update.")
    return episodes


def plan_updates(groups: Sequence[Group], algo: AlgoConfig, rollout: RolloutConfig) -> list[Update]:
    episodes = _unbranched(groups)
    every = samples.to_samples(groups, Config(algo=replace(algo, kl_coef=1), rollout=rollout))  # a KL term keeps all
    return [
        Update([episodes[s.episode] for s in part], samples.target_columns(part)) for part in samples.minibatches(every)
    ]


class Learned(NamedTuple):
    metrics: Metrics
    advantages: dict[tuple[int, int], np.ndarray]

    def annotate(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            per_id = np.zeros(len(episode.token_ids))
            per_id[episode.sampled_positions] = self.advantages.get((episode.group, episode.index), 0)
            episode.advantages = per_id.tolist()


class Learner(current.Learner):
    mid_step = False

    def __init__(
        self, config: Config, spec: ModelSpec, weights: Weights, pause: Callable = lambda: None, *, trains: bool = True
    ):
        super().__init__(config, spec, weights, trains=trains)
        self.pause = pause

    def _finish(self, work: Yielding[T]) -> T:
        def between(can_stop: bool) -> None:
            self.mid_step = not can_stop
            self.pause()

        result, self.mid_step = finish(work, between), False
        return result

    def sft_step(self, episodes: Sequence[Episode], number: int, rate: float) -> Metrics:
        return self._finish(self.sft_update(samples.sft_samples(episodes), number, rate))

    def grpo_step(self, groups: Sequence[Group], number: int, rate: float) -> Learned:
        keys = [(episode.group, episode.index) for episode in _unbranched(groups)]
        made = samples.to_samples(groups, self.config, lambda some: self._finish(self.predict(some)))
        planned = samples.to_samples(groups, replace(self.config, algo=replace(self.config.algo, kl_coef=1)))
        advantages: Any = {keys[sample.episode]: sample.advantage for sample in planned + made}
        return Learned(self._finish(self.update(made, number, rate)), advantages)

    def logprobs(self, episodes: Any, temperature: float, weights: Weights | None = None) -> Any:
        return self._finish(self.passes.predict(self.pack(episodes), weights or self.weights, temperature)).logprobs

    def objective(self, number: int) -> Objective:
        return current.grpo_objective(self.config, number)

    def pack(self, episodes: Sequence[Episode]) -> list[trees.MicroBatch]:
        return list(self.passes.pack(_unbranched([episodes])))

    def gradient(self, update: Update, batches: Any, objective: Objective, temperature: float, number: int) -> Any:
        return self._finish(self.accumulate(update.columns, batches, objective, temperature, number))

    def annotate(self, update: Update, batches: Any, *, needs_old: bool) -> Metrics:
        self._finish(self.add_logprobs(update.columns, batches, needs_old=needs_old))
        if not self.spec.value_head:
            return {}
        values: Any = self._finish(self.passes.predict(batches, self.weights, self.config.rollout.temperature)).values
        advantages, returns = gae.advantages_and_returns(update.episodes, values, self.config.algo)
        update.columns.update(advantage=gae.whitened(advantages), returns=returns, old_values=values)
        return {"value/explained_variance": gae.explained_variance(values, returns)}
