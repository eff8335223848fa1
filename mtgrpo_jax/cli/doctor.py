"""`mtgrpo doctor`: its arguments and its verdict."""

import argparse
import os
import textwrap
from pathlib import Path

from mtgrpo_jax.cli.arguments import add_mirror_argument, add_run_arguments, config_file, work_folder
from mtgrpo_jax.doctor.examination import examine
from mtgrpo_jax.errors import UserError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_mirror_argument(parser, "also check that this store can keep the work folder")
    parser.add_argument("--rollouts", type=int, default=0, metavar="N", help="also sample N groups, with real tools")
    parser.add_argument("--debug", action="store_true", help="print errors' tracebacks")


def run(args: argparse.Namespace) -> None:
    if args.rollouts < 0:
        raise UserError(f"--rollouts must be 0 or more, not {args.rollouts}.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a run may be using the GPUs
    problems = examine(config_file(args), args.overrides, work_folder(args), args.rollouts, _say)
    if args.mirror is not None:
        problems += _mirror_problems(args.mirror, work_folder(args))
    for number, problem in enumerate(problems, 1):
        print(printable(f"\n{number:2}. {textwrap.indent(problem, '    ').lstrip()}"), flush=True)
    if problems:
        raise UserError(f"{len(problems)} problem{'s' * (len(problems) > 1)} found.")
    print("\nNo problem found.")


def _mirror_problems(url: str, workdir: Path) -> list[str]:
    from mtgrpo_jax.run.mirror.background import Mirror

    try:
        mirror = Mirror(url, workdir)
        index = mirror.examine()
    except UserError as error:
        return [str(error)]
    held = f"a run up to checkpoint {index.checkpoints[0]}" if index and index.checkpoints else "no checkpoint"
    _say("mirror", f"{mirror.name} can be written, and holds {held}")
    return []


def _say(area: str, fact: str) -> None:
    print(printable(f"{area:10}{fact}"), flush=True)
