"""On a CPU, two micro-batches of half the budget run at once.

XLA spreads each operation over the cores, and attention's are too small for that: a second core gains them nothing.
Two programs that are started from two threads keep both busy. The second has a gradient of its own, which the memory
plan counts.
"""

import concurrent.futures
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from mtgrpo_jax.learn.trees import MicroBatch
from mtgrpo_jax.model.sharding import Layout

T = TypeVar("T")

_FEWEST_NODES = 512  # a smaller tree waits for the weights to be read, and a pair reads them twice
_PAIRED_TIME = 0.8  # measured: of a pair, against the same nodes in one tree


def room(layout: Layout, budget: int) -> int:
    """The nodes that each of a pair may have, or 0 where there are no pairs."""
    pays = not layout.on_gpu and layout.mesh.size == 1 and _cores() > 1 and budget >= 2 * _FEWEST_NODES
    return budget // 2 if pays else 0


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def rounds(batches: Sequence[MicroBatch], room: int) -> Iterator[range]:
    """Yields the indices of the micro-batches that run together."""
    first = 0
    while first < len(batches):
        candidates = batches[first : first + 2] if room else ()
        count = max(1, sum(_FEWEST_NODES <= _nodes(batch) <= room for batch in candidates))
        yield range(first, first := first + count)


def cost(batches: Sequence[MicroBatch], room: int) -> float:
    """Estimates the time that they take, in nodes that run alone. What one of a pair has beyond the other does."""
    sizes = ([_nodes(batches[n]) for n in numbers] for numbers in rounds(batches, room))
    return sum(sum(each) - 2 * (1 - _PAIRED_TIME) * min(each) * (len(each) - 1) for each in sizes)


def _nodes(batch: MicroBatch) -> int:
    return batch.trees.tokens.size


def in_threads(run: Callable[[int], T], numbers: range) -> list[T]:
    """Calls `run` for both numbers at once. It must wait for its result, or the device would queue the programs."""
    with concurrent.futures.ThreadPoolExecutor(1, "pair") as pool:
        others = pool.map(run, numbers[1:])
        return [run(numbers[0]), *others]
