"""A projection: a matrix, plain or packed, with its bias and its LoRA adapter."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from mtgrpo_jax.model.kernels.products import product
from mtgrpo_jax.model.quantised import packed_shapes, unpack
from mtgrpo_jax.model.shapes import Array, Float
from mtgrpo_jax.model.sharding import Axes
from mtgrpo_jax.model.spec import COSTLY, ModelSpec

Hidden = Float[Array, "trees nodes channels"]

_MERGED_FROM = 512  # tokens; with fewer, adding an adapter to its matrix costs more than adding its result to theirs


class Dropout(NamedTuple):
    rate: float
    key: Array

    def fold(self, number: Array | int) -> "Dropout":
        return Dropout(self.rate, jax.random.fold_in(self.key, number))

    def __call__(self, x: Hidden) -> Hidden:
        return jnp.where(jax.random.bernoulli(self.key, self.rate, x.shape), 0, x / (1 - self.rate))


def parameter(
    spec: ModelSpec, shape: tuple[int, ...], axes: Axes, *, stacked: bool = True, dtype: Any = None
) -> nnx.Param:
    if stacked:
        shape, axes = (spec.architecture.layers, *shape), (None, *axes)
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype or spec.dtype, sharding=spec.layout.sharding(shape, axes)))


class Projection(nnx.Module):
    """Matrices are [in, out], the transpose of the checkpoint's: decoding on a CPU is twice as fast that way.

    `name` is what `model.lora_targets` calls it. Experts have one more axis in front.
    """

    def __init__(self, spec: ModelSpec, name: str, shape: tuple[int, ...], axes: Axes, *, bias: bool) -> None:
        self.spec, self.name, self.axes, self.storage = spec, name, axes, spec.storage(experts=name == "experts")
        (*experts, inputs, outputs), (*front, inward, outward) = shape, axes
        parts: dict[str, tuple[tuple[int, ...], Any]] = {"weight": (shape, None)}
        if self.storage != "none":
            parts = packed_shapes(self.storage, shape)
        if bias:
            parts["bias"] = (*experts, outputs), None
        if name in spec.lora_targets:
            parts["lora_A"] = (*experts, inputs, spec.lora_rank), None
            parts["lora_B"] = (*experts, spec.lora_rank, outputs), None
        ends = {"codes": (inward, None, outward), "bias": (outward,), "lora_A": (inward,), "lora_B": (None, outward)}
        self.parts = tuple((part, (*front, *ends.get(part, (inward, outward)))) for part in parts)
        for part, part_axes in self.parts:
            setattr(self, part, parameter(spec, parts[part][0], part_axes, dtype=parts[part][1]))


def project(
    spec: ModelSpec, storage: str, parts: Mapping[str, Array], x: Hidden, dropout: Dropout | None = None
) -> Hidden:
    """`parts` are one matrix's. A packed one is unpacked here, in each pass, and never kept."""
    weight = parts["weight"] if storage == "none" else unpack(storage, parts["codes"], parts["scales"], spec.dtype)
    adapter = (parts["lora_A"], parts["lora_B"] * spec.lora_scale) if "lora_A" in parts else None
    merges = adapter and not dropout and x.dtype == jnp.float32 and x.shape[1] >= _MERGED_FROM
    if adapter and merges:
        y = _merged(x, weight, *adapter)
    else:
        y = (_plain if spec.lora_rank or spec.layout.on_gpu else _trained_on_cpu)(x, weight)
    if "bias" in parts:
        y += parts["bias"]
    if adapter and not merges:
        y += _low_rank(dropout(x) if dropout else x, *adapter)
    return y


def in_compute_type(spec: ModelSpec, part: str, array: Array) -> Array:
    return array if part in ("codes", "scales") else array.astype(spec.dtype)


class Linear(Projection):
    def __call__(self, x: Hidden, dropout: Dropout | None) -> Hidden:
        spec, outward = self.spec, self.axes[1]
        # Devices exchange the narrow form: cast, but still packed.
        parts = {
            part: spec.layout.for_use(in_compute_type(spec, part, getattr(self, part)[...]), *axes)
            for part, axes in self.parts
        }
        y = project(spec, self.storage, parts, x, dropout.fold(zlib.crc32(self.name.encode())) if dropout else None)
        return checkpoint_name(spec.layout.constrain(y, "trees", None, None if outward == "embed" else outward), COSTLY)


def _plain(x: Hidden, weight: Array) -> Hidden:
    return product("tni,io->tno", x, weight)


def _trained_backward(saved: tuple[Hidden, Array], dy: Hidden) -> tuple[Hidden, Array]:
    """A CPU has to transpose one operand of a weight's gradient. Autodiff picks `dy`; this picks the narrower."""
    x, weight = saved
    narrow, wide = (x, dy) if x.shape[-1] <= dy.shape[-1] else (dy, x)
    d_weight = product("itn,tno->io", jax.lax.optimization_barrier(narrow.transpose(2, 0, 1)), wide)
    return product("tno,io->tni", dy, weight), d_weight if narrow is x else jax.lax.optimization_barrier(d_weight).T


_trained_on_cpu = jax.custom_vjp(_plain)
_trained_on_cpu.defvjp(lambda *inputs: (_plain(*inputs), inputs), _trained_backward)


@jax.custom_vjp
def _low_rank(x: Hidden, down: Array, up: Array) -> Hidden:
    return product("tnr,ro->tno", product("tni,ir->tnr", x, down), up)


@jax.custom_vjp
def _merged(x: Hidden, frozen: Array, down: Array, up: Array) -> Hidden:
    """For float32 only: in bfloat16 the sum would round a small adapter away."""
    return product("tni,io->tno", x, frozen + product("ir,ro->io", down, up))


def _adapter_gradients(x: Hidden, down: Array, up: Array, dy: Hidden) -> tuple[Hidden, Array, Array]:
    """Autodiff would transpose the wide operands, which on a CPU costs more than the products. This turns the thin."""
    thin, d_thin = product("tni,ir->tnr", x, down), product("tno,ro->tnr", dy, up)
    turned, d_turned = jax.lax.optimization_barrier((thin.transpose(2, 0, 1), d_thin.transpose(2, 0, 1)))
    d_down = jax.lax.optimization_barrier(product("rtn,tni->ri", d_turned, x)).T
    return d_thin, d_down, product("rtn,tno->ro", turned, dy)


def _low_rank_backward(saved: tuple[Hidden, Array, Array], dy: Hidden) -> tuple[Array, ...]:
    d_thin, *d_adapter = _adapter_gradients(*saved, dy)
    return product("tnr,ir->tni", d_thin, saved[1]), *d_adapter


def _merged_backward(saved: tuple[Hidden, Array, Array, Array], dy: Hidden) -> tuple[Array | None, ...]:
    x, frozen, down, up = saved
    dx = product("tno,io->tni", dy, frozen + product("ir,ro->io", down, up))
    return dx, None, *_adapter_gradients(x, down, up, dy)[1:]


_low_rank.defvjp(lambda *inputs: (_low_rank(*inputs), inputs), _low_rank_backward)
_merged.defvjp(lambda *inputs: (_merged(*inputs), inputs), _merged_backward)
