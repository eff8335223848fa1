"""Refuses a checkpoint that another tool has quantised: before the download, where its small files show that."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.tensor_files import StoredTensor

# ModelOpt, AutoGPTQ and AutoAWQ declare their formats in these.
DECLARING_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_DECLARING_KEYS = ("compression_config", "quantization")  # of config.json, from compressed-tensors and MLX
_PACKED_TENSOR = re.compile(r"\.(qweight|weight_packed|weight_scale\w*|scales|absmax|SCB|W_q)$")
_PLAIN_TYPES = ("BF16", "F16", "F32", "F64")


def check_declarations(hf_config: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    """Refuses a declared quantisation. `files` has the content of each of `DECLARING_FILES` that the model has."""
    in_config = {f"{key} in config.json": hf_config.get(key) for key in _DECLARING_KEYS}
    for place, declared in (in_config | dict(files)).items():
        if declared and isinstance(declared, dict):
            declared = declared.get("quantization") or declared
            # A quant_algo of null means that only the attention cache is quantised, and the weights are plain.
            if method := declared.get("quant_algo", declared.get("quant_method") or "to fewer bits"):
                _refuse(f"{method}, says {place}")


def check_names(names: Iterable[str]) -> None:
    for name in filter(_PACKED_TENSOR.search, names):
        _refuse(f"it holds {name}")


def check_tensors(tensors: Mapping[str, StoredTensor]) -> None:
    for name, tensor in tensors.items():
        if name.endswith((".weight", "_proj")) and tensor.dtype not in _PLAIN_TYPES:
            _refuse(f"{name} is {tensor.dtype}")
    check_names(tensors)


def _refuse(evidence: str) -> NoReturn:
    raise UserError(f"This checkpoint is quantised ({evidence}). Name the model that it was made from.")
