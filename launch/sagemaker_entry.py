#!/usr/bin/env python3
"""The entry point of a SageMaker training container. It reads SageMaker's folder, and trains as one of its hosts."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from processes import Host, launch, place
from sagemaker_secrets import HYPERPARAMETER, read_secrets
from variables import NAMES, Refusal, Training, plan

CHANNELS = {"train": "data.train", "eval": "data.eval", "sft": "sft.data", "model": "model.name"}
SHARED = "shared"  # the channel of a file system that all hosts mount
_JOIN_SECONDS = 600
_CUDA_COMPAT = Path("/usr/local/cuda/compat")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("mode", nargs="?", choices=["train"], help="the argument that SageMaker gives a container")
    parser.add_argument("--root", type=Path, default=Path("/opt/ml"), help="SageMaker's folder")
    parser.add_argument("--port", type=int, default=29400, help="where the first host listens")
    parser.add_argument("--cuda-compat", type=Path, default=_CUDA_COMPAT, help="CUDA's forward-compatibility libraries")
    parser.add_argument("--dry-run", action="store_true", help="print what would be started, and start nothing")
    args = parser.parse_args()
    try:
        status, cause = _train(args.root.resolve(), args.port, args.cuda_compat, dry_run=args.dry_run)
    except Refusal as refusal:
        print(refusal, file=sys.stderr)
        status, cause = 1, str(refusal).removeprefix("Error: ")
    if status and not args.dry_run:
        with contextlib.suppress(OSError):  # SageMaker shows this file as the job's FailureReason
            (args.root / "output" / "failure").write_text(cause or f"Training ended with status {status}.", "utf-8")
    return status


def _train(root: Path, port: int, cuda_compat: Path, *, dry_run: bool) -> tuple[int, str]:
    resources = _read(root, "resourceconfig.json")
    names, name = resources["hosts"], resources["current_host"]
    given = {name: str(value) for name, value in _read(root, "hyperparameters.json").items()}
    training = _training(root, given, len(names))
    secrets = read_secrets(given, dry_run=dry_run)
    variables = place(f"{names[0]}:{port}", len(names), names.index(name)) | _cuda_variables(cuda_compat)
    if len(names) > 1:
        if interface := resources.get("network_interface_name"):
            variables["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", interface)
        for peer in [] if dry_run else names:
            _await_name(peer)
    status, cause = launch([Host(name, training.command(), variables, hidden=secrets)], dry_run=dry_run)
    if status == 0 and name == names[0] and not dry_run:
        shutil.copytree(Path(training.workdir) / "export", root / "model", dirs_exist_ok=True)
    return status, cause


def _cuda_variables(compat: Path) -> dict[str, str]:
    """Puts the image's forward-compatibility libraries first if the host's driver is older. With a newer one they fail.

    An AWS image does this in its own entry point, which this script replaces.
    """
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


def _training(root: Path, given: dict[str, str], count: int) -> Training:
    prefixes = ("config.", HYPERPARAMETER, "sagemaker_", "_tuning")
    for name in given:
        if name not in ("config", "debug", *NAMES) and not name.startswith(prefixes):
            raise Refusal(
                f"The hyperparameter {name} is not understood. A setting is named config.section.name. "
                f"A token or key goes in AWS Secrets Manager, with its ARN as {HYPERPARAMETER}NAME."
            )
    if "config" not in given:
        raise Refusal("The hyperparameter config is missing. It names a recipe, or a config file in the image.")
    flags = {name.removeprefix("config."): value for name, value in given.items() if name.startswith("config.")}
    training = plan(given["config"], {**os.environ, **given}, flags)
    training.debug = given.get("debug") == "true"

    channels = root / "input" / "data"
    for channel, setting in CHANNELS.items():
        if (folder := channels / channel).is_dir():
            files = list(folder.iterdir())
            training.settings.setdefault(setting, str(files[0] if len(files) == 1 else folder))
    if (channels / SHARED).is_dir():
        lasting = channels / SHARED
    elif count > 1:
        raise Refusal(f"SageMaker's hosts share no disk. Mount EFS or FSx, writable, as the channel {SHARED}.")
    else:
        lasting = root / "checkpoints"  # mirrored to S3, where each step's weights for vLLM need not go
        training.settings.setdefault("vllm.snapshot_dir", tempfile.gettempdir())
    workdir = Path(os.path.normpath(lasting / (training.workdir or Path(training.config).stem)))
    if "://" in training.workdir:
        raise Refusal(f"OUTPUT_DIR must name a folder inside {lasting}, and not a URL. The job's --s3 sets the bucket.")
    if not workdir.is_relative_to(lasting):
        raise Refusal(f"OUTPUT_DIR={training.workdir} would be lost with the machine. Name a folder inside {lasting}.")
    training.workdir = str(workdir)
    return training


def _read(root: Path, name: str) -> Any:
    path = root / "input" / "config" / name
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} cannot be read: {error}") from error


def _await_name(name: str) -> None:
    """SageMaker may start a container before its peers' names resolve."""
    for _ in range(_JOIN_SECONDS):
        with contextlib.suppress(socket.gaierror):
            socket.getaddrinfo(name, None)
            return
        time.sleep(1)
    raise Refusal(f"The name of the host {name} has not resolved in {_JOIN_SECONDS} seconds.")


if __name__ == "__main__":
    sys.exit(main())
