"""What every run logs of its speed: tokens a second, the share of the devices that the update uses, and compiling."""

import contextlib
import functools
import logging
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from mtgrpo_jax.episode import Episode, Metrics
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.delta_net import CHUNK
from mtgrpo_jax.model.kernels.products import jit_with_cublas, product
from mtgrpo_jax.model.spec import ModelSpec, is_adapter, is_expert

logger = logging.getLogger(__name__)

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"  # also sent when a program is read from the disk


class Speedometer:
    def __init__(self, spec: ModelSpec, passes: int) -> None:
        self._spec, self._passes = spec, passes
        self._ceiling = matmul_ceiling(spec)
        self._compiled = dict(_compilations())

    def read(self, metrics: Metrics, episodes: Sequence[Episode] = ()) -> Metrics:
        """`metrics` are a step's, with its times. Compiling counts since the last reading."""
        before, self._compiled = self._compiled, dict(_compilations())
        speed = {name: total - before[name] for name, total in self._compiled.items()}
        speed["speed/tokens_per_s"] = metrics["tokens/episodes"] / metrics["time/step"]
        if nodes := metrics.get("tokens/computed"):
            seconds = metrics["time/update"]
            speed["speed/computed_tokens_per_s"] = nodes / seconds
            length = statistics.fmean(length for episode in episodes for length in episode.lengths)
            edges = min(nodes, metrics["tokens/sampled"] * (self._passes if "time/rollout" in metrics else 1))
            flops = update_flops(self._spec, nodes=nodes, edges=edges, length=length)
            speed["speed/utilisation"] = flops / seconds / self._ceiling
        return speed


def update_flops(spec: ModelSpec, *, nodes: float, edges: float, length: float) -> float:
    """Counts a gradient's matrix products, without padding or recomputation. A token attends to half an episode."""
    arch = spec.architecture
    attention = arch.hidden * arch.head_dim * ((3 if arch.gated_attention else 2) * arch.heads + 2 * arch.kv_heads)
    mlp = 3 * arch.hidden * (arch.intermediate * (arch.active_experts or 1) + arch.shared_expert)
    adapters = sum(
        like.shape[0] * math.prod(like.shape[-2:]) * (arch.active_experts if is_expert(name) else 1)
        for name, like in weight_shapes(spec).items()
        if is_adapter(name)
    )
    seen = sum(min(window, length / 2) for window in arch.windows or [length] * arch.attention_layers)
    products = 2 if spec.lora_rank else 3  # a frozen matrix needs no gradient of its own
    layers: float = products * (arch.attention_layers * attention + arch.layers * mlp) + 3 * adapters
    layers += 6 * seen * arch.heads * arch.head_dim
    if sizes := arch.recurrent:
        projections = arch.hidden * (sizes.channels + 2 * sizes.heads * (sizes.value_dim + 1))
        # The delta rule has five products among a chunk's tokens, and three with its state.
        rule = CHUNK * (3 * sizes.key_dim + 2 * sizes.value_dim) + 3 * sizes.key_dim * sizes.value_dim
        layers += arch.recurrent_layers * (products * projections + 3 * sizes.heads * rule)
    return 2 * (nodes * layers + edges * products * arch.hidden * arch.vocab)


def matmul_ceiling(spec: ModelSpec) -> float:
    """FLOP/s of all the mesh's devices on a large product in the compute type, from the best of four on one of them."""
    device = spec.layout.mesh.local_devices[0]
    on_cpu = device.platform == "cpu"
    size = 1024 if on_cpu else 8192
    matrix = jnp.ones((size, size), spec.dtype, device=device)
    best = math.inf
    multiply = jit_with_cublas(functools.partial(product, "ij,jk->ik"))
    for _ in range(4):
        start = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best * (jax.process_count() if on_cpu else spec.layout.mesh.size)


@functools.cache
def _compilations() -> dict[str, float]:
    """This process's totals so far."""
    totals = {"compile/programs": 0.0, "compile/seconds": 0.0}

    def count(event: str, duration_secs: float, **_: object) -> None:
        if event == _COMPILE_EVENT:
            totals["compile/programs"] += 1
            totals["compile/seconds"] += duration_secs

    jax.monitoring.register_event_duration_secs_listener(count)
    return totals


@contextlib.contextmanager
def traced(folder: Path, step: int) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # each Python call of each episode would slow the step that is measured
    with jax.profiler.trace(folder, profiler_options=options), jax.profiler.StepTraceAnnotation("grpo", step_num=step):
        yield
    logger.info("The trace is in TensorBoard's Profile tab, which needs: pip install xprof")
