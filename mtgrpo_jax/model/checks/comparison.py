"""Runs a kernel and its plain form on the same inputs, each inside a scan as in the decoder, and compares them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.kernels.products import jit_with_cublas
from mtgrpo_jax.model.spec import ModelSpec


def tolerance(spec: ModelSpec) -> float:
    return 1e-4 if spec.dtype == "float32" else 0.02


def random_array(spec: ModelSpec, *shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(spec.dtype)


def relative_error(
    spec: ModelSpec, kernel: Callable[..., Array], plain: Any, inputs: tuple, gradients: bool = True
) -> float:
    narrow = jax.device_put(jax.tree.map(lambda x: x.astype(spec.dtype), inputs), spec.layout.replicated)
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), narrow)
    got, wanted = (
        jit_with_cublas(functools.partial(_results, spec, gradients, f))(*x)
        for f, x in ((kernel, narrow), (plain, wide))
    )
    return largest_gap(got, wanted)


def largest_gap(got: Any, wanted: Any) -> float:
    """The largest relative error of any array in `got`. It is NaN if one of them has a NaN."""
    got, wanted = ([np.asarray(x).astype(np.float32) for x in jax.tree.leaves(each)] for each in (got, wanted))
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, wanted, strict=True)]))


def _results(spec: ModelSpec, gradients: bool, function: Callable[..., Array], *inputs: Any) -> list[Array]:
    def in_scan(*inputs: Any) -> Array:
        twice = jax.tree.map(lambda x: jnp.stack([x, x / 2]), inputs)
        return jax.lax.map(lambda own: function(*own), twice)

    if not gradients:
        return [in_scan(*inputs)]
    out, pull = jax.vjp(in_scan, *inputs)
    return jax.tree.leaves((out, pull(random_array(spec, 1, *out.shape)[0].astype(out.dtype))))
