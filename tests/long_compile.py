"""Compiles the step for one long episode on H100s, with no GPU and no weights, and prints what the compiler says.

PYTHONPATH=.:.venv-gpu JAX_PLATFORMS=cpu .venv/bin/python tests/long_compile.py TOKENS CARDS ATTENTION [FLAG ...]
"""

import collections
import dataclasses
import json
import math
import re
import sys

from gpu_compile import GIB, kernel_calls, peak, size
from published_models import MODELS

from benchmarks.estimate.programs import Programs, gpus
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.recipes import parse_overrides
from mtgrpo_jax.learn.trees import Buckets
from mtgrpo_jax.model.architecture import Architecture

# That pass builds cuDNN's own kernel, which needs a driver. The program around the calls stays the same.
WITHOUT_A_DRIVER = {"xla_disable_hlo_passes": "cudnn-custom-call-compiler", "xla_gpu_enable_triton_gemm": False}


def main(tokens, cards, attention, *flags):
    config, tokens = resolve(parse_overrides(flags)), int(tokens)
    architecture = Architecture.from_hf(MODELS[config.model.name][0])
    programs = Programs(config, architecture, gpus("h100", int(cards)))
    programs.spec = dataclasses.replace(programs.spec, attention=attention)
    shape = Buckets(tokens, 0, bool(architecture.recurrent), programs.spec.layout.context).roomiest(tokens, repeats=1)
    step = programs.accumulate(shape).compile(WITHOUT_A_DRIVER)
    text = step.as_text()
    arrays = {tuple(map(int, dims.split(","))) for dims in re.findall(r"\b(?:bf16|f32)\[([\d,]+)\]", text)}
    report = {
        "step_gib": (peak(step) + size(programs.moments)) / GIB,
        "apply_gib": (peak(programs.apply().compile()) + size(programs.frozen)) / GIB,
        "state_gib": size((programs.trained, programs.frozen, programs.moments)) / GIB,
        "cudnn_calls": collections.Counter(re.findall(r'custom_call_target="__cudnn\$(\w+)', text)),
        "kernel_calls": kernel_calls(step),
        # Of the arrays that have all of the tree's tokens.
        "widest": max(math.prod(dims[dims.index(tokens) + 1 :]) for dims in arrays if tokens in dims),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
