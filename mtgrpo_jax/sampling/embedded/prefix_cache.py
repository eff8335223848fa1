"""Which token lives in which slot of the embedded sampler's cache: a trie of everything computed so far."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

_ROOT, _UNUSED = -1, -2  # in place of a slot's parent
_NO_PATH = np.zeros(0, np.int32)


class Run(NamedTuple):
    """Consecutive tokens of one episode that have slots but are not computed yet."""

    path: np.ndarray  # the slots of the episode's tokens, up to the end of the run
    start: int

    @property
    def size(self) -> int:
        return len(self.path) - self.start

    def split(self, size: int) -> tuple["Run", "Run"]:
        return Run(self.path[: self.start + size], self.start), Run(self.path, self.start + size)


class PrefixCache:
    """An episode holds the slots on its path. A slot that nobody holds stays findable until its room is needed.

    Slots are handed out in rising order, so most tokens lie right after their parent, and a stretch of them is matched
    as one array. Only the other edges of the trie are in a dict.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.tokens = np.zeros(size, np.int32)
        self.recomputed_tokens = 0
        self.clear()

    def clear(self) -> None:
        self._parents = np.full(self.size, _UNUSED, np.int32)
        self._jumps: dict[tuple[int, int], int] = {}  # (parent, token) to a slot that does not follow its parent
        self._holders = np.zeros(self.size, np.int32)
        self._free = np.arange(self.size, dtype=np.int32)
        self._paths: dict[Hashable, np.ndarray] = {}
        self._known: dict[Hashable, int] = {}

    @property
    def available(self) -> int:
        return self.size - int(np.count_nonzero(self._holders))

    def holders(self) -> list[Any]:
        return list(self._paths)

    def path(self, key: Hashable) -> np.ndarray:
        return self._paths.get(key, _NO_PATH)

    def note_known(self, key: Hashable, length: int) -> None:
        """Says that an episode's first tokens have been computed before. New slots for them count as recomputed."""
        self._known[key] = length

    def release(self, key: Hashable, keep: int = 0) -> None:
        path = self._paths.pop(key, _NO_PATH)
        self._holders[path[keep:]] -= 1
        if keep:
            self._paths[key] = path[:keep]
        else:
            self._known.pop(key, None)

    def extend(self, key: Hashable, ids: Sequence[int], limit: int) -> Run:
        """Moves an episode's path along `ids`: over all that is cached, then over at most `limit` new slots."""
        path = self.path(key)
        rest = np.array(ids[len(path) :], np.int32)
        while len(rest) and len(found := self._match(int(path[-1]) if len(path) else _ROOT, rest)):
            self._holders[found] += 1
            path, rest = np.concatenate([path, found]), rest[len(found) :]
        slots = self.take(min(limit, len(rest)))
        whole = self._paths[key] = np.concatenate([path, slots])
        if len(slots):
            self.recomputed_tokens += max(0, min(len(whole), self._known.get(key, 0)) - len(path))
            self.fill(slots, np.concatenate([path[-1:] if len(path) else [_ROOT], slots[:-1]]), rest[:limit])
        return Run(whole, len(path))

    def take(self, count: int) -> np.ndarray:
        """Slots for tokens that are not known yet. Each must be filled and added to a path, or given back."""
        if count > len(self._free):
            # Whoever holds a token holds all before it, so no held token loses its prefix here.
            held = self._holders > 0
            self._jumps = {edge: slot for edge, slot in self._jumps.items() if held[slot]}
            self._free = np.flatnonzero(~held).astype(np.int32)
            self._parents[self._free] = _UNUSED
        slots, self._free = self._free[:count], self._free[count:]
        self._holders[slots] = 1
        return slots

    def give_back(self, slots: np.ndarray) -> None:
        self._holders[slots] = 0

    def fill(self, slots: np.ndarray, parents: np.ndarray, ids: np.ndarray) -> None:
        """Puts `ids` into slots that were taken, each below its parent's slot."""
        self._parents[slots], self.tokens[slots] = parents, ids
        jumps = slots != parents + 1
        edges = zip(parents[jumps].tolist(), ids[jumps].tolist(), strict=True)
        self._jumps.update(zip(edges, slots[jumps].tolist(), strict=True))

    def lengthen(self, key: Hashable, path: np.ndarray) -> None:
        """Sets an episode's path to its old one, followed by slots that were taken and filled."""
        self._paths[key] = path

    def _match(self, parent: int, ids: np.ndarray) -> np.ndarray:
        """The slots of as many of `ids` as lie in one stretch below `parent`."""
        first = self._jumps.get((parent, ids.item(0)), parent + 1)
        if first == self.size or self._parents[first] != parent:
            return _NO_PATH
        slots = np.arange(first, stop := min(first + len(ids), self.size), dtype=np.int32)
        same = self.tokens[first:stop] == ids[: len(slots)]
        same[1:] &= self._parents[first + 1 : stop] == slots[:-1]
        return slots if same.all() else slots[: same.argmin()]
