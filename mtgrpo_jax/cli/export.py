"""The arguments of `mtgrpo export`."""

import argparse
import os
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdir", type=Path, help="a run's work folder")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="merge export_best's adapter, into export_best_merged")
    which.add_argument("--checkpoint", type=int, metavar="N", help="a folder in checkpoints/; default: the newest")
    parser.add_argument("--merge", action="store_true", help="also merge LoRA into a quantised base or into experts")
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: export, or export_N, in the work folder")


def run(args: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # a run may be using the GPUs
    from mtgrpo_jax.run.exports import export_checkpoint

    workdir, output = args.workdir.expanduser(), args.output and args.output.expanduser()
    print(export_checkpoint(workdir, args.checkpoint, merge=args.merge, output=output, best=args.best))
