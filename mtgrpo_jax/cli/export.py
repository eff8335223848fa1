"""The arguments of `mtgrpo export`."""

import argparse
import os
from pathlib import Path

from mtgrpo_jax.cli.arguments import add_mirror_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdir", type=Path, help="a run's work folder")
    add_mirror_argument(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="merge export_best's adapter, into export_best_merged")
    which.add_argument("--checkpoint", type=int, metavar="N", help="a folder in checkpoints/; default: the newest")
    parser.add_argument("--merge", action="store_true", help="also merge LoRA into a quantised base or into experts")
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: export, or export_N, in the work folder")


def run(args: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # a run may be using the GPUs
    from mtgrpo_jax.run.exports import export_checkpoint

    workdir, output = args.workdir.expanduser(), args.output and args.output.expanduser()
    if args.mirror is not None:
        from mtgrpo_jax.run.mirror.fetching import NEWEST, fetch_for_reading

        checkpoint = NEWEST if args.checkpoint is None else f"checkpoints/{args.checkpoint}"
        best = ["export_best/adapter", "export_best/evaluation.json"] if args.best else []
        fetch_for_reading(args.mirror, workdir, [checkpoint, *best])
    print(export_checkpoint(workdir, args.checkpoint, merge=args.merge, output=output, best=args.best))
