"""The gated delta rule's forward pass in Triton, in the chunked form that `delta_rule.py` explains.

With S for a chunk's starting state, D for the decays between its nodes and F for those from its start:

    solve   = (I + beta * below_diagonal(K K' * D))^-1 * beta'     `delta_prepare`, for all chunks at once
    updates = solve (V - F * K S)                                  `delta_walk`, from chunk to chunk
    next S  = link_decay * S + K' (to_link * updates)
    out     = F * Q S + (Q K' * D) updates                         `delta_outputs`, for all chunks at once

The walk carries S in float32, also across forks. Only the operands of products are rounded to the model's type.
States and updates are stored with their value channels first, so that the walk's products need no transposition.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mtgrpo_jax.model.array_types import Array, Float
from mtgrpo_jax.model.kernels import delta_tiles as tiles
from mtgrpo_jax.model.kernels.delta_schedule import CHUNK, Schedule
from mtgrpo_jax.model.kernels.delta_tiles import SIZE, Layer, entry, load_nodes, scalars_at, store_tile, tile_at
from mtgrpo_jax.model.kernels.launch import INTERPRETER, Tiling, padded

_LEVELS = tl.constexpr((CHUNK - 1).bit_length())
# By card and variant: the value channels of one head's state that a program of the walk holds, and its stages.
_WALKS = {90: ((64, 3), (32, 3), (16, 3)), INTERPRETER: ((128, 1), (32, 1), (16, 1))}
_OTHER_WALKS = (32, 3), (16, 3), (32, 2)


class ByChunk(NamedTuple):
    """What the forward pass leaves for the backward one. Unused chunks may hold anything."""

    scalars: Float[Array, "chunks heads scalars size"]
    solve: Float[Array, "chunks heads size size"]
    states: Float[Array, "chunks heads value_dim key_dim"]
    updates: Float[Array, "chunks heads value_dim size"]


def walk_tiling(layer: Layer) -> Tiling:
    rows, stages = _WALKS.get(layer.capability, _OTHER_WALKS)[layer.variant]
    if layer.key_dim > 128:
        rows, stages = 16, 1  # there is no room to load chunks ahead
    return Tiling(min(rows, padded(layer.value_dim)), CHUNK, 4, stages)


def chunk_tiling(layer: Layer) -> Tiling:
    """For the kernels that take all chunks at once. `step` is in key channels."""
    return Tiling(CHUNK, min(64, padded(layer.key_dim)), 4, 1)


def forward(
    layer: Layer, q: Array, k: Array, v: Array, g: Array, log_beta: Array, plan: Schedule, given: Array | None = None
) -> tuple[Array, Array, ByChunk]:
    """Returns the outputs by node, and the float32 state at the start of each segment's last chunk.

    With `given` the segments are independent, and each starts from its state there. Both are padded tiles.
    """
    chunks, heads, shaped = len(plan.table), layer.heads, jax.ShapeDtypeStruct
    keys, values = padded(layer.key_dim), padded(layer.value_dim)
    scalars, solve = layer.launch(
        delta_prepare,
        (heads, chunks),
        chunk_tiling(layer),
        (plan.table, plan.subtree_end, k, g, log_beta),
        (
            shaped((chunks, heads, tiles.SCALARS.value, CHUNK), jnp.float32),
            shaped((chunks, heads, CHUNK, CHUNK), v.dtype),
        ),
    )
    tiling = walk_tiling(layer)
    states, updates, last_states = layer.launch(
        delta_walk,
        (values // tiling.rows, heads, 1 if given is None else len(given)),
        tiling,
        (plan.table, plan.segments, plan.counts, k, v, scalars, solve, given),
        (
            shaped((chunks, heads, values, keys), v.dtype),
            shaped((chunks, heads, values, CHUNK), v.dtype),
            shaped((len(plan.segments) - 1, heads, values, keys), jnp.float32),
        ),
    )
    inputs = plan.table, plan.subtree_end, plan.counts, q, k, scalars, states, updates
    (out,) = layer.launch(delta_outputs, (heads, chunks), chunk_tiling(layer), inputs, [v], N=len(v))
    return out, last_states, ByChunk(scalars=scalars, solve=solve, states=states, updates=updates)


@triton.jit
def _inverse(lower: tl.tensor, OPERANDS: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly lower triangle, from blocks of 2, 4 and so on."""
    differs = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(differs == 0, 1.0, tl.where(differs == 1, -lower, 0.0))
    for level in range(1, _LEVELS):
        blocks = inverse.to(OPERANDS)
        between = tl.where(differs >> level == 1, -lower, 0.0).to(OPERANDS)
        inverse = tl.dot(tl.dot(blocks, between).to(OPERANDS), blocks, inverse)
    return inverse


@triton.jit
def delta_prepare(Table: tl.tensor, End: tl.tensor, K: tl.tensor, G: tl.tensor, LogBeta: tl.tensor,
                  Scalars: tl.tensor, Solve: tl.tensor,
                  H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, PK: tl.constexpr,
                  ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    head, chunk = tl.program_id(0), tl.program_id(1)
    first, stop = entry(Table, chunk, tiles.FIRST), entry(Table, chunk, tiles.STOP)
    link, slot = entry(Table, chunk, tiles.LINK), chunk * H + head
    if (first < stop) | (link >= 0):
        above = entry(Table, chunk, tiles.PARENT_FIRST) + tl.arange(0, SIZE)
        on_path = link < tl.load(End + above, above <= link, -1)
        g_above = tl.load(G + above * H + head, on_path, 0.0)
        after = tl.sum(tl.where(above[None, :] > above[:, None], g_above[None, :], 0.0), 1)
        tl.store(scalars_at(Scalars, slot, tiles.TO_LINK), tl.where(on_path, tl.exp(after), 0.0))
        tl.store(scalars_at(Scalars, slot, tiles.LINK_DECAY), tl.exp(tl.sum(g_above, 0)) + tl.zeros([SIZE], tl.float32))

        nodes, sees = first + tl.arange(0, SIZE), tiles.visible(End, first, stop)
        summed = tl.sum(tl.where(sees, tl.load(G + nodes * H + head, nodes < stop, 0.0)[None, :], 0.0), 1)
        beta = tl.exp(tl.load(LogBeta + nodes * H + head, nodes < stop, -float("inf")))
        tl.store(scalars_at(Scalars, slot, tiles.SUMMED), summed)
        tl.store(scalars_at(Scalars, slot, tiles.FROM_START), tl.exp(summed))
        tl.store(scalars_at(Scalars, slot, tiles.BETA), beta)

        # This is `solve` with beta moved to the other side, which keeps its precision where beta is tiny.
        k = load_nodes(K, first, stop, head // (H // KH), tl.arange(0, PK), SIZE, KH, DK)
        lower = tiles.below_diagonal(tl.dot(k, tl.trans(k)) * tiles.decays(sees, summed)) * beta[None, :]
        # Its entries lie between -1 and 1, so float16 holds them, with three more bits than bfloat16.
        inverse = _inverse(lower, tl.float32 if k.dtype == tl.float32 else tl.float16)
        store_tile(Solve, slot, inverse * beta[:, None])


@triton.jit
def delta_walk(Table: tl.tensor, Segments: tl.tensor, Counts: tl.tensor, K: tl.tensor, V: tl.tensor,
               Scalars: tl.tensor, Solve: tl.tensor, Given: tl.tensor, States: tl.tensor, Updates: tl.tensor,
               LastStates: tl.tensor,
               H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PK: tl.constexpr,
               PV: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    """A turn begins with the state and the updates of the chunk's parent."""
    block, head, run = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_head, keys, values = head // (H // KH), tl.arange(0, PK), block * ROWS + tl.arange(0, ROWS)
    own, per_chunk = head * (PV // ROWS) + block, H * (PV // ROWS)  # in tiles of the states or the updates
    last_run = tl.load(Counts + 1) if Given is None else run + 1
    for segment in range(run, last_run):
        begin, end = tl.load(Segments + segment), tl.load(Segments + segment + 1)
        start, stop = entry(Table, begin, tiles.FIRST), entry(Table, tl.maximum(end - 1, 0), tiles.STOP)
        parent_first = entry(Table, begin, tiles.PARENT_FIRST)
        state, updates = tl.zeros([ROWS, PK], tl.float32), tl.zeros([ROWS, SIZE], tl.float32)
        if Given is not None:
            state = tl.load(tile_at(Given, segment * per_chunk + own, ROWS, PK))
        elif entry(Table, begin, tiles.LINK) >= 0:
            parent, parent_segment = entry(Table, begin, tiles.PARENT), entry(Table, begin, tiles.PARENT_SEGMENT)
            state = tl.load(tile_at(LastStates, parent_segment * per_chunk + own, ROWS, PK))
            updates = tl.load(tile_at(Updates, parent * per_chunk + own, ROWS, SIZE)).to(tl.float32)
        for turn in tl.range(0, end - begin, num_stages=STAGES):
            slot, first = (begin + turn) * H + head, start + turn * SIZE
            above = tl.where(first == start, parent_first, first - SIZE)
            k_above = load_nodes(K, above, tl.minimum(first, stop), key_head, keys, SIZE, KH, DK)
            linked = (updates * tl.load(scalars_at(Scalars, slot, tiles.TO_LINK))[None, :]).to(k_above.dtype)
            state = tl.dot(linked, k_above, state * tiles.link_decay(Scalars, slot))

            k = load_nodes(K, first, stop, key_head, keys, SIZE, KH, DK)
            rounded = state.to(k.dtype)
            known = tl.dot(rounded, tl.trans(k)) * tl.load(scalars_at(Scalars, slot, tiles.FROM_START))[None, :]
            new = tl.trans(load_nodes(V, first, stop, head, values, SIZE, H, DV)).to(tl.float32) - known
            updates = tl.dot(new.to(k.dtype), tl.trans(tl.load(tile_at(Solve, slot, SIZE, SIZE))))
            store_tile(States, slot * (PV // ROWS) + block, rounded)
            store_tile(Updates, slot * (PV // ROWS) + block, updates)
        store_tile(LastStates, segment * per_chunk + own, state)
        tl.debug_barrier()  # later segments read what other threads of this program have just written


@triton.jit
def delta_outputs(Table: tl.tensor, End: tl.tensor, Counts: tl.tensor, Q: tl.tensor, K: tl.tensor,
                  Scalars: tl.tensor, States: tl.tensor, Updates: tl.tensor, Out: tl.tensor,
                  N: tl.constexpr, H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
                  PK: tl.constexpr, PV: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    head, chunk, values = tl.program_id(0), tl.program_id(1), tl.arange(0, PV)
    first, stop, slot = entry(Table, chunk, tiles.FIRST), entry(Table, chunk, tiles.STOP), chunk * H + head
    if first < stop:
        q = load_nodes(Q, first, stop, head // (H // KH), tl.arange(0, PK), SIZE, KH, DK)
        k = load_nodes(K, first, stop, head // (H // KH), tl.arange(0, PK), SIZE, KH, DK)
        scores = (tl.dot(q, tl.trans(k)) * tiles.slot_decays(End, Scalars, slot, first, stop)).to(q.dtype)
        out = tl.dot(q, tl.trans(tl.load(tile_at(States, slot, PV, PK))))
        out *= tl.load(scalars_at(Scalars, slot, tiles.FROM_START))[:, None]
        out = tl.dot(scores, tl.trans(tl.load(tile_at(Updates, slot, PV, SIZE))), out)
        tiles.store_nodes(Out, out, first, stop, head, values, H, DV)
    # No chunk holds the padding after the real nodes, so the programs share out the work of clearing it.
    padding = tl.load(Counts) + chunk * SIZE
    if padding < N:
        tiles.store_nodes(Out, tl.zeros([SIZE, PV], tl.float32), padding, N, head, values, H, DV)
