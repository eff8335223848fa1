"""Each Triton kernel, and cuDNN's attention, against plain float32 arithmetic.

A check takes a spec on one device, and gives the largest relative error of the kernel's results and gradients. Its
inputs are small, with the model's heads, type and packing. The kernel runs inside a scan, as it does in the decoder.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.model import cache_attention, quantised
from mtgrpo_jax.model.array_types import Array, Bool
from mtgrpo_jax.model.attention import Visibility, training_attention
from mtgrpo_jax.model.kernels.products import jit_with_cublas, product
from mtgrpo_jax.model.spec import ModelSpec

if TYPE_CHECKING:
    from mtgrpo_jax.model.product_cases import ProductCase

# A prompt of 270 nodes and two branches, of which the first forks again; then padding.
_LENGTHS, _ENDS, _DEPTHS = (270, 100, 31, 99, 128), (628, 500, 401, 500, 628), (0, 270, 370, 370, 270)
_NODES, _LEAVES = 640, np.array([400, 499, 627])
_MANY_ROWS = 512  # so many that the cache kernel does not split a row's keys


def tolerance(spec: ModelSpec) -> float:
    return 1e-4 if spec.dtype == "float32" else 0.02


def dense_attention(q: Array, k: Array, v: Array, seen: Bool[Array, "queries keys"], sinks: Array | None) -> Array:
    """Heads are [tokens, heads, head_dim]."""
    k, v = (jnp.repeat(x.astype(jnp.float32), q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = jnp.where(seen, product("qhd,khd->hqk", q.astype(jnp.float32), k) * q.shape[-1] ** -0.5, -jnp.inf)
    log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    log_total = log_total if sinks is None else jnp.logaddexp(log_total, sinks[:, None, None])
    return product("hqk,khd->qhd", jnp.exp(scores - log_total), v)


def tree_error(spec: ModelSpec, attention: str = "triton") -> float:
    """`attention` is a key of `BACKENDS`."""
    (ends, depths, seen), inputs, real = _tree(spec), _heads(spec), sum(_LENGTHS)
    lengths, paths = depths[_LEAVES] + 1, _paths(ends)
    rows = np.where(np.arange(paths.shape[1]) < lengths[:, None], paths, _NODES)
    places = np.full(_NODES + 1, rows.size, np.int32)
    places[rows.ravel()] = np.arange(rows.size)
    arrays: Any = {"subtree_end": ends, "row_nodes": rows, "row_lengths": lengths, "node_places": places[:_NODES]}
    visibility = Visibility(**{name: array[None] for name, array in arrays.items()})

    def kernel(q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
        attend = training_attention(dataclasses.replace(spec, attention=attention), visibility, depths[None])
        by_layer = [attend(q[None], k[None], v[None], None, jnp.int32(n), sinks)[0] for n in seen]
        return jnp.concatenate(by_layer)[:, :real]

    def plain(q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
        return jnp.stack([dense_attention(q, k, v, mask, sinks) for mask in seen.values()])[:, :real]

    return _error(spec, kernel, plain, inputs)


def cache_error(spec: ModelSpec) -> float:
    """Three episodes of one tree: a prefill of each one's last tokens, and a decoding step among few and many rows."""
    spec = dataclasses.replace(spec, cache_kernel=True)
    (ends, depths, seen), (q, k, v, sinks) = _tree(spec), _heads(spec)
    paths, counts = _paths(ends), np.array([20, 37, 1])
    new = np.concatenate([np.arange(leaf + 1 - count, leaf + 1) for leaf, count in zip(_LEAVES, counts, strict=True)])

    def kernel(q: Array, k: Array, v: Array) -> Array:
        stored = jnp.stack([jnp.concatenate([k, v], axis=-1) * (n in seen) for n in range(max(seen) + 1)])
        attend = functools.partial(cache_attention.cache_attention, spec, stored=stored, sinks=sinks)

        def prefill(layer: Array) -> Array:
            reads = cache_attention.prefill_reads(spec, paths, jnp.array(counts), jnp.array(depths[new]))
            return attend(cache_attention.prefill_tile(spec), q[new], layer=layer, reads=reads)

        def decode(layer: Array, rows: int) -> Array:
            episodes, live = np.arange(rows) % len(_LEAVES), jnp.arange(rows) < len(_LEAVES)
            reads = cache_attention.decoding_reads(paths[episodes], live, jnp.array(depths[_LEAVES[episodes]]))
            return attend(1, q[_LEAVES[episodes]], layer=layer, reads=reads)[: len(_LEAVES)]

        passes = prefill, functools.partial(decode, rows=len(_LEAVES)), functools.partial(decode, rows=_MANY_ROWS)
        return jnp.concatenate([each(jnp.int32(n)) for n in seen for each in passes])

    def plain(q: Array, k: Array, v: Array) -> Array:
        asked = np.r_[new, _LEAVES, _LEAVES]
        return jnp.concatenate([dense_attention(q, k, v, mask, sinks)[asked] for mask in seen.values()])

    return _error(spec, kernel, plain, (q, k, v), gradients=False)


def product_error(spec: ModelSpec, case: "ProductCase") -> float:
    """A dense layer, or four experts with groups of uneven sizes."""
    from mtgrpo_jax.model.kernels import grouped_product

    form, kind, rank, (inputs, outputs), out = case
    counts, layer = np.array([256] if kind == "dense" else [150, 0, 97, 9], np.int32), jnp.int32(1)
    parts, matrices = _stack(spec, form.storage, len(counts), inputs, outputs)
    adapter = {
        "lora_A": _random(spec, 2, len(counts), inputs, rank) / 16,
        "lora_B": _random(spec, 2, len(counts), rank, outputs),
    }
    x, term = _random(spec, 256, inputs), _random(spec, 256, outputs)

    def plain(x: Array, matrices: Array) -> Array:
        return product("ri,gio->rgo", x, matrices)[np.arange(len(x)), np.repeat(np.arange(len(counts)), counts)]

    if kind in ("dense", "experts"):
        stacks, groups = parts | (adapter if rank else {}), None if kind == "dense" else jnp.asarray(counts)
        update = np.einsum("gir,gro->gio", *(side[1].astype(np.float32) for side in adapter.values()))
        return _error(
            spec,
            lambda x: grouped_product.project(form, x, stacks, layer, groups, 2, out),
            lambda x: plain(x, matrices + 2 * update),
            (x,),
            gradients=False,
        )
    gradients = kind.endswith("backward")
    if kind.startswith("trained"):
        return _error(
            spec, lambda *inputs: grouped_product.times_trained(form, *inputs, counts), plain, (x, matrices), gradients
        )
    return _error(
        spec,
        lambda x, term: grouped_product.times_frozen(form, x, parts, layer, counts, term),
        lambda x, term: plain(x, matrices) + (0 if term is None else term),
        (x, term if rank else None),
        gradients,
    )


CHECKS: dict[str, Callable[..., float]] = {
    "tree": tree_error,
    "cudnn": functools.partial(tree_error, attention="cudnn"),
    "cache": cache_error,
    "product": product_error,
}


def check_arguments(spec: ModelSpec, kernel: str) -> list[tuple]:
    """The further arguments of each check that this kernel needs. `spec` has the run's own mesh."""
    if kernel != "product":
        return [()]
    from mtgrpo_jax.model.product_cases import product_cases

    return [(case,) for case in product_cases(spec)]


def _stack(spec: ModelSpec, storage: str, groups: int, inputs: int, outputs: int) -> tuple[dict[str, Any], Array]:
    """The parts of two layers' matrices, and the second layer's matrices in float32."""
    matrices = _random(spec, 2, groups, inputs, outputs)
    if storage == "none":
        return {"weight": matrices}, matrices[1].astype(np.float32)
    parts = quantised.pack("int8" if storage == "int8" else "nf4", matrices)
    if storage == "mxfp4":  # any bytes are codes
        codes = parts["codes"].reshape(2, groups, -1, 16, outputs)
        parts = {"codes": codes, "scales": 125 + codes[..., 0, :] % 4}
    return parts, quantised.unpack(storage, parts["codes"][1], parts["scales"][1], jnp.float32)


def _paths(ends: np.ndarray) -> Any:
    """The nodes from the root to each leaf, repeated to fill a row."""
    return np.stack([np.resize(np.flatnonzero(ends[: leaf + 1] > leaf), 512) for leaf in _LEAVES]).astype(np.int32)


def _tree(spec: ModelSpec) -> tuple[Any, Any, Any]:
    """Each node's subtree end and depth, and who sees whom in the first layer with each size of window."""
    node = np.arange(_NODES, dtype=np.int32)
    ends, depths = node + 1, np.zeros(_NODES, np.int32)
    ends[: sum(_LENGTHS)] = np.repeat(_ENDS, _LENGTHS)
    depths[: sum(_LENGTHS)] = np.concatenate([first + np.arange(n) for first, n in zip(_DEPTHS, _LENGTHS, strict=True)])
    windows, above = spec.architecture.windows or (_NODES,), (node <= node[:, None]) & (node[:, None] < ends)
    seen = {windows.index(size): above & (depths[:, None] - depths < size) for size in sorted(set(windows))}
    return ends, depths, seen


def _heads(spec: ModelSpec) -> tuple[Any, Any, Any, Any]:
    arch = spec.architecture
    k, v = _random(spec, 2, _NODES, arch.kv_heads, arch.head_dim)
    return _random(spec, _NODES, arch.heads, arch.head_dim), k, v, _random(spec, arch.heads) + 3 if arch.sinks else None


def _random(spec: ModelSpec, *shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(spec.dtype)


def _results(spec: ModelSpec, gradients: bool, function: Callable[..., Array], *inputs: Any) -> list[Array]:
    def in_scan(*inputs: Any) -> Array:
        twice = jax.tree.map(lambda x: jnp.stack([x, x / 2]), inputs)
        return jax.lax.map(lambda own: function(*own), twice)

    if not gradients:
        return [in_scan(*inputs)]
    out, pull = jax.vjp(in_scan, *inputs)
    return jax.tree.leaves((out, pull(_random(spec, 1, *out.shape)[0].astype(out.dtype))))


def _error(spec: ModelSpec, kernel: Callable[..., Array], plain: Any, inputs: tuple, gradients: bool = True) -> float:
    narrow = jax.device_put(jax.tree.map(lambda x: x.astype(spec.dtype), inputs), spec.layout.replicated)
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), narrow)
    got, wanted = (
        jit_with_cublas(functools.partial(_results, spec, gradients, f))(*x)
        for f, x in ((kernel, narrow), (plain, wide))
    )
    pairs = zip(jax.device_get(got), jax.device_get(wanted), strict=True)
    return float(np.max([np.linalg.norm(a.astype(np.float32) - b) / np.linalg.norm(b) for a, b in pairs]))
