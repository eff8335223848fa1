"""The arguments of `mtgrpo report`."""

import argparse
from pathlib import Path

from mtgrpo_jax.cli.arguments import add_mirror_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdir", type=Path, help="a work folder; its run may still be going")
    add_mirror_argument(parser)
    parser.add_argument("--output", type=Path, metavar="FILE.html", help="default: report.html in the work folder")


def run(args: argparse.Namespace) -> None:
    from mtgrpo_jax.report.page import write_report

    if args.mirror is not None:
        from mtgrpo_jax.run.mirror.fetching import fetch_for_reading

        fetch_for_reading(args.mirror, args.workdir.expanduser(), ["episodes", "eval", "export/tokenizer.json"])
    print(write_report(args.workdir, args.output))
