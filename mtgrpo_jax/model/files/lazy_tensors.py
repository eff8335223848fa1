"""Tensors whose names and shapes are known before their values, so that a file can be written as they arrive."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from mtgrpo_jax.model.files.hf_names import Tensors


@dataclasses.dataclass(frozen=True)
class Block:
    """Arrays that are computed together, such as one layer of a weight, and the tensors that they hold."""

    shapes: dict[str, jax.ShapeDtypeStruct]
    compute: Callable[[], dict[str, Any]]  # may return before the devices are done
    split: Callable[[str, np.ndarray], Tensors]  # gives views of one array, under their names in the files

    @property
    def nbytes(self) -> int:
        return sum(like.size * like.dtype.itemsize for like in self.shapes.values())

    def tensors(self, computed: dict[str, Any]) -> Tensors:
        """Waits for the arrays that `compute` has returned."""
        for key in self.shapes:
            yield from self.split(key, np.asarray(computed[key]))

    @functools.cached_property
    def blanks(self) -> dict[str, np.ndarray]:
        """Stand-ins for the tensors, of the right shapes and types, which take no memory."""
        zeros = {key: np.broadcast_to(np.zeros((), like.dtype), like.shape) for key, like in self.shapes.items()}
        return dict(self.tensors(zeros))


def plain_block(name: str, shape: tuple[int, ...], dtype: Any, read: Callable[[], np.ndarray]) -> Block:
    """A block of one tensor that is on the host."""
    return Block({name: jax.ShapeDtypeStruct(shape, dtype)}, lambda: {name: read()}, lambda *pair: iter([pair]))


@dataclasses.dataclass(frozen=True)
class LazyTensors:
    """Iterating computes the tensors, a block at a time."""

    blocks: list[Block]

    @classmethod
    def of(cls, tensors: Iterable[tuple[str, np.ndarray]]) -> "LazyTensors":
        if isinstance(tensors, cls):
            return tensors
        return cls([plain_block(name, x.shape, x.dtype, functools.partial(np.asarray, x)) for name, x in tensors])

    def __iter__(self) -> Tensors:
        for block in self.blocks:
            yield from block.tensors(block.compute())

    def blanks(self) -> dict[str, np.ndarray]:
        return {name: blank for block in self.blocks for name, blank in block.blanks.items()}

    def flat_map(self, change: Callable[[str, np.ndarray], Tensors]) -> "LazyTensors":
        """Puts any number of tensors in the place of each. `change` also gets the blanks."""

        def split(block: Block, key: str, array: np.ndarray) -> Tensors:
            for name, tensor in block.split(key, array):
                yield from change(name, tensor)

        return LazyTensors([dataclasses.replace(each, split=functools.partial(split, each)) for each in self.blocks])
