"""What this machine is, how fast it multiplies matrices, and how much memory a program takes on it."""

import atexit
import contextlib
import ctypes
import dataclasses
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil

REPOSITORY = Path(__file__).resolve().parents[2]
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # each step's large buffers then take few page faults
# MKL before 2025 calls the first function. Later ones call the second, and then the function that it returns.
MKL_UNLOCKER = """
int mkl_serv_intel_cpu_true(void) { return 1; }
void *mkl_serv_get_cpu_true(void) { return mkl_serv_intel_cpu_true; }
"""
_SAMPLE_SECONDS = 0.05
_SAMPLES_PER_SEARCH = 20  # finding children reads all of /proc, which takes time from the program


@dataclasses.dataclass
class Watched:
    began: float  # on the clock of `time.time`, as are the samples
    samples: list[tuple[float, int]]  # resident bytes of the whole process tree

    def peak_gib(self, after: float = 0, before: float = float("inf")) -> float:
        return max((size for when, size in self.samples if after <= when <= before), default=0) / 2**30


def watch(command: Sequence[object], log: Path, variables: Mapping[str, str]) -> Watched:
    """Runs it on the CPU, in the repository's root. If it fails, this program ends with the end of its log."""
    watched, environment = Watched(time.time(), []), {**os.environ, "JAX_PLATFORMS": "cpu", **variables}
    with log.open("wb") as file:
        process = psutil.Popen(list(map(str, command)), stdout=file, stderr=file, env=environment, cwd=REPOSITORY)
    try:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                if len(watched.samples) % _SAMPLES_PER_SEARCH == 0:
                    tree = [process, *process.children(recursive=True)]
            watched.samples.append((time.time(), sum(map(_resident, tree))))
            time.sleep(_SAMPLE_SECONDS)
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait()
    if process.returncode:
        ending = log.read_text(encoding="utf-8", errors="replace")[-3000:]
        sys.exit(f"{ending}\nIt ended with status {process.returncode}. Its whole log is {log}.")
    return watched


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def ceiling_gflops(small: bool) -> float:
    """The best of several large float32 products, in XLA and in NumPy's BLAS. Which is faster depends on the CPU."""
    import jax  # TRL's environment, which imports this file, has none

    size, best = 256 if small else 3072, float("inf")
    matrix = np.ones((size, size), np.float32)
    for operand in [jax.device_put(matrix, jax.devices("cpu")[0])] * 6 + [matrix] * 3:
        start = time.perf_counter()
        jax.block_until_ready(operand @ operand)
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best / 1e9


@functools.cache
def mkl_unlocker() -> str:
    """A library to load before PyTorch, or nothing where none is needed or can be built.

    PyTorch multiplies with Intel's MKL, which keeps its fastest kernels from a CPU unless told that it is Intel's.
    """
    if "AMD" not in hardware()["cpu"] or not shutil.which("cc"):
        return ""
    library = Path(tempfile.mkdtemp()) / "intel.so"
    atexit.register(shutil.rmtree, library.parent)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=MKL_UNLOCKER, text=True, check=True)
    return str(library)


def unlock_mkl() -> bool:
    """Loads that library into this process, which must not have imported PyTorch yet. Returns whether there is one."""
    if library := mkl_unlocker():
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    return bool(library)


def hardware() -> dict[str, Any]:
    about = Path("/proc/cpuinfo").read_text(encoding="utf-8")
    name = re.search(r"model name\s*: (.*)", about)
    return {
        "cpu": name[1] if name else platform.machine(),
        "vector_units": [unit for unit in ("avx2", "avx512f", "amx_bf16") if unit in about.split()],
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
    }


def versions(*packages: str) -> dict[str, str]:
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in packages}
