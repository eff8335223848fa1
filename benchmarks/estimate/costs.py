"""The time that each kernel of a program would take an H100, at assumed rates.

A kernel takes a launch, plus the longer of its arithmetic and its memory traffic, and kernels run one after the other.
That leaves out the L2 cache (except in decoding), partly filled waves of programs, atomics and the host.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.estimate.hlo import Instruction, moved_bytes, products
from mtgrpo_jax.model.spec import ModelSpec

PRODUCT_FLOPS = {"bf16": 680e12, "tf32": 330e12, "f32": 40e12}  # a second
TREE_KERNEL_FLOPS = 400e12
MEMORY_BYTES, L2_BYTES = 2.8e12, 5.5e12  # a second
LAUNCH_SECONDS = 2e-6

_NO_KERNEL = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant", "after-all", "opt-barrier"}
_COPYING = {"fusion", "copy", "transpose", "convert", "slice", "concatenate", "broadcast", "reshape", "pad"}
_COPYING |= {"fusion-start", "dynamic-slice", "dynamic-update-slice"}
_TREE_PRODUCTS = {"tree_forward": 2, "tree_d_queries": 3, "tree_d_keys": 4}  # for each pair of a query and a key


class Workload(NamedTuple):
    """What a program's text does not say, since it depends on the data."""

    visible_pairs: float = 0  # of a query and a key, in a tree
    head_chunks: int = 0  # turns of the loop over a tree's sampled tokens
    context_tokens: int = 0  # that all decoded rows read together
    distinct_tokens: int = 0  # of those


class Cost(NamedTuple):
    """Of one kernel, summed over all its launches."""

    kind: str
    instruction: Instruction
    launches: float
    flops: float
    bytes: float
    seconds: float


class _Work(NamedTuple):
    kind: str
    flops: float
    bytes: float
    compute_seconds: float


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


def _work(kernel: Instruction, spec: ModelSpec, workload: Workload) -> _Work:
    for part in kernel.parts():
        if "triton_kernel_call" in part.attribute("custom_call_target"):
            return _triton_work(part, moved_bytes(kernel), spec, workload)
    in_head = "head" in scope(kernel)
    if not (own := list(products(kernel))):
        opcodes = {part.opcode for part in kernel.parts() if any(array.shape for array in part.results)}
        kind = "copies and casts" if opcodes <= _COPYING | _NO_KERNEL else "elementwise work"
        return _Work("head" if in_head else kind, 0, moved_bytes(kernel), 0)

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
    return _Work(kind, sum(each.flops for each in own), moved_bytes(kernel), seconds)


def _triton_work(call: Instruction, moved: float, spec: ModelSpec, workload: Workload) -> _Work:
    (name,), arch = re.findall(r"(\w+)\)*/triton_kernel_call", call.attribute("op_name")), spec.architecture
    if name in _TREE_PRODUCTS:
        flops = _TREE_PRODUCTS[name] * 2 * workload.visible_pairs * arch.heads * arch.head_dim
        return _Work("attention", flops, moved, flops / TREE_KERNEL_FLOPS)
    if name == "cache_forward":  # each row reads its whole context, and what rows share comes from the L2 cache
        token_bytes = 2 * arch.kv_heads * arch.head_dim * spec.dtype.itemsize
        seconds = workload.context_tokens * token_bytes / L2_BYTES
        return _Work("attention", 0, workload.distinct_tokens * token_bytes, seconds)
    if name == "grouped_forward" and not arch.experts:  # it reads one layer of each stack
        x, *others = (operand.results[0] for operand in call.operands)
        stacks = [array for array in others if len(array.shape) == 3]
        flops = 2 * x.shape[0] * math.prod(stacks[0].shape[1:])
        read = x.bytes + sum(stack.bytes / stack.shape[0] for stack in stacks)
        return _Work("products", flops, read + call.bytes, flops / PRODUCT_FLOPS["bf16"])
    raise ValueError(f"No cost is known for the kernel {name}.")
