"""The arguments that several commands share: the config and the work folder."""

import argparse
import textwrap
from collections.abc import Mapping
from pathlib import Path

from mtgrpo_jax.config import settings
from mtgrpo_jax.config.recipes import find_config


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--workdir", type=Path, metavar="DIR", help="the run's folder; default: runs/<config name>")


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="FILE_OR_RECIPE", help="a config file, or a recipe's name")
    parser.set_defaults(overrides=[])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "settings, given as --config.NAME=VALUE, with their defaults:\n" + "\n".join(
        f"  {name}={spec.default!r}\n" + textwrap.indent(_help(spec.metadata), " " * 6).replace("%", "%%")
        for name, spec in settings()
    )


def _help(about: Mapping) -> str:
    choices = f" One of: {', '.join(about['choices'])}." if "choices" in about else ""
    return textwrap.fill(about["help"] + choices, 100)


def work_folder(args: argparse.Namespace) -> Path:
    return (args.workdir or Path("runs") / find_config(args.config).stem).expanduser()


def trained_folder(args: argparse.Namespace) -> Path:
    """For commands that read a run: a saved config stands for the run that it lies in."""
    path = find_config(args.config)
    is_saved = path.suffix == ".json" and path.with_name("checkpoints").is_dir()
    return path.parent if is_saved and not args.workdir else work_folder(args)
