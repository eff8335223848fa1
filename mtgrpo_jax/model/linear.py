"""A projection: a matrix, plain or packed, with its bias and its LoRA adapter. An MLP is three of them."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

from mtgrpo_jax.model.array_types import Array, Hidden
from mtgrpo_jax.model.kernels import COSTLY, cpu_gradients
from mtgrpo_jax.model.kernels.adapted_products import Adapted, adapted_products
from mtgrpo_jax.model.kernels.products import product, product_onto
from mtgrpo_jax.model.quantised import packed_shapes, unpack
from mtgrpo_jax.model.sharding import Axes
from mtgrpo_jax.model.spec import ModelSpec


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
    spec: ModelSpec,
    storage: str,
    parts: Mapping[str, Array],
    x: Hidden,
    dropout: Dropout | None = None,
    input_shards: int = 1,
) -> Hidden:
    """Applies one matrix with its adapter and bias. A packed matrix is unpacked here, in each pass, and never kept.

    `input_shards` is the number of devices that split the input channels.
    """
    weight = _matrix(spec, storage, parts)
    if "lora_A" in parts:
        adapted = functools.partial(_adapted, spec, parts["lora_B"] * spec.lora_scale)
        operands = x, dropout(x) if dropout else None, weight, parts["lora_A"]
        y = adapted(*operands) if input_shards == 1 else _summed_over_shards(adapted, input_shards, *operands)
    elif spec.lora_rank or spec.layout.on_gpu:
        y = _plain(x, weight)
    else:
        y = cpu_gradients.trained_product(x, weight)
    return y + parts["bias"] if "bias" in parts else y


def _matrix(spec: ModelSpec, storage: str, parts: Mapping[str, Array]) -> Array:
    return parts["weight"] if storage == "none" else unpack(storage, parts["codes"], parts["scales"], spec.dtype)


def _adapted(spec: ModelSpec, up: Array, x: Hidden, dropped: Hidden | None, frozen: Array, down: Array) -> Hidden:
    """`x @ frozen + x @ down @ up`, rounded once. With dropout the adapter reads `dropped` in place of `x`."""
    on_cpu = not spec.layout.on_gpu
    if on_cpu and dropped is None and x.dtype == jnp.float32 and x.shape[1] >= cpu_gradients.MERGED_FROM:
        return cpu_gradients.merged(x, frozen, down, up)
    read = x if dropped is None else dropped
    term = cpu_gradients.low_rank(read, down, up) if on_cpu else _plain(_plain(read, down), up)
    return product_onto(term, x, frozen)


def _summed_over_shards(
    adapted: Callable[..., Hidden], shards: int, x: Hidden, dropped: Hidden | None, frozen: Array, down: Array
) -> Hidden:
    """Each device adds its share of the adapter's term to its share of the product, before the devices sum them.

    Left to itself, the compiler would round and sum the products first, and add the term afterwards.
    """
    inputs = jax.tree.map(lambda array: array.reshape(*array.shape[:2], shards, -1), (x, dropped))
    matrices = (matrix.reshape(shards, -1, matrix.shape[-1]) for matrix in (frozen, down))
    shares = jax.vmap(adapted, in_axes=(2, 2, 0, 0))(*inputs, *matrices)
    return jax.lax.reduce_sum(shares, [0])  # jnp.sum would send float32 between the devices


def in_compute_type(spec: ModelSpec, name: str, array: Array) -> Array:
    """`name` is a weight's, or only its last part. A packed matrix stays packed."""
    return array if name.endswith(("codes", "scales")) else array.astype(spec.compute_type(name))


class Linear(Projection):
    def __call__(self, x: Hidden, dropout: Dropout | None, layer: Any = 0) -> Hidden:
        return project_together([self], x, dropout, layer)[0]

    def parts_for_use(self) -> dict[str, Array]:
        """Devices exchange the narrow form: cast, but still packed."""
        return {
            part: self.spec.layout.for_use(in_compute_type(self.spec, part, getattr(self, part)[...]), *axes)
            for part, axes in self.parts
        }


def project_together(linears: Sequence[Linear], x: Hidden, dropout: Dropout | None, layer: Any = 0) -> list[Hidden]:
    """Applies each of these projections to the same input. `layer` counts only where the parts are still stacked."""
    spec = linears[0].spec
    input_shards = spec.layout.shards_in_use(x.shape[-1], linears[0].axes[0])
    all_adapted = all(linear.name in spec.lora_targets for linear in linears)
    if spec.reads_stacks:
        ys = [project_from_stack(spec, each.storage, each.parts_for_use(), each.axes, x, layer) for each in linears]
    elif spec.layout.on_gpu and all_adapted and not dropout and input_shards == 1:
        ys = _adapted_together(spec, linears, x)
    else:
        dropouts = [dropout.fold(zlib.crc32(each.name.encode())) if dropout else None for each in linears]
        ys = [
            project(spec, each.storage, each.parts_for_use(), x, own_dropout, input_shards)
            for each, own_dropout in zip(linears, dropouts, strict=True)
        ]
    return [_placed_and_kept(spec, linear.axes[1], y) for linear, y in zip(linears, ys, strict=True)]


def _adapted_together(spec: ModelSpec, linears: Sequence[Linear], x: Hidden) -> list[Hidden]:
    all_parts = [linear.parts_for_use() for linear in linears]
    projections = [
        Adapted(frozen=_matrix(spec, linear.storage, parts), down=parts["lora_A"], up=parts["lora_B"] * spec.lora_scale)
        for linear, parts in zip(linears, all_parts, strict=True)
    ]
    ys = adapted_products(x, projections)
    return [y + parts["bias"] if "bias" in parts else y for y, parts in zip(ys, all_parts, strict=True)]


def _placed_and_kept(spec: ModelSpec, outward: str | None, y: Hidden) -> Hidden:
    y = spec.layout.constrain(y, "trees", None, None if outward == "embed" else outward)
    if spec.layout.on_gpu and spec.layout.gather_weights and not spec.recompute:
        y = jax.lax.optimization_barrier(y)  # or XLA runs the product again, straight into the stack that is kept
    return checkpoint_name(y, COSTLY)


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec, width: int = 0) -> None:
        arch = spec.architecture
        wide = (arch.hidden, width or arch.intermediate)
        self.gate_proj = Linear(spec, "gate_proj", wide, ("embed", "mlp"), bias=arch.mlp_bias)
        self.up_proj = Linear(spec, "up_proj", wide, ("embed", "mlp"), bias=arch.mlp_bias)
        self.down_proj = Linear(spec, "down_proj", wide[::-1], ("mlp", "embed"), bias=arch.mlp_bias)

    def __call__(self, x: Hidden, dropout: Dropout | None, layer: Any = 0) -> Hidden:
        gate, up = project_together([self.gate_proj, self.up_proj], x, dropout, layer)
        return self.down_proj(jax.nn.silu(gate) * up, dropout, layer)


def _plain(x: Hidden, weight: Array) -> Hidden:
    return product("tni,io->tno", x, weight)


def project_from_stack(
    spec: ModelSpec, storage: str, parts: Mapping[str, Array], axes: Axes, x: Hidden, layer: Array, out: Any = None
) -> Hidden:
    """For the sampler: `parts` hold all layers, and a kernel reads this one's where they lie.

    Each device multiplies its own shard of the matrix. `axes` are the matrix's.
    """
    from mtgrpo_jax.model.kernels import grouped_product

    matrix = parts["weight" if storage == "none" else "scales"]
    _, inward, outward = spec.layout.sharding(matrix.shape, (None, *axes)).spec
    ends = {"codes": (inward, None, outward), "lora_A": (inward, None), "lora_B": (None, outward)}
    stacks = {part: array for part, array in parts.items() if part != "bias"}
    split = any(spec.layout.mesh.shape[axis] > 1 for axis in jax.tree.leaves(inward))

    def local(x: Array, stacks: dict[str, Array], layer: Array) -> Array:
        kind = grouped_product.Product(spec.capability, storage, len(x), variant=spec.variant("product"))
        scale = spec.lora_rank and spec.lora_scale
        y = grouped_product.project(kind, x, stacks, layer, None, scale, jnp.float32 if split else out)
        return jax.lax.psum(y, inward).astype(out or x.dtype) if split else y

    specs = P(None, inward), {part: P(None, *ends.get(part, (inward, outward))) for part in stacks}, P()
    sharded = jax.shard_map(local, mesh=spec.layout.mesh, in_specs=specs, out_specs=P(None, outward), check_vma=False)
    y = sharded(x.reshape(-1, x.shape[-1]), stacks, layer).reshape(*x.shape[:2], -1)
    return y + parts["bias"][layer] if "bias" in parts else y
