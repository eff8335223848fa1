"""Weights from safetensors files, read straight into their shards, and new adapters and value heads.

The host holds one layer of one weight at a time, and a matrix is quantised as soon as it reaches its devices.
"""

import dataclasses
import functools
import logging
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files.adapter_files import WEIGHTS, read_adapter, refuse_adapter
from mtgrpo_jax.model.files.hf_names import from_files, is_passed_through, stored_names
from mtgrpo_jax.model.files.rounding import dithered, seed_of
from mtgrpo_jax.model.files.tensor_files import HEAD, TensorFiles
from mtgrpo_jax.model.quantised import pack, unpack
from mtgrpo_jax.model.spec import ModelSpec, Weights, is_adapter, is_projection, is_stacked, is_value_head

logger = logging.getLogger(__name__)


def load_weights(spec: ModelSpec, files: Sequence[Path], *, seed: int) -> Weights:
    """A checkpoint's weights, with adapters and a value head that change nothing yet."""
    reader, shapes, weights = Reader(spec, files), weight_shapes(spec), {}
    for name, like in shapes.items():
        if is_adapter(name) or is_value_head(name):
            weights[name] = _fresh(name, like, seed)
        elif not is_stacked(name):
            weights |= reader.layer(name, 0)
        elif name not in weights:
            weights |= _stacked(shapes, shapes[name].shape[0], functools.partial(reader.layer, name))
    if not spec.lora_rank and spec.dtype == jnp.bfloat16:
        for name in filter(_is_rounded_in_training, shapes):
            weights[name] = dithered(weights[name], seed_of(name), shapes[name].sharding)
    if unread := reader.unread():
        logger.warning(
            "The model's config has no use for %d of its tensors, such as %s. They are left out, also of exports.",
            len(unread), unread[0],
        )  # fmt: skip
    return {name: weights[name] for name in shapes}


def _is_rounded_in_training(name: str) -> bool:
    """Whether the forward pass casts this weight to the compute type. It reads norms and routers' biases in float32."""
    is_table = name in ("embed_tokens.weight", "lm_head.weight")
    return is_table or (is_projection(name) and not name.endswith(("router.bias", "gate.bias")))


def check_adapter(folder: Path, *, rank: int, alpha: float, targets: Sequence[str]) -> None:
    """Refuses a PEFT adapter that would mean something else under the run's settings."""
    if (its := read_adapter(folder)) != (rank, alpha, sorted(targets)):
        raise UserError(
            f"The adapter {folder} needs model.lora_rank={its[0]}, "
            f"model.lora_alpha={its[1]} and model.lora_targets={','.join(its[2])}."
        )


def load_adapter(spec: ModelSpec, folder: Path) -> Weights:
    check_adapter(folder, rank=spec.lora_rank, alpha=spec.lora_alpha, targets=spec.lora_targets)
    reader, shapes = Reader(spec, [folder / WEIGHTS]), weight_shapes(spec)
    if unread := reader.unread():
        raise UserError(f"The adapter {folder} was made for another model: this one has no place for {unread[0]}.")
    held = TensorFiles([folder / WEIGHTS]).names
    for name in filter(is_adapter, shapes):
        if missing := [part for part in stored_names(spec.architecture, name) if part not in held]:
            refuse_adapter(folder, f"lacks {missing[0]}, and each target needs LoRA in every layer of the model")
    return {
        name: _stacked(shapes, shapes[name].shape[0], functools.partial(reader.layer, name))[name]
        for name in filter(is_adapter, shapes)
    }


class Reader:
    """Brings a weight from the files to the devices a layer at a time, in the form that `spec` keeps it in."""

    def __init__(self, spec: ModelSpec, files: Sequence[Path]) -> None:
        self._spec, self._files, self._wanted = spec, TensorFiles(files), weight_shapes(spec)
        # A frozen model that we have not quantised is what the files hold.
        self._stored = weight_shapes(dataclasses.replace(spec, quantise="none", lora_rank=spec.lora_rank or 1))

    def unread(self) -> list[str]:
        """The files' tensors that the model has no place for, except a tied head and rotary frequencies."""
        known = {HEAD, *(part for name in self._stored for part in stored_names(self._spec.architecture, name))}
        rest = (name for name in self._files.names if name not in known and not name.endswith(".inv_freq"))
        return sorted(name for name in rest if not is_passed_through(self._spec.architecture, name))

    def layer(self, name: str, number: int) -> Weights:
        """Codes and scales come together, whichever of them is asked for."""
        module = name.rpartition(".")[0]
        if name not in self._stored and f"{module}.weight" in self._stored:
            packed = _pack(self._spec.quantise, self._read(f"{module}.weight", number, jnp.float32))
            return {f"{module}.{part}": array for part, array in packed.items()}
        if name in self._stored and not name.endswith((".codes", ".scales")):
            return {name: self._read(name, number, self._wanted[name].dtype)}
        packed = {part: self._read(part, number, jnp.uint8) for part in (f"{module}.codes", f"{module}.scales")}
        return packed if name in packed else {name: _unpack("mxfp4", *packed.values(), jnp.float32)}

    def _read(self, name: str, number: int, dtype: Any) -> jax.Array:
        shape, sharding = self._stored[name].shape, self._stored[name].sharding
        if is_stacked(name):
            shape, sharding = shape[1:], NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[1:]))

        def shard(index: Any) -> np.ndarray:
            stored = from_files(self._spec.architecture, self._files, name, number, shape, index)
            return stored.astype(dtype, copy=False)

        return jax.make_array_from_callback(shape, sharding, shard)


_pack = jax.jit(pack, static_argnums=0)
_unpack = jax.jit(unpack, static_argnums=(0, 3))


def _stacked(shapes: dict[str, jax.ShapeDtypeStruct], layers: int, layer: Callable[[int], Weights]) -> Weights:
    stacks: Weights = {}
    for number in range(layers):
        for name, array in layer(number).items():
            like = shapes[name]
            stack = stacks[name] if number else _zeros(like.shape, like.dtype, like.sharding)
            stacks[name] = _set_layer(stack, array, number, like.sharding).block_until_ready()
    return stacks


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _zeros(shape: tuple[int, ...], dtype: Any, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), sharding)


@functools.partial(jax.jit, static_argnames="sharding", donate_argnames="stack")
def _set_layer(stack: jax.Array, layer: jax.Array, number: int, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(jax.lax.dynamic_update_index_in_dim(stack, layer, number, 0), sharding)


def _fresh(name: str, like: jax.ShapeDtypeStruct, seed: int) -> jax.Array:
    values = np.zeros(like.shape, like.dtype)
    if name.endswith(".lora_A"):
        bound = like.shape[-2] ** -0.5  # as in PEFT
        values[...] = np.random.default_rng([seed, zlib.crc32(name.encode())]).uniform(-bound, bound, like.shape)
    return jax.make_array_from_callback(like.shape, like.sharding, values.__getitem__)
