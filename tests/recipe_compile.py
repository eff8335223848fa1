"""Compiles a recipe's programs for its GPUs, with no GPU and no weights, and prints the compiler's GiB and the plan's.

PYTHONPATH=.:.venv-gpu JAX_PLATFORMS=cpu .venv/bin/python tests/recipe_compile.py RECIPE [--config.a.b=value ...]
"""

import json
import math
import re
import sys

from gpu_compile import GIB, collectives, peak, size
from published_models import MODELS

from benchmarks.estimate.programs import Programs, gpus
from mtgrpo_jax.config.recipes import find_config, load_config
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.plan.activations import largest_shape, offloaded_bytes
from mtgrpo_jax.plan.machine import named_machine
from mtgrpo_jax.plan.plan import Plan


def unpacked(compiled, frozen, nodes):
    """Float arrays, even inside a fused kernel, as large as all layers of a packed matrix or all its experts."""
    sizes = set()
    for name, codes in frozen.items():
        if name.endswith(".codes"):
            for shape in (codes.shape, codes.sharding.shard_shape(codes.shape)):
                weights = math.prod(shape) * (1 if codes.dtype == "int8" else 2)
                sizes |= {weights, weights // shape[0]} if ".experts." in name else {weights}
    found = set(re.findall(r"\b(?:bf16|f32)\[([\d,]+)\]", compiled.as_text()))
    found = {dims for dims in found if not dims.endswith(f",{nodes}")}  # the kept log-sum-exps may be just as large
    return sorted(dims for dims in found if math.prod(map(int, dims.split(","))) in sizes)


def main(recipe, *flags):
    config = load_config(find_config(recipe), flags)
    architecture = Architecture.from_hf(MODELS[config.model.name][0])
    plan = Plan(config, architecture, named_machine(config))
    config = plan.config
    kind = "a100" if config.plan.gpu.startswith("a100") else "h100"
    programs = Programs(config, architecture, gpus(kind, plan.division.trainers))
    shape, trained, frozen = largest_shape(config, programs.spec), size(programs.trained), size(programs.frozen)
    moments, reference = size(programs.moments), size(programs.narrow) if config.algo.kl_coef else 0
    kept_moments = 0 if config.optim.offload else moments
    kept_reference = 0 if config.algo.offload_reference else reference
    accumulate = programs.accumulate(shape).compile()
    # Each program's own peak, and what it does not take as an argument. Host buffers are counted among those.
    peaks = {
        "accumulate": peak(accumulate) + kept_moments + kept_reference,
        "apply": peak(programs.apply().compile()) - (moments - kept_moments) + frozen + kept_reference,
        "predict": peak(programs.predict(shape).compile()) + trained + kept_moments,
    }
    sampler = 0
    if plan.embedded:
        cache, *passes = programs.sampler(plan.embedded.cache_tokens, config.rollout.rows, config.rollout.top_p)
        scratch = max(each.compile().memory_analysis().temp_size_in_bytes for each in passes)
        peaks["sample"] = scratch + 2 * trained + frozen + kept_moments + kept_reference
        sampler = size(cache) + size(programs.narrow)
    report = {
        "planned_gib": plan.total / GIB,
        "compiled_gib": (max(peaks.values()) + sampler) / GIB,
        "planned_on_host_gib": offloaded_bytes(plan.spec, shape) / GIB,
        "compiled_on_host_gib": accumulate.memory_analysis().host_temp_size_in_bytes / GIB,
        "tokens": shape.nodes,
        "recompute": config.model.recompute,
        "limit_gib": plan.jax_limit / GIB,
        "peaks_gib": {name: held / GIB for name, held in peaks.items()},
        "vllm_fits": plan.vllm_fits,
        "collectives": sorted({kind for kind, _ in collectives(accumulate)}),
        "unpacked": unpacked(accumulate, programs.frozen, shape.nodes),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
