"""This machine's NVIDIA GPUs, and whether it has what vLLM needs to use them. Nothing here starts CUDA."""

import functools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.dtype import AMPERE

_OFFICIAL_CUDA = 13  # the major version that the official build's torch is made for
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA
_TURING = 7.5  # the lowest compute capability that CUDA 13 runs on

# Run by vLLM's Python, with a server's variables. It asks the libcuda that the loader finds, and not nvidia-smi, since
# forward-compatibility libraries give a newer CUDA than the driver's own.
_PROBE = """
import ctypes, importlib.util, json, os, runpy, sysconfig
driver, cuda = ctypes.c_int(0), None
try:
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
except OSError:
    pass
if importlib.util.find_spec("vllm") and (torch := importlib.util.find_spec("torch")):
    cuda = runpy.run_path(os.path.join(os.path.dirname(torch.origin), "version.py"))["cuda"]
include, version = sysconfig.get_path("include", "posix_prefix"), sysconfig.get_python_version()
print(json.dumps({"driver": driver.value, "cuda": cuda, "include": include, "version": version}))
"""


@functools.cache  # dividing the GPUs narrows the variable, and a second run in this process starts from the whole
def visible_gpus() -> tuple[str, ...]:
    """Returns the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if not (listed := _query("index")):
        return ()
    if (given := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order of nvidia-smi
        return tuple(listed.split())
    return tuple(name for name in given.replace(" ", "").split(",") if name not in ("", "-1"))


def lowest_capability(names: Sequence[str]) -> float:
    """The compute capability of the oldest of these GPUs, each named by its index or by the start of its UUID."""
    rows = re.findall(r"^(\d+), (\S+), (\d+\.\d+)$", _query("index,uuid,compute_cap"), re.MULTILINE)
    found = [float(capability) for index, uuid, capability in rows if index in names or uuid.startswith(tuple(names))]
    return min(found, default=AMPERE)  # a MIG slice is not listed, and only Ampere and later GPUs have them


def _query(fields: str) -> str:
    """A line for each GPU of the host, or nothing where there is no driver."""
    listed = _run(["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"], os.environ)
    return "" if listed.returncode else listed.stdout


def unmet_prerequisites(
    python: Path, environment: Mapping[str, str], capability: float | None, *, installed: bool = True
) -> Iterator[str]:
    """Yields what this machine lacks to run vLLM on a GPU, each with its fix.

    `capability` is that of vLLM's oldest GPU, or None on a machine with none, such as a login node. Unless `installed`,
    `python` is the one from which the official build's environment is yet to be made.
    """
    probe = _run([str(python), "-I", "-c", _PROBE], environment)
    if probe.returncode or not probe.stdout.strip():
        raise UserError(f"{python} does not run as vLLM's Python: {_error_line(probe)}")
    found = json.loads(probe.stdout.splitlines()[-1])
    if capability is not None:
        needed = int(found["cuda"].split(".")[0]) if installed and found["cuda"] else _OFFICIAL_CUDA
        yield from _gpu_problems(needed, found["driver"], capability, environment)
    yield from _compiler_problems(Path(found["include"]), found["version"], environment)


def _gpu_problems(needed: int, driver: int, capability: float, environment: Mapping[str, str]) -> Iterator[str]:
    """`driver` is the CUDA version that libcuda gives, such as 12040 for 12.4, or 0 if it did not load."""
    if needed >= 13 and capability < _TURING:
        yield (
            f"vLLM is built for CUDA {needed}, which needs a GPU of compute capability {_TURING} or more, and this one "
            f"has {capability}. Use rollout.engine=jax."
        )
    elif environment.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true"):
        return  # vLLM then looks for another libcuda by itself
    elif not driver:
        yield (
            "vLLM cannot load libcuda.so.1, the NVIDIA driver's library. Add its folder to LD_LIBRARY_PATH. In a "
            "container, NVIDIA_DRIVER_CAPABILITIES must include compute."
        )
    elif driver // 1000 < needed:
        wanted = f"NVIDIA driver {_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else "a newer driver"
        yield (
            f"vLLM is built for CUDA {needed}, which needs {wanted}, but this machine's driver stops at CUDA "
            f"{driver // 1000}.{driver % 1000 // 10}. Update the driver. Or, on a data-centre GPU, install NVIDIA's "
            f"cuda-compat-{needed}-0 and put /usr/local/cuda-{needed}.0/compat first in LD_LIBRARY_PATH."
        )


def _compiler_problems(include: Path, version: str, environment: Mapping[str, str]) -> Iterator[str]:
    """Triton builds a Python extension when a server starts. This chooses the compiler and the headers as it does."""
    names = [environment["CC"]] if "CC" in environment else ["gcc", "clang"]
    compiler = next(filter(None, (shutil.which(name, path=environment.get("PATH")) for name in names)), None)
    if not compiler:
        cause = f"CC={names[0]} is not a program" if "CC" in environment else "neither gcc nor clang is on PATH"
        yield f"vLLM needs a C compiler, and {cause}. Install one (apt-get install build-essential), or name it in CC."
    else:
        command = [compiler, "-fsyntax-only", f"-I{include}", "-x", "c", "-"]
        if not (compiled := _run(command, environment, "#include <Python.h>\n")).returncode:
            return
        if (include / "Python.h").is_file():
            yield (
                f"vLLM needs a C compiler that works, and {compiler} cannot compile Python.h: {_error_line(compiled)} "
                "Install it in full (apt-get install build-essential), or name another in CC."
            )
    if not (include / "Python.h").is_file():
        yield (
            f"vLLM needs the headers of its Python, and {include} has no Python.h. Install them (apt-get install "
            f"python{version}-dev), or give a Python that has them to `mtgrpo install-vllm --python`."
        )


def _run(command: list[str], environment: Mapping[str, str], text: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input=text, env=environment, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", error.strerror or "")


def _error_line(failed: subprocess.CompletedProcess[str]) -> str:
    lines = failed.stderr.strip().splitlines() or [f"it ended with status {failed.returncode}"]
    return next((line for line in lines if "error" in line.lower()), lines[0]).strip().removesuffix(".") + "."
