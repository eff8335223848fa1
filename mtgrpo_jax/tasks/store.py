"""Checked rows, kept on disk with eight bytes of memory for each."""

import abc
import gc
import marshal
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

from mtgrpo_jax.errors import UserError

T = TypeVar("T")


class ReadOnDemand(Sequence[T]):
    """A sequence that makes each item when it is asked for, and is indexed and sliced as a list is."""

    @abc.abstractmethod
    def _at(self, position: int) -> T: ...

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        position = range(len(self))[index]
        return list(map(self._at, position)) if isinstance(position, range) else self._at(position)


class Without(ReadOnDemand[T]):
    """A view of `items` that lacks those at some positions."""

    def __init__(self, items: Sequence[T], positions: Iterable[int]) -> None:
        dropped = set(positions)
        self._items, self._kept = items, array("q", (at for at in range(len(items)) if at not in dropped))

    def __len__(self) -> int:
        return len(self._kept)

    def _at(self, position: int) -> T:
        return self._items[self._kept[position]]


class Store(ReadOnDemand[T]):
    """Copies marshalled tuples to a nameless temporary file, and gives each back as `build(*fields)` to any thread.

    The copy makes a shuffled read one system call in every format, and shields a run from edits to its source.
    """

    def __init__(self, records: Iterable[bytes], build: Callable[..., T]) -> None:
        self._build = build
        self._offsets = array("q", [0])
        # /tmp is often held in memory.
        self._folder = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp")
        self._file = self._on_disk(tempfile.TemporaryFile, dir=self._folder, buffering=1 << 20)
        weakref.finalize(self, self._file.raw.close)  # closing the buffer would try again to write to a full disk
        gc_was_enabled = gc.isenabled()
        gc.disable()  # rows hold no cycles, and searching for them takes a third of the time on nested Parquet
        try:
            for record in records:
                self._offsets.append(self._offsets[-1] + self._on_disk(self._file.write, record))
        finally:
            if gc_was_enabled:
                gc.enable()
        self._on_disk(self._file.flush)

    def _on_disk(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return operation(*args, **kwargs)
        except OSError as error:
            raise UserError(
                f"Cannot keep a copy of the rows in {self._folder}: {error.strerror}. Set TMPDIR to a folder with room."
            ) from None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def _at(self, position: int) -> T:
        start, end = self._offsets[position], self._offsets[position + 1]
        return self._build(*marshal.loads(os.pread(self._file.fileno(), end - start, start)))
