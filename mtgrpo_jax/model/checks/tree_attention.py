"""The checks of attention in training, and the trials that time the tree kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.attention import TREE_KERNELS, Visibility, kernel_tilings, key_parts, training_attention
from mtgrpo_jax.model.checks import comparison
from mtgrpo_jax.model.checks.example_tree import (
    LEAVES,
    LENGTHS,
    NODES,
    dense_attention,
    example_tree,
    leaf_paths,
    random_heads,
)
from mtgrpo_jax.model.spec import ModelSpec

# The tree of a trial: a shared prompt, and episodes of equal length below it.
_TRIAL_PROMPT, _TRIAL_EPISODE, _TRIAL_NODES = 1984, 1200, 16384


def tree_error(spec: ModelSpec, attention: str = "triton") -> float:
    """`attention` is a key of `BACKENDS`."""
    (ends, depths, seen), inputs, real = example_tree(spec), random_heads(spec), sum(LENGTHS)
    lengths, paths = depths[LEAVES] + 1, leaf_paths(ends)
    rows = np.where(np.arange(paths.shape[1]) < lengths[:, None], paths, NODES)
    places = np.full(NODES + 1, rows.size, np.int32)
    places[rows.ravel()] = np.arange(rows.size)
    arrays: Any = {"subtree_end": ends, "row_nodes": rows, "row_lengths": lengths, "node_places": places[:NODES]}
    visibility = Visibility(**{name: array[None] for name, array in arrays.items()})

    def kernel(q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
        attend = training_attention(dataclasses.replace(spec, attention=attention), visibility, depths[None])
        by_layer = [attend(q[None], k[None], v[None], None, jnp.int32(n), sinks)[0] for n in seen]
        return jnp.concatenate(by_layer)[:, :real]

    def plain(q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
        return jnp.stack([dense_attention(q, k, v, mask, sinks) for mask in seen.values()])[:, :real]

    return comparison.relative_error(spec, kernel, plain, inputs)


def chain_error(spec: ModelSpec) -> float:
    """Of cuDNN's causal kernel, on a length that needs padding."""
    nodes = sum(LENGTHS)
    ends: Any = np.full((1, nodes), nodes, np.int32)
    visibility = Visibility(subtree_end=ends, row_nodes=ends, row_lengths=ends, node_places=ends)  # it reads no rows

    def kernel(q: Array, k: Array, v: Array) -> Array:
        attend = training_attention(dataclasses.replace(spec, attention="chain"), visibility)
        return attend(q[None], k[None], v[None], None, jnp.int32(0))[0][0]

    def plain(q: Array, k: Array, v: Array) -> Array:
        return dense_attention(q, k, v, jnp.tri(nodes, dtype=bool), None)

    return comparison.relative_error(spec, kernel, plain, tuple(x[:nodes] for x in random_heads(spec)[:3]))


@functools.partial(jax.jit, static_argnames=("heads", "kv_heads", "head_dim", "dtype"))
def _trial_arrays(heads: int, kv_heads: int, head_dim: int, dtype: Any) -> tuple[Array, ...]:
    """Queries, keys, values, an array like the output, and a log-sum-exp of about the true size."""
    q, k, v, out = (
        jax.random.normal(jax.random.key(seed), (1, _TRIAL_NODES, count, head_dim), dtype)
        for seed, count in enumerate((heads, kv_heads, kv_heads, heads))
    )
    return q, k, v, out, jnp.full((1, heads, _TRIAL_NODES), 12, jnp.float32)


def _trial(name: str, spec: ModelSpec) -> tuple[Callable, tuple]:
    """One kernel alone, on a tree like those of an agent's episodes."""
    from mtgrpo_jax.model.kernels import tree_attention as kernel

    arch, tiles, node = spec.architecture, kernel_tilings(spec), np.arange(_TRIAL_NODES, dtype=np.int32)
    episode_ends = node + _TRIAL_EPISODE - (node - _TRIAL_PROMPT) % _TRIAL_EPISODE
    ends = np.where(node < _TRIAL_PROMPT, _TRIAL_NODES, np.minimum(episode_ends, _TRIAL_NODES))

    def run(ends: Array, q: Array, k: Array, v: Array, out: Array, log_total: Array) -> list[Array]:
        plan, given = kernel.schedule(tiles, ends), kernel.Backward(q, k, v, out, log_total)
        if name == "tree_forward":
            return kernel.forward(spec.capability, tiles, plan, q, k, v, None)
        if name == "tree_d_queries":
            return kernel.d_queries(spec.capability, tiles, plan, given, out)
        return kernel.d_keys(spec.capability, tiles, plan, given, jnp.zeros_like(log_total), key_parts(spec))

    arrays = ends[None], *_trial_arrays(arch.heads, arch.kv_heads, arch.head_dim, spec.dtype)
    return run, jax.device_put(arrays, spec.layout.replicated)


TRIALS: dict[str, Callable[[ModelSpec], tuple[Callable, tuple]]] = {
    name: functools.partial(_trial, name) for name in TREE_KERNELS
}
