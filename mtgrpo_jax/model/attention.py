"""Attention in training: one table of back ends, each with what it needs."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from mtgrpo_jax.model import context
from mtgrpo_jax.model.array_types import Array, Heads, Int
from mtgrpo_jax.model.decoder import Attend
from mtgrpo_jax.model.kernels.blockwise import Window, tree_attention
from mtgrpo_jax.model.kernels.chain_attention import chain_attention
from mtgrpo_jax.model.spec import ModelSpec

CUDNN_MULTIPLE = 128  # cuDNN's backward pass is not safe at other row lengths
TREE_KERNELS = ("tree_forward", "tree_d_queries", "tree_d_keys")  # as tuning names them
_BALANCED_HEADS = 8  # key-value heads of 128 channels, from which `tree_d_keys` keeps all of a card busy


class Visibility(NamedTuple):
    """Who sees whom in each tree, in the forms that the back ends need. Most need no rows."""

    subtree_end: Int[Array, "trees nodes"]
    row_nodes: Int[Array, "trees rows row_length"]  # out of range where a row has ended
    row_lengths: Int[Array, "trees rows"]
    node_places: Int[Array, "trees nodes"]  # for each node, one of its places in the flattened rows


class Backend(NamedTuple):
    # Called once for each size of window, with (spec, visibility, depths, window). Its arrays are by tree.
    prepare: Callable[[ModelSpec, Visibility, Any, int | None], Any]
    # Called in each layer and on each device, with (spec, q, k, v, what was prepared, sinks).
    attend: Callable[[ModelSpec, Heads, Heads, Heads, Any, Array | None], Heads]
    scratch: Callable[[ModelSpec, int], int]  # bytes for each head beyond q, k, v and their gradients, given the nodes
    keeps_output: Callable[[ModelSpec], bool]  # for the backward pass
    rows: bool = False  # whether it gathers the tree into one row for each episode


def backend(spec: ModelSpec) -> Backend:
    return BACKENDS[spec.attention]


def training_attention(spec: ModelSpec, visibility: Visibility, depths: Array | None = None) -> Attend:
    """`depths` are the nodes' positions, which only a model with sliding windows needs."""
    layout, windows = spec.layout, spec.architecture.windows
    sizes: list[Any] = sorted(set(windows)) or [None]
    by_size = jax.tree.map(
        lambda *x: jnp.stack(x), *(backend(spec).prepare(spec, visibility, depths, n) for n in sizes)
    )

    def attend(q: Heads, k: Heads, v: Heads, cache: None, layer: Array, sinks: Any = None) -> tuple[Heads, None]:
        size = jnp.array([sizes.index(window) for window in windows])[layer] if windows else 0
        heads = layout.sharding(k.shape, ("trees", None, "heads")).spec
        trees = layout.sharding(visibility.subtree_end.shape, ("whole_trees",)).spec
        specs = heads, heads, heads, trees, P(heads[2])
        local = functools.partial(backend(spec).attend if layout.context == 1 else _attend_by_heads, spec)
        sharded = jax.shard_map(local, mesh=layout.mesh, in_specs=specs, out_specs=heads, check_vma=False)
        return sharded(q, k, v, jax.tree.map(lambda x: x[size], by_size), sinks), cache

    return attend


def _head_copies(spec: ModelSpec) -> int:
    """How often each key-value head is copied, so that the devices on `context` can take equally many."""
    kv_heads = spec.architecture.kv_heads // spec.layout.mesh.shape["tensor"]
    return spec.layout.context // math.gcd(kv_heads, spec.layout.context)


def device_heads(spec: ModelSpec) -> tuple[int, int]:
    """The query heads and the key-value heads with which one device attends over a whole tree."""
    arch, copies = spec.architecture, _head_copies(spec)
    kv_heads = arch.kv_heads * copies // (spec.layout.mesh.shape["tensor"] * spec.layout.context)
    return kv_heads * math.ceil(arch.heads // arch.kv_heads / copies), kv_heads


def _attend_by_heads(spec: ModelSpec, q: Heads, k: Heads, v: Heads, prepared: Any, sinks: Array | None) -> Heads:
    """For a device that holds a part of a tree. The copies of a key-value head share out its query heads."""
    kv_heads, group, copies = k.shape[2], q.shape[2] // k.shape[2], _head_copies(spec)

    def in_equal_groups(x: Array, axis: int) -> Array:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        groups = context.padded_to_multiple(x.reshape(*before, kv_heads, group, *after), axis + 1, copies)
        return groups.reshape(*before, -1, *after)

    def copied(x: Heads) -> Heads:
        return jnp.repeat(x.astype(jnp.float32), copies, axis=2).astype(x.dtype)  # gradients are summed in float32

    padded_q = in_equal_groups(q, 2)
    own = [context.to_whole_trees(x) for x in (padded_q, copied(k), copied(v))]
    own_sinks = None if sinks is None else context.own_heads(in_equal_groups(sinks, 0))
    out = context.to_parts(backend(spec).attend(spec, own[0], own[1], own[2], prepared, own_sinks), padded_q.shape[2])
    return out.reshape(*k.shape[:3], -1, k.shape[3])[:, :, :, :group].reshape(q.shape)


def kernel_tilings(spec: ModelSpec) -> Any:
    from mtgrpo_jax.model.kernels import tree_attention as kernel

    variants = [spec.variant(name) for name in TREE_KERNELS]
    return kernel.tilings(spec.capability, spec.architecture.head_dim, spec.dtype, variants)


def key_parts(spec: ModelSpec) -> int:
    """How many programs of `tree_d_keys` share one block's list. Wide heads have smaller blocks, and need fewer."""
    heads = device_heads(spec)[1] * math.ceil(spec.architecture.head_dim / 128)
    return math.ceil(_BALANCED_HEADS / heads) if spec.layout.on_gpu else 1


def _prepare_kernel(spec: ModelSpec, visibility: Visibility, depths: Any, window: int | None) -> Any:
    from mtgrpo_jax.model.kernels import tree_attention as kernel

    return kernel.schedule(kernel_tilings(spec), visibility.subtree_end, depths, window)


def _kernel_attention(spec: ModelSpec, q: Heads, k: Heads, v: Heads, schedule: Any, sinks: Array | None) -> Heads:
    from mtgrpo_jax.model.kernels import tree_attention as kernel

    return kernel.tree_attention(spec.capability, kernel_tilings(spec), q, k, v, schedule, sinks, key_parts(spec))


def _kernel_scratch(spec: ModelSpec, nodes: int) -> int:
    """Each query's log-sum-exp and delta, and the float32 parts of the keys' and values' gradients."""
    (heads, kv_heads), parts = device_heads(spec), key_parts(spec)
    floats = 2 + (2 * parts * kv_heads * spec.architecture.head_dim // heads if parts > 1 else 0)
    return max(nodes * floats * 4, _chain_scratch(spec, nodes) if spec.chain_kernel else 0)


def _chain_attention(spec: ModelSpec, q: Heads, k: Heads, v: Heads, prepared: None, sinks: Array | None) -> Heads:
    """cuDNN exists only on a GPU. Elsewhere XLA's kernel stands in, to test the route."""
    padded = (context.padded_to_multiple(x, 1, CUDNN_MULTIPLE) for x in (q, k, v))
    return chain_attention("cudnn" if spec.layout.on_gpu else "xla", *padded)[:, : q.shape[1]]


def _chain_scratch(spec: ModelSpec, nodes: int) -> int:
    """cuDNN sums the queries' gradient in float32, and first gives each query head its own keys' and values'."""
    return nodes * (2 * 4 + spec.architecture.head_dim * (4 + 2 * spec.dtype.itemsize))


def _keeps_attention(spec: ModelSpec) -> bool:
    return spec.keep_attention or not spec.recompute


def block_size(spec: ModelSpec, nodes: int) -> int:
    """On a CPU a block of 128 wastes less, but uses one core. That suits small trees and those that run in pairs."""
    return math.gcd(nodes, 512 if spec.layout.on_gpu else 256 if nodes >= 4096 else 128)


def _prepare_blockwise(spec: ModelSpec, visibility: Visibility, depths: Any, window: int | None) -> Any:
    return visibility.subtree_end, Window(jnp.full(len(depths), window), depths) if window else None


def _blockwise_attention(spec: ModelSpec, q: Heads, k: Heads, v: Heads, prepared: Any, sinks: Array | None) -> Heads:
    ends, window = prepared
    window = window and window._replace(size=window.size[0])
    return tree_attention(q, k, v, ends, block=block_size(spec, k.shape[1]), sinks=sinks, window=window)


def _row_attention(spec: ModelSpec, q: Heads, k: Heads, v: Heads, visibility: Visibility, sinks: Any) -> Heads:
    take = jax.vmap(functools.partial(jnp.take, axis=0, mode="fill", fill_value=0))

    def rows(x: Heads) -> Array:
        return take(x, visibility.row_nodes).reshape(-1, visibility.row_nodes.shape[-1], *x.shape[2:])

    # Many rows add to a shared key's gradient, so that sum is taken in float32. A query counts in one row only.
    k_rows, v_rows = (rows(x.astype(jnp.float32)).astype(x.dtype) for x in (k, v))
    out = causal_rows(rows(q), k_rows, v_rows, visibility.row_lengths.reshape(-1), spec.attention)
    return take(out.reshape(len(q), -1, *q.shape[2:]), visibility.node_places)


def causal_rows(q: Array, k: Array, v: Array, lengths: Int[Array, " rows"], implementation: Any) -> Array:
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation=implementation
    )


_ROWS = Backend(
    prepare=lambda spec, visibility, depths, window: visibility,
    attend=_row_attention,
    scratch=lambda spec, nodes: 0,
    keeps_output=lambda spec: False,
    rows=True,
)
BACKENDS = {
    "triton": Backend(
        prepare=_prepare_kernel,
        attend=_kernel_attention,
        scratch=_kernel_scratch,
        keeps_output=_keeps_attention,
    ),
    # Only for trees that are one chain. With `spec.chain_kernel` it takes those over from the tree kernel.
    "chain": Backend(
        prepare=lambda spec, visibility, depths, window: None,
        attend=_chain_attention,
        scratch=_chain_scratch,
        keeps_output=_keeps_attention,
    ),
    "cudnn": _ROWS,
    "xla": _ROWS,  # cuDNN's route with XLA's own kernel, to test that route on any device
    "blockwise": Backend(
        prepare=_prepare_blockwise,
        attend=_blockwise_attention,
        scratch=lambda spec, nodes: 3 * block_size(spec, nodes) ** 2 * 4,  # a block's scores
        keeps_output=lambda spec: not spec.recompute,
    ),
}
