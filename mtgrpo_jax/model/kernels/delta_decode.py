"""One token of DeltaNet for each row, in Triton: the convolution and the rule, on the sampler's states in place.

Each state is read once and written once. A program takes one key head of one chain of rows (see `row_order`), so
no program reads what another writes.
"""

import jax
import triton
import triton.language as tl

from mtgrpo_jax.model.array_types import Array, Int
from mtgrpo_jax.model.kernels.delta_convolution import activated
from mtgrpo_jax.model.kernels.delta_tiles import Layer
from mtgrpo_jax.model.kernels.launch import Tiling, padded

# A program goes through a head's state `step` value channels at a time. These are by variant.
_TILINGS = Tiling(1, 64, 8, 1), Tiling(1, 128, 8, 1), Tiling(1, 32, 4, 1)


def decode(
    layer: Layer, inputs: tuple[Array, ...], order: Int[Array, "rows 4"], number: Array, matrices: Array, recent: Array
) -> list[Array]:
    """Returns the outputs and both stores of states. `inputs` are x, taps, g and log_beta; `number` is the layer's."""
    tiling = _TILINGS[layer.variant]
    return layer.launch(
        delta_decode,
        (layer.key_heads, len(order)),
        tiling._replace(step=min(tiling.step, padded(layer.value_dim))),
        (order, number, *inputs),
        [jax.ShapeDtypeStruct((len(order), layer.heads, layer.value_dim), layer.dtype)],
        updated=(matrices, recent),
        COUNT=matrices.shape[1],
        PADDED_LAGS=triton.next_power_of_2(layer.conv_width),
    )


@triton.jit
def _advanced(Token: tl.tensor, Taps: tl.tensor, Source: tl.tensor, Target: tl.tensor, reads: tl.tensor,
              writes: tl.tensor, channels: tl.tensor, is_channel: tl.tensor, CHANNELS: tl.constexpr,
              LAGS: tl.constexpr, PADDED_LAGS: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Returns the convolution of these channels, and stores their latest inputs."""
    lags = tl.arange(0, PADDED_LAGS)[:, None]
    places, is_tap = lags * CHANNELS + channels[None, :], (lags < LAGS) & is_channel[None, :]
    earlier = tl.load(Source + places - CHANNELS, is_tap & (lags > 0) & reads, 0.0)
    history = tl.where(lags == 0, tl.load(Token + channels, is_channel, 0.0)[None, :], earlier)
    summed = tl.sum(history.to(tl.float32) * tl.load(Taps + places, is_tap, 0.0), 0)
    tl.debug_barrier()  # every thread has read the source before any overwrites it
    tl.store(Target + places, history, is_tap & (lags < LAGS - 1) & writes)
    return summed


@triton.jit
def delta_decode(Order: tl.tensor, Number: tl.tensor, X: tl.tensor, Taps: tl.tensor, G: tl.tensor,
                 LogBeta: tl.tensor, Matrices: tl.tensor, Recent: tl.tensor, Out: tl.tensor,
                 COUNT: tl.constexpr, CHANNELS: tl.constexpr, LAGS: tl.constexpr, PADDED_LAGS: tl.constexpr,
                 QUERY_LENGTH: tl.constexpr, H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
                 PK: tl.constexpr, PV: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    """COUNT is the number of states in a layer. A source or a target beyond it stands for none."""
    key_head, keys, base = tl.program_id(0), tl.arange(0, PK), tl.load(Number).to(tl.int64) * COUNT
    row = tl.where(tl.load(Order + tl.program_id(1) * 4 + 2) == 1, tl.program_id(1), -1)
    while row >= 0:
        source, target = tl.load(Order + row * 4), tl.load(Order + row * 4 + 1)
        # These are tiles, since the interpreter cannot mask with a scalar.
        reads, writes = source < tl.full([1, 1], COUNT, tl.int32), target < tl.full([1, 1], COUNT, tl.int32)
        Token = X + row * CHANNELS
        Source = Recent + (base + source) * ((LAGS - 1) * CHANNELS)
        Target = Recent + (base + target) * ((LAGS - 1) * CHANNELS)
        of_q, of_k = key_head * DK + keys, (KH + key_head) * DK + keys
        q = _advanced(Token, Taps, Source, Target, reads, writes, of_q, keys < DK, CHANNELS, LAGS, PADDED_LAGS)
        k = _advanced(Token, Taps, Source, Target, reads, writes, of_k, keys < DK, CHANNELS, LAGS, PADDED_LAGS)
        q, k = activated(q[None, :], QUERY_LENGTH), activated(k[None, :], 1.0)
        for part in range(H // KH * (PV // STEP)):
            head, values = key_head * (H // KH) + part // (PV // STEP), part % (PV // STEP) * STEP + tl.arange(0, STEP)
            in_state = (head * DK + keys[None, :]) * DV + values[:, None]
            is_state = (keys[None, :] < DK) & (values[:, None] < DV)
            state = tl.load(Matrices + (base + source) * (H * DK * DV) + in_state, is_state & reads, 0.0)
            of_v = 2 * KH * DK + head * DV + values
            v = _advanced(Token, Taps, Source, Target, reads, writes, of_v, values < DV, CHANNELS, LAGS, PADDED_LAGS)
            state *= tl.exp(tl.load(G + row * H + head))
            update = tl.exp(tl.load(LogBeta + row * H + head)) * (activated(v, None) - tl.sum(state * k, 1))
            state += update[:, None] * k
            tl.store(Matrices + (base + target) * (H * DK * DV) + in_state, state, is_state & writes)
            out = tl.sum(state * q, 1).to(Out.dtype.element_ty)
            tl.store(Out + (row * H + head) * DV + values, out, values < DV)
        row = tl.load(Order + row * 4 + 3)
