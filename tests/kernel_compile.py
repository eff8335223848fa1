"""Compiles every Triton kernel for a card, with no GPU, and prints what each needs as a line of JSON.

PYTHONPATH=. .venv/bin/python tests/kernel_compile.py CAPABILITY [CASE ...]
"""

import functools
import json
import re
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import jax_triton
import triton
from delta_kernel_cases import DELTA_CASES
from triton.backends.compiler import GPUTarget

from mtgrpo_jax.model.kernels import cache_attention, grouped_product, tree_attention
from mtgrpo_jax.model.quantised import packed_shapes
from mtgrpo_jax.model.spans import Spans, tile_rows

TYPES = {"bfloat16": "bf16", "float32": "fp32", "int32": "i32", "int8": "i8", "uint8": "u8"}


def compile_only(case, *inputs, kernel, name, out_type, grid, compute_capability, backend_options, **constants):
    """Takes the place of `triton_call`."""
    options = backend_options | {option: constants.pop(option) for option in ("num_warps", "num_stages")}
    arrays = dict(zip(kernel.arg_names, (*inputs, *out_type), strict=False))
    constants |= {argument: None for argument, array in arrays.items() if array is None}
    types = {
        each: "constexpr" if each in constants else "*" + TYPES[arrays[each].dtype.name] for each in kernel.arg_names
    }
    aligned = {(n,): [["tt.divisibility", 16]] for n, each in enumerate(kernel.arg_names) if each not in constants}
    source = triton.compiler.ASTSource(kernel, types, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", compute_capability, 32), options)
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    report = {"case": case, "kernel": name, "shared": compiled.metadata.shared, "registers": registers}
    product = next((each for each in ("wgmma", "mma") if f"\t{each}." in compiled.asm["ptx"]), "")
    tile = [constants.get(side) for side in ("ROWS", "STEP", "COLUMNS")]
    waits = (re.search(r"async_wait.*?num = (\d+)", loop) for loop in compiled.asm["ttgir"].split("scf.for")[1:])
    report["copies_in_flight"] = [int(wait[1]) for wait in waits if wait]  # at the top of each loop
    print(json.dumps(report | {"spilled": spilled, "product": product, "tile": tile}), flush=True)
    return [jnp.zeros(like.shape, like.dtype) for like in out_type]


def tree(capability, dim, dtype="bfloat16", window=None, variant=0):
    tiles, nodes = tree_attention.tilings(capability, dim, dtype, [variant] * 3), jnp.zeros((1, 16384), jnp.int32)
    plan = tree_attention.schedule(tiles, nodes, nodes, window)
    q, k = (jnp.zeros((1, 16384, heads, dim), dtype) for heads in (16, 4))
    sinks = jnp.zeros(16) if window else None
    key_parts = 1 if dim == 128 else 2
    jax.vjp(lambda *x: tree_attention.tree_attention(capability, tiles, *x, plan, sinks, key_parts), q, k, k)[1](q)


def cache(capability, dim, dtype="bfloat16", window=None):
    ints, stored = functools.partial(jnp.zeros, dtype=jnp.int32), jnp.zeros((28, 131072, 4, 2 * dim), dtype)
    spans, q = Spans(ints(2**18), ints((2, 4096, 6)), ints(2), ints((2, 257))), jnp.zeros((256, 16, dim), dtype)
    windows, sinks = (ints((28, 2)), jnp.zeros(16, dtype)) if window else (None, None)
    for variant in range(3 if dtype == "bfloat16" else 1):
        tiling = cache_attention.tiling(capability, tile_rows(capability, dim, dtype, variant), dim, dtype, variant)
        cache_attention.cache_attention(capability, tiling, 384, windows, q, stored, ints(()), spans, ints(256), sinks)


def stack(storage, dtype, *shape):
    shapes = {"weight": (shape, dtype)} if storage == "none" else packed_shapes(storage, shape)
    return {part: jnp.zeros(*like) for part, like in shapes.items()}


def dense(capability, storage, rank, dtype="bfloat16", outputs=3072):
    parts = stack(storage, dtype, 28, 1024, outputs)
    parts |= {"lora_A": jnp.zeros((28, 1024, rank), dtype), "lora_B": jnp.zeros((28, rank, outputs), dtype)}
    for rows in (16, 64, 2048):
        product = grouped_product.Product(capability, storage, rows)
        grouped_product.project(product, jnp.zeros((rows, 1024), dtype), parts, jnp.int32(0), None, 2.0)


def experts(capability, storage, dtype="bfloat16"):
    parts, counts, x = (
        stack(storage, dtype, 24, 32, 2880, 5760),
        jnp.zeros(32, jnp.int32),
        jnp.zeros((65536, 2880), dtype),
    )
    product = grouped_product.Product(capability, storage, 2048)
    if storage == "none":
        y, pull = jax.vjp(lambda *x: grouped_product.times_trained(product, *x, counts), x, parts["weight"][0])
    else:
        y, pull = jax.vjp(lambda x: grouped_product.times_frozen(product, x, parts, counts[0], counts, None), x)
    pull(y)
    grouped_product.times_frozen(product, x, parts, counts[0], counts, y)
    grouped_product.project(product._replace(group_rows=8), x[:256], parts, counts[0], counts, 0)
    if storage == "mxfp4":
        parts |= {"lora_A": jnp.zeros((24, 32, 2880, 64), dtype), "lora_B": jnp.zeros((24, 32, 64, 5760), dtype)}
        for rows in (32, 2048):
            grouped_product.project(product._replace(group_rows=rows), x[: 32 * rows], parts, counts[0], counts, 2.0)


CASES = {
    **DELTA_CASES,
    **{f"{f.__name__} {dim}": functools.partial(f, dim=dim) for f in (tree, cache) for dim in (64, 128, 256)},
    **{f"{f.__name__} window": functools.partial(f, dim=64, window=128) for f in (tree, cache)},
    **{f"{f.__name__} float32": functools.partial(f, dim=256, dtype="float32") for f in (tree, cache)},
    "dense": functools.partial(dense, storage="none", rank=64),
    "dense nf4": functools.partial(dense, storage="nf4", rank=64),
    "dense int8": functools.partial(dense, storage="int8", rank=8),
    # DeltaNet's in_proj_a and in_proj_b: 48 outputs in Qwen3.5-27B, and 8 in the 0.8B model on two devices
    "dense narrow": functools.partial(dense, storage="none", rank=32, outputs=48),
    "dense narrow nf4": functools.partial(dense, storage="nf4", rank=32, outputs=8),
    "dense float32": functools.partial(dense, storage="nf4", rank=64, dtype="float32"),
    "experts": functools.partial(experts, storage="none"),
    "experts mxfp4": functools.partial(experts, storage="mxfp4"),
    "experts nf4": functools.partial(experts, storage="nf4"),
    "experts float32": functools.partial(experts, storage="none", dtype="float32"),
}
ON_REQUEST = {
    f"tree {dim} variant {variant}": functools.partial(tree, dim=dim, variant=variant)
    for dim in (64, 128, 256)
    for variant in (1, 2)
}

if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        jax_triton.triton_call = functools.partial(compile_only, name)
        jax.eval_shape(functools.partial((CASES | ON_REQUEST)[name], int(sys.argv[1])))
