"""Tries kernels in a process of its own, so that a compiler that dies or hangs cannot end the run."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from mtgrpo_jax.model.sharding import Layout
from mtgrpo_jax.model.spec import ModelSpec
from mtgrpo_jax.system.supervisor import tied

_RESULT = "result: "  # compilers print on the same stream


class Outcome(NamedTuple):
    results: list[Any]  # what the trial had yielded when its process ended
    failure: str  # empty if it ran to its end


def alone(device: jax.Device, axes: tuple[str, ...]) -> Layout:
    return Layout(Mesh(np.full((1,) * len(axes), device), axes))


def run_apart(trial: Callable[..., Iterator[Any]], spec: ModelSpec, *arguments: Any, seconds: float) -> Outcome:
    """Runs `trial(spec, *arguments)`, which yields JSON values. `spec` is on one device, which the process shares."""
    (device,) = spec.layout.mesh.devices.flat
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    without_devices = dataclasses.replace(spec, layout=None)  # type: ignore[arg-type]
    job = pickle.dumps((trial, without_devices, spec.layout.mesh.axis_names, arguments))
    # Without -P, a user's file in the current folder would hide a module of the same name.
    command = tied([sys.executable, "-P", "-m", __name__, str(device.local_hardware_id or 0)])
    try:
        done = subprocess.run(command, input=job, capture_output=True, env=os.environ | variables, timeout=seconds)
    except subprocess.TimeoutExpired as timeout:
        return Outcome(_results(timeout.stdout or b""), f"it took more than {seconds:.0f} s")
    last_words = done.stderr.decode(errors="replace").strip()[-300:]
    failure = f"its process ended with status {done.returncode}: {last_words}" if done.returncode else ""
    return Outcome(_results(done.stdout), failure)


def _results(output: bytes) -> list[Any]:
    *whole_lines, _ = output.decode(errors="replace").split("\n")
    return [json.loads(line.removeprefix(_RESULT)) for line in whole_lines if line.startswith(_RESULT)]


def _main() -> None:
    jax.config.update("jax_cuda_visible_devices", sys.argv[1])  # JAX reads this setting from no variable
    trial, spec, axes, arguments = pickle.load(sys.stdin.buffer)
    for result in trial(dataclasses.replace(spec, layout=alone(jax.devices()[0], axes)), *arguments):
        print(f"\n{_RESULT}{json.dumps(result)}", flush=True)


if __name__ == "__main__":
    _main()
