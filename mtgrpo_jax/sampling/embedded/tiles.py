"""Which of the new tokens in a CPU's pass read the cache together, as a tile, and which slots they read.

Two episodes share a prompt in slots 0 and 1. One adds token a in slot 2, and the other b and c in slots 3 and 4.
A tile of all three reads five slots, where each token alone would read 3 + 3 + 4. With a in the lowest bit:

    read_slots  0    1    2    3    4
    seen_by     111  111  001  110  100
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mtgrpo_jax.model.array_types import Array, Int, UInt32
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache, Run

TILE = 32  # the usual width of a tile, and the bits in a word of `seen_by`
_FEWEST_BLOCKS = 64  # of room for reads; beyond that it grows fourfold, since each size is compiled
_MOST_NARROW = 128  # tokens in a pass
_SHORT_READ = 2  # blocks; up to there another width gains less than compiling it costs

Tile = list[tuple[int, Run]]  # parts of runs, each with its first place in the tile, and each within one word


class NewTokens(NamedTuple):
    """Tokens of any episodes, prefilled or decoded alike. A tile reads each slot that its tokens see, once."""

    tokens: Int[Array, " new"]
    positions: Int[Array, " new"]
    slots: Int[Array, " new"]  # out of range for padding
    read_slots: Int[Array, "blocks tiles block"]
    seen_by: UInt32[Array, "blocks tiles words block"]  # bit i: the tile's token i sees this slot
    blocks: Int[Array, ""]  # that are in use


def new_tokens(runs: list[Run], size: int, index: PrefixCache, block: int, *, any_width: bool = True) -> NewTokens:
    """`runs`, padded to `size` tokens. Without `any_width` the tiles have the width that is usual for that size."""
    width, tiles, reads = _tiling(runs, size, index.size, block, any_width=any_width)
    fewest = _FEWEST_BLOCKS
    if width <= 2:  # all of these many tiles gather a block at once, and each has its own room
        block, fewest = min(block, 8 * block * width // size), _FEWEST_BLOCKS // 4
    blocks = -(-max(map(len, reads)) // block)
    room = min(-(-index.size // block), max(fewest, 4 ** math.ceil(math.log(blocks, 4))))
    tokens, positions, slots = (np.full((size // width, width), fill, np.int32) for fill in (0, 0, index.size))
    read_slots = np.zeros((size // width, room * block), np.int32)
    seen_by = np.zeros((size // width, -(-width // TILE), room * block), np.uint32)
    column = np.empty(index.size, np.int32)
    for number, (tile, read) in enumerate(zip(tiles, reads, strict=True)):
        read_slots[number, : len(read)], column[read] = read, np.arange(len(read))
        for first, run in tile:
            own, (word, bit), new = slice(first, first + run.size), divmod(first, TILE), run.path[run.start :]
            tokens[number, own], slots[number, own] = index.tokens[new], new
            positions[number, own] = np.arange(run.start, len(run.path))
            bits = (1 << (bit + run.size)) - (1 << np.arange(bit, bit + run.size))  # of each token and those after it
            seen_by[number, word, column[run.path[: run.start]]] |= np.uint32(bits[0])
            seen_by[number, word, column[new]] |= bits.astype(np.uint32)

    def by_block(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array.reshape(*array.shape[:-1], room, block), -2, 0)

    # They are NumPy's until a jitted program takes them.
    arrays: dict[str, Any] = {
        "tokens": tokens.ravel(),
        "positions": positions.ravel(),
        "slots": slots.ravel(),
        "read_slots": by_block(read_slots),
        "seen_by": by_block(seen_by),
        "blocks": np.int32(blocks),
    }
    return NewTokens(**arrays)


def _tiling(runs: list[Run], size: int, slots: int, block: int, *, any_width: bool) -> tuple[int, list[Tile], list]:
    """Returns the cheapest width of a tile, the tiles, and the slots that each reads.

    One wide tile suits tokens that see the same slots. Tokens that share little do better with a narrow tile each.
    """

    def cost(width: int, longest_read: int) -> float:
        """All tiles run as long as the longest. As measured, a block's cost grows with the root of the width."""
        return size // width * -(-longest_read // block) * math.sqrt(width)

    usual = max(width for width in range(1, TILE + 1) if size % width == 0)
    tiles = _filled(runs, usual, apart=False)
    reads = [_read(tile, slots) for tile in tiles]
    if not any_width or (longest := max(map(len, reads))) <= _SHORT_READ * block:
        return usual, tiles, reads
    narrow = 2 if size % 2 == 0 and sum(run.size + run.size % 2 for run in runs) <= size else 1
    costs = {
        size: cost(size, len(_read([(0, run) for run in runs], slots))),
        narrow: cost(narrow, max(len(run.path) for run in runs)) if size <= _MOST_NARROW else math.inf,
        usual: 0.75 * cost(usual, longest),  # favoured, since it is compiled already
    }
    if (width := min(costs, key=costs.__getitem__)) != usual:
        tiles = _filled(runs, width, apart=width == narrow)
        reads = [_read(tile, slots) for tile in tiles]
    return width, tiles, reads


def _filled(runs: list[Run], width: int, *, apart: bool) -> list[Tile]:
    tiles: list[Tile] = []
    used = width
    for rest in runs:
        used = width if apart else used
        while rest.size:
            if used == width:
                tiles, used = [*tiles, []], 0
            part, rest = rest.split(min(rest.size, width - used, TILE - used % TILE))
            tiles[-1].append((used, part))
            used += part.size
    return tiles


def _read(tile: Tile, slots: int) -> np.ndarray:
    if len(tile) == 1:
        return tile[0][1].path
    seen = np.zeros(slots, bool)
    for _, run in tile:
        seen[run.path] = True
    return np.flatnonzero(seen)
