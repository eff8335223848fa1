"""The learner holds the weights on the devices, and updates them from Samples."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Metrics
from mtgrpo_jax.learn import gae, offload, pairs
from mtgrpo_jax.learn import step as jitted
from mtgrpo_jax.learn.losses import Objective, Predictions, Targets
from mtgrpo_jax.learn.passes import Passes, Yielding, logprobs
from mtgrpo_jax.learn.samples import Sample, by_episode, minibatches, target_columns
from mtgrpo_jax.learn.step import TrainState
from mtgrpo_jax.learn.trees import MicroBatch, TokenSequence
from mtgrpo_jax.model.decoder import snapshot
from mtgrpo_jax.model.spec import ModelSpec, Weights

Columns = dict[str, np.ndarray]  # fields of `Targets`, each with a value for every sampled token of a minibatch


class Learner:
    def __init__(self, config: Config, spec: ModelSpec, weights: Weights, *, trains: bool = True):
        self.config, self.spec, self.passes = config, spec, Passes(spec, config.train.budget)
        trained, self.frozen = spec.split(weights)
        self.state = jitted.new_state(spec, config.optim, trained) if trains else TrainState(trained, None)
        self.reference: Weights | None = None  # of the trained weights only: under LoRA the base is shared

    @property
    def weights(self) -> Weights:
        return self.state.trained | self.frozen

    @property
    def reference_dtype(self) -> Any:
        return jnp.float32 if self.config.algo.reference == "average" else self.spec.dtype

    def logprobs(
        self, episodes: Sequence[TokenSequence], temperature: float, weights: Weights | None = None
    ) -> np.ndarray:
        """The log-prob of each sampled token, under the policy or under other `weights`."""
        return logprobs(self.spec, weights or self.weights, episodes, temperature, budget=self.passes.budget)

    def predict(self, samples: Sequence[Sample]) -> Yielding[Predictions]:
        return self.passes.predict(self.passes.pack(samples), self.weights, self.config.rollout.temperature)

    def sft_update(self, samples: Sequence[Sample], step: int, rate: float) -> Yielding[Metrics]:
        if not samples:
            return _merged([])
        batches, objective = self.passes.pack(samples), Objective("sft", dropout=self.config.sft.lora_dropout)
        gradient, metrics = yield from self.accumulate(target_columns(samples), batches, objective, 1.0, step)
        return _merged([metrics | self._apply(gradient, batches, rate, 0.0)])

    def update(self, samples: Sequence[Sample], step: int, rate: float) -> Yielding[Metrics]:
        """A GRPO step: `algo.passes` times, one update of the weights for each minibatch."""
        algo, temperature = self.config.algo, self.config.rollout.temperature
        objective = grpo_objective(self.config, step)
        packed = [(part, target_columns(part), self.passes.pack(part)) for part in minibatches(samples)]
        for _, columns, batches in packed:
            yield from self.add_logprobs(columns, batches, needs_old=len(packed) * algo.passes > 1)
        results: list[Metrics] = []
        for part, columns, batches in packed * algo.passes:
            yield from self.add_episode_ratios(columns, part, moved=bool(results))
            gradient, metrics = yield from self.accumulate(columns, batches, objective, temperature, step, not results)
            results.append(metrics | self._apply(gradient, batches, 0.0 if objective.only_value_head else rate, rate))
            del gradient  # before the next one is made
            if "returns" in columns:
                explained = gae.explained_variance(columns["old_values"], columns["returns"])
                results[-1]["value/explained_variance"] = explained
        self._move_reference(step)
        if step == algo.critic_warmup:  # Adam has counted steps in which the policy's moments stayed 0
            self._forget_moments()
        return _merged(results)

    def add_logprobs(self, columns: Columns, batches: Sequence[MicroBatch], *, needs_old: bool) -> Yielding[None]:
        """Adds the reference's log-probs, and the old ones if the policy changes within the step."""
        predict = functools.partial(self.passes.predict, batches, temperature=self.config.rollout.temperature)
        if self.reference is not None:
            reference = yield from predict(offload.to_device(self.reference) | self.frozen)
            columns["reference_logprobs"] = np.asarray(reference.logprobs)
        if not needs_old:
            columns.pop("old_logprobs", None)
        elif "old_logprobs" not in columns:
            columns["old_logprobs"] = np.asarray((yield from predict(self.weights)).logprobs)

    def add_episode_ratios(self, columns: Columns, samples: Sequence[Sample], *, moved: bool) -> Yielding[None]:
        """Adds GSPO's log-ratio for episodes of several sequences, which may lie in different micro-batches.

        The loss takes no gradient through that mean, so a forward pass over those episodes gives it exactly. Until the
        weights have `moved` it is 0.
        """
        if self.config.algo.loss != "gspo" or "old_logprobs" not in columns:
            return
        if not (branched := [sample for part in by_episode(samples) if len(part) > 1 for sample in part]):
            return
        episodes = np.repeat([sample.episode for sample in samples], [sample.sampled.sum() for sample in samples])
        chosen = np.isin(episodes, [sample.episode for sample in branched])
        columns["episode_log_ratio"] = np.where(chosen, 0.0, np.nan)
        if moved:
            batches, temperature = self.passes.pack(branched), self.config.rollout.temperature
            new = yield from self.passes.predict(batches, self.weights, temperature, can_stop=False)
            own = episodes[chosen]
            sums = np.bincount(own, np.asarray(new.logprobs) - columns["old_logprobs"][chosen])
            columns["episode_log_ratio"][chosen] = sums[own] / np.bincount(own)[own]

    def accumulate(
        self,
        columns: Columns,
        batches: Sequence[MicroBatch],
        objective: Objective,
        temperature: float,
        step: int,
        can_stop: bool = True,
    ) -> Yielding[tuple[Weights, Metrics]]:
        """A minibatch's gradient, its loss, and the token means of its other metrics."""
        at_once = max(map(len, pairs.rounds(batches, self.passes.pair_room)), default=1)
        gradients = [jitted.zero_gradient(self.spec) for _ in range(at_once)]

        def start(n: int) -> dict[str, jax.Array]:
            places, own = batches[n].places, n % len(gradients)
            placed: Any = {name: np.where(places >= 0, x[places], 0).astype(np.float32) for name, x in columns.items()}
            trees, targets = self.spec.layout.put((batches[n].trees, Targets(**placed)), "whole_trees")
            key = np.random.SeedSequence([self.config.seed, step, n]).generate_state(2)
            spec = self.passes.spec_for(batches[n])
            gradients[own], metrics = jitted.accumulate(
                spec, objective, gradients[own], self.state.trained, self.frozen, trees, targets, temperature, key
            )
            return metrics

        sums: collections.Counter[str] = collections.Counter()
        for metrics in jax.device_get((yield from self.passes.run(start, batches, can_stop))):
            sums.update({name: float(value) for name, value in metrics.items()})
        means = {name: total if name == "loss" else total / len(columns["weight"]) for name, total in sums.items()}
        return functools.reduce(jitted.add_gradients, gradients), means

    def _apply(self, gradient: Weights, batches: Sequence[MicroBatch], rate: float, value_rate: float) -> Metrics:
        self.state, norm = jitted.apply(self.spec, self.config.optim, self.state, gradient, rate, value_rate)
        return {
            "grad_norm": float(norm),
            "updates/skipped": float(not np.isfinite(float(norm))),
            "tokens/computed": sum(batch.nodes for batch in batches),
            "tokens/padded": sum(batch.trees.tokens.size for batch in batches),
        }

    def start_grpo(self) -> None:
        """Forgets SFT's moments, and makes the present policy the reference."""
        self._forget_moments()
        self.copy_reference()

    def _forget_moments(self) -> None:
        trained, self.state = self.state.trained, TrainState({}, None)  # frees the old moments first
        self.state = jitted.new_state(self.spec, self.config.optim, trained)

    def copy_reference(self) -> None:
        self.reference = None
        if self.config.algo.kl_coef:
            self.keep_reference(snapshot(self.spec, self.state.trained, self.reference_dtype))

    def keep_reference(self, reference: Weights) -> None:
        """An offloaded one comes back whole for its pass, into the room that the gradient takes later."""
        self.reference = offload.to_host(reference) if self.config.algo.offload_reference else reference

    def _move_reference(self, step: int) -> None:
        algo = self.config.algo
        if self.reference is None or step % algo.reference_every:
            return
        if algo.reference == "copy":
            self.copy_reference()
        elif algo.reference == "average":
            reference = offload.to_device(self.reference)
            self.keep_reference(jitted.blend(self.spec, reference, self.state.trained, algo.reference_mix))


def grpo_objective(config: Config, step: int) -> Objective:
    algo = config.algo
    off_policy = config.rollout.engine != "jax" or config.rollout.max_staleness > 0
    return Objective(
        loss=algo.loss,
        clip_low=algo.clip_low,
        clip_high=algo.clip_high,
        kl_coef=algo.kl_coef,
        entropy_coef=algo.entropy_coef,
        value_coef=algo.value_coef,
        value_clip=algo.value_clip,
        correct_sampler=off_policy,
        trust_region=algo.trust_region if off_policy else 0.0,
        only_value_head=step <= algo.critic_warmup,
    )


def _merged(results: list[Metrics]) -> Metrics:
    """Counts add up over a step's updates, and the rest is their mean. A step with nothing to train reports zeros."""
    merged: Metrics = {"loss": 0.0, "grad_norm": 0.0, "tokens/computed": 0}
    for name in dict.fromkeys(name for result in results for name in result):
        values = [result[name] for result in results if name in result]
        merged[name] = sum(values) if name.startswith(("tokens/", "updates/")) else sum(values) / len(values)
    return merged
