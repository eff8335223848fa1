"""Reads a compiled program's text, and counts the bytes and the products of its instructions."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_ITEM_BYTES = {"pred": 1, "s8": 1, "u8": 1, "bf16": 2, "f16": 2, "s16": 2, "u16": 2}
_ITEM_BYTES |= {"f32": 4, "s32": 4, "u32": 4, "f64": 8, "s64": 8, "u64": 8}
_ONE_FOR_ONE = ("bitcast", "reshape", "transpose", "convert", "divide")  # each result reads one element of an operand
_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
_INSTRUCTION = re.compile(
    r"  (?P<root>ROOT )?%(?P<name>\S+) = (?P<result>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>.*?)\)(, (?P<rest>.*))?$"
)


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return _ITEM_BYTES[self.dtype] * math.prod(self.shape)


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    attributes: str
    is_root: bool
    called: list["Instruction"]  # the body of a fusion, a loop or a call

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def attribute(self, key: str) -> str:
        found = re.search(key + r'=[%"{]?([^,"}]*)', self.attributes)
        return found[1] if found else ""

    def parts(self) -> Iterator["Instruction"]:
        """Itself, and all that is fused into it."""
        yield self
        for inner in self.called:
            yield from inner.parts()


class Product(NamedTuple):
    flops: int
    dtype: str  # bf16, tf32 or f32
    thinnest_side: int


def parse(text: str) -> list[Instruction]:
    """Returns the entry computation. The text has each computation before those that call it."""
    computations: dict[str, list[Instruction]] = {}
    entry: list[Instruction] = []
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            body = computations[header["name"]] = []
            by_name: dict[str, Instruction] = {}
            entry = body if header["entry"] else entry
        elif found := _INSTRUCTION.match(line.partition("backend_config={opaque")[0]):
            callee = re.search(r"\b(?:calls|body|to_apply)=%([\w.-]+)", found["rest"] or "")
            instruction = Instruction(
                name=found["name"],
                opcode=found["opcode"],
                results=_arrays(found["result"]),
                operands=[by_name[name] for name in re.findall(r"%([\w.-]+)", found["operands"])],
                attributes=found["rest"] or "",
                is_root=bool(found["root"]),
                called=computations[callee[1]] if callee else [],
            )
            by_name[instruction.name] = instruction
            body.append(instruction)
    return entry


def _arrays(text: str) -> list[Array]:
    found = re.findall(r"(\w+)\[([\d,]*)\]", text)
    return [Array(dtype, tuple(map(int, re.findall(r"\d+", shape)))) for dtype, shape in found if dtype in _ITEM_BYTES]


def moved_bytes(kernel: Instruction) -> float:
    """What a kernel reads and writes. A fusion that slices an array or updates it in place moves only that part."""
    if kernel.opcode not in ("fusion", "fusion-start"):
        return sum(operand.bytes for operand in kernel.operands) + kernel.bytes
    read = sum(_read_bytes(each, kernel.called) for each in kernel.called if each.opcode == "parameter")
    return read + _written_bytes(next(each for each in kernel.called if each.is_root))


def _read_bytes(source: Instruction, body: list[Instruction]) -> float:
    total = 0.0
    for user in (each for each in body if source in each.operands):
        is_first_operand = user.operands[0] is source
        if user.opcode in _ONE_FOR_ONE and not user.is_root:
            total += _read_bytes(user, body) * source.bytes / max(user.bytes, 1)
        elif is_first_operand and user.opcode in ("dynamic-slice", "slice", "gather"):
            total += user.bytes
        elif not (is_first_operand and user.opcode in ("dynamic-update-slice", "scatter")):
            return source.bytes
    return min(total, source.bytes)


def _written_bytes(result: Instruction) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written_bytes, result.operands))
    if result.opcode == "dynamic-update-slice":
        return result.operands[1].bytes
    return result.operands[2].bytes if result.opcode == "scatter" else result.bytes


def products(kernel: Instruction) -> Iterator[Product]:
    """The matrix products in a kernel: a cuBLAS call, or the dots of a fusion."""
    for part in kernel.parts():
        if part.opcode != "dot" and "cublas" not in part.attribute("custom_call_target"):
            continue
        left, result = part.operands[0].results[0], part.results[0]
        (contracted,) = re.findall(r'lhs_contracting_dim\w*(?:=\{|":\[)([^}\]]*)', part.attributes)
        depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", contracted))
        dtype = "bf16"
        if left.dtype == "f32":
            dtype = "f32" if "highest" in part.attributes.lower() else "tf32"
        yield Product(2 * math.prod(result.shape) * depth, dtype, min(depth, *result.shape[-2:]))
