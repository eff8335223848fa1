"""Plans, on the host, how the sampler's attention kernel reads the cache: in spans, each for one program.

A span is a range of positions that some consecutive new tokens read together. A prefix that several rows share is one
span for all of them, and a long range is cut into several. So a token's attention comes in parts, which are merged by
their log-sum-exps. Three rows that share 100 tokens, of which the first two share 50 more, give:

    tokens     0-2     0-1       0        1        2
    positions  0-99    100-149   150-...  150-...  100-...
    part       0       1         2        2        1
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mtgrpo_jax.model.array_types import Array, Int
from mtgrpo_jax.model.spec import ModelSpec

NO_WINDOW = 2**30
SHORTEST_SHARED = 32  # tokens; a shorter prefix saves fewer bytes than its part costs
_PROGRAMS = 512  # enough to keep a card's memory busy; no span takes more than one such share of a layer's reads
_SHORTEST_CUT = 128  # a long range is cut at multiples of this
_PARTS_OF_A_ROW = 8  # the room for shared prefixes, on average over the rows


class Span(NamedTuple):
    """A row of `Spans.table`."""

    first: Any  # token
    tokens: Any
    start: Any  # position
    stop: Any
    offset: Any  # position p has the slot `slots[offset + p]`
    part: Any  # how many spans each of these tokens has before this one


class Spans(NamedTuple):
    """Each size of window that the model's layers have gets a plan of its own."""

    slots: Int[Array, " slots"]
    table: Int[Array, "windows room fields"]  # the longest span first, since programs start in this order
    used: Int[Array, " windows"]  # rows of the table
    first_parts: Int[Array, "windows tokens_and_one"]  # a token's parts lie between its entry and the next


class _Branch(NamedTuple):
    """The positions `start` to `stop`, which the paths `first` to `end` have in common."""

    first: int
    end: int
    start: int
    stop: int


def window_sizes(spec: ModelSpec) -> list[int]:
    return sorted(set(spec.architecture.windows or [NO_WINDOW]))


def tile_rows(capability: int, head_dim: int, dtype: Any, variant: int) -> int:
    """As many as fit a program's registers. Only Hopper multiplies queries where they lie, in shared memory."""
    if head_dim > 128:
        return 64 if capability == 90 else 32
    return 128 if variant == 2 and np.dtype(dtype).itemsize == 2 else 64


def tile_tokens(spec: ModelSpec) -> int:
    """The most tokens in a span. Each takes a row of the program's tile for each head that shares its keys."""
    arch = spec.architecture
    rows = tile_rows(spec.capability, arch.head_dim, spec.dtype, spec.variant("cache"))
    return max(1, rows * arch.kv_heads // arch.heads)


def even_shares(spec: ModelSpec) -> int:
    """Into how many spans a layer's reads are cut, if they are long enough. A span has a program for each head."""
    programs = _PROGRAMS if spec.layout.on_gpu else 8  # Triton's interpreter runs them one by one
    return -(-programs * spec.layout.mesh.shape["tensor"] // spec.architecture.kv_heads)


def part_bytes(spec: ModelSpec, tokens: int, *, decoding: bool) -> int:
    """The scratch memory for the parts of a pass of so many tokens, on each device."""
    heads = spec.architecture.heads // spec.layout.mesh.shape["tensor"]
    return _room(spec, tokens, _PARTS_OF_A_ROW if decoding else 1) * heads * (spec.architecture.head_dim + 1) * 4


def _room(spec: ModelSpec, tokens: int, branches_per_token: int) -> int:
    """For parts, and so for spans too. Cutting long ranges adds at most `even_shares` spans."""
    return branches_per_token * tokens + even_shares(spec) * tile_tokens(spec)


def prefix_order(path: np.ndarray) -> bytes:
    """A key that sorts paths with a common prefix next to each other."""
    return path[SHORTEST_SHARED - 1 :: SHORTEST_SHARED].tobytes()  # one slot stands for all before it


def decoding_spans(spec: ModelSpec, paths: Sequence[np.ndarray], lengths: Sequence[int], rows: int) -> Spans:
    """Token n belongs to `paths[n]`, and lies at the position `lengths[n]` or later.

    The paths are those of one trie. Only neighbours share, so they should be in `prefix_order`.
    """
    common = [_common_length(a, b) for a, b in itertools.pairwise(paths)]
    shortest = SHORTEST_SHARED
    while True:
        branches = _branches(paths, common, shortest)
        if sum(branch.end - branch.first for branch in branches) <= _PARTS_OF_A_ROW * rows:
            return _spans(spec, paths, branches, np.ones(len(paths), int), lengths, rows, _PARTS_OF_A_ROW)
        shortest *= 2  # the trie has too many levels, so more of the short ones are left to those below them


def prefill_spans(spec: ModelSpec, paths: Sequence[np.ndarray], counts: Sequence[int], tokens: int) -> Spans:
    """The new tokens are the last `counts[n]` of each path. A run fills its tiles by itself, so none is shared."""
    branches = [_Branch(first=n, end=n + 1, start=0, stop=len(path)) for n, path in enumerate(paths)]
    positions = [len(path) - count for path, count in zip(paths, counts, strict=True)]
    return _spans(spec, paths, branches, np.asarray(counts), positions, tokens, 1)


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    """Two paths of a trie never meet again once they have parted."""
    return bisect.bisect_left(range(min(len(a), len(b))), True, key=lambda place: a.item(place) != b.item(place))


def _branches(paths: Sequence[np.ndarray], common: list[int], shortest: int) -> list[_Branch]:
    """The trie's branches, each before those below it. `common[n]` is the length that path n shares with the next."""
    branches, pending = [], [(0, len(paths), 0)]
    while pending:
        first, end, start = pending.pop()
        if end - first == 1:
            branches.append(_Branch(first=first, end=end, start=start, stop=len(paths[first])))
            continue
        fork = min(common[first : end - 1])
        if fork - start >= shortest:
            branches.append(_Branch(first=first, end=end, start=start, stop=fork))
            start = fork
        edges = [first, *(n + 1 for n in range(first, end - 1) if common[n] == fork), end]
        pending += [(left, right, start) for left, right in itertools.pairwise(edges)]
    return branches


def _spans(
    spec: ModelSpec,
    paths: Sequence[np.ndarray],
    branches: list[_Branch],
    counts: np.ndarray,
    positions: Sequence[int],
    tokens: int,
    branches_per_token: int,
) -> Spans:
    """Each path has `counts` tokens, from `positions` on. The tokens are padded to `tokens`."""
    first_path, end_path, start, stop = np.array(branches).T
    first_tokens = np.concatenate([[0], np.cumsum(counts)])
    whole = Span(
        first=first_tokens[first_path],
        tokens=first_tokens[end_path] - first_tokens[first_path],
        start=start,
        stop=stop,
        offset=np.cumsum(stop - start) - stop,
        part=None,
    )
    earliest = np.array([min(positions[branch.first : branch.end]) for branch in branches])
    windows, room = window_sizes(spec), _room(spec, tokens, branches_per_token)
    table = np.zeros((len(windows), room, len(Span._fields)), np.int32)
    used, first_parts = np.zeros(len(windows), np.int32), np.zeros((len(windows), tokens + 1), np.int32)
    for number, window in enumerate(windows):
        seen = whole._replace(start=np.clip(earliest - window + 1, start, stop))
        spans, parts = _cut(spec, seen, tokens)
        used[number] = len(spans.first)
        table[number, : used[number]] = np.stack(spans, axis=1)[np.argsort(spans.start - spans.stop, kind="stable")]
        first_parts[number, 1:] = np.cumsum(parts)
    slots = np.concatenate([paths[branch.first][branch.start : branch.stop] for branch in branches], dtype=np.int32)
    arrays: dict[str, Any] = {"slots": slots, "table": table, "used": used, "first_parts": first_parts}
    return Spans(**arrays)  # they are NumPy's until a jitted program takes them


def _cut(spec: ModelSpec, whole: Span, tokens: int) -> tuple[Span, np.ndarray]:
    """Cuts each branch into tiles of tokens and pieces of its range. Returns the spans, and each token's parts."""
    tile, lengths = tile_tokens(spec), whole.stop - whole.start
    tiles = -(-whole.tokens // tile)
    longest = _rounded_up(-(-np.sum(tiles * lengths) // even_shares(spec)))
    pieces = -(-lengths // longest)
    piece_length = _rounded_up(-(-lengths // np.maximum(pieces, 1)))  # so that a branch's pieces are alike

    parts, parts_before = np.zeros(tokens, int), np.zeros_like(pieces)
    for number, (first, count) in enumerate(zip(whole.first.tolist(), whole.tokens.tolist(), strict=True)):
        parts_before[number] = parts[first]
        parts[first : first + count] += pieces[number]

    # The tiles of one piece follow each other, so that all but the first find its keys in the card's L2 cache.
    branch = np.repeat(np.arange(len(tiles)), tiles * pieces)
    piece, own_tile = np.divmod(np.arange(len(branch)) - np.searchsorted(branch, branch), tiles[branch])
    start = whole.start[branch] + piece * piece_length[branch]
    spans = Span(
        first=whole.first[branch] + own_tile * tile,
        tokens=np.minimum(tile, whole.tokens[branch] - own_tile * tile),
        start=start,
        stop=np.minimum(start + piece_length[branch], whole.stop[branch]),
        offset=whole.offset[branch],
        part=parts_before[branch] + piece,
    )
    return spans, parts


def _rounded_up(length: Any) -> Any:
    return -(-length // _SHORTEST_CUT) * _SHORTEST_CUT
