"""Runs a jitted program over micro-batches. It yields before each, so that the caller can use the devices meanwhile."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import numpy as np

from mtgrpo_jax.learn import pairs, step
from mtgrpo_jax.learn.losses import Predictions
from mtgrpo_jax.learn.trees import MicroBatch, Packing, TokenSequence, pack
from mtgrpo_jax.model.attention import backend
from mtgrpo_jax.model.spec import ModelSpec, Weights

T = TypeVar("T")

# Work that returns a T. Each yield says whether it can be abandoned there, which it can until it changes the weights.
Yielding = Generator[bool, None, T]


def finish(work: Yielding[T], between: Callable[[bool], None] = lambda can_stop: None) -> T:
    """Runs it to its end, and calls `between` at each yield."""
    with contextlib.closing(work):
        while True:
            try:
                can_stop = next(work)
            except StopIteration as end:
                return end.value
            between(can_stop)


@dataclass(frozen=True)
class Passes:
    spec: ModelSpec
    budget: int  # nodes of a tree

    @property
    def pair_room(self) -> int:
        return pairs.room(self.spec.layout, self.budget)

    def pack(self, sequences: Sequence[TokenSequence]) -> Sequence[MicroBatch]:
        needs = {"rows": backend(self.spec).rows, "chunks": self.spec.architecture.recurrent is not None}
        if not (room := self.pair_room):
            layout = self.spec.layout
            return Packing(sequences, budget=self.budget, trees=layout.trees, context=layout.context, **needs)
        whole, halves = (pack(sequences, budget=nodes, trees=1, **needs) for nodes in (self.budget, room))
        return halves if pairs.cost(halves, room) < pairs.cost(whole, room) else whole

    def spec_for(self, batch: MicroBatch) -> ModelSpec:
        return replace(self.spec, attention="chain") if batch.chains and self.spec.chain_kernel else self.spec

    def run(self, start: Callable[[int], T], batches: Sequence[MicroBatch], can_stop: bool = True) -> Yielding[list[T]]:
        """Starts each micro-batch while the one before it runs. The results stay on the devices."""
        results: list[T] = []
        for numbers in pairs.rounds(batches, self.pair_room):
            yield can_stop
            if self.pair_room:
                results += pairs.in_threads(lambda n: jax.block_until_ready(start(n)), numbers)
            else:
                results.append(start(numbers[0]))
                # The host stays only one micro-batch ahead, so it yields at the devices' pace.
                jax.block_until_ready(results[-2:-1])
        return results

    def predict(
        self, batches: Sequence[MicroBatch], weights: Weights, temperature: float, can_stop: bool = True
    ) -> Yielding[Predictions]:
        """A forward pass. Each result has a value for every sampled token, in the order before packing."""
        layout = self.spec.layout

        def start(n: int) -> Predictions:
            trees = layout.put(batches[n].trees, "whole_trees")
            return step.predict(self.spec_for(batches[n]), weights, trees, temperature)

        results = yield from self.run(start, batches, can_stop)
        flat = np.zeros((3, sum(np.count_nonzero(batch.places >= 0) for batch in batches)), np.float32)
        for batch, predictions in zip(batches, results, strict=True):
            real = batch.places >= 0
            flat[:, batch.places[real]] = [layout.fetch(column)[real] for column in predictions]
        return Predictions(*flat)


def logprobs(
    spec: ModelSpec, weights: Weights, sequences: Sequence[TokenSequence], temperature: float, *, budget: int
) -> np.ndarray:
    """The log-prob of each sampled token."""
    passes = Passes(spec, budget)
    return np.asarray(finish(passes.predict(passes.pack(sequences), weights, temperature)).logprobs)
