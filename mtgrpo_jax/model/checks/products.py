"""The check of the product kernel, and a trial to time it by."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.model import quantised
from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.checks import comparison
from mtgrpo_jax.model.checks.comparison import random_array
from mtgrpo_jax.model.kernels.products import product
from mtgrpo_jax.model.spec import ModelSpec

if TYPE_CHECKING:
    from mtgrpo_jax.model.checks.product_cases import ProductCase

_TRIAL_ROWS = 256
_TRIAL_BYTES = 2**28  # of matrices, so that they do not stay in the card's L2 cache


def product_error(spec: ModelSpec, case: "ProductCase") -> float:
    """A dense layer, or four experts with groups of uneven sizes."""
    from mtgrpo_jax.model.kernels import grouped_product

    form, kind, rank, (inputs, outputs), out = case
    counts, layer = np.array([256] if kind == "dense" else [150, 0, 97, 9], np.int32), jnp.int32(1)
    parts, matrices = _stack(spec, form.storage, len(counts), inputs, outputs)
    adapter = {
        "lora_A": random_array(spec, 2, len(counts), inputs, rank) / 16,
        "lora_B": random_array(spec, 2, len(counts), rank, outputs),
    }
    x, term = random_array(spec, 256, inputs), random_array(spec, 256, outputs)

    def plain(x: Array, matrices: Array) -> Array:
        return product("ri,gio->rgo", x, matrices)[np.arange(len(x)), np.repeat(np.arange(len(counts)), counts)]

    if kind in ("dense", "experts"):
        stacks, groups = parts | (adapter if rank else {}), None if kind == "dense" else jnp.asarray(counts)
        update = np.einsum("gir,gro->gio", *(side[1].astype(np.float32) for side in adapter.values()))
        return comparison.relative_error(
            spec,
            lambda x: grouped_product.project(form, x, stacks, layer, groups, 2, out),
            lambda x: plain(x, matrices + 2 * update),
            (x,),
            gradients=False,
        )
    gradients = kind.endswith("backward")
    if kind.startswith("trained"):
        return comparison.relative_error(
            spec, lambda *inputs: grouped_product.times_trained(form, *inputs, counts), plain, (x, matrices), gradients
        )
    return comparison.relative_error(
        spec,
        lambda x, term: grouped_product.times_frozen(form, x, parts, layer, counts, term),
        lambda x, term: plain(x, matrices) + (0 if term is None else term),
        (x, term if rank else None),
        gradients,
    )


def _stack(spec: ModelSpec, storage: str, groups: int, inputs: int, outputs: int) -> tuple[dict[str, Any], Array]:
    """The parts of two layers' matrices, and the second layer's matrices in float32."""
    matrices = random_array(spec, 2, groups, inputs, outputs)
    if storage == "none":
        return {"weight": matrices}, matrices[1].astype(np.float32)
    parts = quantised.pack("int8" if storage == "int8" else "nf4", matrices)
    if storage == "mxfp4":  # any bytes are codes
        codes = parts["codes"].reshape(2, groups, -1, 16, outputs)
        parts = {"codes": codes, "scales": 125 + codes[..., 0, :] % 4}
    return parts, quantised.unpack(storage, parts["codes"][1], parts["scales"][1], jnp.float32)


def _trial(spec: ModelSpec) -> tuple[Callable, tuple]:
    """Attention's output projection in a decoding step, for several layers. Its tile depends most on the variant."""
    from mtgrpo_jax.model.kernels import grouped_product

    arch = spec.architecture
    inputs = arch.heads * arch.head_dim
    layers = min(64, -(-_TRIAL_BYTES // (inputs * arch.hidden * spec.dtype.itemsize)))
    form = grouped_product.Product(spec.capability, "none", _TRIAL_ROWS, variant=spec.variant("product"))

    def project(x: Array, matrices: Array) -> Array:
        def one_layer(layer: Array) -> Array:
            return grouped_product.project(form, x, {"weight": matrices}, layer, None, 0)

        return jax.lax.map(one_layer, jnp.arange(layers))

    keys = jax.random.split(jax.random.key(0))
    x = jax.random.normal(keys[0], (_TRIAL_ROWS, inputs), spec.dtype)
    matrices = jax.random.normal(keys[1], (layers, inputs, arch.hidden), spec.dtype)
    return project, jax.device_put((x, matrices), spec.layout.replicated)


TRIALS: dict[str, Callable[[ModelSpec], tuple[Callable, tuple]]] = {"product": _trial}
