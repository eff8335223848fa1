"""Weights as Hugging Face and PEFT files, written a part at a time.

With several processes all call these together, since gathering a weight takes them all. Process 0 writes.
"""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files.hf_names import EXPERT_PARAMETERS, Tensors, as_stored, is_passed_through, to_files
from mtgrpo_jax.model.files.load import Reader
from mtgrpo_jax.model.files.rounding import seed_of, stochastic_bfloat16
from mtgrpo_jax.model.files.tensor_files import TensorFiles, plain_name
from mtgrpo_jax.model.kernels.products import jit_with_cublas, product
from mtgrpo_jax.model.quantised import unpack
from mtgrpo_jax.model.spec import KEPT_IN_FLOAT32, ModelSpec, Weights, is_adapter, is_expert, is_stacked, is_value_head

FILE_BYTES = 4 * 2**30


def model_tensors(spec: ModelSpec, weights: Weights) -> Tensors:
    """The policy under its Hugging Face names, in the compute type, with LoRA merged and no value head."""
    return _policy(spec, weights.keys(), weights, lambda name, number: {name: _layer(weights, name, number)})


def merged_tensors(spec: ModelSpec, files: Sequence[Path], adapters: Weights) -> Tensors:
    """The same from the base's files, which are read, quantised as in training and let go a matrix at a time."""
    return _policy(spec, weight_shapes(spec), adapters, Reader(spec, files).layer)


def _policy(spec: ModelSpec, names: Iterable[str], adapters: Weights, base: Callable[[str, int], Weights]) -> Tensors:
    for name in names:
        if is_adapter(name) or is_value_head(name) or name.endswith(".scales"):
            continue
        module, _, part = name.rpartition(".")
        for number in range(len(spec.architecture.layer_numbers(name)) or 1):
            arrays = base(name, number)
            if part == "codes" and f"{module}.scales" not in arrays:
                arrays |= base(f"{module}.scales", number)
            if part in ("codes", "weight") and not (is_expert(name) and keeps_mxfp4(spec)):
                sides = (f"{module}.lora_A", f"{module}.lora_B")
                arrays |= {side: _layer(adapters, side, number) for side in sides if side in adapters}
                parts = {key.rpartition(".")[2]: array for key, array in arrays.items()}
                seed = seed_of(module, number)
                arrays = {f"{module}.weight": _merge(spec, spec.storage(experts=is_expert(name)), parts, seed)}
            for key, array in arrays.items():
                dtype = array.dtype if part == "codes" else spec.compute_type(key)
                yield from _on_host(spec, key, number, array, dtype)


def like_base(spec: ModelSpec, files: Sequence[Path], decoder: Tensors) -> Tensors:
    """A Qwen3.5 decoder's tensors in the form of the base's files, and then the rest of those files, unchanged."""
    stored = TensorFiles(files)
    for name, tensor in decoder:
        if spec.lora_rank and name.endswith(KEPT_IN_FLOAT32):  # frozen, so it keeps the type of the base's file
            tensor = stored.whole(plain_name(name))
        yield from as_stored(stored, name, tensor)
    for name in stored.names:
        if is_passed_through(spec.architecture, name):
            yield name, stored.whole(name)


def keeps_mxfp4(spec: ModelSpec) -> bool:
    """Whether the merged model's experts are the checkpoint's, still packed."""
    return spec.storage(experts=True) == "mxfp4" and "experts" not in spec.lora_targets


def model_config(spec: ModelSpec, hf_config: dict[str, Any]) -> dict[str, Any]:
    """The config.json that goes with `model_tensors`."""
    kept = {key: value for key, value in hf_config.items() if key != "quantization_config" or keeps_mxfp4(spec)}
    if "text_config" in kept:
        kept["text_config"] = model_config(spec, kept["text_config"])
    return kept | {key: spec.dtype.name for key in ("dtype", "torch_dtype") if key == "dtype" or key in kept}


def _layer(weights: Weights, name: str, number: int) -> jax.Array:
    return _index(weights[name], number) if is_stacked(name) else weights[name]


_index = jax.jit(functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False))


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


def _on_host(spec: ModelSpec, name: str, number: int, array: jax.Array, dtype: Any) -> Tensors:
    for part, tensor in to_files(spec.architecture, name, number, spec.layout.fetch(array)):
        yield part, np.ascontiguousarray(tensor, dtype)


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes `model.safetensors`, or several files and their index if there is more than `FILE_BYTES`."""
    files: dict[str, str] = {}
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush(file_name: str) -> None:
        _save(held, folder / file_name)
        files.update(dict.fromkeys(held, file_name))
        held.clear()

    def next_name() -> str:
        return f"model-{len(set(files.values())) + 1:05d}.safetensors"

    for name, tensor in tensors:
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > FILE_BYTES:
            flush(next_name())
        held[name] = tensor
        total += tensor.nbytes
    if not files:
        return flush("model.safetensors")
    flush(next_name())
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def write_adapter(folder: Path, spec: ModelSpec, weights: Weights, *, base_name: str) -> None:
    tensors = {
        part: np.ascontiguousarray(tensor, np.float32)
        for name in filter(is_adapter, weights)
        for number, layer in enumerate(spec.layout.fetch(weights[name]))
        for part, tensor in to_files(spec.architecture, name, number, layer)
    }
    _save(tensors, folder / "adapter_model.safetensors")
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


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    if jax.process_index() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            save_file(tensors, path, metadata={"format": "pt"})
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(f"{path}: {error}") from error
