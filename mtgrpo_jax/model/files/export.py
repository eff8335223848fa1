"""Weights as Hugging Face and PEFT files, written a part at a time.

With several processes all call these together, since gathering a weight takes them all. Process 0 writes.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, SingleDeviceSharding

from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files.hf_names import (
    EXPERT_PARAMETERS,
    Tensors,
    as_stored,
    file_axes,
    is_passed_through,
    named_tensors,
    to_files,
)
from mtgrpo_jax.model.files.lazy_tensors import Block, LazyTensors, plain_block
from mtgrpo_jax.model.files.load import Reader
from mtgrpo_jax.model.files.rounding import seed_of, stochastic_bfloat16
from mtgrpo_jax.model.files.tensor_files import DTYPES, TensorFiles, plain_name
from mtgrpo_jax.model.files.tensor_writer import Contents, write_files
from mtgrpo_jax.model.kernels.products import jit_with_cublas, product
from mtgrpo_jax.model.quantised import unpack
from mtgrpo_jax.model.spec import KEPT_IN_FLOAT32, ModelSpec, Weights, is_adapter, is_expert, is_stacked, is_value_head

FILE_BYTES = 4 * 2**30

ReadLayer = Callable[[str, int], Weights]  # one layer of a weight, on the devices


def model_tensors(spec: ModelSpec, weights: Weights) -> LazyTensors:
    """The policy under its Hugging Face names, in the compute type, with LoRA merged and no value head."""

    def read(name: str, number: int) -> Weights:
        dtype = spec.compute_type(name) if spec.trains(name) else weights[name].dtype  # saves a pass over the layer
        return {name: _layer(weights, name, number, dtype)}

    return _policy(spec, weights, weights, read)


def merged_tensors(spec: ModelSpec, files: Sequence[Path], adapters: Weights) -> LazyTensors:
    """The same from the base's files, which are read, quantised as in training and let go a matrix at a time."""
    return _policy(spec, weight_shapes(spec), adapters, Reader(spec, files).layer)


def _policy(spec: ModelSpec, stacks: Mapping[str, Any], adapters: Weights, read: ReadLayer) -> LazyTensors:
    """Returns a block for each layer of each weight. Of `stacks`, only the names and shapes are used."""

    def split(number: int, key: str, array: np.ndarray) -> Tensors:
        return named_tensors(spec.architecture, key, number, array)

    blocks = []
    for name in stacks:
        if is_adapter(name) or is_value_head(name) or name.endswith(".scales"):
            continue
        shapes = _file_shapes(spec, stacks, name)
        for number in range(len(spec.architecture.layer_numbers(name)) or 1):
            compute = functools.partial(_layer_for_files, spec, name, number, adapters, read, shapes)
            blocks.append(Block(shapes=shapes, compute=compute, split=functools.partial(split, number)))
    return LazyTensors(blocks)


def _file_shapes(spec: ModelSpec, stacks: Mapping[str, Any], name: str) -> dict[str, jax.ShapeDtypeStruct]:
    """What the files hold for one layer of this weight. Codes come with their scales, or else unpacked."""
    module, _, part = name.rpartition(".")
    stays_packed = part == "codes" and is_expert(name) and keeps_mxfp4(spec)
    if part == "codes" and not stays_packed:
        name = f"{module}.weight"
        stacks = weight_shapes(dataclasses.replace(spec, quantise="none", lora_rank=0, lora_targets=()))
    shapes = {}
    for key in (name, f"{module}.scales") if stays_packed else (name,):
        shape = stacks[key].shape[1:] if is_stacked(key) else stacks[key].shape
        in_files = [shape[axis] for axis in file_axes(spec.architecture, key, len(shape))]
        shapes[key] = jax.ShapeDtypeStruct(in_files, stacks[key].dtype if stays_packed else spec.compute_type(key))
    return shapes


def _layer_for_files(
    spec: ModelSpec, name: str, number: int, adapters: Weights, read: ReadLayer, shapes: dict[str, jax.ShapeDtypeStruct]
) -> Weights:
    """Merges, casts and transposes one layer of a weight on the devices, and starts it on its way to the host."""
    module, _, part = name.rpartition(".")
    arrays = read(name, number)
    if part == "codes" and f"{module}.scales" not in arrays:
        arrays |= read(f"{module}.scales", number)
    if part in ("codes", "weight") and f"{module}.weight" in shapes:
        sides = (f"{module}.lora_A", f"{module}.lora_B")
        arrays |= {side: _layer(adapters, side, number, jnp.float32) for side in sides if side in adapters}
        parts = {key.rpartition(".")[2]: array for key, array in arrays.items()}
        seed = seed_of(module, number)
        arrays = {f"{module}.weight": _merge(spec, spec.storage(experts=is_expert(name)), parts, seed)}
    return {key: _for_the_host(spec, key, arrays[key], like.dtype) for key, like in shapes.items()}


def like_base(spec: ModelSpec, files: Sequence[Path], decoder: LazyTensors) -> LazyTensors:
    """A Qwen3.5 decoder's tensors in the form of the base's files, and then the rest of those files, unchanged."""
    stored = TensorFiles(files)

    def as_in_base(name: str, tensor: np.ndarray) -> Tensors:
        if spec.lora_rank and name.endswith(KEPT_IN_FLOAT32):  # frozen, so it keeps the type of the base's file
            tensor = stored.whole(plain_name(name))
        return as_stored(stored, name, tensor)

    rest = [
        plain_block(name, tensor.shape, DTYPES[tensor.dtype], functools.partial(stored.whole, name))
        for name, tensor in stored.tensors.items()
        if is_passed_through(spec.architecture, name)
    ]
    return LazyTensors(decoder.flat_map(as_in_base).blocks + rest)


def keeps_mxfp4(spec: ModelSpec) -> bool:
    """Whether the merged model's experts are the checkpoint's, still packed."""
    return spec.storage(experts=True) == "mxfp4" and "experts" not in spec.lora_targets


def model_config(spec: ModelSpec, hf_config: dict[str, Any]) -> dict[str, Any]:
    """The config.json that goes with `model_tensors`."""
    kept = {key: value for key, value in hf_config.items() if key != "quantization_config" or keeps_mxfp4(spec)}
    if "text_config" in kept:
        kept["text_config"] = model_config(spec, kept["text_config"])
    return kept | {key: spec.dtype.name for key in ("dtype", "torch_dtype") if key == "dtype" or key in kept}


def _layer(weights: Weights, name: str, number: int, dtype: Any) -> jax.Array:
    return _index(weights[name], number, dtype) if is_stacked(name) else weights[name]


@functools.partial(jax.jit, static_argnames="dtype")
def _index(stack: jax.Array, number: int, dtype: Any) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, number, keepdims=False).astype(dtype)


def _merge(spec: ModelSpec, storage: str, parts: Weights, seed: np.ndarray) -> jax.Array:
    return parts["weight"] if parts.keys() == {"weight"} else _sum(spec, storage, parts, seed)


@functools.partial(jit_with_cublas, static_argnames=("spec", "storage"))
def _sum(spec: ModelSpec, storage: str, parts: Weights, seed: jax.Array) -> jax.Array:
    weight = parts["weight"] if "weight" in parts else unpack(storage, parts["codes"], parts["scales"], spec.dtype)
    if "lora_A" not in parts:
        return weight
    down, up = (parts[side].astype(np.float32) for side in ("lora_A", "lora_B"))
    update = spec.lora_scale * product("...ir,...ro->...io", down, up)
    merged = weight + update if spec.dtype == np.float32 else stochastic_bfloat16(weight + update, seed)
    return jnp.where(update == 0, weight, merged)  # even adding 0 would change a -0


def _for_the_host(spec: ModelSpec, name: str, array: jax.Array, dtype: Any) -> jax.Array:
    """Returns the array whole, as the files hold it, so that the host need only write its bytes."""
    array = jnp.asarray(array, dtype)  # by itself, since a CPU transposes four times slower if the two are fused
    axes = file_axes(spec.architecture, name, array.ndim)
    if axes != tuple(range(array.ndim)) or not array.is_fully_replicated:
        array = _transposed(array, axes, spec.layout.replicated)
    if not spec.layout.on_gpu:
        return array
    # A GPU copies straight into pinned memory. Ordinary memory would cost the host a further copy, into new pages.
    own = array.addressable_data(0)
    return jax.device_put(own, SingleDeviceSharding(*own.devices(), memory_kind="pinned_host"))


@functools.partial(jax.jit, static_argnames=("axes", "sharding"))
def _transposed(array: jax.Array, axes: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array.transpose(axes), sharding)


def split_into_files(tensors: LazyTensors) -> dict[str, Contents]:
    """Returns each file's name and blanks: `model.safetensors`, or several if there is more than `FILE_BYTES`."""
    files: list[Contents] = [{}]
    size = 0
    for name, blank in tensors.blanks().items():
        if files[-1] and size + blank.nbytes > FILE_BYTES:
            files.append({})
            size = 0
        files[-1][name] = blank
        size += blank.nbytes
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05d}.safetensors": contents for number, contents in enumerate(files, 1)}


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes the model's files, and their index if there are several."""
    lazy = LazyTensors.of(tensors)
    files = split_into_files(lazy)
    write_files({folder / name: contents for name, contents in files.items()}, lazy)
    if len(files) > 1:
        total = sum(blank.nbytes for blank in lazy.blanks().values())
        weight_map = {name: file for file, contents in files.items() for name in contents}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def write_adapter(folder: Path, spec: ModelSpec, weights: Weights, *, base_name: str) -> None:
    tensors = {
        part: np.ascontiguousarray(tensor, np.float32)
        for name in filter(is_adapter, weights)
        for number, layer in enumerate(spec.layout.fetch(weights[name]))
        for part, tensor in to_files(spec.architecture, name, number, layer)
    }
    write_files({folder / "adapter_model.safetensors": tensors}, LazyTensors.of(tensors.items()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": spec.lora_rank,
        "lora_alpha": int(spec.lora_alpha) if float(spec.lora_alpha).is_integer() else spec.lora_alpha,
        "target_modules": [_target_module(spec, name) for name in spec.lora_targets if name != "experts"],
        "lora_dropout": 0.0,
        "bias": "none",
    }
    if "experts" in spec.lora_targets:
        config["target_parameters"] = EXPERT_PARAMETERS
    if spec.architecture.multimodal:  # for CAUSAL_LM, PEFT's auto classes would load a model with other module names
        own_class = f"Qwen3_5{'Moe' if spec.architecture.experts else ''}ForConditionalGeneration"
        config |= {"task_type": None, "auto_mapping": {"base_model_class": own_class, "parent_library": "transformers"}}
    write_json(folder / "adapter_config.json", config)


def _target_module(spec: ModelSpec, target: str) -> str:
    """For some mixtures, PEFT takes a bare `gate_proj` to mean the routed experts."""
    is_shared = spec.architecture.shared_expert and target in ("gate_proj", "up_proj", "down_proj")
    return f"shared_expert.{target}" if is_shared else target


def write_json(path: Path, value: Any) -> None:
    if jax.process_index() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
