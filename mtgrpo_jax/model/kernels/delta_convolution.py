"""DeltaNet's convolution over each node's ancestors, with its SiLU and the L2 norms of queries and keys, in Triton.

The channels of `x` are those of all queries, then all keys, then all values. A program takes one key head and the value
heads that share it.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mtgrpo_jax.model.array_types import Array, Float
from mtgrpo_jax.model.kernels.delta_schedule import CONVOLVED_ROWS, Schedule
from mtgrpo_jax.model.kernels.delta_tiles import Layer, load_nodes, store_nodes
from mtgrpo_jax.model.kernels.launch import Tiling

Channels = Float[Array, "nodes channels"]
Taps = Float[Array, "lags channels"]

_TILING = Tiling(CONVOLVED_ROWS, 128, 8, 1)
_EPSILON = tl.constexpr(1e-6)


def convolve(layer: Layer, x: Channels, taps: Taps, plan: Schedule) -> list[Array]:
    """Returns queries, keys and values by node and head. `x` may have further rows, which are only ancestors."""
    nodes = plan.ancestors.shape[1]
    keys = jax.ShapeDtypeStruct((nodes, layer.key_heads, layer.key_dim), x.dtype)
    values = jax.ShapeDtypeStruct((nodes, layer.heads, layer.value_dim), x.dtype)
    grid, inputs = (layer.key_heads, triton.cdiv(nodes, _TILING.rows)), (plan.ancestors, x, taps)
    return layer.launch(delta_convolve, grid, _TILING, inputs, (keys, keys, values), N=nodes, SOURCES=len(x))


def convolve_backward(layer: Layer, x: Channels, taps: Taps, plan: Schedule, *d_heads: Array) -> tuple[Channels, Taps]:
    """`d_heads` are the gradients of the three results. Their rows of padding are not read."""
    assert plan.far_readers is not None
    blocks = triton.cdiv(len(x), _TILING.rows)
    inputs = plan.ancestors, plan.counts, x, taps, *d_heads
    (d_sum,) = layer.launch(delta_d_convolved, (layer.key_heads, blocks), _TILING, inputs, [x], N=len(x))
    grid = triton.cdiv(x.shape[1], _TILING.step), blocks
    (dx,) = layer.launch(delta_d_inputs, grid, _TILING, (plan.ancestors, *plan.far_readers, d_sum, taps), [x], N=len(x))
    history = (jnp.take(x, above, axis=0, mode="fill", fill_value=0) for above in plan.ancestors)
    return dx, jnp.stack([jnp.sum(d_sum.astype(jnp.float32) * each, axis=0) for each in history])


@triton.jit
def activated(summed: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """The SiLU, scaled to this L2 norm along the last axis unless that is None."""
    y = summed * tl.sigmoid(summed)
    if LENGTH is not None:
        y *= LENGTH * tl.rsqrt(tl.sum(y * y, -1, keep_dims=True) + _EPSILON)
    return y


@triton.jit
def _d_activated(summed: tl.tensor, d_result: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    gate, dy = tl.sigmoid(summed), d_result.to(tl.float32)
    if LENGTH is not None:
        y = summed * gate
        scale = tl.rsqrt(tl.sum(y * y, 1) + _EPSILON)[:, None]
        dy = LENGTH * scale * (dy - y * (scale * scale) * tl.sum(dy * y, 1)[:, None])
    return dy * gate * (1 + summed * (1 - gate))


@triton.jit
def _summed(Ancestors: tl.tensor, X: tl.tensor, Taps: tl.tensor, nodes: tl.tensor, column: tl.tensor,
            D: tl.constexpr, PD: tl.constexpr, N: tl.constexpr, SOURCES: tl.constexpr, CHANNELS: tl.constexpr,
            LAGS: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The convolution of the D channels from `column` on."""
    channels, is_channel = column + tl.arange(0, PD)[None, :], tl.arange(0, PD)[None, :] < D
    total = tl.zeros([nodes.shape[0], PD], tl.float32)
    for lag in tl.static_range(LAGS):
        above = tl.load(Ancestors + lag * N + nodes, nodes < N, SOURCES)[:, None]
        x = tl.load(X + above.to(tl.int64) * CHANNELS + channels, (above < SOURCES) & is_channel, 0.0)
        total += x.to(tl.float32) * tl.load(Taps + lag * CHANNELS + channels, is_channel, 0.0)
    return total


@triton.jit
def delta_convolve(Ancestors: tl.tensor, X: tl.tensor, Taps: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor,
                   N: tl.constexpr, SOURCES: tl.constexpr, CHANNELS: tl.constexpr, LAGS: tl.constexpr,
                   QUERY_LENGTH: tl.constexpr, H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
                   PK: tl.constexpr, PV: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    key_head, first = tl.program_id(0), tl.program_id(1) * ROWS
    nodes = first + tl.arange(0, ROWS)
    q = _summed(Ancestors, X, Taps, nodes, key_head * DK, DK, PK, N, SOURCES, CHANNELS, LAGS)
    store_nodes(Q, activated(q, QUERY_LENGTH), first, N, key_head, tl.arange(0, PK), KH, DK)
    k = _summed(Ancestors, X, Taps, nodes, (KH + key_head) * DK, DK, PK, N, SOURCES, CHANNELS, LAGS)
    store_nodes(K, activated(k, 1.0), first, N, key_head, tl.arange(0, PK), KH, DK)
    for member in range(H // KH):
        head = key_head * (H // KH) + member
        v = _summed(Ancestors, X, Taps, nodes, 2 * KH * DK + head * DV, DV, PV, N, SOURCES, CHANNELS, LAGS)
        store_nodes(V, activated(v, None), first, N, head, tl.arange(0, PV), H, DV)


@triton.jit
def _pull_back(Ancestors: tl.tensor, X: tl.tensor, Taps: tl.tensor, DSum: tl.tensor, d_result: tl.tensor,
               nodes: tl.tensor, column: tl.tensor, LENGTH: tl.constexpr, D: tl.constexpr, N: tl.constexpr,
               CHANNELS: tl.constexpr, LAGS: tl.constexpr) -> None:  # fmt: skip
    summed = _summed(Ancestors, X, Taps, nodes, column, D, d_result.shape[1], N, N, CHANNELS, LAGS)
    d_sum = _d_activated(summed, d_result, LENGTH).to(DSum.dtype.element_ty)
    rows, inside = nodes[:, None], tl.arange(0, d_result.shape[1])[None, :]
    tl.store(DSum + rows.to(tl.int64) * CHANNELS + column + inside, d_sum, (rows < N) & (inside < D))


@triton.jit
def delta_d_convolved(Ancestors: tl.tensor, Counts: tl.tensor, X: tl.tensor, Taps: tl.tensor, DQ: tl.tensor,
                      DKeys: tl.tensor, DValues: tl.tensor, DSum: tl.tensor,
                      N: tl.constexpr, CHANNELS: tl.constexpr, LAGS: tl.constexpr, QUERY_LENGTH: tl.constexpr,
                      H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PK: tl.constexpr,
                      PV: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    """The gradient of the convolution's sums, before the SiLU."""
    key_head, first, real = tl.program_id(0), tl.program_id(1) * ROWS, tl.load(Counts)
    nodes = first + tl.arange(0, ROWS)
    dq = load_nodes(DQ, first, real, key_head, tl.arange(0, PK), ROWS, KH, DK)
    _pull_back(Ancestors, X, Taps, DSum, dq, nodes, key_head * DK, QUERY_LENGTH, DK, N, CHANNELS, LAGS)
    dk = load_nodes(DKeys, first, real, key_head, tl.arange(0, PK), ROWS, KH, DK)
    _pull_back(Ancestors, X, Taps, DSum, dk, nodes, (KH + key_head) * DK, 1.0, DK, N, CHANNELS, LAGS)
    for member in range(H // KH):
        head = key_head * (H // KH) + member
        dv = load_nodes(DValues, first, real, head, tl.arange(0, PV), ROWS, H, DV)
        _pull_back(Ancestors, X, Taps, DSum, dv, nodes, 2 * KH * DK + head * DV, None, DV, N, CHANNELS, LAGS)


@triton.jit
def delta_d_inputs(Ancestors: tl.tensor, FarReaders: tl.tensor, Bounds: tl.tensor, DSum: tl.tensor, Taps: tl.tensor,
                   DX: tl.tensor, N: tl.constexpr, CHANNELS: tl.constexpr, LAGS: tl.constexpr,
                   ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    """Each node gathers from those that read it: the next few in the layout, and the first few of further branches."""
    block, channels = tl.program_id(1), tl.program_id(0) * STEP + tl.arange(0, STEP)[None, :]
    nodes, is_channel = block * ROWS + tl.arange(0, ROWS)[:, None], channels < CHANNELS
    dx = tl.zeros([ROWS, STEP], tl.float32)
    for lag in tl.static_range(LAGS):
        reads = tl.load(Ancestors + lag * N + nodes + lag, nodes + lag < N, -1) == nodes
        d_sum = tl.load(DSum + (nodes + lag).to(tl.int64) * CHANNELS + channels, reads & is_channel, 0.0)
        dx += d_sum.to(tl.float32) * tl.load(Taps + lag * CHANNELS + channels, is_channel, 0.0)
    for n in range(tl.load(Bounds + block), tl.load(Bounds + block + 1)):
        place = tl.load(FarReaders + n)
        d_far = tl.load(DSum + (place % N).to(tl.int64) * CHANNELS + channels, is_channel, 0.0).to(tl.float32)
        tap = tl.load(Taps + place // N * CHANNELS + channels, is_channel, 0.0)
        dx += tl.where(nodes == tl.load(Ancestors + place), d_far * tap, 0.0)
    tl.store(DX + nodes.to(tl.int64) * CHANNELS + channels, dx.to(DX.dtype.element_ty), (nodes < N) & is_channel)
