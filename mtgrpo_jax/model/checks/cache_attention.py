"""The check of the sampler's attention."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.model import cache_attention
from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.checks import comparison
from mtgrpo_jax.model.checks.example_tree import (
    LEAVES,
    dense_attention,
    example_tree,
    leaf_paths,
    random_heads,
)
from mtgrpo_jax.model.spec import ModelSpec

_MANY_ROWS = 512  # so many that the cache kernel does not split a row's keys


def cache_error(spec: ModelSpec) -> float:
    """Three episodes of one tree: a prefill of each one's last tokens, and a decoding step among few and many rows."""
    spec = dataclasses.replace(spec, cache_kernel=True)
    (ends, depths, seen), (q, k, v, sinks) = example_tree(spec), random_heads(spec)
    paths, counts = leaf_paths(ends), np.array([20, 37, 1])
    new = np.concatenate([np.arange(leaf + 1 - count, leaf + 1) for leaf, count in zip(LEAVES, counts, strict=True)])

    def kernel(q: Array, k: Array, v: Array) -> Array:
        stored = jnp.stack([jnp.concatenate([k, v], axis=-1) * (n in seen) for n in range(max(seen) + 1)])
        attend = functools.partial(cache_attention.cache_attention, spec, stored=stored, sinks=sinks)

        def prefill(layer: Array) -> Array:
            reads = cache_attention.prefill_reads(spec, paths, jnp.array(counts), jnp.array(depths[new]))
            return attend(cache_attention.prefill_tile(spec), q[new], layer=layer, reads=reads)

        def decode(layer: Array, rows: int) -> Array:
            episodes, live = np.arange(rows) % len(LEAVES), jnp.arange(rows) < len(LEAVES)
            reads = cache_attention.decoding_reads(paths[episodes], live, jnp.array(depths[LEAVES[episodes]]))
            return attend(1, q[LEAVES[episodes]], layer=layer, reads=reads)[: len(LEAVES)]

        passes = prefill, functools.partial(decode, rows=len(LEAVES)), functools.partial(decode, rows=_MANY_ROWS)
        return jnp.concatenate([each(jnp.int32(n)) for n in seen for each in passes])

    def plain(q: Array, k: Array, v: Array) -> Array:
        asked = np.r_[new, LEAVES, LEAVES]
        return jnp.concatenate([dense_attention(q, k, v, mask, sinks)[asked] for mask in seen.values()])

    return comparison.relative_error(spec, kernel, plain, (q, k, v), gradients=False)
