"""The kernels that take most of the device's time, from JAX's profiler."""

import collections
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

_LISTED = 20


def costliest_kernels(work: Callable[[], Any]) -> dict[str, Any]:
    """`work` must be compiled already, and wait for the device."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        (path,) = Path(folder).rglob("*.xplane.pb")
        return rank(jax.profiler.ProfileData.from_file(str(path)), on_gpu=jax.default_backend() == "gpu")


def rank(profile: Any, *, on_gpu: bool) -> dict[str, Any]:
    """`kernels_s` is the sum over all kernels. What it lacks of the time by the clock, the device spent waiting."""
    seconds, calls = collections.defaultdict[str, float](float), collections.Counter[str]()
    operations: dict[str, str] = {}
    for event in _kernel_events(profile, on_gpu):
        seconds[event.name] += event.duration_ns / 1e9
        calls[event.name] += 1
        if event.name not in operations:
            stats = dict(event.stats)
            operations[event.name] = str(stats.get("name") or stats.get("hlo_op", ""))
    total = sum(seconds.values())
    kernels = [
        {"name": name, "operation": operations[name], "calls": calls[name], "seconds": own, "share": own / total}
        for name, own in sorted(seconds.items(), key=lambda item: -item[1])[:_LISTED]
    ]
    return {"kernels": kernels, "kernels_s": total}


def _kernel_events(profile: Any, on_gpu: bool) -> Iterator[Any]:
    """A GPU has a line for each stream. On a CPU, XLA's operations lie among the host's other events."""
    for plane in profile.planes:
        for line in plane.lines:
            if not on_gpu:
                operations = (event for event in line.events if "hlo_op" in dict(event.stats))
                yield from (event for event in operations if not event.name.startswith(("while", "call", "cond")))
            elif plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                yield from line.events
