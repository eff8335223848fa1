"""The work of the kernels for attention in training."""

import functools
from collections.abc import Callable

from benchmarks.estimate.hlo import Instruction
from benchmarks.estimate.work import (
    TREE_KERNEL_FLOPS,
    Work,
    Workload,
)
from mtgrpo_jax.model.spec import ModelSpec


def _attention(products: int, call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    """`products` is their number for each pair of a query and a key."""
    flops = products * 2 * workload.visible_pairs * spec.architecture.heads * spec.architecture.head_dim
    return Work("attention", flops, moved, flops / TREE_KERNEL_FLOPS)


KERNELS: dict[str, Callable[..., Work]] = {
    "tree_forward": functools.partial(_attention, 2),
    "tree_d_queries": functools.partial(_attention, 3),
    "tree_d_keys": functools.partial(_attention, 4),
}
