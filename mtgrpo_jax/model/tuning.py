"""Times each kernel's tilings on the user's GPU, once for each card, model and version, and stores the winners."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from mtgrpo_jax.model.checks import TRIALS
from mtgrpo_jax.model.checks.comparison import largest_gap, tolerance
from mtgrpo_jax.model.kernel_choice import as_kernels_see_it, kernels_in_use
from mtgrpo_jax.model.kernels.products import jit_with_cublas
from mtgrpo_jax.model.spec import ModelSpec, Variants
from mtgrpo_jax.model.trial_process import run_apart
from mtgrpo_jax.system.files import cache_folder, make_private_folder, read_json, write_text

logger = logging.getLogger(__name__)

FORMAT = 1
VARIANTS = 3
_OF_THE_SAMPLER = ("cache", "product")  # the experts' products have one tiling
_SECONDS = 58
_REPEATS = 5
_LEAST_GAIN = 0.03  # a smaller one may be noise


def tuned_variants(spec: ModelSpec, *, samples: bool, own_file: Path | None = None) -> Variants:
    """Returns the fastest tilings for this model on the GPU at hand. `samples` is whether the embedded sampler runs.

    A run keeps its choice in `own_file`, since another tiling rounds differently.
    """
    if (seen := as_kernels_see_it(spec)) is None:
        return ()
    kernels = [kernel for kernel in kernels_in_use(spec) if samples or kernel not in _OF_THE_SAMPLER]
    names = [name for kernel in kernels for name in TRIALS.get(kernel, {})]
    if not names:
        return ()
    key = _key(seen, names)
    shared_file = cache_folder() / "tilings" / f"{key}.json"
    winners = _stored(own_file, key) or _stored(shared_file, key) or _tune(seen, names, shared_file, key)
    if own_file:
        _store(own_file, key, winners or dict.fromkeys(names, 0))
    return tuple((name, variant) for name, variant in winners.items() if variant)


def _key(spec: ModelSpec, names: Sequence[str]) -> str:
    """A digest of all that the winners depend on."""
    (device,) = spec.layout.mesh.devices.flat
    packages = ("mtgrpo_jax", "jax", "triton")
    versions = {package: found.version for package in packages for found in metadata.distributions(name=package)}
    facts = device.device_kind, versions, spec.architecture, spec.dtype.name, names
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _stored(file: Path | None, key: str) -> dict[str, int]:
    record = read_json(file) if file and file.exists() else {}
    return record["winners"] if (record.get("format"), record.get("key")) == (FORMAT, key) else {}


def _store(file: Path, key: str, winners: dict[str, int]) -> None:
    make_private_folder(file.parent)
    write_text(file, json.dumps({"format": FORMAT, "key": key, "winners": winners}))


def _tune(spec: ModelSpec, names: Sequence[str], file: Path, key: str) -> dict[str, int]:
    logger.info("Timing the kernels' tilings on this GPU. This takes at most a minute, once.")
    results, failure = run_apart(time_variants, spec, names, seconds=_SECONDS)
    winners = fastest(results)
    if failure:
        untried = ", ".join(name for name in names if name not in winners) or "none"
        logger.info("The timing stopped early (%s). These kernels keep their usual tiling: %s.", failure, untried)
    with contextlib.suppress(OSError):  # a read-only home folder costs the next run a minute
        _store(file, key, winners)
    return winners


def fastest(timings: Sequence[tuple[str, int, float]]) -> dict[str, int]:
    """Takes what `time_variants` yields. The usual tiling stays unless another is clearly faster."""
    by_name: dict[str, dict[int, float]] = {}
    for name, variant, seconds in timings:
        by_name.setdefault(name, {})[variant] = seconds if variant else seconds * (1 - _LEAST_GAIN)
    return {name: min(times, key=times.__getitem__) for name, times in by_name.items()}


def time_variants(spec: ModelSpec, names: Sequence[str]) -> Iterator[tuple[str, int, float]]:
    """Yields the seconds of each tiling that runs and agrees with the usual one, which has passed its check."""
    trials = {name: trial for own in TRIALS.values() for name, trial in own.items()}

    def timed(name: str, variant: int) -> tuple[Any, float]:
        function, arguments = trials[name](dataclasses.replace(spec, variants=((name, variant),)))
        compiled = jit_with_cublas(function)
        results = jax.block_until_ready(compiled(*arguments))
        start = time.perf_counter()
        jax.block_until_ready([compiled(*arguments) for _ in range(_REPEATS)])
        return results, (time.perf_counter() - start) / _REPEATS

    for name in names:
        wanted, seconds = timed(name, 0)
        yield name, 0, seconds
        for variant in range(1, VARIANTS):
            try:
                results, seconds = timed(name, variant)
            except Exception:  # it does not fit this card: Triton and the driver each raise their own kinds
                continue
            if largest_gap(results, wanted) < tolerance(spec):
                yield name, variant, seconds
