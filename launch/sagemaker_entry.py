#!/usr/bin/env python3
"""The entry point of a SageMaker training container. It reads SageMaker's folder, and trains as one of its hosts."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from container import add_cuda_argument, await_hosts, cuda_variables
from jobs import lasting_workdir
from processes import PORT, Host, launch, place
from sagemaker_secrets import HYPERPARAMETER, read_secrets
from variables import NAMES, Refusal, Training, plan

CHANNELS = {"train": "data.train", "eval": "data.eval", "sft": "sft.data", "model": "model.name"}
SHARED = "shared"  # the channel of a file system that all hosts mount
_JOIN_SECONDS = 600


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("mode", nargs="?", choices=["train"], help="the argument that SageMaker gives a container")
    parser.add_argument("--root", type=Path, default=Path("/opt/ml"), help="SageMaker's folder")
    parser.add_argument("--port", type=int, default=PORT, help="where the first host listens")
    add_cuda_argument(parser)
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
    variables = place(f"{names[0]}:{port}", len(names), names.index(name)) | cuda_variables(cuda_compat)
    if len(names) > 1:
        if interface := resources.get("network_interface_name"):
            variables["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", interface)
        if not dry_run:
            await_hosts(names, _JOIN_SECONDS)
    status, cause = launch([Host(name, training.command(), variables, hidden=secrets)], dry_run=dry_run)
    if status == 0 and name == names[0] and not dry_run:
        shutil.copytree(Path(training.workdir) / "export", root / "model", dirs_exist_ok=True)
    return status, cause


def _training(root: Path, given: dict[str, str], count: int) -> Training:
    prefixes = ("config.", HYPERPARAMETER, "sagemaker_", "_tuning")
    for name in given:
        if name not in ("config", "debug", "mirror", *NAMES) and not name.startswith(prefixes):
            raise Refusal(
                f"The hyperparameter {name} is not understood. A setting is named config.section.name. "
                f"A token or key goes in AWS Secrets Manager, with its ARN as {HYPERPARAMETER}NAME."
            )
    if "config" not in given:
        raise Refusal("The hyperparameter config is missing. It names a recipe, or a config file in the image.")
    flags = {name.removeprefix("config."): value for name, value in given.items() if name.startswith("config.")}
    training = plan(given["config"], {**os.environ, **given}, flags)
    training.debug = given.get("debug") == "true"
    training.mirror = given.get("mirror", "")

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
    training.workdir = lasting_workdir(training, str(lasting))
    return training


def _read(root: Path, name: str) -> Any:
    path = root / "input" / "config" / name
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} cannot be read: {error}") from error


if __name__ == "__main__":
    sys.exit(main())
