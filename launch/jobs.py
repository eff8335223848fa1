"""What the launchers of container jobs share: the image, the job's name, and a work folder that outlives the job."""

from __future__ import annotations

import argparse
import os
import posixpath
import re
import sys
from collections.abc import Collection
from pathlib import PurePosixPath

from variables import Refusal, Training

LONGEST_NAME = 40  # leaves room for a time or a pod's number within 63 characters
_USUAL_SECRETS = ("HF_TOKEN", "WANDB_API_KEY")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", required=True, metavar="URI", help="built from this checkout's Dockerfile")
    parser.add_argument("--checkout", default="/opt/mtgrpo_jax", metavar="DIR", help="where the image has it")
    parser.add_argument("--volume-gb", type=positive, default=200, metavar="GB", help="the size of the job's disk")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def entry_command(checkout: str, script: str) -> list[str]:
    return ["python3", posixpath.join(checkout, "launch", script)]


def job_name(run: str) -> str:
    """Returns a name that any scheduler takes, from the path of a config or a work folder."""
    return re.sub("[^a-z0-9]+", "-", f"mtgrpo-{PurePosixPath(run).stem}".lower())[:LONGEST_NAME].rstrip("-")


def lasting_workdir(training: Training, lasting: str) -> str:
    """Returns the work folder inside `lasting`, the only folder that outlives the container."""
    given = training.workdir
    if "://" in given:
        raise Refusal(f"The work folder must be a folder inside {lasting}, and not a URL. --mirror takes a URL.")
    workdir = PurePosixPath(posixpath.normpath(posixpath.join(lasting, given or PurePosixPath(training.config).stem)))
    if not workdir.is_relative_to(lasting):
        raise Refusal(f"The work folder {given} would be lost with the machine. Name a folder inside {lasting}.")
    return str(workdir)


def mention_unsent_secrets(sent: Collection[str], reference: str) -> None:
    """`reference` is how this launcher's --secret points to a value."""
    for name in _USUAL_SECRETS:
        if os.environ.get(name) and name not in sent:
            print(f"Your {name} is not sent. If the job needs it, give --secret {name}={reference}.", file=sys.stderr)
