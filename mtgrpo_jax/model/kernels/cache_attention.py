"""New tokens attend to their episodes' slots of the sampler's cache, in Triton: for prefill and decoding alike.

One kernel reads the spans that `model.spans` planned, and a second merges each token's parts.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.kernels.launch import INTERPRETER, Tiling, launch, padded

# The step and the stages of each variant, by whether the card is a Hopper and whether heads have over 128 channels.
# With the first variant, two programs fit a core of an H100 or an A100.
_PIPELINES = {
    (True, False): ((64, 3), (32, 4), (64, 3)),
    (True, True): ((32, 2), (16, 3), (32, 3)),
    (False, False): ((32, 4), (64, 3), (32, 3)),
    (False, True): ((16, 4), (32, 3), (32, 2)),
}
_MERGING = Tiling(rows=8, step=4, warps=4, stages=1)  # rows are heads of tokens, and a step is so many of their parts
_LOG2_E = tl.constexpr(1.4426950408889634)


def tiling(capability: int, rows: int, dim: int, dtype: Any, variant: int) -> Tiling:
    """`rows` is the most tokens in a span, times the heads that share their keys."""
    rows = padded(rows)
    if capability == INTERPRETER:
        return Tiling(rows, 1024, 1, 1)
    if jnp.dtype(dtype).itemsize == 4:
        return Tiling(rows, 16, 8, 1)
    step, stages = _PIPELINES[capability == 90, dim > 128][variant]
    return Tiling(rows, step, 8 if rows > 64 else 4, stages)


def narrow_rows(group: int) -> int:
    """The rows of the smaller tile, which spans of few tokens take. `group` heads share their keys."""
    return padded(group)


def cache_attention(
    capability: int,
    tiles: Tiling,
    programs: int,
    windows: Any,
    q: Array,
    cache: Array,
    layer: Array,
    spans: Any,
    positions: Array,
    sinks: Any,
) -> Array:
    """`windows` has each layer's window and the number of its plan, or is None.

    Each key-value head gets so many `programs`, which share out the spans.
    """
    (tokens, heads, dim), (_, slots, kv_heads, _), (_, room, fields) = q.shape, cache.shape, spans.table.shape
    sizes: dict[str, Any] = {"TOKENS": tokens, "H": heads, "D": dim, "DP": padded(dim)}
    parts, log_totals = launch(
        cache_forward,
        capability,
        (kv_heads, 1 if capability == INTERPRETER else programs),
        tiles,
        (q, cache, layer, windows, positions, *spans),
        (jax.ShapeDtypeStruct((room, heads, dim), jnp.float32), jax.ShapeDtypeStruct((room, heads), jnp.float32)),
        SLOTS=slots,
        ROOM=room,
        FIELDS=fields,
        KH=kv_heads,
        NARROW=narrow_rows(heads // kv_heads),
        **sizes,
    )
    merging = _MERGING._replace(rows=256, step=2) if capability == INTERPRETER else _MERGING
    inputs = parts, log_totals, layer, windows, positions, spans.first_parts, sinks
    (out,) = launch(cache_merge, capability, (-(-tokens * heads // merging.rows),), merging, inputs, [q], **sizes)
    return out


@triton.jit
def cache_forward(Q: tl.tensor, Cache: tl.tensor, Layer: tl.tensor, Windows: tl.tensor, Positions: tl.tensor,
                  Slots: tl.tensor, Table: tl.tensor, Used: tl.tensor, FirstParts: tl.tensor, Parts: tl.tensor,
                  LogTotals: tl.tensor,
                  SLOTS: tl.constexpr, ROOM: tl.constexpr, FIELDS: tl.constexpr, TOKENS: tl.constexpr, H: tl.constexpr,
                  KH: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, NARROW: tl.constexpr, ROWS: tl.constexpr,
                  STEP: tl.constexpr) -> None:  # fmt: skip
    """A program takes one key-value head of a span."""
    layer, plan, Window = tl.load(Layer), 0, Windows
    if Windows is not None:
        plan, Window = tl.load(Windows + 2 * layer + 1), Windows + 2 * layer
    cache = Cache + (layer.to(tl.int64) * SLOTS * KH + tl.program_id(0)) * (2 * D)
    first_parts = FirstParts + plan * (TOKENS + 1)
    for number in range(tl.program_id(1), tl.load(Used + plan), tl.num_programs(1)):
        span = Table + (plan * ROOM + number) * FIELDS
        if tl.load(span + 1) * (H // KH) <= NARROW:
            _read(Q, cache, Window, Positions, Slots, span, first_parts, Parts, LogTotals, H, KH, D, DP, NARROW, STEP)
        else:
            _read(Q, cache, Window, Positions, Slots, span, first_parts, Parts, LogTotals, H, KH, D, DP, ROWS, STEP)


@triton.jit
def _read(Q: tl.tensor, Cache: tl.tensor, Window: tl.tensor, Positions: tl.tensor, Slots: tl.tensor, Span: tl.tensor,
          FirstParts: tl.tensor, Parts: tl.tensor, LogTotals: tl.tensor,
          H: tl.constexpr, KH: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, ROWS: tl.constexpr,
          STEP: tl.constexpr) -> None:  # fmt: skip
    """The tile's rows are each of the span's tokens with each head that shares the key-value head."""
    first, tokens, start, stop = tl.load(Span), tl.load(Span + 1), tl.load(Span + 2), tl.load(Span + 3)
    path, part = Slots + tl.load(Span + 4), tl.load(Span + 5)
    row, d = tl.arange(0, ROWS), tl.arange(0, DP)[None, :]
    token, head = first + row // (H // KH), tl.program_id(0) * (H // KH) + row % (H // KH)
    in_span = token < first + tokens
    q = tl.load(Q + (token * H + head)[:, None] * D + d, in_span[:, None] & (d < D), 0.0)
    place = (tl.load(FirstParts + token, in_span, 0) + part) * H + head
    position = tl.load(Positions + token, in_span, -1)
    live = position >= 0
    if Window is not None:
        window = tl.load(Window)
        start = tl.maximum(start, tl.min(tl.where(live, position, stop), 0) - window + 1)
    # Each turn's slots are read a turn ahead, so that Triton can prefetch their keys and values.
    coming = tl.load(path + start + tl.arange(0, STEP), start + tl.arange(0, STEP) < stop, 0)
    stop = tl.minimum(stop, tl.max(position, 0) + 1)

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, DP], tl.float32)
    for block in range(start, stop, STEP):
        j = block + tl.arange(0, STEP)
        keys = Cache + coming.to(tl.int64)[:, None] * (KH * 2 * D) + d
        coming = tl.load(path + j + STEP, j + STEP < stop, 0)
        held = (j < stop)[:, None] & (d < D)
        scores = tl.dot(q, tl.trans(tl.load(keys, held, 0.0)), input_precision="ieee") * (D**-0.5 * _LOG2_E)
        seen = j[None, :] <= tl.minimum(position, stop - 1)[:, None]
        if Window is not None:
            seen &= j[None, :] > (position - window)[:, None]
        scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(p, 1)
        out = tl.dot(p.to(q.dtype), tl.load(keys + D, held, 0.0), out * fade[:, None], input_precision="ieee")

    out /= tl.maximum(total, 1e-30)[:, None]  # a token may see none of the span
    tl.store(Parts + place[:, None] * D + d, out, live[:, None] & (d < D))
    tl.store(LogTotals + place, peak + tl.log2(total), live)


@triton.jit
def cache_merge(Parts: tl.tensor, LogTotals: tl.tensor, Layer: tl.tensor, Windows: tl.tensor, Positions: tl.tensor,
                FirstParts: tl.tensor, Sinks: tl.tensor, Out: tl.tensor,
                TOKENS: tl.constexpr, H: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, ROWS: tl.constexpr,
                STEP: tl.constexpr) -> None:  # fmt: skip
    """Weighs each part by its share of the softmax's total. A sink is one more part, whose value is 0."""
    if Windows is not None:
        FirstParts += tl.load(Windows + 2 * tl.load(Layer) + 1) * (TOKENS + 1)
    row, d = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DP)[None, :]
    token, head, exists = row // H, row % H, row < TOKENS * H
    first = tl.load(FirstParts + token, exists, 0)
    count = tl.where(tl.load(Positions + token, exists, -1) >= 0, tl.load(FirstParts + token + 1, exists, 0) - first, 0)

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if Sinks is not None:
        peak, total = tl.load(Sinks + head).to(tl.float32) * _LOG2_E, total + 1
    out = tl.zeros([ROWS, DP], tl.float32)
    for done in range(0, tl.max(count, 0), STEP):
        part = done + tl.arange(0, STEP)[None, :]
        place, held = (first[:, None] + part) * H + head[:, None], part < count[:, None]
        log_totals = tl.load(LogTotals + place, held, -float("inf"))
        values = tl.load(Parts + place[:, :, None] * D + d[None], held[:, :, None] & (d < D)[None], 0.0)
        new_peak = tl.maximum(peak, tl.max(log_totals, 1))
        weights, fade = tl.exp2(log_totals - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        out = out * fade[:, None] + tl.sum(values * weights[:, :, None], 1)

    out /= tl.maximum(total, 1e-30)[:, None]  # padding has no parts
    tl.store(Out + row[:, None] * D + d, out.to(Out.dtype.element_ty), exists[:, None] & (d < D))
