"""The work of the sampler's kernels."""

import math
from collections.abc import Callable

from benchmarks.estimate.hlo import Instruction
from benchmarks.estimate.work import (
    L2_BYTES,
    PRODUCT_FLOPS,
    Work,
    Workload,
)
from mtgrpo_jax.model.spec import ModelSpec


def _cache_attention(call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    """Each row reads its whole context, and what rows share comes from the L2 cache."""
    token_bytes = 2 * spec.architecture.kv_heads * spec.architecture.head_dim * spec.dtype.itemsize
    seconds = workload.context_tokens * token_bytes / L2_BYTES
    return Work("attention", 0, workload.distinct_tokens * token_bytes, seconds)


def _product(call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    """It reads one layer of each stack."""
    if spec.architecture.experts:
        raise ValueError("No cost is known for the products of experts.")
    x, *others = (operand.results[0] for operand in call.operands)
    stacks = [array for array in others if len(array.shape) == 3]
    flops = 2 * x.shape[0] * math.prod(stacks[0].shape[1:])
    read = x.bytes + sum(stack.bytes / stack.shape[0] for stack in stacks)
    return Work("products", flops, read + call.bytes, flops / PRODUCT_FLOPS["bf16"])


KERNELS: dict[str, Callable[..., Work]] = {"cache_forward": _cache_attention, "grouped_forward": _product}
