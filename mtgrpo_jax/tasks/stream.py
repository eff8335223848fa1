"""The endless, seeded order in which items are handed out, and the identity of the data behind it."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from mtgrpo_jax.episode import Conversation, Task

T = TypeVar("T")

_FEISTEL_ROUNDS = 6
_SAMPLED_ROWS = 1024


class TaskStream(Generic[T]):
    """`stream[n]` is the n-th item handed out. It depends only on the seed and n, so a resume stores only n."""

    def __init__(self, items: Sequence[T], seed: int, shuffle: bool) -> None:
        if not len(items):
            raise ValueError("A stream needs at least one item.")
        self.items = items
        self._seed = seed
        self._shuffle = shuffle

    def __getitem__(self, n: int) -> T:
        if n < 0:
            raise IndexError("A stream has no end to count back from.")
        epoch, position = divmod(int(n), len(self.items))
        if self._shuffle:
            position = _permuted(position, len(self.items), key=f"{self._seed} {epoch}")
        return self.items[position]


def _permuted(position: int, size: int, key: str) -> int:
    """A Feistel network, applied until it lands below `size`: a permutation that takes no memory.

    Unlike NumPy's, its order cannot change with a library's version between a run and its resume.
    """
    half_bits = max(3, (size.bit_length() + 1) // 2)  # narrower halves mix badly
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for round_ in range(_FEISTEL_ROUNDS):
            noise = hashlib.blake2b(f"{key} {round_} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        position = left << half_bits | right
        if position < size:
            return position


def fingerprint(items: Sequence[Any]) -> str:
    """The length and a hash of evenly spread rows, the first and last among them. The file's path plays no part."""
    count = min(len(items), _SAMPLED_ROWS)
    digest = hashlib.sha256()
    for sample in range(count):
        item = items[sample * (len(items) - 1) // max(count - 1, 1)]
        digest.update(json.dumps(item, default=_content).encode())
    return f"{len(items)}-{digest.hexdigest()[:16]}"


def _content(item: Any) -> Any:
    if isinstance(item, Conversation):
        return item.messages, item.tools
    if isinstance(item, Task):
        return {name: value for name, value in vars(item).items() if name not in ("source", "used_columns")}
    # Not repr, which may hold an address that differs from run to run.
    return vars(item) if dataclasses.is_dataclass(item) else type(item).__name__
