"""The check of the sampler's attention, and a trial to time it by."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.cache_attention import cache_reader
from mtgrpo_jax.model.checks import comparison
from mtgrpo_jax.model.checks.example_tree import LEAVES, dense_attention, example_tree, random_heads
from mtgrpo_jax.model.spans import Spans, decoding_spans, prefill_spans
from mtgrpo_jax.model.spec import ModelSpec

_TOKENS = 64
_TRIAL_ROWS, _TRIAL_GROUP, _TRIAL_LAYERS = 256, 8, 16
_TRIAL_PROMPT, _TRIAL_TASK, _TRIAL_OWN = 1536, 128, 256  # tokens that all rows share, that a group shares, and the rest


def cache_error(spec: ModelSpec) -> float:
    """A prefill of three episodes' last tokens, and a decoding step of rows that share prefixes at several levels.

    Both have spans for the kernel's wide tile and for its narrow one, ranges that are cut, and padding.
    """
    spec = dataclasses.replace(spec, cache_kernel=True)
    (ends, depths, seen), (q, k, v, sinks) = example_tree(spec), random_heads(spec)

    def paths(nodes: np.ndarray) -> list[np.ndarray]:
        return [np.flatnonzero(ends[: node + 1] > node) for node in nodes]

    counts, rows = [20, 37, 1], np.arange(275, LEAVES[-1], 9)
    new = np.concatenate([np.arange(leaf + 1 - count, leaf + 1) for leaf, count in zip(LEAVES, counts, strict=True)])
    passes = [
        (new, prefill_spans(spec, paths(LEAVES), counts, _TOKENS)),
        (rows, decoding_spans(spec, paths(rows), depths[rows].tolist(), _TOKENS)),
    ]

    def kernel(q: Array, k: Array, v: Array) -> Array:
        stored = jnp.stack([jnp.concatenate([k, v], axis=-1) * (n in seen) for n in range(max(seen) + 1)])

        def attend(layer: int, nodes: np.ndarray, spans: Spans) -> Array:
            positions = jnp.full(_TOKENS, -1).at[: len(nodes)].set(depths[nodes])
            read = cache_reader(spec, spans, positions)
            return read(q[np.resize(nodes, _TOKENS)], stored, jnp.int32(layer), sinks)

        return jnp.stack([attend(layer, *each) for layer in seen for each in passes])

    def plain(q: Array, k: Array, v: Array) -> Array:
        outs = [dense_attention(q, k, v, mask, sinks)[nodes] for mask in seen.values() for nodes, _ in passes]
        return jnp.stack([jnp.pad(out, ((0, _TOKENS - len(out)), (0, 0), (0, 0))) for out in outs])

    return comparison.relative_error(spec, kernel, plain, (q, k, v), gradients=False)


def _trial(spec: ModelSpec) -> tuple[Callable, tuple]:
    """Several layers of a decoding step, for groups of episodes that share a prompt, in a layer that sees furthest."""
    spec, arch = dataclasses.replace(spec, cache_kernel=True), spec.architecture
    sizes = [_TRIAL_PROMPT, *[_TRIAL_TASK] * (_TRIAL_ROWS // _TRIAL_GROUP), *[_TRIAL_OWN] * _TRIAL_ROWS]
    prompt, *rest = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    paths = [np.concatenate([prompt, rest[row // _TRIAL_GROUP], own]) for row, own in enumerate(rest[-_TRIAL_ROWS:])]
    positions = [len(path) - 1 for path in paths]
    spans = decoding_spans(spec, paths, positions, _TRIAL_ROWS)
    layer = int(np.argmax(arch.windows or [0]))

    def attend(queries: Array, stored: Array, spans: Spans, positions: Array) -> Array:
        read = cache_reader(spec, spans, positions)
        return jax.lax.map(lambda q: read(q, stored, jnp.int32(layer)), queries)

    keys = jax.random.split(jax.random.key(0))
    queries = jax.random.normal(keys[0], (_TRIAL_LAYERS, _TRIAL_ROWS, arch.heads, arch.head_dim), spec.dtype)
    stored = jax.random.normal(keys[1], (layer + 1, sum(sizes), arch.kv_heads, 2 * arch.head_dim), spec.dtype)
    return attend, jax.device_put((queries, stored, spans, np.array(positions, np.int32)), spec.layout.replicated)


TRIALS: dict[str, Callable[[ModelSpec], tuple[Callable, tuple]]] = {"cache": _trial}
