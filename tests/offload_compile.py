"""Compiles the gradient with offloading for H100s, and prints the GiB that the compiler and the plan put on the host.

PYTHONPATH=.:.venv-gpu JAX_PLATFORMS=cpu .venv/bin/python tests/offload_compile.py MODEL CARDS [--config.a.b=value ...]
"""

import json
import sys

from gpu_compile import GIB
from published_models import MODELS

from benchmarks.estimate.programs import Programs, gpus
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.recipes import parse_overrides
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.plan.activations import activation_bytes, largest_shape, offloaded_bytes


def main(model, cards, *flags):
    config = resolve({"model.offload_activations": True, "rollout.max_episode_tokens": 65536} | parse_overrides(flags))
    programs = Programs(config, Architecture.from_hf(MODELS[model][0]), gpus("h100", int(cards)))
    shape = largest_shape(config, programs.spec)
    memory = programs.accumulate(shape).compile().memory_analysis()
    sizes = {
        "compiled_on_host": memory.host_temp_size_in_bytes,
        "planned_on_host": offloaded_bytes(programs.spec, shape),
        "compiled_on_gpu": memory.temp_size_in_bytes,
        "planned_on_gpu": activation_bytes(programs.spec, shape),
    }
    print(json.dumps({name: size / GIB for name, size in sizes.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
