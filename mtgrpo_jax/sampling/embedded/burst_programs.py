"""The embedded sampler's two jitted programs on the route of bursts: a prefill, and a burst of decoding steps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.array_types import Array, Float, Int, UInt32
from mtgrpo_jax.model.cache_attention import Paths, cache_reader
from mtgrpo_jax.model.delta_states import Moves, decoding_recurrence, prefill_recurrence
from mtgrpo_jax.model.kernels.products import jit_with_cublas
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.sampling.embedded.decoding import Cache, Draws, draw, forward, sharded


class Prefill(NamedTuple):
    """Runs of known tokens, one after the other."""

    tokens: Int[Array, " new"]
    positions: Int[Array, " new"]
    slots: Int[Array, " new"]  # out of range for padding
    paths: Paths
    counts: Int[Array, " runs"]
    moves: Moves | None = None


class Burst(NamedTuple):
    """The plan for the next `steps` tokens of each row. All of a row's earlier tokens are in the cache."""

    paths: Paths  # the slots of those tokens, and then the slots for the new ones
    slots: Int[Array, "steps_and_one rows"]  # the last of those tokens' slots, and the new ones
    lengths: Int[Array, " rows"]
    most: Int[Array, " rows"]  # tokens to sample; 0 for padding
    stop_ids: Int[Array, "rows stops"]
    temperature: Float[Array, " rows"]
    top_p: Float[Array, " rows"] | None
    keys: UInt32[Array, "steps rows 2"]
    moves: Moves | None = None


@functools.partial(jit_with_cublas, static_argnames="spec", donate_argnames="cache")
def prefill(spec: ModelSpec, weights: Weights, cache: Cache, new: Prefill) -> Cache:
    read = cache_reader(spec, new.paths, jnp.where(new.slots < len(cache.hidden), new.positions, -1), new.counts)
    recurrence = new.moves and prefill_recurrence(new.moves, new.counts, len(new.tokens))
    return forward(spec, weights, cache, (new.tokens, new.positions, new.slots), read, recurrence)[0]


@functools.partial(jit_with_cublas, static_argnames="spec", donate_argnames="cache")
def decode(
    spec: ModelSpec, weights: Weights, cache: Cache, burst: Burst
) -> tuple[Cache, Int[Array, "steps rows"], Float[Array, "steps rows"]]:
    """Each step draws a token for every row and adds it to the cache. A row that has stopped gets the id -1."""
    rows = jnp.arange(len(burst.lengths))

    def step(carry: tuple[Cache, Array, Array], now: Any) -> tuple[tuple[Cache, Array, Array], tuple[Array, Array]]:
        cache, hidden, live = carry
        number, keys, slots = now
        draws = Draws(slots=rows, temperature=burst.temperature, top_p=burst.top_p, distribution=rows, keys=keys)
        ids, logprobs = draw(spec, weights, hidden, draws)
        live = live & (number < burst.most)
        positions = burst.lengths + number
        slots = jnp.where(live, slots, len(cache.hidden))
        read = cache_reader(spec, burst.paths, jnp.where(live, positions, -1))
        recurrence = None
        if moves := burst.moves:  # after the first step a row has a state of its own
            sources = jnp.where(number, moves.targets, moves.sources)
            recurrence = decoding_recurrence(moves._replace(sources=sources), live)
        cache, hidden = forward(spec, weights, cache, (jnp.where(live, ids, 0), positions, slots), read, recurrence)
        goes_on = live & (ids[:, None] != burst.stop_ids).all(-1)
        return (cache, hidden, goes_on), (jnp.where(live, ids, -1), logprobs)

    start = cache, cache.hidden[burst.slots[0]], burst.most > 0
    (cache, _, _), drawn = jax.lax.scan(step, start, (jnp.arange(len(burst.keys)), burst.keys, burst.slots[1:]))
    return sharded(spec, cache), *drawn
