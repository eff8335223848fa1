"""Compiles the real step and sampler for GPUs, with no GPU and no weights, and prints what the compiler says.

PYTHONPATH=.:.venv-gpu JAX_PLATFORMS=cpu .venv/bin/python tests/gpu_compile.py CARDS LORA_RANK [KIND]

With `plain` in place of the arguments it compiles the sampler without the kernels, with `checks` their checks,
and with `adapters` the forward pass of further kinds of models.
"""

import collections
import functools
import json
import math
import re
import sys

import jax
import numpy as np
from published_models import MODELS

from benchmarks.estimate.programs import Programs, gpus
from mtgrpo_jax.config import resolve
from mtgrpo_jax.learn.trees import Shape
from mtgrpo_jax.model import checks
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.checks import comparison
from mtgrpo_jax.model.kernels.grouped_product import Product
from mtgrpo_jax.model.kernels.products import jit_with_cublas

TOKENS, CACHE_TOKENS, GIB = 16384, 131072, 2**30
QWEN3 = Architecture.from_hf(MODELS["Qwen/Qwen3-0.6B"][0])


def size(tree):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def peak(compiled):
    memory = compiled.memory_analysis()
    return (
        memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + memory.temp_size_in_bytes
    )


def collectives(compiled):
    """The kind and the result's shapes of each."""
    found = re.findall(
        r"= (.*?) (all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(?:-start)?\(", compiled.as_text()
    )
    return [
        (kind, [list(map(int, filter(None, dims.split(",")))) for dims in re.findall(r"\w\[([\d,]*)\]", shapes)])
        for shapes, kind in found
    ]


def kernel_calls(compiled):
    """How often each Triton kernel stands in the program."""
    calls = re.findall(
        r'custom_call_target="triton_kernel_call.*?op_name="[^"]*\b(\w+)\)*/triton_kernel_call', compiled.as_text()
    )
    return collections.Counter(calls)


def adapted_products(compiled):
    """The cuBLAS calls of `product_onto`, counted by their result's type and by whether they add onto a term."""
    calls = re.findall(r"= \((\w+)\[.*__cublas.*branch_0_fun/\.\.\.i,io->.*\"beta\":(\d)", compiled.as_text())
    return collections.Counter(f"{dtype}, beta {beta}" for dtype, beta in calls)


def loops_of_unknown_length(compiled):
    return sum("known_trip_count" not in line for line in compiled.as_text().splitlines() if " while(" in line)


def copies(compiled, arrays):
    """Instructions that write an array as large as one of these, or as one layer of it, other than in place."""
    sizes = {size for x in arrays for size in (x.size, x.size // x.shape[0])}
    text = re.sub(r"\n%?(fused|wrapped|gemm_fusion)\S* \(.*?\n}", "", compiled.as_text(), flags=re.DOTALL)
    found = re.findall(r"^ +(?:ROOT )?(\S+) = bf16\[([\d,]+)\]\S* (\S+?)\((.*)", text, re.MULTILINE)
    return [
        f"{name} [{dims}]"
        for name, dims, operation, rest in found
        if math.prod(map(int, dims.split(","))) in sizes
        and operation not in ("parameter", "get-tuple-element", "bitcast")
        and "scatter" not in name + rest
    ]


def step_report(cards, rank, kind="h100"):
    devices = gpus(kind, int(cards))
    programs, recomputing, with_cudnn = (
        Programs(resolve({"model.lora_rank": int(rank)} | settings), QWEN3, devices)
        for settings in ({}, {"model.keep_attention": False}, {"model.attention": "cudnn"})
    )
    compiled, again = (each.accumulate(Shape(TOKENS)).compile() for each in (programs, recomputing))
    updating = peak(programs.apply().compile()) + size(programs.frozen)

    def held(accumulate):
        return max(peak(accumulate) + size(programs.moments), updating) / GIB

    report = {
        "route": programs.spec.attention,
        "capability": programs.spec.capability,
        "step_gib": held(again),
        "step_keeping_attention_gib": held(compiled),
        "kernel_calls": kernel_calls(compiled),
        "kernel_calls_without_keeping": kernel_calls(again),
        "collectives": collectives(compiled),
        "adapted_products": adapted_products(compiled),
        "triton_products": compiled.as_text().count("gemm_fusion"),
        # cuDNN's kernel needs a driver to compile, so that route is only lowered.
        "cudnn_calls": re.findall(r"__cudnn\$\w+", with_cudnn.accumulate(Shape(TOKENS, 1, TOKENS)).as_text()),
    }
    return report | (sampler_report(programs) if len(devices) == 1 else {})


def sampler_report(programs):
    cache, *lowered = programs.sampler(CACHE_TOKENS, 40)  # no array of so many rows is as large as a matrix
    passes = [each.compile() for each in lowered]
    stacks = [x for name, x in (programs.narrow | programs.frozen).items() if "_proj." in name]
    return {
        "cache_gib": size(cache) / GIB,
        "sampler_scratch_gib": max(each.memory_analysis().temp_size_in_bytes for each in passes) / GIB,
        "sampler_kernel_calls": [kernel_calls(each) for each in passes],
        "sampler_loops_of_unknown_length": sum(map(loops_of_unknown_length, passes)),
        "sampler_adapted_products": [adapted_products(each) for each in passes],
        "decoding_copies": copies(passes[1], [*stacks, cache.keys_values]),
    }


def adapters_report():
    """The forward pass of models whose products differ: split inputs with biases, a packed base, and plain experts."""
    cases = {
        "split": ("Qwen/Qwen2.5-1.5B-Instruct", {"mesh.tensor": 2}, 2),
        "packed": ("Qwen/Qwen3-0.6B", {"model.quantise": "nf4"}, 1),
        "experts": ("Qwen/Qwen3-30B-A3B", {"model.lora_targets": ("experts",), "model.kernels": False}, 1),
    }
    report = {}
    for name, (model, settings, cards) in cases.items():
        config = resolve(settings | {"model.attention": "blockwise"})
        programs = Programs(config, Architecture.from_hf(MODELS[model][0]), gpus("h100", cards))
        report[name] = adapted_products(programs.predict(Shape(4096)).compile())
    return report


def checks_report():
    """The checks that a run makes at its start, for gpt-oss and for Qwen3.5's DeltaNet, compiled in bfloat16."""
    spec, recurrent = (
        Programs(resolve(), Architecture.from_hf(MODELS[name][0]), gpus("h100", 1)).spec
        for name in ("openai/gpt-oss-20b", "Qwen/Qwen3.5-4B")
    )
    calls = collections.Counter()

    def compile_only(spec, kernel, plain, inputs, gradients=True):
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, spec.dtype, sharding=spec.layout.replicated), inputs
        )
        results = functools.partial(comparison._results, spec, gradients)
        calls.update(kernel_calls(jit_with_cublas(functools.partial(results, kernel)).lower(*like).compile()))
        wide = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), inputs)
        shapes = [jax.eval_shape(functools.partial(results, f), *x) for f, x in ((kernel, like), (plain, wide))]
        got, wanted = ([x.shape for x in jax.tree.leaves(each)] for each in shapes)
        return float(got != wanted)

    comparison.relative_error = compile_only
    kinds = {case.kind: case for (case,) in checks.check_arguments(spec, "product")}
    kinds["trained"] = kinds["frozen backward"]._replace(kind="trained backward", product=Product(90, "none", 128))
    errors = [
        checks.tree_attention.tree_error(spec),
        checks.cache_attention.cache_error(spec),
        checks.delta_net.delta_error(recurrent),
        *(checks.products.product_error(spec, x) for x in kinds.values()),
    ]
    return {"mismatches": sum(errors), "kernel_calls": calls}


if __name__ == "__main__":
    if sys.argv[1] == "checks":
        print(json.dumps(checks_report()))
    elif sys.argv[1] == "adapters":
        print(json.dumps(adapters_report()))
    elif sys.argv[1] == "plain":
        print(json.dumps(sampler_report(Programs(resolve({"model.kernels": False}), QWEN3, gpus("h100", 1)))))
    else:
        print(json.dumps(step_report(*sys.argv[1:])))
