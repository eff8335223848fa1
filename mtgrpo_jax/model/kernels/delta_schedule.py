"""The tables that tell DeltaNet's kernels which node follows which. They are made once, and serve every layer.

A *segment* is a stretch of chunks in which each continues the one before it, and no later chunk continues any but
the last. All its chunks but the last are full, so a kernel walks through it without reading a table.
"""

from typing import NamedTuple

import jax.numpy as jnp

from mtgrpo_jax.model.array_types import Array, Bool, Int

CHUNK = 64  # nodes
CONVOLVED_ROWS = 32  # nodes for one program of the convolution


class Table(NamedTuple):
    """A chunk has the nodes from `first` to before `stop`. Its parent is the chunk that holds its link."""

    first: Int[Array, " chunks"]
    stop: Int[Array, " chunks"]
    link: Int[Array, " chunks"]  # the node that it continues, or -1
    parent: Int[Array, " chunks"]
    parent_first: Int[Array, " chunks"]  # its own first node, if it has no link
    parent_segment: Int[Array, " chunks"]


class Groups(NamedTuple):
    """Group n has `members[bounds[n]:bounds[n + 1]]`."""

    members: Int[Array, " members"]
    bounds: Int[Array, " groups_and_one"]


class Schedule(NamedTuple):
    ancestors: Int[Array, "lags nodes"]  # each node itself, its parent and so on; out of range above a root
    subtree_end: Int[Array, " nodes"]
    table: Int[Array, "chunks 6"]  # the columns of `Table`
    segments: Int[Array, " segments_and_one"]  # the chunk with which each begins
    counts: Int[Array, " 2"]  # of real nodes, and of real segments
    # Only the backward pass needs these:
    places: Int[Array, " nodes"] | None = None  # as in `Chunks`
    sees: Bool[Array, "chunks size size"] | None = None
    children: Groups | None = None  # of each chunk
    far_readers: Groups | None = None  # see `_far_readers`


def tree_schedule(
    nodes: Int[Array, "chunks size"], links: Array, places: Array, ancestors: Array, subtree_end: Array, sees: Array
) -> Schedule:
    """The first three arguments are those of one tree's `Chunks`."""
    chunk, sizes = jnp.arange(len(nodes)), jnp.sum(nodes < len(places), axis=1)
    first, has_link = nodes[:, 0], links >= 0
    parent = jnp.where(has_link, links // CHUNK, len(nodes))
    follows = parent == chunk - 1
    is_fork = jnp.zeros(len(nodes), bool).at[jnp.where(follows, len(nodes), parent)].set(True, mode="drop")
    begins = (sizes > 0) & (~follows | jnp.roll(is_fork, 1))
    table = Table(
        first=first,
        stop=first + sizes,
        link=jnp.where(has_link, nodes.ravel()[links], -1),
        parent=parent,
        parent_first=jnp.where(has_link, first[parent], first),
        parent_segment=(jnp.cumsum(begins) - 1)[parent],
    )
    return Schedule(
        ancestors=ancestors,
        subtree_end=subtree_end,
        table=jnp.stack(table, axis=1),
        segments=jnp.flatnonzero(begins, size=len(nodes) + 1, fill_value=jnp.sum(sizes > 0)),
        counts=jnp.stack([sizes.sum(), begins.sum()]),
        places=places,
        sees=sees,
        children=_grouped(parent, len(nodes)),
        far_readers=_far_readers(ancestors),
    )


def run_schedule(counts: Int[Array, " runs"], tokens: int) -> Schedule:
    """For a prefill. Each run is a segment, and ends with an empty chunk, whose starting state is the run's result.

    The caller adds the convolution's ancestors, since it knows where the runs' earlier inputs lie.
    """
    runs = len(counts)
    chunk, ends = jnp.arange(tokens // CHUNK + 2 * runs), jnp.cumsum(counts)
    segments = jnp.cumulative_sum(jnp.where(counts > 0, -(-counts // CHUNK) + 1, 0), include_initial=True)
    run = jnp.searchsorted(segments[:-1], chunk, side="right", method="compare_all") - 1
    first = (ends - counts)[run] + (chunk - segments[run]) * CHUNK
    has_link = (chunk > segments[run]) & (chunk < segments[-1])
    table = Table(
        first=first,
        stop=jnp.minimum(first + CHUNK, ends[run]),
        link=jnp.where(has_link, jnp.minimum(first, ends[run]) - 1, -1),
        parent=chunk - 1,
        parent_first=jnp.where(has_link, first - CHUNK, first),
        parent_segment=run,
    )
    return Schedule(
        ancestors=jnp.arange(tokens)[None],
        subtree_end=jnp.full(tokens, tokens),
        table=jnp.stack(table, axis=1),
        segments=segments,
        counts=jnp.stack([ends[-1], runs]),
    )


def _far_readers(ancestors: Int[Array, "lags nodes"]) -> Groups:
    """Returns the places in `ancestors` where node n's ancestor is not `n - lag`, grouped by that ancestor's block.

    Only the first few nodes of a branch have such places.
    """
    lags, nodes = ancestors.shape
    blocks = -(-nodes // CONVOLVED_ROWS)
    is_far = (ancestors < nodes) & (ancestors != jnp.arange(nodes) - jnp.arange(lags)[:, None])
    return _grouped(jnp.where(is_far, ancestors // CONVOLVED_ROWS, blocks).ravel(), blocks)


def _grouped(keys: Array, groups: int) -> Groups:
    """Groups the indices of `keys` by their key. Those whose key is `groups` belong to none."""
    members = jnp.argsort(keys)
    return Groups(members, jnp.searchsorted(keys[members], jnp.arange(groups + 1), method="scan_unrolled"))


def row_order(
    sources: Int[Array, " rows"], targets: Int[Array, " rows"], live: Bool[Array, " rows"]
) -> Int[Array, "rows 4"]:
    """For decoding: each row's source and target, whether it begins a chain, and the next row of its chain or -1.

    Rows that read one state form a chain, which one program goes through. The row that overwrites the state is last.
    """
    rows = len(sources)
    rank = jnp.arange(rows) + rows * (targets == sources)
    together = (sources[:, None] == sources) & live & live[:, None]
    begins = ~jnp.any(together & (rank < rank[:, None]), axis=1)
    next_rank = jnp.min(jnp.where(together & (rank > rank[:, None]), rank, 2 * rows), axis=1)
    return jnp.stack([sources, targets, begins, jnp.where(next_rank < 2 * rows, next_rank % rows, -1)], axis=1)
