"""The embedded sampler's two jitted programs on the route of bursts: a prefill, and a burst of decoding steps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.array_types import Array, Float, Int, UInt32
from mtgrpo_jax.model.cache_attention import cache_attention, decoding_reads, prefill_reads, prefill_tile
from mtgrpo_jax.model.kernels.products import jit_with_cublas
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.sampling.embedded.decoding import Cache, Draws, draw, forward, sharded
from mtgrpo_jax.sampling.embedded.recurrence import Moves, decoding_recurrence, prefill_recurrence


class Prefill(NamedTuple):
    """Runs of known tokens, one after the other."""

    tokens: Int[Array, " new"]
    positions: Int[Array, " new"]
    slots: Int[Array, " new"]  # out of range for padding
    paths: Int[Array, "runs width"]
    counts: Int[Array, " runs"]
    moves: Moves | None = None


class Burst(NamedTuple):
    """The plan for the next `steps` tokens of each row. All of a row's earlier tokens are in the cache."""

    paths: Int[Array, "rows width"]  # the slots of those tokens, and then the slots for the new ones
    lengths: Int[Array, " rows"]
    most: Int[Array, " rows"]  # tokens to sample; 0 for padding
    stop_ids: Int[Array, "rows stops"]
    temperature: Float[Array, " rows"]
    top_p: Float[Array, " rows"] | None
    keys: UInt32[Array, "steps rows 2"]
    moves: Moves | None = None


@functools.partial(jit_with_cublas, static_argnames="spec", donate_argnames="cache")
def prefill(spec: ModelSpec, weights: Weights, cache: Cache, new: Prefill) -> Cache:
    reads = prefill_reads(spec, new.paths, new.counts, new.positions)
    read = functools.partial(cache_attention, spec, prefill_tile(spec), reads=reads)
    recurrence = new.moves and prefill_recurrence(new.moves, new.counts, len(new.tokens))
    return forward(spec, weights, cache, (new.tokens, new.positions, new.slots), read, recurrence)[0]


@functools.partial(jit_with_cublas, static_argnames="spec", donate_argnames="cache")
def decode(
    spec: ModelSpec, weights: Weights, cache: Cache, burst: Burst
) -> tuple[Cache, Int[Array, "steps rows"], Float[Array, "steps rows"]]:
    """Each step draws a token for every row and adds it to the cache. A row that has stopped gets the id -1."""
    rows = jnp.arange(len(burst.paths))

    def step(carry: tuple[Cache, Array, Array], now: Any) -> tuple[tuple[Cache, Array, Array], tuple[Array, Array]]:
        cache, hidden, live = carry
        number, keys = now
        draws = Draws(slots=rows, temperature=burst.temperature, top_p=burst.top_p, distribution=rows, keys=keys)
        ids, logprobs = draw(spec, weights, hidden, draws)
        live = live & (number < burst.most)
        positions = burst.lengths + number
        slots = jnp.where(live, burst.paths[rows, positions], len(cache.hidden))
        read = functools.partial(cache_attention, spec, 1, reads=decoding_reads(burst.paths, live, positions))
        recurrence = None
        if moves := burst.moves:  # after the first step a row has a state of its own
            sources = jnp.where(number, moves.targets, moves.sources)
            recurrence = decoding_recurrence(moves._replace(sources=sources), live)
        cache, hidden = forward(spec, weights, cache, (jnp.where(live, ids, 0), positions, slots), read, recurrence)
        goes_on = live & (ids[:, None] != burst.stop_ids).all(-1)
        return (cache, hidden, goes_on), (jnp.where(live, ids, -1), logprobs)

    start = cache, cache.hidden[burst.paths[rows, burst.lengths - 1]], burst.most > 0
    (cache, _, _), drawn = jax.lax.scan(step, start, (jnp.arange(len(burst.keys)), burst.keys))
    return sharded(spec, cache), *drawn
