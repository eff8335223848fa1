"""Compiles the GPU programs for an H100, lists their costliest operations, and writes benchmarks/estimates.json.

Launches, FLOPs and bytes are counted. The times are estimates from them, and may be 30% off.
"""

import argparse
import collections
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import gpu_cases
from benchmarks.estimate import hlo
from benchmarks.estimate.costs import Cost, costs, scope
from benchmarks.estimate.programs import Programs, gpus
from benchmarks.estimate.work import Workload
from mtgrpo_jax.config import Config, changed, resolve
from mtgrpo_jax.config.recipes import parse_overrides
from mtgrpo_jax.learn.trees import Buckets
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.logprobs import chunk_size
from mtgrpo_jax.plan.machine import named_machine
from mtgrpo_jax.plan.plan import Plan
from mtgrpo_jax.sampling.embedded import bursts

RESULTS = Path(__file__).parent.with_name("estimates.json")
FORMAT = 1

# A full tree of benchmarks/agent_batch.py, and its episodes in the middle of decoding.
TREE_NODES, VISIBLE_PAIRS, SAMPLED_SHARE = 16384, 3.6e7, 0.33
TOOL_PROMPT, TASK, CONTEXT, GROUP_SIZE = 1536, 128, 1792, 8
CACHE_TOKENS = 131072


def train(model: dict[str, Any], config: Config) -> list[Cost]:
    """The gradient of one tree. The plan chooses the unset settings, for an H100 that only trains."""
    architecture = Architecture.from_hf(model)
    alone = changed(config, {"train.micro_batch_tokens": TREE_NODES, "train.steps": 0, "eval.enabled": False})
    chosen = Plan(alone, architecture, named_machine(alone)).config.model
    print(f"\nThe plan chooses model.recompute={str(chosen.recompute).lower()}.")
    programs = Programs(dataclasses.replace(config, model=chosen), architecture, gpus("h100", 1))
    shape = Buckets(TREE_NODES, 0, bool(programs.spec.architecture.recurrent)).roomiest(TREE_NODES, repeats=1)
    chunks = math.ceil(SAMPLED_SHARE * TREE_NODES / chunk_size(programs.spec, TREE_NODES))
    program = hlo.parse(programs.accumulate(shape).compile().as_text() or "")
    return list(costs(program, programs.spec, Workload(visible_pairs=VISIBLE_PAIRS, head_chunks=chunks)))


def decode(model: dict[str, Any], rows: int, config: Config) -> list[Cost]:
    """One token for each row."""
    programs = Programs(config, Architecture.from_hf(model), gpus("h100", 1))
    _, _, burst = programs.sampler(CACHE_TOKENS, rows, config.rollout.top_p)
    own = CONTEXT - TOOL_PROMPT - TASK - bursts.STEPS  # the burst adds the rest
    prompts = [[0] * TOOL_PROMPT + [row // GROUP_SIZE] * TASK + [row] * own for row in range(rows)]
    workload = Workload(spans=programs.burst_reads(CACHE_TOKENS, prompts))
    return list(costs(hlo.parse(burst.compile().as_text() or ""), programs.spec, workload, times=1 / bursts.STEPS))


CASES: dict[str, Callable[[Config], list[Cost]]] = {
    "train_qwen3_0_6b": functools.partial(train, gpu_cases.QWEN3_0_6B),
    "train_qwen3_4b": functools.partial(train, gpu_cases.QWEN3_4B),
    "train_qwen3_5_4b": functools.partial(train, gpu_cases.QWEN3_5_4B),
    "decode_qwen3_0_6b_256": functools.partial(decode, gpu_cases.QWEN3_0_6B, 256),
}


def totals(kernels: Sequence[Cost]) -> dict[str, float]:
    return {
        "launches": round(sum(kernel.launches for kernel in kernels)),
        "tflop": round(sum(kernel.flops for kernel in kernels) / 1e12, 2),
        "gigabytes": round(sum(kernel.bytes for kernel in kernels) / 1e9, 2),
        "estimated_ms": round(sum(kernel.seconds for kernel in kernels) * 1e3, 2),
    }


def show(name: str, kernels: list[Cost], top: int) -> None:
    by_kind = collections.defaultdict(list)
    for kernel in kernels:
        by_kind[kernel.kind].append(kernel)
    rows = {kind: totals(own) for kind, own in by_kind.items()} | {"all": totals(kernels)}
    print(f"\n{name:24}" + "".join(f"{column:>14}" for column in rows["all"]))
    for kind in sorted(rows, key=lambda kind: -rows[kind]["estimated_ms"]):
        print(f"  {kind:22}" + "".join(f"{value:14,}" for value in rows[kind].values()))
    for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds)[:top]:
        dtype, shape = kernel.instruction.results[0]
        result, source = f"{dtype}{list(shape)}", scope(kernel.instruction)[-70:]
        print(f"  {kernel.seconds * 1e3:8.2f} ms {kernel.launches:6.0f} x {result:28} {source}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.estimate", description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--top", type=int, default=10, help="how many of the costliest operations to list")
    parser.add_argument("--results", type=Path, default=RESULTS, help="not written if a --config.NAME=VALUE is given")
    args, flags = parser.parse_known_args()
    config = resolve(parse_overrides(flags))
    results = json.loads(args.results.read_text()) if args.results.exists() else {"format": FORMAT}
    for name in args.only:
        kernels = CASES[name](config)
        show(name, kernels, args.top)
        results[name] = totals(kernels)
    if not flags:
        args.results.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
