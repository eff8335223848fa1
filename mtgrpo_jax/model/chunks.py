"""Cuts a tree into the chunks in which recurrent layers run.

A chunk takes nodes in their depth-first order until it is full, or until the next one is nearer to the root than its
first. So a tree has at most one chunk more for each episode than it would without forks, and usually far fewer.
A tree has room for about twice the chunks that its nodes would fill, and the packer cuts it where it needs more.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from mtgrpo_jax.model.array_types import Array, Int
from mtgrpo_jax.model.kernels.delta_schedule import CHUNK


class Chunks(NamedTuple):
    """Each tree cut into the chunks of `delta_rule`. Out of range stands for none."""

    nodes: Int[Array, "trees chunks size"]
    links: Int[Array, "trees chunks"]  # the place of the node that the chunk continues, or -1
    places: Int[Array, "trees nodes"]  # of each node in `nodes`, flattened
    parents: Int[Array, "trees nodes"]


class ChunkCounter(NamedTuple):
    """Follows a tree as it grows, so that the packer can bound its chunks."""

    total: int = 0
    top: int = 0  # the depth of the last chunk's first node
    room: int = 0  # in that chunk

    def after(self, start: int, end: int) -> "ChunkCounter":
        """With a further branch, whose nodes have the depths from `start` to before `end`."""
        room = self.room if start >= self.top or start == end else 0
        if end - start <= room:
            return self._replace(room=room - (end - start))
        more, last = divmod(end - start - room - 1, CHUNK)
        return ChunkCounter(self.total + more + 1, end - 1 - last, CHUNK - 1 - last)


def empty_chunks(trees: int, nodes: int, chunks: int) -> Chunks:
    shapes_and_fills = ((chunks, CHUNK), nodes), ((chunks,), -1), ((nodes,), chunks * CHUNK), ((nodes,), nodes)
    return Chunks._make(np.full((trees, *shape), fill, np.int32) for shape, fill in shapes_and_fills)


def cut_into_chunks(depths: np.ndarray, chunks: Any) -> None:
    """Fills one tree's empty Chunks, given the depths of its nodes."""
    count, path = len(depths), np.full(depths.max(initial=0) + 2, len(chunks.parents))  # the last stays out of range
    forks = np.flatnonzero(np.diff(depths, prepend=-2) != 1)
    for first, end in itertools.pairwise([*forks.tolist(), count]):
        path[depths[first:end]] = np.arange(first, end)
        chunks.parents[first:end] = path[depths[first:end] - 1]
    first = chunk = 0
    while first < count:
        size = int(np.append(depths[first : first + CHUNK] < depths[first], True).argmax())
        chunks.nodes[chunk, :size] = first + np.arange(size)
        chunks.places[first : first + size] = chunk * CHUNK + np.arange(size)
        chunks.links[chunk] = chunks.places[chunks.parents[first]] if depths[first] else -1
        first, chunk = first + size, chunk + 1
