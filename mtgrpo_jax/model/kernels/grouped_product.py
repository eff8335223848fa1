"""Rows times the matrices of their groups, in one launch of a Triton kernel.

The kernel takes all layers' matrices and a layer's number, so no matrix is copied out of its stack. It unpacks a
quantised one a tile at a time. A mixture's groups are its experts, and a dense layer in the sampler is a single group.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mtgrpo_jax.model.array_types import Array, Float, Int
from mtgrpo_jax.model.kernels.groups import cut
from mtgrpo_jax.model.kernels.launch import INTERPRETER, Tiling, launch, padded, shared_bytes
from mtgrpo_jax.model.quantised import LEVELS

Rows = Float[Array, "rows channels"]
Parts = Mapping[str, Array]  # of a projection, as `model.linear.Projection` names them

_FUSED_RANK = 64  # a larger adapter does not fit a program's registers beside its tile
_FUSED_PACKED_ROWS = 32  # nor does any adapter beside a large tile that is being unpacked
_PROGRAMS = (128, 256, 64)  # the fewest to aim for, by variant; the first is about one for each core of a card


class Product(NamedTuple):
    """What is known of a product before it runs."""

    capability: int
    storage: str  # "none", or how the matrices are packed
    group_rows: int  # in an average group
    tile: tuple[int, int] | None = None  # rows and columns; unset takes `tile_shape`'s
    variant: int = 0  # of the tiling

    def fuses(self, rank: int) -> bool:
        """Whether one launch computes an adapter of this rank along with the product."""
        return rank <= _FUSED_RANK and (self.storage == "none" or self.group_rows <= _FUSED_PACKED_ROWS)


def project(
    product: Product, x: Rows, parts: Parts, layer: Array, counts: Array | None, lora_scale: float, out: Any = None
) -> Rows:
    """With the adapter and without the bias, for sampling: it has no gradient. `counts` is None for a dense layer."""
    if "lora_A" not in parts or product.fuses(parts["lora_A"].shape[-1]):
        return _multiply(product, x, parts, layer, counts, out=out, lora_scale=lora_scale)
    plain = product._replace(storage="none")
    thin = _multiply(plain, x, {"weight": parts["lora_A"]}, layer, counts)
    term = _multiply(plain, lora_scale * thin, {"weight": parts["lora_B"]}, layer, counts)
    return _multiply(product, x, parts, layer, counts, term, out=out)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def times_frozen(
    product: Product, x: Rows, parts: Parts, layer: Array, counts: Int[Array, " groups"], term: Rows | None
) -> Rows:
    """Group g is the next `counts[g]` rows. Rows after the last group are neither read nor written.

    `term` is added before the result is rounded.
    """
    return _multiply(product, x, parts, layer, counts, term)


def _frozen_forward(product: Product, x: Rows, parts: Parts, layer: Array, counts: Array, term: Rows | None) -> tuple:
    has_term = None if term is None else ()  # kept as structure, since the backward pass needs no array for it
    return _multiply(product, x, parts, layer, counts, term), (parts, layer, counts, has_term)


def _frozen_backward(product: Product, saved: tuple, dy: Rows) -> tuple:
    parts, layer, counts, has_term = saved
    dx = _multiply(product, dy, parts, layer, counts, transposed=True)
    return dx, None, None, None, None if has_term is None else dy


times_frozen.defvjp(_frozen_forward, _frozen_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def times_trained(product: Product, x: Rows, matrices: Float[Array, "groups inputs outputs"], counts: Array) -> Rows:
    return _multiply(product, x, {"weight": matrices}, jnp.int32(0), counts)


def _trained_backward(product: Product, saved: tuple[Rows, Array, Array], dy: Rows) -> tuple[Rows, Array, None]:
    x, matrices, counts = saved
    groups, inputs, outputs = matrices.shape
    side, step = (128, 64) if x.dtype.itemsize == 2 or product.capability == INTERPRETER else (32, 16)
    rows, columns = min(side, padded(inputs)), min(side, padded(outputs))
    (d_matrices,) = launch(
        grouped_d_matrices,
        product.capability,
        (-(-outputs // columns), -(-inputs // rows), groups),
        Tiling(rows, step, 8 if rows * columns > 2**13 else 4, 3),
        (x, dy, counts, jnp.cumsum(counts)),
        [matrices],
        INPUTS=inputs,
        OUTPUTS=outputs,
        COLUMNS=columns,
    )
    return _multiply(product, dy, {"weight": matrices}, jnp.int32(0), counts, transposed=True), d_matrices, None


times_trained.defvjp(lambda product, *inputs: (times_trained(product, *inputs), inputs), _trained_backward)


def _multiply(
    product: Product,
    x: Rows,
    parts: Parts,
    layer: Array,
    counts: Array | None,
    term: Rows | None = None,
    *,
    transposed: bool = False,
    out: Any = None,
    lora_scale: float = 0,
) -> Rows:
    """The product, plus `term` and with a `lora_scale` the adapter's, summed in float32 and rounded once."""
    packed, block, levels = product.storage != "none", 1, LEVELS.get(product.storage)
    matrices = parts["codes" if packed else "weight"]
    inputs, outputs = matrices.shape[-2:]
    if packed:
        block = inputs * (1 if levels is None else 2)
        inputs = block * matrices.shape[-3]
    adapter = (parts["lora_A"], parts["lora_B"]) if lora_scale and "lora_A" in parts else (None, None)
    rank = 0 if adapter[0] is None else adapter[0].shape[-1]
    width = inputs if transposed else outputs
    tiling, columns = _tiling(product, x, width, rank, transposed)
    tiles = (None,) * 3 if counts is None else cut(counts, len(x), tiling.rows)
    grid = -(-width // columns), -(-len(x) // tiling.rows) if tiles[0] is None else len(tiles[0])
    packing = parts.get("scales"), None if levels is None else jnp.asarray(levels)
    (y,) = launch(
        grouped_forward,
        product.capability,
        grid,
        tiling,
        (x, matrices, *packing, *adapter, term, layer, *tiles),
        [jax.ShapeDtypeStruct((len(x), width), out or x.dtype)],
        TOTAL=len(x),
        GROUPS=1 if counts is None else len(counts),
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK=block,
        TRANSPOSED=transposed,
        RANK=rank,
        PADDED_RANK=padded(rank),
        LORA_SCALE=float(lora_scale),
        COLUMNS=columns,
    )
    return y


def tile_shape(product: Product, dtype: Any, total_rows: int, width: int, transposed: bool = False) -> tuple[int, int]:
    """The rows and columns of the result that one program computes."""
    packed, rows, columns = product.storage != "none", min(128, padded(product.group_rows)), min(128, padded(width))
    fewest_columns = 64 if packed and transposed else 32  # along a packed matrix's inputs, a tile holds whole blocks
    if product.capability == INTERPRETER:
        return min(1024, padded(product.group_rows)), 128
    if dtype.itemsize == 4:
        return min(rows, 32), fewest_columns

    def programs() -> int:
        return -(-total_rows // min(rows, product.group_rows)) * -(-width // columns)

    # A few tokens wait for the matrix to be read, which goes fastest when all cores read a part.
    # Each reads its rows and its columns whole, so square tiles take the fewest bytes from the L2 cache.
    while programs() < _PROGRAMS[product.variant] and (columns > fewest_columns or rows > 32):
        if columns > fewest_columns and columns >= rows:
            columns //= 2
        else:
            rows //= 2
    return rows, max(columns, fewest_columns if packed else 16)


def _tiling(product: Product, x: Rows, width: int, rank: int, transposed: bool) -> tuple[Tiling, int]:
    """Returns the tiling and a tile's columns."""
    packed = product.storage != "none"
    rows, columns = product.tile or tile_shape(product, x.dtype, len(x), width, transposed)
    if product.capability == INTERPRETER:
        return Tiling(rows, 128, 1, 1), columns
    if x.dtype.itemsize == 4:
        return Tiling(rows, 64 if packed and not transposed else 16, 8, 1), columns
    step = 64 if packed or rows + columns > 96 else 128
    stage_bytes = 2 * step * (rows + columns + (padded(rank) if rank else 0))
    stages = min(3 if packed else 4, shared_bytes(product.capability) // stage_bytes - packed)
    return Tiling(rows, step, 8 if rows * columns > 2**13 else 4, stages), columns


@triton.jit
def _tile(X: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr,
          COLUMNS: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Of a matrix of `rows` x WIDTH, from that row and column on. It is 0 outside the matrix."""
    i, j = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return tl.load(X + (i * WIDTH + j), (i < rows) & (j < WIDTH), 0)


@triton.jit
def _matrix_tile(Matrices: tl.tensor, Scales: tl.tensor, Levels: tl.tensor, matrix: tl.tensor, row: tl.tensor,
                 column: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
                 ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The same of one of the matrices, unpacked as `model.quantised.unpack` does it."""
    if Levels is None:
        values = _tile(Matrices + matrix * INPUTS * OUTPUTS, row, column, INPUTS, OUTPUTS, ROWS, COLUMNS)
        if Scales is not None:
            values = values.to(tl.float32) * (1 / 127)
    else:
        start = Matrices + matrix * (INPUTS // 2) * OUTPUTS
        pairs = _tile(start, row // 2, column, INPUTS // 2, OUTPUTS, ROWS // 2, COLUMNS).to(tl.int32)
        values = tl.permute(tl.join(tl.load(Levels + (pairs & 15)), tl.load(Levels + (pairs >> 4))), (0, 2, 1))
    if Scales is not None:
        start_of_scales = Scales + matrix * (INPUTS // BLOCK) * OUTPUTS
        scales = _tile(start_of_scales, row // BLOCK, column, INPUTS // BLOCK, OUTPUTS, ROWS // BLOCK, COLUMNS)
        if Scales.dtype.element_ty == tl.uint8:
            scales = (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
        values = tl.reshape(tl.reshape(values, (ROWS // BLOCK, BLOCK, COLUMNS)) * scales[:, None, :], (ROWS, COLUMNS))
    return values


@triton.jit
def grouped_forward(X: tl.tensor, Matrices: tl.tensor, Scales: tl.tensor, Levels: tl.tensor, Down: tl.tensor,
                    Up: tl.tensor, Term: tl.tensor, Layer: tl.tensor, Group: tl.tensor, First: tl.tensor,
                    Count: tl.tensor, Y: tl.tensor,
                    TOTAL: tl.constexpr, GROUPS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
                    BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
                    LORA_SCALE: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
                    STEP: tl.constexpr) -> None:  # fmt: skip
    DEPTH: tl.constexpr = OUTPUTS if TRANSPOSED else INPUTS
    WIDTH: tl.constexpr = INPUTS if TRANSPOSED else OUTPUTS
    column, tile, matrix = tl.program_id(0) * COLUMNS, tl.program_id(1), tl.load(Layer).to(tl.int64) * GROUPS
    first, count = tile * ROWS, TOTAL - tile * ROWS
    if Group is not None:
        first, count, matrix = tl.load(First + tile), tl.load(Count + tile), matrix + tl.load(Group + tile)
    if count > 0:
        y, thin = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, PADDED_RANK], tl.float32)
        for k in range(0, DEPTH, STEP):
            x = _tile(X + first.to(tl.int64) * DEPTH, 0, k, count, DEPTH, ROWS, STEP)
            if TRANSPOSED:
                w = _matrix_tile(Matrices, Scales, Levels, matrix, column, k, INPUTS, OUTPUTS, BLOCK, COLUMNS, STEP)
                y = tl.dot(x, tl.trans(w.to(x.dtype)), y, input_precision="ieee")
            else:
                w = _matrix_tile(Matrices, Scales, Levels, matrix, k, column, INPUTS, OUTPUTS, BLOCK, STEP, COLUMNS)
                y = tl.dot(x, w.to(x.dtype), y, input_precision="ieee")
            if Down is not None:
                down = _tile(Down + matrix * INPUTS * RANK, k, 0, INPUTS, RANK, STEP, PADDED_RANK)
                thin = tl.dot(x, down, thin, input_precision="ieee")
        if Down is not None:
            up = _tile(Up + matrix * RANK * OUTPUTS, 0, column, RANK, OUTPUTS, PADDED_RANK, COLUMNS)
            y = tl.dot((thin * LORA_SCALE).to(up.dtype), up, y, input_precision="ieee")
        if Term is not None:
            y += _tile(Term + first.to(tl.int64) * WIDTH, 0, column, count, WIDTH, ROWS, COLUMNS).to(tl.float32)
        i, j = tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        tl.store(Y + first.to(tl.int64) * WIDTH + (i * WIDTH + j), y.to(Y.dtype.element_ty), (i < count) & (j < WIDTH))


@triton.jit
def grouped_d_matrices(X: tl.tensor, DY: tl.tensor, Counts: tl.tensor, Ends: tl.tensor, DMatrices: tl.tensor,
                       INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
                       STEP: tl.constexpr) -> None:  # fmt: skip
    column, row, group = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS, tl.program_id(2)
    count = tl.load(Counts + group)
    first, total = (tl.load(Ends + group) - count).to(tl.int64), tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in range(0, count, STEP):
        x = _tile(X + (first + k) * INPUTS, 0, row, count - k, INPUTS, STEP, ROWS)
        dy = _tile(DY + (first + k) * OUTPUTS, 0, column, count - k, OUTPUTS, STEP, COLUMNS)
        total = tl.dot(tl.trans(x), dy, total, input_precision="ieee")
    i, j = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    places = DMatrices + group.to(tl.int64) * INPUTS * OUTPUTS + (i * OUTPUTS + j)
    tl.store(places, total.to(DMatrices.dtype.element_ty), (i < INPUTS) & (j < OUTPUTS))
