"""Packs episodes into prefix trees, so that each distinct token is computed once.

A tree is the episodes' trie laid out depth-first. An *edge* is a (node, next id) pair that some episode sampled;
the head runs once for each edge. A *target* is one episode's use of an edge, and has its own loss.

The episodes `a b c d` and `a b e f` share `a b`. A last id predicts nothing, so it needs no node:

    node         0  1  2  3
    token        a  b  c  e
    position     0  1  2  2
    subtree_end  4  4  3  4     `e` does not see `c`, since node 3 is not below subtree_end[2]
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from mtgrpo_jax.model.array_types import Array, Int
from mtgrpo_jax.model.attention import CUDNN_MULTIPLE, Visibility
from mtgrpo_jax.model.chunks import CHUNK, ChunkCounter, Chunks, cut_into_chunks, empty_chunks

TARGETS_PER_NODE = 8  # a target is a few scalars, so there is room for many
ROW_TOKENS_PER_NODE = 4  # bounds the memory that the row route spends on repeating shared tokens
_BLOCK = 128  # nodes in a tile of the attention kernels
_KEPT_NODES = 2**24  # in micro-batches that are kept for further passes, at about 150 bytes each
_FINE_FROM = 16384  # a step has only a few trees of such a budget, so one tree's padding counts


class TokenSequence(Protocol):
    """A Sample or an Episode."""

    @property
    def token_ids(self) -> Any: ...

    @property
    def sampled_positions(self) -> Any: ...


class Trees(NamedTuple):
    """A micro-batch. Indices are local to a tree."""

    tokens: Int[Array, "trees nodes"]
    positions: Int[Array, "trees nodes"]
    visibility: Visibility
    edge_nodes: Int[Array, "trees nodes"]
    edge_ids: Int[Array, "trees nodes"]
    edge_count: Int[Array, " trees"]
    target_edges: Int[Array, "trees targets"]
    target_episodes: Int[Array, "trees targets"]
    chunks: Chunks | None = None  # for recurrent layers


class MicroBatch(NamedTuple):
    trees: Trees
    # Each target's place among all sampled tokens of the packed episodes, in their given order; -1 for padding.
    places: np.ndarray
    nodes: int  # without padding
    chains: bool = False  # whether attention may take each tree as one plain row


class Shape(NamedTuple):
    """A bucket: all that a compiled step depends on."""

    nodes: int
    rows: int = 0
    row_length: int = 0
    chunks: int = 0

    @property
    def targets(self) -> int:
        return self.nodes * TARGETS_PER_NODE


@dataclass(frozen=True)
class _Row:
    ids: np.ndarray
    sampled: np.ndarray  # positions in `ids`
    first_place: int
    shared: int  # leading inputs that it has in common with the row sorted before it

    @property
    def inputs(self) -> np.ndarray:
        return self.ids[:-1]  # the last id predicts nothing, so it needs no node


@dataclass
class _Cut:
    """The rows of one tree. `size` counts each row's last id too, which makes it a bound on the edges as well."""

    rows: list[_Row]
    size: int = 0
    targets: int = 0
    chunks: ChunkCounter = field(default_factory=ChunkCounter)

    @property
    def nodes(self) -> int:
        return self.size - len(self.rows)

    @property
    def is_chain(self) -> bool:
        """Whether its longest row holds all its nodes."""
        return any(len(row.inputs) == self.nodes for row in self.rows)


def pack(
    episodes: Sequence[TokenSequence], *, budget: int, trees: int, rows: bool, chunks: bool = False
) -> list[MicroBatch]:
    """Micro-batches of `trees` trees with up to `budget` nodes each.

    `rows` adds what the row route of attention needs, and `chunks` what recurrent layers need.
    """
    return list(Packing(episodes, budget=budget, trees=trees, rows=rows, chunks=chunks))


class Packing(Sequence[MicroBatch]):
    """The same, but each micro-batch is laid out when it is first asked for: while the one before it runs.

    The first ones are kept. In a very large step, the others are laid out again for each pass.
    `context` devices split each tree.
    """

    def __init__(
        self,
        episodes: Sequence[TokenSequence],
        *,
        budget: int,
        trees: int,
        rows: bool,
        chunks: bool = False,
        context: int = 1,
    ) -> None:
        ordered = _sorted_rows(episodes)
        longest = max((len(row.inputs) for row in ordered), default=1)
        buckets = Buckets(budget, padded_row(longest) if rows else 0, chunks, context)
        self._trees = trees
        self._planned = _plan(ordered, buckets, trees) if ordered else []
        self._chains = _chain_batches(self._planned, buckets)
        self._laid_out: dict[int, MicroBatch] = {}
        self._kept = bisect.bisect(np.cumsum([shape.nodes * trees for shape, _ in self._planned]), _KEPT_NODES)

    def __len__(self) -> int:
        return len(self._planned)

    def __getitem__(self, number: Any) -> Any:
        if number not in self._laid_out:
            shape, cuts = self._planned[number]
            self._laid_out = {n: batch for n, batch in self._laid_out.items() if n < self._kept}
            batch = _micro_batch(cuts + [_Cut([])] * (self._trees - len(cuts)), shape)
            self._laid_out[number] = batch._replace(chains=self._chains[number])
        return self._laid_out[number]


def _plan(ordered: list[_Row], buckets: "Buckets", trees: int) -> list[tuple[Shape, list[_Cut]]]:
    def plan(nodes: int) -> list[tuple[Shape, list[_Cut]]]:
        cuts = sorted(_cut(ordered, buckets.roomiest(nodes)), key=lambda cut: -cut.size)
        batches = [cuts[start : start + trees] for start in range(0, len(cuts), trees)]
        return [(buckets.smallest(batch), batch) for batch in batches]

    # Smaller trees repeat more of the shared prefix, but can spread over more devices and leave less padding.
    return min(map(plan, reversed(buckets.sizes)), key=lambda batches: sum(shape.nodes for shape, _ in batches))


def _chain_batches(planned: list[tuple[Shape, list[_Cut]]], buckets: "Buckets") -> list[bool]:
    """Which micro-batches to mark as chains. They need a program of their own, so most buckets are never marked.

    Beside trees that fork, only those that fill the budget are marked. Where no tree forks, those above half of it are
    marked too, and their programs then take the place of the usual ones.
    """
    chains = [all(cut.is_chain for cut in cuts) for _, cuts in planned]
    fewest_nodes = buckets.sizes[-1] // 2 + 1 if all(chains) else buckets.sizes[-1]
    return [chain and shape.nodes >= fewest_nodes for chain, (shape, _) in zip(chains, planned, strict=True)]


def padded_row(inputs: int) -> int:
    return max(CUDNN_MULTIPLE, 1 << (inputs - 1).bit_length())


class Buckets:
    def __init__(self, budget: int, row_length: int, chunks: bool = False, context: int = 1) -> None:
        self.row_length, self.chunks = row_length, chunks
        part = math.ceil(budget / context)  # the sizes are chosen for one device's part of a tree
        multiple = _BLOCK if part >= 2 * _BLOCK else 16
        if context > 1:
            part = math.ceil(part / multiple) * multiple  # so that an episode as long as the budget still fits
        eighths = range(1, 9) if budget >= _FINE_FROM else (1, 2, 4, 6, 8)
        self.sizes = sorted({max(1, part * n // 8 // multiple) * multiple * context for n in eighths})
        # Of the buckets above the budget, for long episodes.
        self.stride = max(1, part // 2 // multiple) * multiple * context

    def roomiest(self, nodes: int, repeats: int = ROW_TOKENS_PER_NODE) -> Shape:
        """With one repeat it is the tight shape of that size, for trees that share little and seldom fork."""
        rows = max(1, repeats * nodes // self.row_length) if self.row_length else 0
        full = -(-nodes // CHUNK)
        chunks = full + 1 + (full if repeats > 1 else full // 8)
        return Shape(nodes, rows, self.row_length, chunks if self.chunks else 0)

    def smallest(self, cuts: list[_Cut]) -> Shape:
        above = -(-max(cut.size for cut in cuts) // self.stride) * self.stride
        shapes = (self.roomiest(n, repeats) for n in (*self.sizes, above) for repeats in (1, ROW_TOKENS_PER_NODE))
        return next(
            shape for shape in shapes if all(_fits(shape, c.size, c.targets, len(c.rows), c.chunks) for c in cuts)
        )


def _fits(shape: Shape, size: int, targets: int, rows: int, chunks: ChunkCounter) -> bool:
    has_room = (not shape.row_length or rows <= shape.rows) and (not shape.chunks or chunks.total <= shape.chunks)
    return has_room and size <= shape.nodes and targets <= shape.targets


def _sorted_rows(episodes: Sequence[TokenSequence]) -> list[_Row]:
    sampled = [np.array(episode.sampled_positions, np.int32) for episode in episodes]
    places = np.cumsum([0, *map(len, sampled)])
    rows: list[_Row] = []
    inputs = [np.asarray(episode.token_ids[:-1], ">u4").tobytes() for episode in episodes]  # these sort as the ids do
    for n in sorted((n for n in range(len(episodes)) if len(sampled[n])), key=inputs.__getitem__):
        ids = np.asarray(episodes[n].token_ids, np.int32)
        before = rows[-1].inputs if rows else ids[:0]
        common = min(len(before), len(ids) - 1)
        shared = np.append(before[:common] != ids[:common], True).argmax()
        rows.append(_Row(ids, sampled[n], int(places[n]), int(shared)))
    return rows


def _cut(rows: list[_Row], shape: Shape) -> Iterator[_Cut]:
    cut = _Cut([])
    for row in rows:
        size, chunks = cut.size + len(row.ids) - row.shared, cut.chunks.after(row.shared, len(row.inputs))
        if cut.rows and not _fits(shape, size, cut.targets + len(row.sampled), len(cut.rows) + 1, chunks):
            yield cut
            cut = _Cut([])
        cut.size, cut.chunks = (size, chunks) if cut.rows else (len(row.ids), ChunkCounter().after(0, len(row.inputs)))
        cut.targets += len(row.sampled)
        cut.rows.append(row)
    yield cut


def empty_trees(shape: Shape, trees: int) -> Trees:
    """A micro-batch of padding, which sees only itself.

    Its edges and targets point all over the tree, or a GPU's threads would queue to add their zeros to one gradient.
    """

    def full(value: Any, *sizes: int) -> Any:
        return np.full((trees, *sizes), value, np.int32)

    visibility = Visibility(
        subtree_end=full(np.arange(shape.nodes) + 1, shape.nodes),
        row_nodes=full(shape.nodes, max(shape.rows, 1), max(shape.row_length, 1)),
        row_lengths=full(1, max(shape.rows, 1)),  # a kernel may divide by zero on an empty row
        node_places=full(0, shape.nodes),
    )
    return Trees(
        tokens=full(0, shape.nodes),
        positions=full(0, shape.nodes),
        visibility=visibility,
        edge_nodes=full(np.arange(shape.nodes), shape.nodes),
        edge_ids=full(0, shape.nodes),
        edge_count=full(0),
        target_edges=full(np.arange(shape.targets) % shape.nodes, shape.targets),
        target_episodes=full(0, shape.targets),
        chunks=empty_chunks(trees, shape.nodes, shape.chunks) if shape.chunks else None,
    )


def _micro_batch(cuts: list[_Cut], shape: Shape) -> MicroBatch:
    trees = empty_trees(shape, len(cuts))
    places = np.full((len(cuts), shape.targets), -1)
    for tree, cut in enumerate(cuts):
        if cut.rows:
            _lay_out(cut.rows, shape, trees, places, tree)
    return MicroBatch(trees, places, sum(cut.nodes for cut in cuts))


def _lay_out(rows: list[_Row], shape: Shape, trees: Any, places: np.ndarray, tree: int) -> None:
    seen = trees.visibility
    path, nodes, targets, pairs = np.zeros(0, np.int64), 0, 0, []
    for number, row in enumerate(rows):
        depths = np.arange(row.shared if number else 0, len(row.inputs))
        own = nodes + np.arange(len(depths))
        path, nodes = np.concatenate([path[: row.shared], own]), nodes + len(own)
        trees.tokens[tree, own], trees.positions[tree, own] = row.ids[depths], depths
        seen.subtree_end[tree, path] = nodes
        if shape.rows:
            seen.row_nodes[tree, number, : len(path)], seen.row_lengths[tree, number] = path, len(path)
            seen.node_places[tree, own] = number * shape.row_length + depths
        span = slice(targets, targets := targets + len(row.sampled))
        trees.target_episodes[tree, span] = number
        places[tree, span] = row.first_place + np.arange(len(row.sampled))
        pairs.append(path[row.sampled - 1] << 32 | row.ids[row.sampled])
    edges, trees.target_edges[tree, :targets] = np.unique(np.concatenate(pairs), return_inverse=True)
    trees.edge_nodes[tree, : len(edges)], trees.edge_ids[tree, : len(edges)] = edges >> 32, edges & 0xFFFFFFFF
    trees.edge_count[tree] = len(edges)
    if trees.chunks:
        cut_into_chunks(trees.positions[tree, :nodes], Chunks(*(array[tree] for array in trees.chunks)))
