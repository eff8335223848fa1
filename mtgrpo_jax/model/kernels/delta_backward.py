"""The gated delta rule's backward pass in Triton, in the terms of `delta_forward.py`.

`delta_d_queries` needs no other chunk. `delta_walk_back` hands the states' gradients from children to parents, and
finds those of the values on its way. `delta_d_keys` then has all it needs. No kernel adds onto what another program
writes, so the results are repeatable.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.kernels import delta_tiles as tiles
from mtgrpo_jax.model.kernels.delta_forward import ByChunk, chunk_tiling, walk_tiling
from mtgrpo_jax.model.kernels.delta_schedule import CHUNK, Schedule
from mtgrpo_jax.model.kernels.delta_tiles import SIZE, Layer, entry, load_nodes, scalars_at, store_tile, tile_at
from mtgrpo_jax.model.kernels.launch import padded, shared_bytes

_SMALLEST_BETA = tl.constexpr(1e-30)
# The walk back holds more than the forward one, in registers and in shared memory.
_MOST_WALK_ROWS = 32
_BYTES_FOR_THREE_STAGES = 160 * 1024


def backward(layer: Layer, q: Array, k: Array, saved: ByChunk, plan: Schedule, d_out: Array) -> tuple[Array, ...]:
    """Returns the gradients of q, k, v, g and log_beta. The first three may hold anything in their rows of padding."""
    assert plan.children is not None and plan.sees is not None and plan.places is not None
    chunks, shaped = len(plan.table), jax.ShapeDtypeStruct
    by_key_head, tiling = (layer.key_heads, chunks), chunk_tiling(layer)
    # The gradient of `summed` has a part from inside the chunk, and one from each block of key channels.
    parts = shaped((chunks, layer.heads, 1 + padded(layer.key_dim) // tiling.step, CHUNK), jnp.float32)
    both_read = plan.table, plan.subtree_end, q, k, saved.scalars, saved.states, saved.updates

    outputs = [q, saved.updates, shaped((chunks, layer.key_heads, CHUNK, CHUNK), q.dtype), parts]
    dq, d_updates, d_scores, via_q = layer.launch(delta_d_queries, by_key_head, tiling, (*both_read, d_out), outputs)

    walk = walk_tiling(layer)
    walk = walk._replace(rows=min(walk.rows, _MOST_WALK_ROWS))
    if shared_bytes(layer.capability) < _BYTES_FOR_THREE_STAGES:
        walk = walk._replace(stages=min(walk.stages, 2))
    order = plan.table, plan.segments, plan.counts, *plan.children
    inputs = [*order, q, k, saved.scalars, saved.solve, d_out, d_updates]
    grid = saved.states.shape[2] // walk.rows, layer.heads
    d_states, dv = layer.launch(delta_walk_back, grid, walk, inputs, (saved.states, d_out))

    inputs = [*both_read, *plan.children, d_scores, d_states, dv]
    outputs = [k, shaped((chunks, layer.heads, CHUNK), jnp.float32), parts]
    dk, d_log_beta, via_k = layer.launch(delta_d_keys, by_key_head, tiling, inputs, outputs)
    d_summed = jnp.sum(via_q + via_k, axis=2)
    dg = jnp.sum(jnp.where(plan.sees[:, None], d_summed[..., None], 0), axis=2)
    chunk, offset = jnp.divmod(plan.places, CHUNK)
    return dq, dk, dv, *(x.at[chunk, :, offset].get(mode="fill", fill_value=0) for x in (dg, d_log_beta))


@triton.jit
def _store_part(DSummed: tl.tensor, slot: tl.tensor, part: tl.tensor, values: tl.tensor, BLOCKS: tl.constexpr) -> None:
    tl.store(DSummed + (slot * (1 + BLOCKS) + part) * SIZE + tl.arange(0, SIZE), values)


@triton.jit
def _load_state(States: tl.tensor, slot: tl.tensor, values: tl.tensor, keys: tl.tensor, PK: tl.constexpr,
                PV: tl.constexpr) -> tl.tensor:  # fmt: skip
    return tl.load(States + slot.to(tl.int64) * (PV * PK) + (values[:, None] * PK + keys[None, :]))


@triton.jit
def _through_decays(d_log_decays: tl.tensor) -> tl.tensor:
    """The gradient of `summed`, given that of each `summed[i] - summed[j]`."""
    return tl.sum(d_log_decays, 1) - tl.sum(d_log_decays, 0)


@triton.jit
def delta_d_queries(Table: tl.tensor, End: tl.tensor, Q: tl.tensor, K: tl.tensor, Scalars: tl.tensor,
                    States: tl.tensor, Updates: tl.tensor, DOut: tl.tensor, DQ: tl.tensor, DUpdates: tl.tensor,
                    DScores: tl.tensor, DSummed: tl.tensor,
                    H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PK: tl.constexpr,
                    PV: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    """It also leaves the gradient of `Q K'`, and the part of the updates' that comes from the chunk's own outputs."""
    key_head, chunk, keys, values = tl.program_id(0), tl.program_id(1), tl.arange(0, PK), tl.arange(0, PV)
    first, stop = entry(Table, chunk, tiles.FIRST), entry(Table, chunk, tiles.STOP)
    if first < stop:
        q = load_nodes(Q, first, stop, key_head, keys, SIZE, KH, DK)
        k = load_nodes(K, first, stop, key_head, keys, SIZE, KH, DK)
        scores = tl.dot(q, tl.trans(k))
        for member in range(H // KH):  # apart from the next loop, with which it would spill registers
            head = key_head * (H // KH) + member
            decayed = (scores * tiles.slot_decays(End, Scalars, chunk * H + head, first, stop)).to(q.dtype)
            d_out = load_nodes(DOut, first, stop, head, values, SIZE, H, DV)
            store_tile(DUpdates, chunk * H + head, tl.dot(tl.trans(d_out), decayed))

        d_scores = tl.zeros([SIZE, SIZE], tl.float32)
        for member in range(H // KH):
            head = key_head * (H // KH) + member
            slot = chunk * H + head
            d_out = load_nodes(DOut, first, stop, head, values, SIZE, H, DV)
            d_own = tl.dot(d_out, tl.load(tile_at(Updates, slot, PV, SIZE)))
            d_own *= tiles.slot_decays(End, Scalars, slot, first, stop)
            d_scores += d_own
            _store_part(DSummed, slot, 0, _through_decays(tiles.below_diagonal(d_own * scores)), PK // STEP)
        store_tile(DScores, chunk * KH + key_head, d_scores)

        rounded = d_scores.to(k.dtype)
        for block in range(PK // STEP):
            own = block * STEP + tl.arange(0, STEP)
            dq = tl.dot(rounded, load_nodes(K, first, stop, key_head, own, SIZE, KH, DK))
            q_block = load_nodes(Q, first, stop, key_head, own, SIZE, KH, DK).to(tl.float32)
            for member in range(H // KH):
                head = key_head * (H // KH) + member
                slot = chunk * H + head
                d_out = load_nodes(DOut, first, stop, head, values, SIZE, H, DV)
                part = tl.dot(d_out, _load_state(States, slot, values, own, PK, PV))
                part *= tl.load(scalars_at(Scalars, slot, tiles.FROM_START))[:, None]
                dq += part
                _store_part(DSummed, slot, 1 + block, tl.sum(part * q_block, 1), PK // STEP)
            tiles.store_nodes(DQ, dq, first, stop, key_head, own, KH, DK)


@triton.jit
def delta_walk_back(Table: tl.tensor, Segments: tl.tensor, Counts: tl.tensor, Children: tl.tensor, Bounds: tl.tensor,
                    Q: tl.tensor, K: tl.tensor, Scalars: tl.tensor, Solve: tl.tensor, DOut: tl.tensor,
                    DUpdates: tl.tensor, DStates: tl.tensor, DValues: tl.tensor,
                    H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PK: tl.constexpr,
                    PV: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr,
                    STEP: tl.constexpr) -> None:  # fmt: skip
    """A turn begins with what the chunk's children add to the gradients of its state and its updates."""
    block, head, count = tl.program_id(0), tl.program_id(1), tl.load(Counts + 1)
    key_head, keys, values = head // (H // KH), tl.arange(0, PK), block * ROWS + tl.arange(0, ROWS)
    for done in range(count):
        begin, end = tl.load(Segments + count - done - 1), tl.load(Segments + count - done)
        start, stop = entry(Table, begin, tiles.FIRST), entry(Table, end - 1, tiles.STOP)
        d_state, d_updates = tl.zeros([ROWS, PK], tl.float32), tl.zeros([ROWS, SIZE], tl.float32)
        for n in tl.range(tl.load(Bounds + end - 1), tl.load(Bounds + end), num_stages=1):
            child = tl.load(Children + n) * H + head
            k_last = load_nodes(K, start + (end - 1 - begin) * SIZE, stop, key_head, keys, SIZE, KH, DK)
            d_child = tl.load(tile_at(DStates, child * (PV // ROWS) + block, ROWS, PK))
            d_updates += tl.dot(d_child, tl.trans(k_last)) * tl.load(scalars_at(Scalars, child, tiles.TO_LINK))[None, :]
            d_state += d_child.to(tl.float32) * tiles.link_decay(Scalars, child)
        for turn in tl.range(0, end - begin, num_stages=STAGES):
            chunk = end - 1 - turn
            slot, first = chunk * H + head, start + (chunk - begin) * SIZE
            from_start = tl.load(scalars_at(Scalars, slot, tiles.FROM_START))[None, :]
            k = load_nodes(K, first, stop, key_head, keys, SIZE, KH, DK)
            d_updates += tl.load(tile_at(DUpdates, slot * (PV // ROWS) + block, ROWS, SIZE)).to(tl.float32)
            dv = tl.dot(d_updates.to(k.dtype), tl.load(tile_at(Solve, slot, SIZE, SIZE)))
            tiles.store_nodes(DValues, tl.trans(dv.to(k.dtype)), first, stop, head, values, H, DV)
            d_state = tl.dot((-dv * from_start).to(k.dtype), k, d_state)

            q = load_nodes(Q, first, stop, key_head, keys, SIZE, KH, DK)
            d_out = tl.trans(load_nodes(DOut, first, stop, head, values, SIZE, H, DV)).to(tl.float32)
            d_state = tl.dot((d_out * from_start).to(q.dtype), q, d_state)
            rounded = d_state.to(q.dtype)
            store_tile(DStates, slot * (PV // ROWS) + block, rounded)

            # After the segment's first chunk these are not used: its parent adds up all its children, as above.
            k_above = load_nodes(K, tl.maximum(first - SIZE, 0), first, key_head, keys, SIZE, KH, DK)
            d_updates = tl.dot(rounded, tl.trans(k_above)) * tl.load(scalars_at(Scalars, slot, tiles.TO_LINK))[None, :]
            d_state *= tiles.link_decay(Scalars, slot)
        tl.debug_barrier()  # earlier segments read what other threads of this program have just written


@triton.jit
def delta_d_keys(Table: tl.tensor, End: tl.tensor, Q: tl.tensor, K: tl.tensor, Scalars: tl.tensor,
                 States: tl.tensor, Updates: tl.tensor, Children: tl.tensor, Bounds: tl.tensor, DScores: tl.tensor,
                 DStates: tl.tensor, DValues: tl.tensor, DKeys: tl.tensor, DLogBeta: tl.tensor,
                 DSummed: tl.tensor,
                 H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PK: tl.constexpr,
                 PV: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    key_head, chunk, keys, values = tl.program_id(0), tl.program_id(1), tl.arange(0, PK), tl.arange(0, PV)
    first, stop = entry(Table, chunk, tiles.FIRST), entry(Table, chunk, tiles.STOP)
    if first < stop:
        nodes, k = first + tl.arange(0, SIZE), load_nodes(K, first, stop, key_head, keys, SIZE, KH, DK)
        overlaps, d_overlaps = tl.dot(k, tl.trans(k)), tl.zeros([SIZE, SIZE], tl.float32)
        for member in range(H // KH):
            head = key_head * (H // KH) + member
            slot = chunk * H + head
            dv = load_nodes(DValues, first, stop, head, values, SIZE, H, DV)
            pairs = tl.dot(dv, tl.load(tile_at(Updates, slot, PV, SIZE)))
            # A node's update is proportional to its beta, and dv is beta times that update's gradient.
            diagonal = tl.sum(tl.where(nodes[:, None] == nodes[None, :], pairs, 0.0), 1)
            beta = tl.maximum(tl.load(scalars_at(Scalars, slot, tiles.BETA)), _SMALLEST_BETA)
            tl.store(DLogBeta + slot * SIZE + tl.arange(0, SIZE), diagonal / beta)
            d_own = tiles.below_diagonal(-pairs * tiles.slot_decays(End, Scalars, slot, first, stop))
            d_overlaps += d_own
            _store_part(DSummed, slot, 0, _through_decays(d_own * overlaps), PK // STEP)

        symmetric = (d_overlaps + tl.trans(d_overlaps)).to(k.dtype)
        for block in range(PK // STEP):
            own = block * STEP + tl.arange(0, STEP)
            k_block = load_nodes(K, first, stop, key_head, own, SIZE, KH, DK)
            d_scores = tl.load(tile_at(DScores, chunk * KH + key_head, SIZE, SIZE))
            dk = tl.dot(
                tl.trans(d_scores), load_nodes(Q, first, stop, key_head, own, SIZE, KH, DK), tl.dot(symmetric, k_block)
            )
            for member in range(H // KH):
                head = key_head * (H // KH) + member
                slot = chunk * H + head
                dv = load_nodes(DValues, first, stop, head, values, SIZE, H, DV)
                part = tl.dot(dv, _load_state(States, slot, values, own, PK, PV))
                part *= -tl.load(scalars_at(Scalars, slot, tiles.FROM_START))[:, None]
                dk += part
                d_summed = tl.sum(part * k_block.to(tl.float32), 1)
                for n in range(tl.load(Bounds + chunk), tl.load(Bounds + chunk + 1)):
                    child = tl.load(Children + n)
                    linked, d_decay = _through_link(States, Updates, DStates, slot, child * H + head, own, PK, PV)
                    linked *= tl.load(scalars_at(Scalars, child * H + head, tiles.TO_LINK))[:, None]
                    dk += linked
                    d_to_link = tl.sum(linked * k_block.to(tl.float32), 1)
                    at_link = tl.sum(d_to_link, 0) + d_decay * tiles.link_decay(Scalars, child * H + head)
                    d_summed += tl.where(nodes == entry(Table, child, tiles.LINK), at_link, 0.0) - d_to_link
                _store_part(DSummed, slot, 1 + block, d_summed, PK // STEP)
            tiles.store_nodes(DKeys, dk, first, stop, key_head, own, KH, DK)


@triton.jit
def _through_link(States: tl.tensor, Updates: tl.tensor, DStates: tl.tensor, slot: tl.tensor, child: tl.tensor,
                  keys: tl.tensor, PK: tl.constexpr, PV: tl.constexpr) -> tuple:  # fmt: skip
    """From the gradient of these channels of a child's starting state, those of `to_link * K` and of `link_decay`."""
    HEIGHT: tl.constexpr = PV if PV < 64 else 64
    d_keys, d_decay = tl.zeros([SIZE, keys.shape[0]], tl.float32), tl.zeros([HEIGHT], tl.float32)
    for block in range(PV // HEIGHT):
        values = block * HEIGHT + tl.arange(0, HEIGHT)
        d_child, state = (
            _load_state(DStates, child, values, keys, PK, PV),
            _load_state(States, slot, values, keys, PK, PV),
        )
        d_decay += tl.sum(d_child.to(tl.float32) * state.to(tl.float32), 1)
        d_keys = tl.dot(
            tl.trans(tl.load(tile_at(Updates, slot * (PV // HEIGHT) + block, HEIGHT, SIZE))), d_child, d_keys
        )
    return d_keys, tl.sum(d_decay, 0)
