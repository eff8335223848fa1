"""Slices of the tensors in a model's safetensors files."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from mtgrpo_jax.errors import UserError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LANGUAGE_MODEL = "model.language_model."  # in place of "model.", where a vision tower lies beside the decoder
_COMPARED_ROWS = 4096
# By their names in safetensors, in the order in which its files hold them.
DTYPES: dict[str, np.dtype] = {
    "U64": np.dtype(np.uint64),
    "I64": np.dtype(np.int64),
    "F64": np.dtype(np.float64),
    "C64": np.dtype(np.complex64),
    "F32": np.dtype(np.float32),
    "U32": np.dtype(np.uint32),
    "I32": np.dtype(np.int32),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "U16": np.dtype(np.uint16),
    "I16": np.dtype(np.int16),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "BOOL": np.dtype(np.bool_),
}


def plain_name(name: str) -> str:
    """As a checkpoint of the decoder alone names this tensor."""
    return name.replace(LANGUAGE_MODEL, "model.", 1)


class StoredTensor(NamedTuple):
    path: Path
    dtype: str  # as safetensors names it, such as BF16
    shape: tuple[int, ...]
    start: int  # in bytes, as is the size
    size: int
    name: str = ""  # in the file


def stored_tensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    """Lists the tensors by plain name. It reads the headers itself, as the library gives no tensor's offset."""
    tensors = {}
    for path in files:
        _open(path)
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            tensors[plain_name(name)] = StoredTensor(
                path, entry["dtype"], tuple(entry["shape"]), start=8 + length + start, size=end - start, name=name
            )
    return tensors


def has_own_head(tensors: dict[str, StoredTensor]) -> bool:
    """Whether both an output head and an embedding are stored, with different values."""
    if not {EMBEDDING, HEAD} <= tensors.keys():
        return False
    if (shape := tensors[HEAD].shape) != tensors[EMBEDDING].shape:
        return True
    head, embedding = (_open(tensors[name].path).get_slice(tensors[name].name) for name in (HEAD, EMBEDDING))
    blocks = (slice(row, min(row + _COMPARED_ROWS, shape[0])) for row in range(0, shape[0], _COMPARED_ROWS))
    return not all(_equal(head[rows], embedding[rows]) for rows in blocks)


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the values are equal. Bytes are compared first, since that is several times faster."""
    is_copy = first.dtype == second.dtype and first.tobytes() == second.tobytes()
    return is_copy or np.array_equal(first.astype(np.float32), second.astype(np.float32))


class TensorFiles:
    """Reads tensors by name. One file is mapped at a time, as its pages count as memory while it stays open."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._open = functools.lru_cache(maxsize=1)(_open)
        self.tensors = tensors = stored_tensors(files)
        self.names = {name: tensor.path for name, tensor in tensors.items()}  # by plain name
        self.names_in_files = {name: tensor.name for name, tensor in tensors.items()}

    def read(self, name: str, shape: Sequence[int], index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        """Reads a slice of a tensor, and refuses it unless the whole has that `shape`."""
        if name not in self.names:
            raise UserError(f"The checkpoint has no tensor {name}, which the model's config calls for.")
        tensor = self._open(self.names[name]).get_slice(self.names_in_files[name])
        if (found := tuple(tensor.get_shape())) != tuple(shape):
            raise UserError(
                f"The tensor {name} has the shape {found}, but the model's config calls for {tuple(shape)}."
            )
        return tensor[index]

    def whole(self, name: str) -> np.ndarray:
        return self._open(self.names[name]).get_tensor(self.names_in_files[name])


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged, or its download did not finish: {error}") from error
