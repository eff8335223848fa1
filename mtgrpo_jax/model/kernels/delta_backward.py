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
from mtgrpo_jax.model.kernels.delta_tiles import SIZE, Layer, dot, entry, load_nodes, scalars_at, store_tile, tile_at
from mtgrpo_jax.model.kernels.launch import shared_bytes

_SMALLEST_BETA = tl.constexpr(1e-30)


def backward(layer: Layer, q: Array, k: Array, saved: ByChunk, plan: Schedule, d_out: Array) -> tuple[Array, ...]:
    """Returns the gradients of q, k, v, g and log_beta. The first three may hold anything in their rows of padding."""
    assert plan.children is not None and plan.sees is not None and plan.places is not None
    chunks, shaped = len(plan.table), jax.ShapeDtypeStruct
    by_key_head, tiling = (layer.key_heads, chunks), chunk_tiling(layer)
    per_node = shaped((chunks, layer.heads, CHUNK), jnp.float32)
    both_read = plan.table, plan.subtree_end, q, k, saved.scalars, saved.states, saved.updates

    outputs = q, saved.updates, shaped((chunks, layer.key_heads, CHUNK, CHUNK), q.dtype), per_node, per_node
    dq, d_updates, d_scores, *d_summed = layer.launch(
        delta_d_queries, by_key_head, tiling, (*both_read, d_out), outputs
    )

    walk = walk_tiling(layer)  # its turns load more than the forward walk's
    walk = walk._replace(stages=min(walk.stages, 2 if shared_bytes(layer.capability) >= 163 * 1024 else 1))
    inputs = plan.table, plan.segments, plan.counts, *plan.children, q, k, saved.scalars, saved.solve, d_out, d_updates
    grid = saved.states.shape[2] // walk.rows, layer.heads
    d_states, dv = layer.launch(delta_walk_back, grid, walk, inputs, (saved.states, d_out))

    inputs = *both_read, *plan.children, d_scores, d_states, dv
    dk, d_log_beta, *more = layer.launch(delta_d_keys, by_key_head, tiling, inputs, (k, per_node, per_node, per_node))
    dg = jnp.sum(jnp.where(plan.sees[:, None], sum(d_summed + more)[..., None], 0), axis=2)  # type: ignore[index]
    chunk, offset = jnp.divmod(plan.places, CHUNK)
    return dq, dk, dv, *(x.at[chunk, :, offset].get(mode="fill", fill_value=0) for x in (dg, d_log_beta))


@triton.jit
def _store_per_node(X: tl.tensor, slot: tl.tensor, values: tl.tensor) -> None:
    tl.store(X + slot * SIZE + tl.arange(0, SIZE), values)


@triton.jit
def _row_dots(tile: tl.tensor, X: tl.tensor, first: tl.tensor, stop: tl.tensor, head: tl.tensor,
              HEADS: tl.constexpr, D: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Of the tile with these nodes of X. They are loaded anew each time, since keeping them would spill registers."""
    return tl.sum(
        tile * load_nodes(X, first, stop, head, tl.arange(0, tile.shape[1]), SIZE, HEADS, D).to(tl.float32), 1
    )


@triton.jit
def _through_decays(d_log_decays: tl.tensor) -> tl.tensor:
    """The gradient of `summed`, given that of each `summed[i] - summed[j]`."""
    return tl.sum(d_log_decays, 1) - tl.sum(d_log_decays, 0)


@triton.jit
def delta_d_queries(Table: tl.tensor, End: tl.tensor, Q: tl.tensor, K: tl.tensor, Scalars: tl.tensor,
                    States: tl.tensor, Updates: tl.tensor, DOut: tl.tensor, DQ: tl.tensor, DUpdates: tl.tensor,
                    DScores: tl.tensor, DSummedInside: tl.tensor, DSummedFromStart: tl.tensor,
                    H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PK: tl.constexpr,
                    PV: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    """It also leaves the gradient of `Q K'`, and the part of the updates' that comes from the chunk's own outputs."""
    key_head, chunk, keys, values = tl.program_id(0), tl.program_id(1), tl.arange(0, PK), tl.arange(0, PV)
    first, stop = entry(Table, chunk, tiles.FIRST), entry(Table, chunk, tiles.STOP)
    if first < stop:
        q = load_nodes(Q, first, stop, key_head, keys, SIZE, KH, DK)
        k = load_nodes(K, first, stop, key_head, keys, SIZE, KH, DK)
        scores, d_scores = dot(q, tl.trans(k)), tl.zeros([SIZE, SIZE], tl.float32)
        for member in range(H // KH):
            head = key_head * (H // KH) + member
            slot = chunk * H + head
            decay = tiles.slot_decays(End, Scalars, slot, first, stop)
            d_out = load_nodes(DOut, first, stop, head, values, SIZE, H, DV)
            decayed = (scores * decay).to(q.dtype)
            d_own = dot(d_out, tl.load(tile_at(Updates, slot, PV, SIZE))) * decay
            d_scores += d_own
            _store_per_node(DSummedInside, slot, _through_decays(tiles.below_diagonal(d_own * scores)))
            store_tile(DUpdates, slot, dot(tl.trans(d_out), decayed))
        store_tile(DScores, chunk * KH + key_head, d_scores)

        dq = dot(d_scores.to(k.dtype), k)
        for member in range(H // KH):
            head = key_head * (H // KH) + member
            slot = chunk * H + head
            d_out = load_nodes(DOut, first, stop, head, values, SIZE, H, DV)
            part = dot(d_out, tl.load(tile_at(States, slot, PV, PK)))
            part *= tl.load(scalars_at(Scalars, slot, tiles.FROM_START))[:, None]
            dq += part
            _store_per_node(DSummedFromStart, slot, _row_dots(part, Q, first, stop, key_head, KH, DK))
        tiles.store_nodes(DQ, dq, first, stop, key_head, keys, KH, DK)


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
            d_updates += dot(d_child, tl.trans(k_last)) * tl.load(scalars_at(Scalars, child, tiles.TO_LINK))[None, :]
            d_state += d_child.to(tl.float32) * tiles.link_decay(Scalars, child)
        for turn in tl.range(0, end - begin, num_stages=STAGES):
            chunk = end - 1 - turn
            slot, first = chunk * H + head, start + (chunk - begin) * SIZE
            q = load_nodes(Q, first, stop, key_head, keys, SIZE, KH, DK)
            d_updates += tl.load(tile_at(DUpdates, slot * (PV // ROWS) + block, ROWS, SIZE)).to(tl.float32)
            dv = dot(d_updates.to(q.dtype), tl.load(tile_at(Solve, slot, SIZE, SIZE)))
            tiles.store_nodes(DValues, tl.trans(dv.to(q.dtype)), first, stop, head, values, H, DV)

            from_start = tl.load(scalars_at(Scalars, slot, tiles.FROM_START))[None, :]
            d_out = tl.trans(load_nodes(DOut, first, stop, head, values, SIZE, H, DV)).to(tl.float32)
            d_state = dot((d_out * from_start).to(q.dtype), q, d_state)
            k = load_nodes(K, first, stop, key_head, keys, SIZE, KH, DK)
            d_state = dot((-dv * from_start).to(q.dtype), k, d_state)
            rounded = d_state.to(q.dtype)
            store_tile(DStates, slot * (PV // ROWS) + block, rounded)

            # After the segment's first chunk these are not used: its parent adds up all its children, as above.
            k_above = load_nodes(K, tl.maximum(first - SIZE, 0), first, key_head, keys, SIZE, KH, DK)
            d_updates = dot(rounded, tl.trans(k_above)) * tl.load(scalars_at(Scalars, slot, tiles.TO_LINK))[None, :]
            d_state *= tiles.link_decay(Scalars, slot)
        tl.debug_barrier()  # earlier segments read what other threads of this program have just written


@triton.jit
def delta_d_keys(Table: tl.tensor, End: tl.tensor, Q: tl.tensor, K: tl.tensor, Scalars: tl.tensor,
                 States: tl.tensor, Updates: tl.tensor, Children: tl.tensor, Bounds: tl.tensor, DScores: tl.tensor,
                 DStates: tl.tensor, DValues: tl.tensor, DKeys: tl.tensor, DLogBeta: tl.tensor,
                 DSummedInside: tl.tensor, DSummedFromStart: tl.tensor,
                 H: tl.constexpr, KH: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PK: tl.constexpr,
                 PV: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    key_head, chunk, keys, values = tl.program_id(0), tl.program_id(1), tl.arange(0, PK), tl.arange(0, PV)
    first, stop = entry(Table, chunk, tiles.FIRST), entry(Table, chunk, tiles.STOP)
    if first < stop:
        nodes, k = first + tl.arange(0, SIZE), load_nodes(K, first, stop, key_head, keys, SIZE, KH, DK)
        overlaps, d_overlaps = dot(k, tl.trans(k)), tl.zeros([SIZE, SIZE], tl.float32)
        for member in range(H // KH):
            head = key_head * (H // KH) + member
            slot = chunk * H + head
            dv = load_nodes(DValues, first, stop, head, values, SIZE, H, DV)
            pairs = dot(dv, tl.load(tile_at(Updates, slot, PV, SIZE)))
            # A node's update is proportional to its beta, and dv is beta times that update's gradient.
            diagonal = tl.sum(tl.where(nodes[:, None] == nodes[None, :], pairs, 0.0), 1)
            beta = tl.maximum(tl.load(scalars_at(Scalars, slot, tiles.BETA)), _SMALLEST_BETA)
            _store_per_node(DLogBeta, slot, diagonal / beta)
            d_own = tiles.below_diagonal(-pairs * tiles.slot_decays(End, Scalars, slot, first, stop))
            d_overlaps += d_own
            _store_per_node(DSummedInside, slot, _through_decays(d_own * overlaps))

        rounded = d_overlaps.to(k.dtype)
        dk = dot(tl.trans(rounded), k, dot(rounded, k))
        d_scores = tl.load(tile_at(DScores, chunk * KH + key_head, SIZE, SIZE))
        dk = dot(tl.trans(d_scores), load_nodes(Q, first, stop, key_head, keys, SIZE, KH, DK), dk)
        for member in range(H // KH):
            head = key_head * (H // KH) + member
            slot = chunk * H + head
            dv = load_nodes(DValues, first, stop, head, values, SIZE, H, DV)
            part = dot(dv, tl.load(tile_at(States, slot, PV, PK)))
            part *= -tl.load(scalars_at(Scalars, slot, tiles.FROM_START))[:, None]
            dk += part
            d_summed = _row_dots(part, K, first, stop, key_head, KH, DK)
            for n in range(tl.load(Bounds + chunk), tl.load(Bounds + chunk + 1)):
                child = tl.load(Children + n)
                linked, d_decay = _through_link(States, Updates, DStates, slot, child * H + head, PK, PV, STEP)
                linked *= tl.load(scalars_at(Scalars, child * H + head, tiles.TO_LINK))[:, None]
                dk += linked
                d_to_link = _row_dots(linked, K, first, stop, key_head, KH, DK)
                at_link = tl.sum(d_to_link, 0) + d_decay * tiles.link_decay(Scalars, child * H + head)
                d_summed += tl.where(nodes == entry(Table, child, tiles.LINK), at_link, 0.0) - d_to_link
            _store_per_node(DSummedFromStart, slot, d_summed)
        tiles.store_nodes(DKeys, dk, first, stop, key_head, keys, KH, DK)


@triton.jit
def _through_link(States: tl.tensor, Updates: tl.tensor, DStates: tl.tensor, slot: tl.tensor, child: tl.tensor,
                  PK: tl.constexpr, PV: tl.constexpr, STEP: tl.constexpr) -> tuple:  # fmt: skip
    """From the gradient of a child's starting state, those of `to_link * K` and of `link_decay`."""
    d_keys, d_decay = tl.zeros([SIZE, PK], tl.float32), tl.zeros([STEP], tl.float32)
    for block in range(PV // STEP):
        d_child = tl.load(tile_at(DStates, child * (PV // STEP) + block, STEP, PK))
        state = tl.load(tile_at(States, slot * (PV // STEP) + block, STEP, PK))
        d_decay += tl.sum(d_child.to(tl.float32) * state.to(tl.float32), 1)
        d_keys = dot(tl.trans(tl.load(tile_at(Updates, slot * (PV // STEP) + block, STEP, SIZE))), d_child, d_keys)
    return d_keys, tl.sum(d_decay, 0)
