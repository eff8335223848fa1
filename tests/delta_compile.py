"""Compiles a burst of Qwen3.5's decoding for an H100, with no GPU, and prints what touches the recurrent states.

PYTHONPATH=.:.venv-gpu JAX_PLATFORMS=cpu .venv/bin/python tests/delta_compile.py
"""

import json

from benchmarks import gpu_cases
from benchmarks.estimate import hlo
from benchmarks.estimate.costs import costs, scope
from benchmarks.estimate.programs import Programs, gpus
from benchmarks.estimate.work import Workload
from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.sampling.embedded import bursts

ROWS = 64


def report():
    architecture = Architecture.from_hf(gpu_cases.QWEN3_5_4B)
    programs = Programs(resolve(), architecture, gpus("h100", 1))
    cache, _, burst = programs.sampler(16384, ROWS)
    compiled = burst.compile()
    workload = Workload(spans=programs.burst_reads(16384, [[row] * 64 for row in range(ROWS)]))
    step = list(costs(hlo.parse(compiled.as_text()), programs.spec, workload, times=1 / bursts.STEPS))
    endings = cache.states.matrices.shape[-3:], cache.states.recent.shape[-2:]

    def touches_states(kernel):
        arrays = [array for each in (kernel, *kernel.operands) for array in each.results]
        return any(array.shape[-len(ending) :] == ending for array in arrays for ending in endings)

    touching = [cost for cost in step if touches_states(cost.instruction)]
    stored_bytes = sum(stored.size * stored.dtype.itemsize for stored in cache.states)
    least = 2 * ROWS * stored_bytes / cache.states.matrices.shape[1]
    return {
        "operations": [scope(cost.instruction).split("/")[-2:] for cost in touching],
        "in_place": ["output_to_operand_aliasing" in cost.instruction.attributes for cost in touching],
        "times_the_least_bytes": sum(cost.bytes for cost in touching) / least,
        "scratch_share_of_states": compiled.memory_analysis().temp_size_in_bytes / stored_bytes,
        "launches": sum(cost.launches for cost in step),
        "estimated_ms": sum(cost.seconds for cost in step) * 1e3,
    }


if __name__ == "__main__":
    print(json.dumps(report()))
