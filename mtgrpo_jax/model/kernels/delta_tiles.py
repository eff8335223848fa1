"""What DeltaNet's Triton kernels share: their sizes and tilings, and how they read and write tiles.

In the kernels: N nodes, H value heads of DV channels, and KH key heads of DK channels. Tiles pad these to PV and PK.
Arrays by node have no padding. Those by chunk have one padded tile for each chunk and head, whose number is its `slot`.
A GPU runs them in bfloat16. Float32 is for the interpreter, since such tiles would not fit a card's registers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.kernels.delta_schedule import CHUNK, Table
from mtgrpo_jax.model.kernels.launch import Tiling, launch, padded

SIZE = tl.constexpr(CHUNK)
COLUMNS = tl.constexpr(len(Table._fields))
FIRST, STOP, LINK, PARENT, PARENT_FIRST, PARENT_SEGMENT = map(tl.constexpr, range(len(Table._fields)))

# A slot's float32 scalars, with a row of SIZE for each of these:
SUMMED = tl.constexpr(0)  # the log-decay from the chunk's start to each node
FROM_START = tl.constexpr(1)  # its exponential
BETA = tl.constexpr(2)
TO_LINK = tl.constexpr(3)  # the decay from each of the parent's nodes to the link, or 0 if it is no ancestor
LINK_DECAY = tl.constexpr(4)  # from the parent's start to the link, repeated
SCALARS = tl.constexpr(5)


class Layer(NamedTuple):
    """The heads of one device, and its card."""

    capability: int
    variant: int
    dtype: Any
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def launch(
        self, kernel: Any, grid: tuple[int, ...], tiling: Tiling, inputs: Sequence[Any], outputs: Any, **more: Any
    ) -> list[Array]:
        """Passes the sizes that the kernel names."""
        sizes = {
            "H": self.heads,
            "KH": self.key_heads,
            "DK": self.key_dim,
            "DV": self.value_dim,
            "PK": padded(self.key_dim),
            "PV": padded(self.value_dim),
            "CHANNELS": 2 * self.key_heads * self.key_dim + self.heads * self.value_dim,
            "LAGS": self.conv_width,
            "QUERY_LENGTH": self.key_dim**-0.5,
            "STAGES": tiling.stages,
        }
        named = {name: size for name, size in sizes.items() if name in kernel.arg_names}
        return launch(kernel, self.capability, grid, tiling, inputs, outputs, **named, **more)


@triton.jit
def entry(Table: tl.tensor, chunk: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(Table + chunk * COLUMNS + COLUMN)


@triton.jit
def _by_node(X: tl.tensor, first: tl.tensor, stop: tl.tensor, head: tl.tensor, channels: tl.tensor,
             COUNT: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr) -> tuple:  # fmt: skip
    rows = tl.arange(0, COUNT)[:, None]
    places = X + (first.to(tl.int64) * HEADS + head) * D + (rows * (HEADS * D) + channels[None, :])
    return places, (rows < stop - first) & (channels[None, :] < D)


@triton.jit
def load_nodes(X: tl.tensor, first: tl.tensor, stop: tl.tensor, head: tl.tensor, channels: tl.tensor,
               COUNT: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr) -> tl.tensor:  # fmt: skip
    """These channels of one head of COUNT nodes, with zeros from `stop` on."""
    places, is_real = _by_node(X, first, stop, head, channels, COUNT, HEADS, D)
    return tl.load(places, is_real, 0.0)


@triton.jit
def store_nodes(X: tl.tensor, tile: tl.tensor, first: tl.tensor, stop: tl.tensor, head: tl.tensor,
                channels: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr) -> None:  # fmt: skip
    places, is_real = _by_node(X, first, stop, head, channels, tile.shape[0], HEADS, D)
    tl.store(places, tile.to(X.dtype.element_ty), is_real)


@triton.jit
def tile_at(X: tl.tensor, number: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The places of one tile, in an array of such tiles."""
    inside = tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return X + number.to(tl.int64) * (HEIGHT * WIDTH) + inside


@triton.jit
def store_tile(X: tl.tensor, number: tl.tensor, tile: tl.tensor) -> None:
    tl.store(tile_at(X, number, tile.shape[0], tile.shape[1]), tile.to(X.dtype.element_ty))


@triton.jit
def scalars_at(Scalars: tl.tensor, slot: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return Scalars + (slot * SCALARS + ROW) * SIZE + tl.arange(0, SIZE)


@triton.jit
def link_decay(Scalars: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return tl.load(Scalars + (slot * SCALARS + LINK_DECAY) * SIZE)


@triton.jit
def visible(End: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Whether a chunk's node j is its node i or an ancestor of it, at [i, j]."""
    nodes = first + tl.arange(0, SIZE)
    ends = tl.minimum(tl.load(End + nodes, nodes < stop, 0), stop)
    return (nodes[None, :] <= nodes[:, None]) & (nodes[:, None] < ends[None, :])


@triton.jit
def decays(sees: tl.tensor, summed: tl.tensor) -> tl.tensor:
    """The decay from node j to node i at [i, j], or 0 if i does not see j."""
    return tl.where(sees, tl.exp(summed[:, None] - summed[None, :]), 0.0)


@triton.jit
def slot_decays(End: tl.tensor, Scalars: tl.tensor, slot: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return decays(visible(End, first, stop), tl.load(scalars_at(Scalars, slot, SUMMED)))


@triton.jit
def below_diagonal(square: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, SIZE)[:, None] > tl.arange(0, SIZE)[None, :], square, 0.0)
