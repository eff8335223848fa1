"""Attention in a GPU's sampler: new tokens read their episodes' slots of the cache, with the kernel or in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from mtgrpo_jax.model.array_types import Array, Float, Int
from mtgrpo_jax.model.kernels.blockwise import attend_blocks
from mtgrpo_jax.model.kernels.groups import Tiles, cut
from mtgrpo_jax.model.spans import Spans, even_shares, tile_tokens, window_sizes
from mtgrpo_jax.model.spec import ModelSpec

Heads = Float[Array, "tokens heads head_dim"]
Stored = Float[Array, "layers slots kv_heads two_head_dims"]
Paths = Int[Array, "episodes width"] | Spans  # each episode's slots: a table for the plain form, spans for the kernel

PLAIN_BLOCK = 128  # slots that each tile of the plain form gathers at once


def cache_reader(
    spec: ModelSpec, paths: Paths, positions: Int[Array, " tokens"], counts: Int[Array, " episodes"] | None = None
) -> Callable[..., Heads]:
    """Returns a layer's attention for new tokens, whose keys and values are in the cache already.

    The token at position p sees the first p + 1 slots of its path. Padding has the position -1, and gets 0.
    In a prefill, each episode has the next `counts` tokens. In decoding, each has one.
    """
    if counts is None:
        size, rows = 1, jnp.arange(len(positions))
        tiles = Tiles(group=rows, first=rows, count=(positions >= 0).astype(jnp.int32))
    else:
        size = tile_tokens(spec)
        tiles = cut(counts, len(positions), size)
    if isinstance(paths, Spans):
        # Programs without a span cost time too, so there are only as many as a pass without sharing can use.
        local = _with_kernel(spec, programs=len(tiles.first) + even_shares(spec))
    else:
        local = functools.partial(_plain, spec.architecture.windows, size)
    reads = paths if isinstance(paths, Spans) else (paths, tiles)

    def read(q: Heads, stored: Stored, layer: Array, sinks: Array | None = None) -> Heads:
        heads = spec.layout.sharding(stored.shape[2:], ("heads",)).spec[0]
        specs = P(None, heads), P(None, None, heads), P(), P(), P(), P(heads)
        sharded = jax.shard_map(local, mesh=spec.layout.mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
        return sharded(q, stored, layer, reads, positions, sinks)

    return read


def _with_kernel(spec: ModelSpec, programs: int) -> Callable[..., Heads]:
    from mtgrpo_jax.model.kernels import cache_attention as kernel

    arch, windows = spec.architecture, None
    if arch.windows:
        windows = np.array([(size, window_sizes(spec).index(size)) for size in arch.windows], np.int32)
    rows = tile_tokens(spec) * arch.heads // arch.kv_heads
    tiling = kernel.tiling(spec.capability, rows, arch.head_dim, spec.dtype, spec.variant("cache"))
    return functools.partial(kernel.cache_attention, spec.capability, tiling, programs, windows)


def _plain(
    windows: tuple[int, ...],
    tile_size: int,
    q: Heads,
    stored: Stored,
    layer: Array,
    reads: tuple[Array, Tiles],
    positions: Array,
    sinks: Any,
) -> Heads:
    """A loop that gathers a block of each tile's path at a time, until the longest has been read."""
    (paths, tiles), within = reads, jnp.arange(tile_size)
    tokens = jnp.where(within < tiles.count[:, None], tiles.first[:, None] + within, len(q))
    own_positions = (positions[tiles.first, None] + within)[..., None]

    def block(number: Array) -> tuple[Array, Array, Array]:
        places = number * PLAIN_BLOCK + jnp.arange(PLAIN_BLOCK)
        keys, values = jnp.split(stored[layer, paths[tiles.group[:, None], places]].swapaxes(1, 2), 2, axis=-1)
        seen = places <= own_positions
        return keys, values, seen & (own_positions - places < jnp.array(windows)[layer]) if windows else seen

    queries = q[tokens].reshape(*tokens.shape, stored.shape[2], -1, q.shape[-1]).swapaxes(1, 2)
    out, _ = attend_blocks(queries, jnp.max(positions, initial=0) // PLAIN_BLOCK + 1, block, sinks)
    return jnp.zeros_like(q).at[tokens].set(out.swapaxes(1, 2).reshape(*tokens.shape, *q.shape[1:]), mode="drop")
