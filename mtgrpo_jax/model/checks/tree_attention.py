"""The check of attention in training."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.attention import Visibility, training_attention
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
