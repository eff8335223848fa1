"""The work of DeltaNet's kernels. Every chunk of the bucket counts as full, although unused ones are skipped.

Their products are small and wait for each other, so three further things are assumed. The kernels that take all chunks
at once reach half the rate of the tree kernels, and do not load while they compute. A walk is bound by latency.
"""

import functools
from collections.abc import Callable

from benchmarks.estimate.hlo import Instruction
from benchmarks.estimate.work import MEMORY_BYTES, TREE_KERNEL_FLOPS, Work, Workload
from mtgrpo_jax.model.delta_net import sizes_of
from mtgrpo_jax.model.kernels.delta_schedule import CHUNK
from mtgrpo_jax.model.spec import ModelSpec

KIND = "delta rule"
_WALK_PRODUCT_SECONDS = 0.7e-6  # for each product of a turn
_WALKS_AT_ONCE = 132  # programs, one on each multiprocessor
_WALK_CHANNELS = {"delta_walk": 64, "delta_walk_back": 32}  # of the values, in one program


def _convolution(call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    """A node's ancestors are mostly its neighbours, which come from the cache."""
    return Work(KIND, 0, moved, 0)


def _chunk_flops(kernel: str, spec: ModelSpec) -> float:
    """For one chunk and all heads."""
    sizes = sizes_of(spec)
    key_square, value_square = 2 * CHUNK**2 * sizes.key_dim, 2 * CHUNK**2 * sizes.value_dim
    with_state = 2 * CHUNK * sizes.key_dim * sizes.value_dim
    per_key_head, per_value_head = {
        "delta_prepare": (0, key_square + 10 * 2 * CHUNK**3),
        "delta_walk": (0, 2 * with_state + value_square),
        "delta_outputs": (0, key_square + with_state + value_square),
        "delta_d_queries": (2 * key_square, 2 * value_square + with_state),
        "delta_walk_back": (0, 3 * with_state + value_square),
        "delta_d_keys": (3 * key_square, value_square + 2 * with_state),
    }[kernel]
    return per_key_head * sizes.key_heads + per_value_head * sizes.heads


def _chunks(call: Instruction) -> int:
    return call.operands[0].results[0].shape[0]


def _all_chunks(kernel: str, call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    flops = _chunks(call) * _chunk_flops(kernel, spec)
    return Work(KIND, flops, moved, flops / (TREE_KERNEL_FLOPS / 2) + moved / MEMORY_BYTES)


def _walk(kernel: str, products: int, call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    """Of the float32 states it writes only one for each segment. One for every fourth chunk is counted."""
    sizes = sizes_of(spec)
    if kernel == "delta_walk":
        moved -= 0.75 * call.results[-1].bytes
    waves = -(-sizes.heads * sizes.value_dim // (_WALK_CHANNELS[kernel] * _WALKS_AT_ONCE))
    seconds = waves * _chunks(call) * products * _WALK_PRODUCT_SECONDS
    return Work(KIND, _chunks(call) * _chunk_flops(kernel, spec), moved, seconds)


def _decode(call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    """Of the two stores that it updates in place, it reads and writes one state for each row."""
    out, *stores = call.results
    states = 2 * out.shape[0] * sum(store.bytes / (store.shape[0] * store.shape[1]) for store in stores)
    return Work(KIND, 0, moved - 2 * sum(store.bytes for store in stores) + states, 0)


KERNELS: dict[str, Callable[..., Work]] = {
    **dict.fromkeys(("delta_convolve", "delta_d_convolved", "delta_d_inputs"), _convolution),
    **{
        kernel: functools.partial(_all_chunks, kernel)
        for kernel in ("delta_prepare", "delta_outputs", "delta_d_queries", "delta_d_keys")
    },
    "delta_walk": functools.partial(_walk, "delta_walk", 3),
    "delta_walk_back": functools.partial(_walk, "delta_walk_back", 4),
    "delta_decode": _decode,
}
