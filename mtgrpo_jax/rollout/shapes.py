"""Which shapes of a sampler's program are worth compiling.

The shapes that it meets depend on when tool results arrive, so a rare one can first come hours into a run.
"""

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import jax

T = TypeVar("T")

_RARE = 1 / 50  # of all passes so far


class Shapes(Generic[T]):
    def __init__(self) -> None:
        self._wanted: collections.Counter[Hashable] = collections.Counter()
        self._compiled: set[Hashable] = set()

    def choose(self, best: T, padded: Callable[[], Iterable[T]], *, divisible: bool) -> T | None:
        """A program's argument: `best`, unless its shape is new and rare and one of `padded` is compiled already.

        Where none is, None asks a `divisible` pass to come again in halves.
        """
        shape = _shape(best)
        self._wanted[shape] += 1
        if shape not in self._compiled and self._wanted[shape] < _RARE * self._wanted.total():
            other = next((each for each in padded() if _shape(each) in self._compiled), None)
            if other is not None or divisible:
                return other
        self._compiled.add(shape)
        return best


def _shape(argument: object) -> Hashable:
    return tuple(leaf.shape for leaf in jax.tree.leaves(argument))
