"""What the card is, which libraries drive it, and how fast its memory is."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.gpu_speed import Findings

_LIBRARIES = ("jax", "jaxlib", "flax", "triton", "jax-triton", "torch", "transformers", "peft", "trl")


def describe(*, small: bool) -> Findings:
    device, versions = jax.devices()[0], {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    yield {
        "card": device.device_kind,
        "platform": device.platform,
        "platform_version": " ".join(device.client.platform_version.split()),
        "cpu_cores": len(os.sched_getaffinity(0)),
        "libraries": {"python": platform.python_version()} | versions,
    }


@functools.cache
def bandwidth(small: bool) -> float:
    """Bytes a second, read and written, in a pass over an array that is far larger than any cache."""
    array, passes = jnp.arange(2**20 if small else 2**29, dtype=jnp.uint32), 10
    invert = jax.jit(jnp.invert)

    def run() -> jax.Array:
        return functools.reduce(lambda x, _: invert(x), range(passes), array)

    return passes * 2 * array.nbytes / median_seconds(run, 3)


def median_seconds(work: Callable[[], Any], repeats: int) -> float:
    """After a first run, which compiles."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
