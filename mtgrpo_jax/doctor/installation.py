"""Whether this machine can hold the run: packages, devices, memory, weights, the sidecar and the disk."""

import asyncio
import contextlib
import dataclasses
import math
import os
import shutil
import subprocess
import tempfile
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement

from mtgrpo_jax.config import Config
from mtgrpo_jax.distributed.hosts import find_place
from mtgrpo_jax.errors import Report, UserError, reporting
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.model.files.teacher_source import find_teacher
from mtgrpo_jax.run.start import check_hosts, sidecar_gpus
from mtgrpo_jax.sampling.vllm.client import Client, ServerFault, checked_url
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.install import find_python
from mtgrpo_jax.sampling.vllm.launch import machine_obstacles, obstacles, plan_serving

if TYPE_CHECKING:
    from mtgrpo_jax.plan.plan import Plan

_GIB = 2**30
_ANSWER_SECONDS = 10


def check_packages(report: Report) -> str:
    found = {}
    for needed in map(Requirement, _requirements()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            with contextlib.suppress(metadata.PackageNotFoundError):
                found[needed.name] = metadata.version(needed.name)
            if needed.name not in found or not needed.specifier.contains(found[needed.name], prereleases=True):
                state = f"is at {found[needed.name]}" if needed.name in found else "is missing"
                report(f"The package {needed.name} {state}. Run: pip install '{needed}'")
    return ", ".join(f"{name} {found[name]}" for name in ("jax", "flax", "transformers", "mcp") if name in found)


def _requirements() -> list[str]:
    checkout = Path(__file__).resolve().parents[2] / "pyproject.toml"
    if checkout.with_name("configs").is_dir() and checkout.is_file():
        return tomllib.loads(checkout.read_text(encoding="utf-8"))["project"]["dependencies"]
    return metadata.requires("mtgrpo_jax") or []


def check_machine(
    config: Config, source: ModelSource | None, workdir: Path, report: Report
) -> Iterator[tuple[str, str]]:
    """Yields the name of each area that it checks, with what it found there."""
    gpus = None
    with reporting(report):
        check_hosts(config, place.count if (place := find_place()) else config.plan.hosts)
    with reporting(report):
        gpus = sidecar_gpus(config)  # before JAX starts
        if gpus:
            yield "sidecar", _check_sidecar(config, source, gpus, report)

    import jax

    from mtgrpo_jax.plan.advice import choices
    from mtgrpo_jax.plan.machine import found_machine
    from mtgrpo_jax.plan.plan import Plan
    from mtgrpo_jax.run.cuda import check_cuda

    with reporting(report):
        check_cuda()
    devices = jax.local_devices()
    yield "devices", f"{len(devices)} x {devices[0].device_kind}"
    with reporting(report):
        _check_writable(workdir)
    if source:
        with reporting(report):
            _check_weights(config, source, workdir)
        teacher = None
        with contextlib.suppress(UserError), tempfile.TemporaryDirectory() as scratch:  # `check_teacher` reports it
            teacher = find_teacher(config, Path(scratch))
        with reporting(report):
            machine = dataclasses.replace(found_machine(gpus), hosts=config.plan.hosts)
            plan = Plan(config, source.architecture, machine, teacher=teacher)
            yield "mesh", ", ".join(f"{axis} {size}" for axis, size in plan.spec.layout.mesh.shape.items())
            yield "memory", _check_memory(plan, report)
            yield from (("plan", line) for line in choices(plan) if plan.fits)  # else the problem has them
            yield "disk", _check_disk(plan, gpus, workdir, report)


def _check_sidecar(config: Config, source: ModelSource | None, gpus: SidecarGpus, report: Report) -> str:
    serving = plan_serving(config, gpus, source.architecture if source else None)
    for url in map(checked_url, config.vllm.urls):
        try:
            _, context = asyncio.run(Client(url, _ANSWER_SECONDS).base_model())
        except ServerFault as fault:
            report(f"vLLM at {url} does not answer: {fault}. Start it, or unset vllm.urls.")
        else:
            if context < serving.context:
                report(f"vLLM at {url} takes {context} tokens. Start it with --max-model-len={serving.context}.")
    if config.vllm.urls:
        return f"asked the {len(config.vllm.urls)} server(s) of vllm.urls"
    for problem in obstacles(config, source, serving, gpus) if source else ():
        report(problem)
    for problem in machine_obstacles(config, gpus):
        report(problem)
    python = find_python(config.vllm.python)
    search = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    if subprocess.run([python, "-c", search], capture_output=True, check=False).returncode:
        raise UserError(f"vllm.python: {python} has no vLLM. Run `mtgrpo install-vllm`, and unset vllm.python.")
    return f"vLLM is in {python.parent.parent}, for {'GPU ' + ','.join(gpus.names) if gpus.names else 'the CPU'}"


def _check_weights(config: Config, source: ModelSource, workdir: Path) -> None:
    """A hub model's weights are not downloaded for this."""
    from mtgrpo_jax.model.files.tensor_files import TensorFiles
    from mtgrpo_jax.run.init_from import find_start

    if Path(source.name).is_dir():
        TensorFiles(source.weight_files())
    if config.model.init_from and not checkpoint_folders(workdir):
        targets = source.architecture.lora_targets(config.model.lora_targets) if config.model.lora_rank else ()
        find_start(config, targets)


def _check_memory(plan: "Plan", report: Report) -> str:
    from mtgrpo_jax.plan.advice import describe, remedies

    limit = plan.jax_limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if plan.machine.card_bytes and not plan.fits:
        report(describe(plan))
    elif plan.total > limit:
        report("\n".join([f"{describe(plan)} This host has {limit / _GIB:.1f} GiB.", *remedies(plan)]))
    return f"about {plan.total / _GIB:.1f} of {limit / _GIB:.1f} GiB on each device"


def _existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.exists(folder))


def _check_writable(workdir: Path) -> None:
    if not ((place := _existing(workdir)).is_dir() and os.access(place, os.W_OK)):
        raise UserError(f"The work folder {workdir} cannot be written, because of {place}. Choose another --workdir.")


def _check_disk(plan: "Plan", gpus: SidecarGpus | None, workdir: Path, report: Report) -> str:
    import jax

    from mtgrpo_jax.learn.step import state_shapes
    from mtgrpo_jax.model.decoder import weight_shapes

    def size(shapes: Any, itemsize: int = 0) -> int:
        return sum(math.prod(like.shape) * (itemsize or like.dtype.itemsize) for like in jax.tree.leaves(shapes))

    config, spec = plan.config, plan.spec
    state = state_shapes(spec, config.optim)
    checkpoint = size(state) + size(state.trained, spec.dtype.itemsize) * bool(config.algo.kl_coef)
    export = size(weight_shapes(spec), spec.dtype.itemsize) if spec.merges_cheaply else size(state.trained)
    # A new checkpoint or export is whole before the old one goes.
    checkpoints = max(1, config.checkpoint.keep + 1 - len(checkpoint_folders(workdir)))
    exports = 1 + (config.eval.enabled and config.eval.export_best and not (workdir / "export_best").exists())
    snapshots = 2 * (config.uses_vllm and not config.vllm.snapshot_dir)
    sends_adapter = snapshots and plan_serving(config, gpus or SidecarGpus(), spec.architecture).adapter_rank
    snapshot = size(state.trained if sends_adapter else weight_shapes(spec), spec.dtype.itemsize)
    needed = checkpoints * checkpoint + exports * export + snapshots * snapshot
    free = shutil.disk_usage(_existing(workdir)).free
    if needed > free:
        report(
            f"Checkpoints and exports need {needed / _GIB:.1f} GiB, and the disk of {workdir} has {free / _GIB:.1f}. "
            "Make room, lower checkpoint.keep, or choose another --workdir."
        )
    return f"checkpoints and exports need {needed / _GIB:.1f} of the {free / _GIB:.1f} GiB that are free"
