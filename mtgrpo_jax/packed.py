"""Long rows of numbers, such as a branch's ids, that take four or eight bytes each and share their starts."""

import dataclasses
import functools
from array import array
from collections.abc import Sequence
from typing import Any

_COMPARED_AT_ONCE = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A row that never changes. A row that is made from it shares its arrays, and zeros that pad it take no room."""

    typecode: str  # as in the module `array`
    pieces: tuple[tuple[array | None, int], ...] = ()  # so many values from the start of each array, or zeros for None
    length: int = 0

    def __len__(self) -> int:
        return self.length

    def extended(self, values: Sequence[Any] | bytes) -> "Packed":
        piece = array(self.typecode, values)
        return Packed(self.typecode, (*self.pieces, (piece, len(piece))), self.length + len(piece))

    def padded(self, length: int) -> "Packed":
        """Returns this row with zeros added, up to that length."""
        return Packed(self.typecode, (*self.pieces, (None, length - self.length)), length)

    def prefix(self, length: int) -> "Packed":
        pieces, left = [], length
        for values, count in self.pieces:
            if left:
                pieces.append((values, min(count, left)))
                left -= min(count, left)
        return Packed(self.typecode, tuple(pieces), length - left)

    def joined(self) -> array:
        """Returns a new array with all the values, which NumPy can read without a copy."""
        whole = array(self.typecode)
        for values, count in self.pieces:
            whole.frombytes(bytes(count * whole.itemsize) if values is None else memoryview(values)[:count].cast("B"))
        return whole

    def tolist(self) -> list[Any]:
        """All the zeros that pad it are one object there."""
        zero, whole = array(self.typecode, [0])[0], list[Any]()
        for values, count in self.pieces:
            whole += [zero] * count if values is None else values[:count].tolist()
        return whole


class ListField:
    """A field of a dataclass that always reads as a list, and may be given a `Packed` in place of one."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, record: Any, owner: type | None = None) -> list[Any]:
        if record is None:
            return None  # type: ignore[return-value]  # `dataclass` asks for the default in this way
        value = vars(record)[self._name]
        return _recent_list(value) if isinstance(value, Packed) else value

    def __set__(self, record: Any, value: list[Any] | Packed | None) -> None:
        vars(record)[self._name] = [] if value is None else value


# So that a loop over `branch.token_ids[position]` does not unpack the row for each position.
_recent_list = functools.lru_cache(6)(Packed.tolist)


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns how many leading items of two lists are equal. Comparing slices is far faster than a loop over items."""
    length, start = min(len(first), len(second)), 0
    for block in (_COMPARED_AT_ONCE, 16, 1):
        while start + block <= length and first[start : start + block] == second[start : start + block]:
            start += block
    return start
