"""The work of the sampler's kernels."""

import math
from collections.abc import Callable

import numpy as np

from benchmarks.estimate.hlo import Instruction
from benchmarks.estimate.work import L2_BYTES, MEMORY_BYTES, PRODUCT_FLOPS, TREE_KERNEL_FLOPS, Work, Workload
from mtgrpo_jax.model.kernels import cache_attention
from mtgrpo_jax.model.spans import NO_WINDOW, Span, tile_tokens, window_sizes
from mtgrpo_jax.model.spec import ModelSpec

_RUNNING_PROGRAMS = 2 * 132  # of the attention kernel, at once


def _cache_attention(call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    """By the planner's spans. A slot comes from memory once, and from the L2 cache for each span that reads it."""
    arch, works = spec.architecture, []
    group, head_bytes = arch.heads // arch.kv_heads, 2 * arch.head_dim * spec.dtype.itemsize
    tiling = cache_attention.tiling(
        spec.capability, tile_tokens(spec) * group, arch.head_dim, spec.dtype, spec.variant("cache")
    )
    for span in _spans_by_layer(spec, workload):
        lengths, narrow = span.stop - span.start, cache_attention.narrow_rows(group)
        rows = np.where(span.tokens * group <= narrow, narrow, tiling.rows)
        flops = 4 * arch.kv_heads * arch.head_dim * np.sum(rows * -(-lengths // tiling.step) * tiling.step)
        ranges = set(zip(span.offset + span.start, span.offset + span.stop, strict=True))
        distinct = len(np.unique(np.concatenate([workload.spans.slots[start:stop] for start, stop in ranges])))
        queries_and_parts = span.tokens.sum() * (arch.heads * arch.head_dim * spec.dtype.itemsize + _part_bytes(spec))
        seconds = max(
            flops / TREE_KERNEL_FLOPS,
            (lengths.sum() * arch.kv_heads * head_bytes + queries_and_parts) / L2_BYTES,
            lengths.max() * head_bytes / (MEMORY_BYTES / _RUNNING_PROGRAMS),  # the layer waits for its longest span
        )
        works.append((flops, distinct * arch.kv_heads * head_bytes + queries_and_parts, seconds))
    return Work("attention", *np.mean(works, axis=0).tolist())


def _merge(call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    parts = np.mean([span.tokens.sum() for span in _spans_by_layer(spec, workload)])
    return Work("attention", 0, float(parts) * _part_bytes(spec) + call.bytes, 0)


def _spans_by_layer(spec: ModelSpec, workload: Workload) -> list[Span]:
    plans = [window_sizes(spec).index(window) for window in spec.architecture.windows or [NO_WINDOW]]
    return [Span(*workload.spans.table[plan, : workload.spans.used[plan]].astype(int).T) for plan in plans]


def _part_bytes(spec: ModelSpec) -> int:
    return spec.architecture.heads * (spec.architecture.head_dim + 1) * 4


def _product(call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    """It reads one layer of each stack."""
    if spec.architecture.experts:
        raise ValueError("No cost is known for the products of experts.")
    x, *others = (operand.results[0] for operand in call.operands)
    stacks = [array for array in others if len(array.shape) == 3]
    flops = 2 * x.shape[0] * math.prod(stacks[0].shape[1:])
    read = x.bytes + sum(stack.bytes / stack.shape[0] for stack in stacks)
    return Work("products", flops, read + call.bytes, flops / PRODUCT_FLOPS["bf16"])


KERNELS: dict[str, Callable[..., Work]] = {
    "cache_forward": _cache_attention,
    "cache_merge": _merge,
    "grouped_forward": _product,
}
