"""The products of frozen matrices and their LoRA adapters on a GPU, for all projections that read the same input.

The adapters read that input once, and its gradient is summed inside cuBLAS. Autodiff would write each projection's
share of the gradient and add them afterwards.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from mtgrpo_jax.model.array_types import Array, Float, Hidden
from mtgrpo_jax.model.kernels import COSTLY
from mtgrpo_jax.model.kernels.products import product, product_onto


class Adapted(NamedTuple):
    frozen: Float[Array, "inputs outputs"]
    down: Float[Array, "inputs rank"]
    up: Float[Array, "rank outputs"]


@jax.custom_vjp
def adapted_products(x: Hidden, projections: Sequence[Adapted]) -> list[Hidden]:
    """`x @ frozen + x @ down @ up` for each projection, rounded once."""
    return _forward(x, projections)[0]


def _all_downs(projections: Sequence[Adapted]) -> Array:
    return jnp.concatenate([each.down for each in projections], axis=-1)


def _forward(x: Hidden, projections: Sequence[Adapted]) -> tuple[list[Hidden], tuple]:
    all_thin = jax.lax.optimization_barrier(product("tni,ir->tnr", x, _all_downs(projections)))  # or it runs twice
    thins = jnp.split(checkpoint_name(all_thin, COSTLY), len(projections), axis=-1)
    results = [
        product_onto(product("tnr,ro->tno", thin, each.up), x, each.frozen)
        for thin, each in zip(thins, projections, strict=True)
    ]
    return results, (x, projections, thins)


def _backward(saved: tuple, d_results: list[Hidden]) -> tuple[Hidden, list[Adapted]]:
    x, projections, thins = saved
    pairs = list(zip(d_results, projections, strict=True))
    d_thin = jnp.concatenate([product("tno,ro->tnr", dy, each.up) for dy, each in pairs], axis=-1)
    dx = product("tnr,ir->tni", d_thin, _all_downs(projections))
    for dy, each in pairs:
        dx = product("tno,io->tni", dy, each.frozen) + dx  # XLA fuses the sum only if the new product stands first
    d_downs = jnp.split(product("tni,tnr->ir", x, d_thin), len(projections), axis=-1)
    gradients = [
        Adapted(frozen=jnp.zeros_like(each.frozen), down=d_down, up=product("tnr,tno->ro", thin, dy))
        for (dy, each), d_down, thin in zip(pairs, d_downs, thins, strict=True)
    ]
    return dx, gradients


adapted_products.defvjp(_forward, _backward)
