"""How the decoder's weights are named and laid out in Hugging Face and PEFT files, in both directions.

Most are one tensor for each layer, transposed. Experts differ: Qwen3 has three matrices for each, gpt-oss and
Qwen3.5 have all of a layer's in one tensor, and PEFT folds them into the adapter's rank. `layer` counts within a stack.
"""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.files.tensor_files import EMBEDDING, HEAD, LANGUAGE_MODEL, TensorFiles, plain_name
from mtgrpo_jax.model.spec import is_adapter, is_expert, is_stacked

Tensors = Iterator[tuple[str, np.ndarray]]

EXPERT_PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]  # PEFT's target_parameters
_FUSED_ENDINGS = {"weight": "", "bias": "_bias", "codes": "_blocks", "scales": "_scales"}


def hf_names(name: str, layers: int) -> list[str]:
    """The tensors that make up a weight other than the experts': one, or one for each layer."""
    return [_hf_name(name, layer) for layer in range(layers if is_stacked(name) else 1)]


def stored_names(arch: Architecture, name: str) -> list[str]:
    """The plain names of any weight's tensors. A mixture's experts are listed in each form that files may have."""
    layers = arch.layer_numbers(name) or [0]
    if not is_expert(name) or is_adapter(name):
        return [_hf_name(name, layer) for layer in layers]
    experts = () if arch.clamped_swiglu else itertools.product(layers, range(arch.experts))
    separate = [part for layer, expert in experts for part in _qwen_names(name, layer, expert)]
    return separate + [_fused_name(name, layer) for layer in layers]


def is_passed_through(arch: Architecture, name: str) -> bool:
    """Whether training leaves this tensor alone, and an export copies it: the vision tower and the draft model."""
    return arch.recurrent is not None and name.startswith(("model.visual.", "visual.", "mtp.", "model.mtp."))


def _hf_name(name: str, layer: int) -> str:
    if not is_stacked(name):
        return name if name.startswith("lm_head.") else f"model.{name}"
    name = f"model.layers.{layer}.{name.partition('.')[2]}"
    if not is_adapter(name):
        return name
    # PEFT wraps the experts once for each parameter, the first one innermost.
    name = name.replace("experts.gate_up_proj", "experts.base_layer").replace("experts.down_proj", "experts")
    return f"base_model.model.{name}.weight"


def _qwen_names(name: str, layer: int, expert: int) -> list[str]:
    projections = ("gate_proj", "up_proj") if "gate_up_proj" in name else ("down_proj",)
    return [f"model.layers.{layer}.mlp.experts.{expert}.{projection}.weight" for projection in projections]


def _fused_name(name: str, layer: int) -> str:
    module, _, part = _hf_name(name, layer).rpartition(".")
    return module + _FUSED_ENDINGS[part]


def to_files(arch: Architecture, name: str, layer: int, array: np.ndarray) -> Tensors:
    """One layer of a weight, or a whole weight that has no layers, as the files hold it."""
    return named_tensors(arch, name, layer, array.transpose(file_axes(arch, name, array.ndim)))


def file_axes(arch: Architecture, name: str, ndim: int) -> tuple[int, ...]:
    """The order in which the files hold the axes of one layer of a weight."""
    axes = tuple(range(ndim))
    if not is_stacked(name):
        return axes
    if not is_expert(name) or name.endswith(".lora_B"):
        return axes[::-1]
    if arch.clamped_swiglu and not name.endswith((".lora_A", ".codes", ".scales")):
        return axes
    return 0, axes[-1], *axes[1:-1]


def named_tensors(arch: Architecture, name: str, layer: int, array: np.ndarray) -> Tensors:
    """The tensors in one layer of a weight, whose axes are in the order of `file_axes`."""
    for plain, tensor in _plain_tensors(arch, name, (arch.layer_numbers(name) or [0])[layer], array):
        yield (
            re.sub(r"model\.(?=layers|embed|norm)", LANGUAGE_MODEL, plain, count=1) if arch.multimodal else plain,
            tensor,
        )


def as_stored(files: TensorFiles, name: str, tensor: np.ndarray) -> Tensors:
    """A tensor of `to_files` in the form of this Qwen3.5 checkpoint, which depends on the tool that saved it.

    Qwen fuses a layer's experts and transformers splits them, and a text-only model may keep `language_model`.
    """
    plain = plain_name(name)
    if plain in files.names or not is_expert(plain):
        yield files.names_in_files.get(plain, name), tensor
        return
    for expert, matrix in enumerate(tensor):
        names = _qwen_names(plain, int(plain.split(".")[2]), expert)
        yield from zip((files.names_in_files[part] for part in names), np.split(matrix, len(names)), strict=True)


def _plain_tensors(arch: Architecture, name: str, layer: int, array: np.ndarray) -> Tensors:
    if not is_expert(name):
        yield _hf_name(name, layer), array
    elif name.endswith(".lora_A"):
        yield _hf_name(name, layer), array.reshape(-1, array.shape[-1])
    elif name.endswith(".lora_B"):
        yield _hf_name(name, layer), array.reshape(len(array), -1)
    elif arch.clamped_swiglu or arch.recurrent:
        yield _fused_name(name, layer), array
    else:
        for expert, matrix in enumerate(array):
            names = _qwen_names(name, layer, expert)
            yield from zip(names, np.split(matrix, len(names)), strict=True)


def from_files(
    arch: Architecture, files: TensorFiles, name: str, layer: int, shape: tuple[int, ...], index: tuple[slice, ...]
) -> np.ndarray:
    """The reverse, for the shard `index` of an array of `shape`. Experts are split along their first axis only."""
    layer = (arch.layer_numbers(name) or [0])[layer]
    if not is_stacked(name):
        stored = _hf_name(name, layer)
        if stored == EMBEDDING and arch.tied_head and EMBEDDING not in files.names and HEAD in files.names:
            stored = HEAD  # safetensors' save_model keeps a tied table under this name
        return files.read(stored, shape, index)
    if not is_expert(name):
        return files.read(_hf_name(name, layer), shape[::-1], index[::-1]).T
    if name.endswith(".lora_A"):
        experts, inputs, rank = shape
        return files.read(_hf_name(name, layer), (experts * rank, inputs)).reshape(-1, rank, inputs).mT[index]
    if name.endswith(".lora_B"):
        experts, rank, outputs = shape
        return files.read(_hf_name(name, layer), (outputs, rank * experts)).reshape(shape[::-1]).T[index]
    if name.endswith((".codes", ".scales")):
        return np.moveaxis(files.read(_fused_name(name, layer), (shape[0], shape[-1], *shape[1:-1]), index[:1]), 1, -1)
    if arch.clamped_swiglu:
        return files.read(_fused_name(name, layer), shape, index[:1])
    if (fused := _fused_name(name, layer)) in files.names:
        return files.read(fused, (shape[0], shape[2], shape[1]), index[:1]).mT
    matrices = []
    for expert in range(shape[0])[index[0]]:
        names = _qwen_names(name, layer, expert)
        matrices.append(np.concatenate([files.read(part, (shape[2] // len(names), shape[1])) for part in names]))
    return np.stack(matrices).mT
