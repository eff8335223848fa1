"""Flash attention on prefix trees, in Triton. Query i sees key j when `j <= i < subtree_end[j]`, within its window.

Each program goes through a list of blocks: first those that it sees whole, which need no mask, then those that it sees
in part. It never reads the others. The backward pass is two kernels with no atomics, so its results are repeatable.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.ad_checkpoint import checkpoint_name

from mtgrpo_jax.model.array_types import Array, Float, Heads, Int
from mtgrpo_jax.model.kernels import ATTENDED
from mtgrpo_jax.model.kernels.launch import INTERPRETER, Tiling, launch, padded, shared_bytes

_LOG2_E = tl.constexpr(math.log2(math.e))  # the kernels' scores and log-sum-exps are in base 2


class Tilings(NamedTuple):
    forward: Tiling
    d_queries: Tiling
    d_keys: Tiling

    def padding(self, nodes: int) -> int:
        return -nodes % max(max(tiling.rows, tiling.step) for tiling in self)


# By the card's shared memory in KiB and the bytes of a head. The first row has the defaults, and tuning may take any
# kernel's tiling from another row.
_TILINGS = {
    (227, 128): [
        Tilings(Tiling(128, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)),
        Tilings(Tiling(128, 128, 8, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
        Tilings(Tiling(64, 64, 4, 3), Tiling(128, 32, 4, 3), Tiling(128, 32, 8, 4)),
    ],
    (227, 256): [
        Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
        Tilings(Tiling(128, 128, 8, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3)),
        Tilings(Tiling(64, 64, 4, 3), Tiling(128, 32, 8, 4), Tiling(128, 32, 8, 5)),
    ],
    (227, 512): [
        Tilings(Tiling(128, 32, 8, 3), Tiling(64, 32, 8, 2), Tiling(64, 16, 8, 3)),
        Tilings(Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2), Tiling(64, 16, 8, 2)),
        Tilings(Tiling(64, 32, 4, 2), Tiling(64, 32, 8, 3), Tiling(64, 16, 8, 4)),
    ],
    (163, 128): [
        Tilings(Tiling(128, 64, 8, 3), Tiling(128, 32, 4, 3), Tiling(64, 32, 4, 3)),
        Tilings(Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(128, 32, 8, 3)),
        Tilings(Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2)),
    ],
    (163, 256): [
        Tilings(Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 2)),
        Tilings(Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2)),
        Tilings(Tiling(128, 32, 8, 3), Tiling(128, 64, 8, 2), Tiling(128, 16, 8, 3)),
    ],
    (163, 512): [
        Tilings(Tiling(128, 32, 8, 2), Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 2)),
        Tilings(Tiling(64, 32, 8, 3), Tiling(64, 16, 8, 3), Tiling(32, 32, 8, 3)),
        Tilings(Tiling(64, 64, 8, 2), Tiling(32, 32, 8, 3), Tiling(32, 16, 8, 3)),
    ],
}


def tilings(capability: int, head_dim: int, dtype: Any, variants: Sequence[int] = (0, 0, 0)) -> Tilings:
    """Float32 gets no tensor cores, so it takes small tiles, as does a card with little shared memory."""
    if capability == INTERPRETER:
        return Tilings(*[Tiling(512, 512, 1, 1)] * 3)
    head_bytes = max(128, 2 * padded(head_dim))
    fitting = _TILINGS.get((shared_bytes(capability) // 1024, head_bytes))
    if fitting and jnp.dtype(dtype).itemsize == 2:
        return Tilings(*(fitting[variant][kernel] for kernel, variant in enumerate(variants)))
    small = Tiling(16, 16, 8, 1) if jnp.dtype(dtype).itemsize == 4 else Tiling(32, 32, 4, 2)
    return Tilings(small, small, small)


class Lists(NamedTuple):
    """For each program: `order[bounds[0]:bounds[1]]` need no mask, and `order[bounds[1]:bounds[2]]` do."""

    order: Int[Array, "trees programs blocks"]
    bounds: Int[Array, "trees programs 3"]


class Schedule(NamedTuple):
    """All that the kernels know of a micro-batch's trees. Layers with the same window share one."""

    subtree_end: Int[Array, "trees nodes"]
    depths: Int[Array, "trees nodes"] | None
    window: Int[Array, " trees"] | None
    lists: tuple[Lists, Lists, Lists]  # in the order of `Tilings`


def schedule(tiles: Tilings, subtree_end: Array, depths: Array | None = None, window: Any = None) -> Schedule:
    trees, nodes = subtree_end.shape
    padding = jnp.arange(nodes, nodes + tiles.padding(nodes)) + 1  # sees only itself
    ends = jnp.concatenate([subtree_end, jnp.broadcast_to(padding, (trees, len(padding)))], axis=1)
    depths = _pad(tiles, depths) if depths is not None and window else None

    def kinds(queries: int, keys: int) -> Int[Array, "trees query_blocks key_blocks"]:
        """0 where a block is seen whole, 1 where it may be seen in part, and 2 where it is not seen."""
        first_query, first_key = jnp.arange(0, ends.shape[1], queries)[:, None], jnp.arange(0, ends.shape[1], keys)
        key_ends = ends.reshape(trees, 1, -1, keys)
        some = (first_key < first_query + queries) & (key_ends.max(-1) > first_query)
        whole = (first_key + keys <= first_query) & (key_ends.min(-1) >= first_query + queries)
        if depths is not None:
            of_queries, of_keys = depths.reshape(trees, -1, 1, queries), depths.reshape(trees, 1, -1, keys)
            some &= of_queries.min(-1) - of_keys.max(-1) < window
            whole &= of_queries.max(-1) - of_keys.min(-1) < window
        return 2 - some.astype(jnp.int32) - whole

    def listed(kinds: Array) -> Lists:
        return Lists(jnp.argsort(kinds), jnp.sum(kinds[..., None] < jnp.arange(3), axis=-2))

    lists = (
        listed(kinds(tiles.forward.rows, tiles.forward.step)),
        listed(kinds(tiles.d_queries.rows, tiles.d_queries.step)),
        listed(kinds(tiles.d_keys.step, tiles.d_keys.rows).mT),
    )
    return Schedule(ends, depths, None if depths is None else jnp.full(trees, window), lists)


def tree_attention(
    capability: int,
    tiles: Tilings,
    q: Heads,
    k: Heads,
    v: Heads,
    plan: Schedule,
    sinks: Array | None = None,
    key_parts: int = 1,
) -> Heads:
    """A head's sink is one more score that every query has, and whose value is 0. See `d_keys` for `key_parts`."""
    sinks = None if sinks is None else sinks.astype(jnp.float32)
    return _attend(capability, tiles, key_parts, *(_pad(tiles, x) for x in (q, k, v)), sinks, plan)[:, : q.shape[1]]


def _pad(tiles: Tilings, x: Array) -> Array:
    return jnp.pad(x, [(0, 0), (0, tiles.padding(x.shape[1])), *[(0, 0)] * (x.ndim - 2)])


def _run(kernel: Any, capability: int, tiling: Tiling, plan: Schedule, lists: Lists, inputs: Any, outputs: Any) -> Any:
    """One program for each head of the first output, block of its rows, and tree."""
    (trees, nodes, heads, dim), kv_heads = inputs[0].shape, inputs[1].shape[2]
    grid = outputs[0].shape[2], nodes // tiling.rows, trees
    sizes = {"N": nodes, "H": heads, "KH": kv_heads, "D": dim, "DP": padded(dim), "SCALE": dim**-0.5}
    if kernel is tree_d_keys:
        sizes["PARTS"] = grid[0] // kv_heads
    return launch(kernel, capability, grid, tiling, (*plan[:3], *lists, *inputs), outputs, **sizes)


def forward(capability: int, tiles: Tilings, plan: Schedule, q: Heads, k: Heads, v: Heads, sinks: Any) -> list[Array]:
    """The output, and each query's log-sum-exp."""
    log_total = jax.ShapeDtypeStruct((len(q), q.shape[2], q.shape[1]), jnp.float32)
    return _run(tree_forward, capability, tiles.forward, plan, plan.lists[0], (q, k, v, sinks), (q, log_total))


class Backward(NamedTuple):
    """What both kernels of the backward pass read."""

    q: Heads
    k: Heads
    v: Heads
    d_out: Heads
    log_total: Float[Array, "trees heads nodes"]


def d_queries(capability: int, tiles: Tilings, plan: Schedule, given: Backward, out: Heads) -> list[Array]:
    """The gradient of the queries, and each query's `delta`."""
    results = given.q, given.log_total
    return _run(tree_d_queries, capability, tiles.d_queries, plan, plan.lists[1], (*given, out), results)


def d_keys(capability: int, tiles: Tilings, plan: Schedule, given: Backward, delta: Array, parts: int) -> list[Array]:
    """The gradients of the keys and the values.

    Every query sees a shared prompt, so with few key-value heads the card would wait for that prompt's few programs.
    Each list is therefore cut into `parts`, whose float32 results are summed afterwards.
    """
    trees, nodes, kv_heads, dim = given.k.shape
    like = jax.ShapeDtypeStruct((trees, nodes, kv_heads * parts, dim), jnp.float32 if parts > 1 else given.k.dtype)
    results = _run(tree_d_keys, capability, tiles.d_keys, plan, plan.lists[2], (*given, delta), (like, like))
    if parts == 1:
        return results
    return [x.reshape(trees, nodes, kv_heads, parts, dim).sum(3).astype(given.k.dtype) for x in results]


def _forward(
    capability: int, tiles: Tilings, key_parts: int, q: Heads, k: Heads, v: Heads, sinks: Any, plan: Schedule
) -> tuple:
    results = forward(capability, tiles, plan, q, k, v, sinks)
    # Without the barrier XLA runs the kernel twice: once for its result, and once straight into the stack that is kept.
    out, log_total = (checkpoint_name(jax.lax.optimization_barrier(x), ATTENDED) for x in results)
    return out, (q, k, v, sinks, plan, out, log_total)


def _backward(capability: int, tiles: Tilings, key_parts: int, saved: tuple, d_out: Heads) -> tuple:
    q, k, v, sinks, plan, out, log_total = saved
    given = Backward(q, k, v, d_out, log_total)
    dq, delta = d_queries(capability, tiles, plan, given, out)
    dk, dv = d_keys(capability, tiles, plan, given, delta, key_parts)
    d_sinks = None if sinks is None else -jnp.sum(jnp.exp(sinks[:, None] - log_total * math.log(2)) * delta, (0, 2))
    return dq, dk, dv, d_sinks, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _attend(
    capability: int, tiles: Tilings, key_parts: int, q: Heads, k: Heads, v: Heads, sinks: Any, plan: Schedule
) -> Heads:
    return _forward(capability, tiles, key_parts, q, k, v, sinks, plan)[0]


_attend.defvjp(_forward, _backward)

# In the kernels: N nodes, H heads and KH key-value heads of D channels, which a tile pads to DP. `base` is the place
# of a tree's first node among those of all trees.


@triton.jit
def _places(first: tl.tensor, head: tl.tensor, COUNT: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
            DP: tl.constexpr) -> tl.tensor:  # fmt: skip
    return (first.to(tl.int64) * H + head) * D + (tl.arange(0, COUNT)[:, None] * (H * D) + tl.arange(0, DP)[None, :])


@triton.jit
def _load(X: tl.tensor, first: tl.tensor, head: tl.tensor, COUNT: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
          DP: tl.constexpr) -> tl.tensor:  # fmt: skip
    """One head of COUNT nodes."""
    if D == DP:
        return tl.load(X + _places(first, head, COUNT, H, D, DP))
    else:
        return tl.load(X + _places(first, head, COUNT, H, D, DP), tl.arange(0, DP)[None, :] < D, 0.0)


@triton.jit
def _store(X: tl.tensor, tile: tl.tensor, first: tl.tensor, head: tl.tensor, H: tl.constexpr, D: tl.constexpr) -> None:
    places = _places(first, head, tile.shape[0], H, D, tile.shape[1])
    tl.store(X + places, tile.to(X.dtype.element_ty), tl.arange(0, tile.shape[1])[None, :] < D)


@triton.jit
def _listed(Order: tl.tensor, n: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The n-th block of a list. A loop reads it one turn ahead, so that Triton can prefetch the block itself."""
    return tl.load(Order + n, n < stop, 0)


@triton.jit
def _sees(End: tl.tensor, Depths: tl.tensor, Window: tl.tensor, base: tl.tensor, i: tl.tensor,
          j: tl.tensor) -> tl.tensor:  # fmt: skip
    seen = (j <= i) & (i < tl.load(End + base + j))
    if Window is not None:
        seen &= tl.load(Depths + base + i) - tl.load(Depths + base + j) < tl.load(Window)
    return seen


@triton.jit
def tree_forward(End: tl.tensor, Depths: tl.tensor, Window: tl.tensor, Order: tl.tensor, Bounds: tl.tensor,
                 Q: tl.tensor, K: tl.tensor, V: tl.tensor, Sinks: tl.tensor, Out: tl.tensor, LogTotal: tl.tensor,
                 N: tl.constexpr, H: tl.constexpr, KH: tl.constexpr, D: tl.constexpr, DP: tl.constexpr,
                 SCALE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    # Late blocks have the most to do, so they start first.
    head, block, tree = tl.program_id(0), N // ROWS - 1 - tl.program_id(1), tl.program_id(2)
    base, program, kv_head = tree * N, tree * (N // ROWS) + block, head // (H // KH)
    i = block * ROWS + tl.arange(0, ROWS)
    q = _load(Q, base + block * ROWS, head, ROWS, H, D, DP)
    peak, total, out = (
        tl.full([ROWS], -1e30, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, DP], tl.float32),
    )
    if Sinks is not None:
        peak, total = total + tl.load(Sinks + head) * _LOG2_E, total + 1
    for masked in tl.static_range(2):
        start, stop = tl.load(Bounds + program * 3 + masked), tl.load(Bounds + program * 3 + masked + 1)
        coming = _listed(Order + program * (N // STEP), start, stop)
        for n in range(start, stop):
            first, coming = coming * STEP, _listed(Order + program * (N // STEP), n + 1, stop)
            scores = tl.dot(q, tl.trans(_load(K, base + first, kv_head, STEP, KH, D, DP)), input_precision="ieee")
            if masked:
                j = first + tl.arange(0, STEP)
                scores = tl.where(_sees(End, Depths, Window, base, i[:, None], j[None, :]), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * _LOG2_E))
            p, fade = tl.exp2(scores * (SCALE * _LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * fade + tl.sum(p, 1)
            v = _load(V, base + first, kv_head, STEP, KH, D, DP)
            out = tl.dot(p.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
    _store(Out, out / total[:, None], base + block * ROWS, head, H, D)
    tl.store(LogTotal + (tree * H + head) * N + i, peak + tl.log2(total))


@triton.jit
def tree_d_queries(End: tl.tensor, Depths: tl.tensor, Window: tl.tensor, Order: tl.tensor, Bounds: tl.tensor,
                   Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, LogTotal: tl.tensor, Out: tl.tensor,
                   DQ: tl.tensor, Delta: tl.tensor,
                   N: tl.constexpr, H: tl.constexpr, KH: tl.constexpr, D: tl.constexpr, DP: tl.constexpr,
                   SCALE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    """It also leaves each query's `delta`, the product of its output and that output's gradient."""
    head, block, tree = tl.program_id(0), N // ROWS - 1 - tl.program_id(1), tl.program_id(2)
    base, program, kv_head = tree * N, tree * (N // ROWS) + block, head // (H // KH)
    i, own = block * ROWS + tl.arange(0, ROWS), base + block * ROWS
    q, d_out = _load(Q, own, head, ROWS, H, D, DP), _load(DOut, own, head, ROWS, H, D, DP)
    delta = tl.sum(d_out.to(tl.float32) * _load(Out, own, head, ROWS, H, D, DP).to(tl.float32), 1)
    tl.store(Delta + (tree * H + head) * N + i, delta)
    log_total, dq = tl.load(LogTotal + (tree * H + head) * N + i), tl.zeros([ROWS, DP], tl.float32)
    for masked in tl.static_range(2):
        start, stop = tl.load(Bounds + program * 3 + masked), tl.load(Bounds + program * 3 + masked + 1)
        coming = _listed(Order + program * (N // STEP), start, stop)
        for n in range(start, stop):
            first, coming = coming * STEP, _listed(Order + program * (N // STEP), n + 1, stop)
            k, v = _load(K, base + first, kv_head, STEP, KH, D, DP), _load(V, base + first, kv_head, STEP, KH, D, DP)
            p = tl.exp2(tl.dot(q, tl.trans(k), input_precision="ieee") * (SCALE * _LOG2_E) - log_total[:, None])
            if masked:
                j = first + tl.arange(0, STEP)
                p = tl.where(_sees(End, Depths, Window, base, i[:, None], j[None, :]), p, 0.0)
            d_scores = p * (tl.dot(d_out, tl.trans(v), input_precision="ieee") - delta[:, None])
            dq = tl.dot(d_scores.to(k.dtype), k, dq, input_precision="ieee")
    _store(DQ, dq * SCALE, own, head, H, D)


@triton.jit
def tree_d_keys(End: tl.tensor, Depths: tl.tensor, Window: tl.tensor, Order: tl.tensor, Bounds: tl.tensor,
                Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOut: tl.tensor, LogTotal: tl.tensor, Delta: tl.tensor,
                DK: tl.tensor, DV: tl.tensor,
                N: tl.constexpr, H: tl.constexpr, KH: tl.constexpr, D: tl.constexpr, DP: tl.constexpr,
                SCALE: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr) -> None:  # fmt: skip
    """Scores are [keys, queries] here. A listed block takes a turn for each head, and PARTS programs share them."""
    kv_head, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    block, tree = tl.program_id(1), tl.program_id(2)
    base, program = tree * N, tree * (N // ROWS) + block
    j, own = block * ROWS + tl.arange(0, ROWS), base + block * ROWS
    k, v = _load(K, own, kv_head, ROWS, KH, D, DP), _load(V, own, kv_head, ROWS, KH, D, DP)
    dk, dv = tl.zeros([ROWS, DP], tl.float32), tl.zeros([ROWS, DP], tl.float32)
    for masked in tl.static_range(2):
        start, stop = tl.load(Bounds + program * 3 + masked), tl.load(Bounds + program * 3 + masked + 1)
        earlier, turns = start * (H // KH), (stop - start) * (H // KH)
        begin, end = earlier + turns * part // PARTS, earlier + turns * (part + 1) // PARTS
        coming = _listed(Order + program * (N // STEP), begin // (H // KH), stop)
        for n in range(begin, end):
            first, coming = coming * STEP, _listed(Order + program * (N // STEP), (n + 1) // (H // KH), stop)
            head, i = kv_head * (H // KH) + n % (H // KH), first + tl.arange(0, STEP)
            q, d_out = _load(Q, base + first, head, STEP, H, D, DP), _load(DOut, base + first, head, STEP, H, D, DP)
            log_total = tl.load(LogTotal + (tree * H + head) * N + i)
            p = tl.exp2(tl.dot(k, tl.trans(q), input_precision="ieee") * (SCALE * _LOG2_E) - log_total[None, :])
            if masked:
                p = tl.where(_sees(End, Depths, Window, base, i[None, :], j[:, None]), p, 0.0)
            dv = tl.dot(p.to(q.dtype), d_out, dv, input_precision="ieee")
            delta = tl.load(Delta + (tree * H + head) * N + i)
            d_scores = p * (tl.dot(v, tl.trans(d_out), input_precision="ieee") - delta[None, :])
            dk = tl.dot(d_scores.to(q.dtype), q, dk, input_precision="ieee")
    _store(DK, dk * SCALE, own, tl.program_id(0), KH * PARTS, D)
    _store(DV, dv, own, tl.program_id(0), KH * PARTS, D)
