"""The embedded sampler's cache and its draws, and its two jitted programs on a CPU: `extend` and `sample`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.array_types import Array, Float, Heads, Int, UInt32
from mtgrpo_jax.model.decoder import bind
from mtgrpo_jax.model.delta_net import Recurrence
from mtgrpo_jax.model.delta_states import States, state_shapes
from mtgrpo_jax.model.kernels.blockwise import attend_blocks
from mtgrpo_jax.model.kernels.products import jit_with_cublas, product
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.sampling.embedded.nucleus import nucleus
from mtgrpo_jax.sampling.embedded.tiles import TILE, NewTokens

VOCAB_BLOCK = 256


class Cache(NamedTuple):
    keys_values: Float[Array, "layers slots kv_heads two_head_dims"]
    hidden: Float[Array, "slots channels"]  # final states, so that an episode can sample from a token it shares
    positions: Int[Array, " slots"] | None = None  # only for a model with sliding windows
    states: States | None = None  # only for a model with recurrent layers


class Draws(NamedTuple):
    """Distributions, and the episodes that each draw a token from one of them."""

    slots: Int[Array, " distributions"]
    temperature: Float[Array, " distributions"]
    top_p: Float[Array, " distributions"] | None
    distribution: Int[Array, " episodes"]
    keys: UInt32[Array, "episodes 2"]


def sampling_spec(spec: ModelSpec) -> ModelSpec:
    return dataclasses.replace(spec, layout=dataclasses.replace(spec.layout, gather_weights=False), recompute=False)


def token_bytes(spec: ModelSpec) -> int:
    """What a cached token takes on each device."""
    arch = spec.architecture
    heads = arch.kv_heads // spec.layout.mesh.shape["tensor"]
    return (arch.attention_layers * heads * 2 * arch.head_dim + arch.hidden) * spec.dtype.itemsize


@functools.partial(jax.jit, static_argnames=("spec", "slots", "states"))
def empty_cache(spec: ModelSpec, slots: int, states: int) -> Cache:
    arch = spec.architecture
    keys_values = jnp.zeros((arch.attention_layers, slots, arch.kv_heads, 2 * arch.head_dim), spec.dtype)
    hidden = jnp.zeros((slots, arch.hidden), spec.dtype)
    positions = jnp.zeros(slots, jnp.int32) if arch.windows else None
    empty = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), state_shapes(spec, states)) if states else None
    return sharded(spec, Cache(keys_values=keys_values, hidden=hidden, positions=positions, states=empty))


def sharded(spec: ModelSpec, cache: Cache) -> Cache:
    keys_values = spec.layout.constrain(cache.keys_values, None, None, "heads")
    if states := cache.states:
        states = jax.lax.with_sharding_constraint(states, jax.tree.map(lambda x: x.sharding, state_shapes(spec, 1)))
    hidden, positions = jax.tree.map(spec.layout.constrain, (cache.hidden, cache.positions))
    return Cache(keys_values=keys_values, hidden=hidden, positions=positions, states=states)


def forward(
    spec: ModelSpec, weights: Weights, cache: Cache, new: tuple, read: Callable, recurrence: Recurrence | None = None
) -> tuple[Cache, Array]:
    """Returns the cache with the `new` tokens, and their final states. `read` is one layer's attention over it."""
    tokens, positions, slots = new
    # Padding is dropped. With a number of its own for each, no two writes meet, and a GPU needs no atomic ones.
    slots = jnp.where(slots < len(cache.hidden), slots, len(cache.hidden) + jnp.arange(len(slots)))

    def attend(q: Heads, k: Heads, v: Heads, stored: Array, layer: Array, sinks: Any = None) -> tuple[Heads, Array]:
        # Written before it is read, so the new tokens see each other through the cache too.
        stored = stored.at[layer, slots].set(jnp.concatenate([k[0], v[0]], axis=-1), mode="drop", unique_indices=True)
        return read(q[0], stored, layer, sinks=sinks)[None], stored

    before = (cache.keys_values, cache.states) if recurrence else cache.keys_values
    hidden, after = bind(spec, weights)(tokens[None], positions[None], attend, cache=before, recurrence=recurrence)
    hidden = spec.layout.constrain(hidden[0])
    stored, states = after if recurrence else (after, None)
    all_hidden = cache.hidden.at[slots].set(hidden, mode="drop", unique_indices=True)
    return sharded(spec, cache._replace(keys_values=stored, hidden=all_hidden, states=states)), hidden


@functools.partial(jit_with_cublas, static_argnames="spec", donate_argnames="cache")
def extend(spec: ModelSpec, weights: Weights, cache: Cache, new: NewTokens) -> Cache:
    tiles = new.read_slots.shape[1]
    width = len(new.tokens) // tiles
    positions = None if cache.positions is None else cache.positions.at[new.slots].set(new.positions, mode="drop")

    def read(q: Array, stored: Array, layer: Array, sinks: Array | None) -> Array:
        def block(n: Array) -> tuple[Array, Array, Array]:
            keys, values = jnp.split(stored[layer, new.read_slots[n]].swapaxes(1, 2), 2, axis=-1)
            bits = new.seen_by[n][:, :, None] >> jnp.arange(min(width, TILE), dtype=jnp.uint32)[:, None]
            mask = bits.reshape(tiles, -1, bits.shape[-1])[:, :width] & 1 == 1
            if positions is not None:
                back = new.positions.reshape(tiles, width, 1) - positions[new.read_slots[n]][:, None]
                mask &= back < jnp.array(spec.architecture.windows)[layer]
            return keys, values, mask

        queries = q.reshape(tiles, width, stored.shape[2], -1, q.shape[-1]).swapaxes(1, 2)
        return attend_blocks(queries, new.blocks, block, sinks)[0].swapaxes(1, 2).reshape(q.shape)

    return forward(spec, weights, cache._replace(positions=positions), (new.tokens, new.positions, new.slots), read)[0]


@functools.partial(jit_with_cublas, static_argnames="spec")
def sample(spec: ModelSpec, weights: Weights, hidden: Array, draws: Draws) -> tuple[Array, Array]:
    return draw(spec, weights, hidden[draws.slots], draws)


def draw(spec: ModelSpec, weights: Weights, hidden: Float[Array, "distributions channels"], draws: Draws) -> tuple:
    """Each episode's next id, and its log-prob over the whole vocabulary. Temperature 0 is greedy.

    Gumbel-max picks a block of the vocabulary and then an id in it. That is the same distribution
    as one Gumbel-max over all ids, from about a hundredth of the random numbers.
    """
    greedy = draws.temperature == 0
    logits = product("nc,vc->nv", hidden, bind(spec, weights).head().astype(spec.dtype), jnp.float32)
    logits /= jnp.where(greedy, 1, draws.temperature)[:, None]
    allowed = logits if draws.top_p is None else nucleus(logits, draws.top_p)
    blocks = jnp.pad(allowed, ((0, 0), (0, -logits.shape[1] % VOCAB_BLOCK)), constant_values=-jnp.inf)
    blocks = blocks.reshape(len(logits), -1, VOCAB_BLOCK)
    masses = jax.nn.logsumexp(blocks, axis=-1)
    log_total = jax.nn.logsumexp(masses if draws.top_p is None else logits, axis=-1)
    masses = jnp.where(greedy[:, None], blocks.max(-1), masses)

    def one(row: Array, key: Array) -> tuple[Array, Array]:
        noise = jax.random.gumbel(jax.random.wrap_key_data(key, impl="threefry2x32"), (VOCAB_BLOCK + masses.shape[1],))
        noise = jnp.where(greedy[row], 0, noise)
        block = jnp.argmax(masses[row] + noise[VOCAB_BLOCK:])
        offset = jnp.argmax(blocks[row, block] + noise[:VOCAB_BLOCK])
        return block * VOCAB_BLOCK + offset, blocks[row, block, offset] - log_total[row]

    return jax.vmap(one)(draws.distribution, draws.keys)
