"""The two routes of attention in training: blockwise on the tree, or a causal kernel on each episode's row."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from mtgrpo_jax.model.decoder import Attend, Heads
from mtgrpo_jax.model.kernels.blockwise import Window, tree_attention
from mtgrpo_jax.model.shapes import Array, Int
from mtgrpo_jax.model.spec import ModelSpec


class Visibility(NamedTuple):
    """Who sees whom in each tree, in the forms that the two routes need. The blockwise route has no rows."""

    subtree_end: Int[Array, "trees nodes"]
    row_nodes: Int[Array, "trees rows row_length"]  # out of range where a row has ended
    row_lengths: Int[Array, "trees rows"]
    node_places: Int[Array, "trees nodes"]  # for each node, one of its places in the flattened rows


def block_size(spec: ModelSpec, nodes: int) -> int:
    """On a CPU a block of 128 wastes less, but uses one core. That suits small trees and those that run in pairs."""
    return math.gcd(nodes, 512 if spec.layout.on_gpu else 256 if nodes >= 4096 else 128)


def training_attention(spec: ModelSpec, visibility: Visibility, depths: Array | None = None) -> Attend:
    """`depths` are the nodes' positions, which only a model with sliding windows needs."""
    layout, windows = spec.layout, spec.architecture.windows

    def local(q: Heads, k: Heads, v: Heads, visibility: Visibility, sinks: Array | None, window: Any) -> Heads:
        if spec.attention != "blockwise":
            return _row_attention(q, k, v, visibility, spec.attention)
        block = block_size(spec, k.shape[1])
        return tree_attention(q, k, v, visibility.subtree_end, block=block, sinks=sinks, window=window)

    def attend(q: Heads, k: Heads, v: Heads, cache: None, layer: Array, sinks: Any = None) -> tuple[Heads, None]:
        # Each device has whole trees and whole heads, so attention needs no communication.
        heads = layout.sharding(k.shape, ("trees", None, "heads")).spec
        trees = layout.sharding(k.shape, ("trees",)).spec
        specs: list[Any] = [heads, heads, heads, trees, P(heads[2]), None]
        window = None
        if windows:
            assert depths is not None
            window, specs[-1] = Window(jnp.array(windows)[layer], depths), Window._make([P(), trees])
        sharded = jax.shard_map(local, mesh=layout.mesh, in_specs=tuple(specs), out_specs=heads, check_vma=False)
        return sharded(q, k, v, visibility, sinks, window), cache

    return attend


def _row_attention(q: Heads, k: Heads, v: Heads, visibility: Visibility, implementation: Any) -> Heads:
    take = jax.vmap(functools.partial(jnp.take, axis=0, mode="fill", fill_value=0))

    def rows(x: Heads) -> Array:
        return take(x, visibility.row_nodes).reshape(-1, visibility.row_nodes.shape[-1], *x.shape[2:])

    # Many rows add to a shared key's gradient, so that sum is taken in float32. A query counts in one row only.
    k_rows, v_rows = (rows(x.astype(jnp.float32)).astype(x.dtype) for x in (k, v))
    out = causal_rows(rows(q), k_rows, v_rows, visibility.row_lengths.reshape(-1), implementation)
    return take(out.reshape(len(q), -1, *q.shape[2:]), visibility.node_places)


def causal_rows(q: Array, k: Array, v: Array, lengths: Int[Array, " rows"], implementation: Any) -> Array:
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation=implementation
    )
