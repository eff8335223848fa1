"""The small tree on which kernels are checked, and attention on it in plain float32 arithmetic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.model.array_types import Array, Bool
from mtgrpo_jax.model.checks.comparison import random_array
from mtgrpo_jax.model.kernels.products import product
from mtgrpo_jax.model.spec import ModelSpec

# A prompt of 270 nodes and two branches, of which the first forks again; then padding.
LENGTHS, _ENDS, _DEPTHS = (270, 100, 31, 99, 128), (628, 500, 401, 500, 628), (0, 270, 370, 370, 270)
NODES, LEAVES = 640, np.array([400, 499, 627])


def dense_attention(q: Array, k: Array, v: Array, seen: Bool[Array, "queries keys"], sinks: Array | None) -> Array:
    """Heads are [tokens, heads, head_dim]."""
    k, v = (jnp.repeat(x.astype(jnp.float32), q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = jnp.where(seen, product("qhd,khd->hqk", q.astype(jnp.float32), k) * q.shape[-1] ** -0.5, -jnp.inf)
    log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    log_total = log_total if sinks is None else jnp.logaddexp(log_total, sinks[:, None, None])
    return product("hqk,khd->qhd", jnp.exp(scores - log_total), v)


def leaf_paths(ends: np.ndarray) -> Any:
    """The nodes from the root to each leaf, repeated to fill a row."""
    return np.stack([np.resize(np.flatnonzero(ends[: leaf + 1] > leaf), 512) for leaf in LEAVES]).astype(np.int32)


def example_tree(spec: ModelSpec) -> tuple[Any, Any, Any]:
    """Each node's subtree end and depth, and who sees whom in the first layer with each size of window."""
    node = np.arange(NODES, dtype=np.int32)
    ends, depths = node + 1, np.zeros(NODES, np.int32)
    ends[: sum(LENGTHS)] = np.repeat(_ENDS, LENGTHS)
    depths[: sum(LENGTHS)] = np.concatenate([first + np.arange(n) for first, n in zip(_DEPTHS, LENGTHS, strict=True)])
    windows, above = spec.architecture.windows or (NODES,), (node <= node[:, None]) & (node[:, None] < ends)
    seen = {windows.index(size): above & (depths[:, None] - depths < size) for size in sorted(set(windows))}
    return ends, depths, seen


def random_heads(spec: ModelSpec) -> tuple[Any, Any, Any, Any]:
    arch = spec.architecture
    k, v = random_array(spec, 2, NODES, arch.kv_heads, arch.head_dim)
    return (
        random_array(spec, NODES, arch.heads, arch.head_dim),
        k,
        v,
        random_array(spec, arch.heads) + 3 if arch.sinks else None,
    )
