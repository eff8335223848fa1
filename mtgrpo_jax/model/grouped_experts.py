"""A mixture's experts as two grouped products, with no loop of unknown length.

Its buffers have a row for every (token, expert) pair, since this device's experts may get them all. The rows of other
devices' pairs come last and are never written, so every way out of the buffers masks them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.array_types import Array, Float, Int
from mtgrpo_jax.model.kernels import grouped_product
from mtgrpo_jax.model.spec import ModelSpec

Parts = dict[tuple[str, str], Array]


def mix(
    spec: ModelSpec,
    activation: Callable[[Array], Array],
    x: Float[Array, "trees nodes channels"],
    gates: Float[Array, "trees nodes active"],
    chosen: Int[Array, "trees nodes active"],
    trained: Parts,
    frozen: Parts,
    layer: Array,
    held: int,
) -> Array:
    """What this device's `held` experts add to each token, in float32. One tree goes at a time, to save memory."""

    def one_tree(tree: tuple[Array, Array, Array]) -> Array:
        x, gates, chosen = tree
        here = (chosen >= 0) & (chosen < held)
        experts = jnp.where(here, chosen, held).ravel()
        order, counts = jnp.argsort(experts), jnp.bincount(experts, length=held + 1)[:held]
        back = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        through = functools.partial(_project, spec, trained, frozen, layer, counts, experts[order])
        pairs = jnp.where(here[..., None], x[:, None].astype(jnp.float32), 0).astype(x.dtype)
        rows = _permuted(pairs.reshape(-1, x.shape[-1]), order, back)
        rows = through("down_proj", activation(through("gate_up_proj", rows)))
        results = jnp.where(here[..., None], _permuted(rows, back, order).reshape(pairs.shape), 0)
        return jnp.sum(results * gates[..., None], axis=1)

    if len(x) == 1:
        return one_tree((x[0], gates[0], chosen[0]))[None]
    return jax.lax.map(jax.checkpoint(one_tree, prevent_cse=False), (x, gates, chosen))


def _project(
    spec: ModelSpec, trained: Parts, frozen: Parts, layer: Array, counts: Array, experts: Array, name: str, x: Array
) -> Array:
    """`experts` has each row's expert. Trained parts are this layer's, and frozen ones are stacked."""
    own = {part: array.astype(spec.dtype) for (each, part), array in trained.items() if each == name}
    stacks = {part: array for (each, part), array in frozen.items() if each == name}
    group_rows = max(1, len(x) // spec.architecture.experts)
    product = grouped_product.Product(spec.capability, spec.storage(experts=True), group_rows)
    times = functools.partial(grouped_product.times_trained, product._replace(storage="none"), counts=counts)
    if spec.reads_stacks:
        y = grouped_product.project(product, x, stacks, layer, counts, spec.lora_rank and spec.lora_scale)
    elif "weight" in own:
        y = times(x, own["weight"])
    else:
        term = times(times(x, own["lora_A"]), own["lora_B"] * spec.lora_scale) if "lora_A" in own else None
        y = grouped_product.times_frozen(product, x, stacks, layer, counts, term)
    if "bias" in own:  # in float32, since its gradient is a sum over many rows
        y += trained[name, "bias"].at[experts].get(mode="fill", fill_value=0).astype(y.dtype)
    elif "bias" in stacks:
        y += stacks["bias"].at[layer, experts].get(mode="fill", fill_value=0)
    return y


@jax.custom_vjp
def _permuted(rows: Array, order: Array, back: Array) -> Array:
    """`back` undoes `order`. Autodiff would scatter the gradient with atomic additions."""
    return rows[order]


_permuted.defvjp(lambda rows, order, back: (rows[order], back), lambda back, d_rows: (d_rows[back], None, None))
