"""The time that each kernel of a program would take an H100, at assumed rates.

A kernel takes a launch, plus the longer of its arithmetic and its memory traffic, and kernels run one after the other.
That leaves out the L2 cache (except in decoding), partly filled waves of programs, atomics and the host.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.estimate import delta_costs, sampler_costs, tree_costs
from benchmarks.estimate.hlo import Instruction, moved_bytes, products
from benchmarks.estimate.work import LAUNCH_SECONDS, MEMORY_BYTES, PRODUCT_FLOPS, Work, Workload
from mtgrpo_jax.model.spec import ModelSpec

_NO_KERNEL = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant", "after-all", "opt-barrier"}
_COPYING = {"fusion", "copy", "transpose", "convert", "slice", "concatenate", "broadcast", "reshape", "pad"}
_COPYING |= {"fusion-start", "dynamic-slice", "dynamic-update-slice"}
_TRITON_KERNELS = tree_costs.KERNELS | sampler_costs.KERNELS | delta_costs.KERNELS


class Cost(NamedTuple):
    """Of one kernel, summed over all its launches."""

    kind: str
    instruction: Instruction
    launches: float
    flops: float
    bytes: float
    seconds: float


def costs(body: list[Instruction], spec: ModelSpec, workload: Workload, times: float = 1) -> Iterator[Cost]:
    for instruction in body:
        if instruction.opcode == "while":
            known = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes)
            turns = int(known[1]) if known else workload.head_chunks
            if not turns:
                raise ValueError(f"The number of turns of {scope(instruction)} is not known.")
            yield from costs(instruction.called, spec, workload, times * turns)
        elif instruction.opcode == "call":
            yield from costs(instruction.called, spec, workload, times)
        elif instruction.opcode not in _NO_KERNEL and not instruction.opcode.endswith("-done"):
            work = _work(instruction, spec, workload)
            seconds = LAUNCH_SECONDS + max(work.compute_seconds, work.bytes / MEMORY_BYTES)
            yield Cost(work.kind, instruction, times, times * work.flops, times * work.bytes, times * seconds)


def scope(kernel: Instruction) -> str:
    """The names of the JAX functions and scopes that it comes from."""
    names = [part.attribute("op_name") for part in kernel.parts()]
    return names[0] or next(filter(None, reversed(names)), "")


def _work(kernel: Instruction, spec: ModelSpec, workload: Workload) -> Work:
    for part in kernel.parts():
        if "triton_kernel_call" in part.attribute("custom_call_target"):
            return _triton_work(part, moved_bytes(kernel), spec, workload)
    in_head = "head" in scope(kernel)
    if not (own := list(products(kernel))):
        opcodes = {part.opcode for part in kernel.parts() if any(array.shape for array in part.results)}
        kind = "copies and casts" if opcodes <= _COPYING | _NO_KERNEL else "elementwise work"
        return Work("head" if in_head else kind, 0, moved_bytes(kernel), 0)

    largest = max(own)
    if in_head:
        kind = "head"
    elif largest.dtype != "bf16":
        kind = "float32 products"
    elif largest.thinnest_side <= 3 * spec.lora_rank:  # XLA joins those of q, k and v
        kind = "LoRA's products"
    else:
        kind = "recomputed products" if "rematted" in scope(kernel) else "products"
    seconds = sum(each.flops / PRODUCT_FLOPS[each.dtype] for each in own)
    return Work(kind, sum(each.flops for each in own), moved_bytes(kernel), seconds)


def _triton_work(call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> Work:
    """The compiled text does not show inside our kernels, so each has a formula."""
    (name,) = re.findall(r"(\w+)\)*/triton_kernel_call", call.attribute("op_name"))
    if name not in _TRITON_KERNELS:
        raise ValueError(f"No cost is known for the kernel {name}.")
    return _TRITON_KERNELS[name](call, moved, spec, workload)
