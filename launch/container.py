"""What a job's entry point does inside its container, on Kubernetes and SageMaker alike."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from variables import Refusal


def add_cuda_argument(parser: argparse.ArgumentParser) -> None:
    compat = Path("/usr/local/cuda/compat")
    parser.add_argument("--cuda-compat", type=Path, default=compat, help="CUDA's forward-compatibility libraries")


def cuda_variables(compat: Path) -> dict[str, str]:
    """Puts the image's forward-compatibility libraries first if the host's driver is older. On a newer they fail."""
    library = compat / "libcuda.so.1"  # a link to libcuda.so.580.65.06 or the like
    if not (library.is_file() and shutil.which("nvidia-smi")):
        return {}
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    listed = subprocess.run(command, capture_output=True, text=True, check=False)
    if listed.returncode or _version(listed.stdout.partition("\n")[0]) >= _version(library.resolve().name):
        return {}
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(compat), os.environ.get("LD_LIBRARY_PATH")]))}


def _version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def await_hosts(names: Sequence[str], seconds: int) -> None:
    """Returns once all these names resolve. A container may start long before its peers do."""
    deadline = time.monotonic() + seconds
    for name in names:
        if not _resolves(name):
            print(f"Waiting for the host {name} to start.", flush=True)
        while not _resolves(name):
            if time.monotonic() >= deadline:
                raise Refusal(f"The name of the host {name} has not resolved in {seconds} seconds.")
            time.sleep(1)


def _resolves(name: str) -> bool:
    with contextlib.suppress(socket.gaierror):
        return bool(socket.getaddrinfo(name, None))
    return False
