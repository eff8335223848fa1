"""`make gpu-check`: is the GPU path right, and how fast is it? It needs no network, MCP or ml_collections.

The weights are random, at real models' widths. `--small` runs the same checks on tiny models, on any device.
With `--triton` they take the Triton kernels on a CPU too, which needs TRITON_INTERPRET=1.
"""

import argparse
import asyncio
import dataclasses
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.gpu_cases import CASES, QWEN3_0_6B, random_weights, shrunk
from benchmarks.steps import clip_gradient, grpo_step, sft_step
from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.config import Config, resolve
from mtgrpo_jax.learn.offload import HOST
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.checks import CHECKS, check_arguments
from mtgrpo_jax.model.checks.comparison import tolerance
from mtgrpo_jax.model.checks.tree_attention import tree_error
from mtgrpo_jax.model.kernel_choice import kernels_in_use, make_spec, suits_delta_kernel
from mtgrpo_jax.model.kernels.products import jit_with_cublas, product_onto
from mtgrpo_jax.model.quantised import pack, unpack
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.plan.trainer import GIB, trainer_bytes
from mtgrpo_jax.sampling.embedded.sampler import EmbeddedSampler
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling

SMALL = shrunk(QWEN3_0_6B)
_NO_GPU = 3  # an exit status


class Check:
    def __init__(self, *, small: bool, case: str = "dense", triton: bool = False) -> None:
        _, model, own_settings, _, self.published = CASES[case]
        self.tokens = 256 if small else 16384
        settings = {"model.dtype": "bfloat16", "train.micro_batch_tokens": self.tokens}
        settings |= {"model.attention": "triton"} if triton else {}
        settings |= {"model.dtype": "float32"} if triton and jax.default_backend() == "cpu" else {}
        self.config = resolve(settings | {"rollout.max_episode_tokens": self.tokens // 4} | own_settings)
        architecture = Architecture.from_hf(shrunk(model) if small else model)
        layout = make_layout(self.config.mesh, architecture, jax.devices()[:1])
        # cuDNN exists only on a GPU. Elsewhere XLA's kernel takes its place on the same route.
        spec = make_spec(self.config.model, architecture, layout)
        self.rows, self.has_kernels = "cudnn" if layout.on_gpu else "xla", layout.on_gpu or triton
        self.spec = spec if self.has_kernels or architecture.sinks else dataclasses.replace(spec, attention="xla")
        self.learner = Learner(self.config, self.spec, random_weights(self.spec))
        self.learner.copy_reference()
        self.rng, self.failed = np.random.default_rng(0), False

    def expect(self, what: str, error: float, limit: float) -> None:
        passed = bool(error < limit)
        self.failed |= not passed
        print(f"{'ok' if passed else 'FAILED':6} {what}: {error:.2g} (limit {limit:g})", flush=True)

    def report(self, what: str, tokens: int, seconds: float) -> None:
        print(f"{'':6} {what}: {tokens / seconds:,.0f} tokens/s, peak so far {_peak()}", flush=True)

    def ids(self, count: int) -> list[int]:
        return self.rng.integers(0, self.spec.architecture.vocab, count).tolist()

    def group(self, shared: int, own: list[int]) -> list[Episode]:
        prefix = self.ids(shared)
        return [
            Episode(
                Task("", []),
                0,
                n,
                [],
                prefix + self.ids(size),
                [0.0] * (shared + size),
                [Turn(shared, shared + size)],
                reward=n,
            )
            for n, size in enumerate(own)
        ]

    def step(self) -> None:
        """First, so that the peak is the step's own."""
        one_row = self.group(1, [self.tokens - 1])
        seconds, metrics = _timed(lambda: sft_step(self.learner, one_row, 1, 1e-6))
        self.report(f"step, one row of {self.tokens} tokens", self.tokens, seconds)
        print(f"{'':6} prime-rl publishes, for one row of 16384 on an H100: {self.published}", flush=True)
        self.expect("updates on one row that were not finite", metrics["updates/skipped"], 1)
        self.shared_step()

    def shared_step(self) -> None:
        """A full budget in as many rows as it may have, which is what the memory plan reckons with."""
        group = self.group(self.tokens // 8, [self.tokens // 10] * 8)
        seconds, metrics = _timed(lambda: grpo_step(self.learner, [group], 1, 1e-6))
        self.report("step, 8 episodes with a shared prefix", sum(len(episode.token_ids) for episode in group), seconds)
        planned = sum(trainer_bytes(self.config, self.spec)[0])
        print(f"{'':6} trainer's memory: planned {planned / GIB:.3g} GiB, measured {_peak()}", flush=True)
        self.expect("updates that were not finite", metrics["updates/skipped"], 1)

    def packing(self) -> None:
        """A model is packed on this device, and may be merged on a CPU."""
        kind, matrix = self.spec.quantise, self.rng.normal(size=(512, 256)).astype(np.float32)
        here, there = (jax.jit(pack, static_argnums=0)(kind, jax.device_put(matrix, on)) for on in (None, _cpu()))
        self.expect("share of codes unlike the CPU's", np.mean(np.not_equal(here["codes"], there["codes"])), 1e-4)
        back = jax.jit(unpack, static_argnums=(0, 3))(kind, here["codes"], here["scales"], jnp.float32)
        self.expect(f"a matrix after {kind} and back", _relative(back, matrix), {"nf4": 0.1, "int8": 0.007}[kind])

    def offload(self) -> None:
        kept = [x for x in jax.tree.leaves((self.learner.state.optimiser, self.learner.reference)) if x.ndim]
        self.expect("offloaded arrays outside host memory", sum(x.sharding.memory_kind != HOST for x in kept), 1)

    def optimiser(self) -> None:
        """Three updates, against plain AdamW with everything on the device."""
        groups = [self.group(self.tokens // 8, [self.tokens // 10] * 8) for _ in range(3)]
        algo = dataclasses.replace(self.config.algo, offload_reference=False)
        changes = []
        for config in (self.config, dataclasses.replace(self.config, optim=Config().optim, algo=algo)):
            self.learner = Learner(config, self.spec, random_weights(self.spec))
            self.learner.copy_reference()
            before = jax.tree.map(np.array, self.learner.state.trained)
            for number, group in enumerate(groups, 1):
                grpo_step(self.learner, [group], number, 1e-6)
            changes.append(jax.tree.map(np.subtract, jax.device_get(self.learner.state.trained), before))
        self.expect("change of the weights against plain AdamW's", _relative(*changes), 0.15)

    def triton(self) -> None:
        """The checks that a run makes at its start. A run would go on without a kernel that fails; this does not."""
        if not self.has_kernels:
            return
        wanted = {"tree", "cache", "product", *["delta"] * suits_delta_kernel(self.spec)}
        self.expect("Triton kernels that a run would not take", len(wanted - set(kernels_in_use(self.spec))), 1)
        for name in kernels_in_use(self.spec):
            errors = [CHECKS[name](self.spec, *case) for case in check_arguments(self.spec, name)]
            self.expect(f"the {name} kernel against plain arithmetic", np.max(errors), tolerance(self.spec))

    def kernel(self) -> None:
        """cuDNN's, which takes the tree kernel's place where that fails."""
        self.expect(f"{self.rows} against plain attention", tree_error(self.spec, self.rows), tolerance(self.spec))

    def rounding(self) -> None:
        """Whether a term of a thousandth of a product survives. That depends on how the compiler fuses the sum."""
        x, matrix = (jnp.asarray(self.rng.normal(size=(1024, 1024)) / 32**0.5, jnp.bfloat16) for _ in range(2))
        term = jnp.asarray(self.rng.normal(size=(1024, 1024)) / 1000, jnp.bfloat16)
        with_term, without = (jit_with_cublas(product_onto)(each, x, matrix) for each in (term, 0 * term))
        change, exact = np.subtract(with_term, without, dtype=np.float32), np.asarray(term, np.float32)
        self.expect("share of a small LoRA term that is lost", abs(1 - np.sum(change * exact) / np.sum(exact**2)), 0.05)

    def routes(self) -> None:
        """The whole gradient in bfloat16, against the blockwise route in float32 on the host's CPU."""
        size = max(24, self.tokens // 64)
        groups = [self.group(size, [size, size - 7, 3])]
        host = make_layout(self.config.mesh, self.spec.architecture, [_cpu()])
        plain = dataclasses.replace(self.config.model, attention="blockwise", dtype="float32")
        exact = make_spec(plain, self.spec.architecture, host)
        weights = host.put(jax.device_get(self.learner.weights))
        gradients = [
            clip_gradient(learner, groups)[0] for learner in (self.learner, Learner(self.config, exact, weights))
        ]
        limit = 0.3 if self.spec.architecture.experts else 0.15  # rounding sends some tokens to other experts
        self.expect("gradient against float32 on the CPU", _relative(*jax.device_get(gradients)), limit)

    def sampler(self) -> None:
        sampler = EmbeddedSampler(self.spec, self.config.rollout)
        prompts = [self.ids(self.tokens // 32) for _ in range(8)]
        sampling = Sampling(self.tokens // 64, 1.0, 1.0, frozenset())

        async def sample() -> list[Any]:
            sampler.set_weights(self.learner.weights, 0)
            keys = [EpisodeKey(0, "grpo", 0, n // 8, n % 8) for n in range(64)]
            everything = asyncio.gather(*(sampler.generate(key, prompts[key.group], sampling) for key in keys))
            while not everything.done():
                sampler.work()
                await asyncio.sleep(0)
            return everything.result()

        seconds, generations = _timed(lambda: asyncio.run(sample()), repeats=1)
        self.report("sampler, 8 groups of 8", 64 * sampling.max_tokens, seconds)
        start = len(prompts[0])
        episodes = [
            Episode(Task("", []), token_ids=prompts[0] + each.ids, turns=[Turn(start, start + len(each.ids))])
            for each in generations[:8]
        ]
        gap = np.abs(self.learner.logprobs(episodes, 1.0) - np.ravel([each.logprobs for each in generations[:8]]))
        self.expect("mean gap between sampler and trainer", gap.mean(), 0.05)


def _cpu() -> Any:
    return jax.devices("cpu")[0]


def _peak() -> str:
    memory = jax.devices()[0].memory_stats()
    return f"{memory['peak_bytes_in_use'] / GIB:.3g} GiB" if memory else "not reported"


def _timed(work: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    """The median time once it is compiled, and the last result."""
    result, seconds = work(), []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), result


def _relative(got: Any, wanted: Any) -> float:
    return float(optax.tree.norm(jax.tree.map(jnp.subtract, got, wanted)) / optax.tree.norm(wanted))


def run_case(name: str, *, small: bool, triton: bool = False) -> int:
    device = jax.devices()[0]
    if device.platform == "cpu" and not small:
        print(
            "JAX sees no GPU. Install the cuda extra, or pass --small (make gpu-check ARGS=--small).", file=sys.stderr
        )
        return _NO_GPU
    print(f"{name}: {CASES[name].about}. {device.device_kind}, jax {jax.__version__}", flush=True)
    check = Check(small=small, case=name, triton=triton)
    for part in CASES[name].checks:
        getattr(check, part)()
    return int(check.failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--triton", action="store_true")
    parser.add_argument("--only", choices=CASES, help="run this case alone")
    args = parser.parse_args()
    if args.only:
        return run_case(args.only, small=args.small, triton=args.triton)
    failed = []
    for name in CASES:  # each in a process of its own, since a device's peak cannot be reset
        command = [sys.executable, "-m", "benchmarks.gpu_check", "--only", name, *sys.argv[1:]]
        if (status := subprocess.run(command, check=False).returncode) == _NO_GPU:
            return 1
        failed += [name] if status else []
    print(f"FAILED: {', '.join(failed)}" if failed else f"All {len(CASES)} cases passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
