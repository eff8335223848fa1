"""The arguments that several commands share: the config and the work folder."""

import argparse
import textwrap
from collections.abc import Mapping
from pathlib import Path

from mtgrpo_jax.config import Config, settings
from mtgrpo_jax.config.recipes import find_config, load_config


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--workdir", type=Path, metavar="DIR", help="default: runs/<config name>, or runs/default")


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE_OR_RECIPE", help="what the flags change; default: the values below")
    parser.set_defaults(overrides=[])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "settings, given as --config.NAME=VALUE, with their defaults:\n" + "\n".join(
        f"  {name}={spec.default!r}\n" + textwrap.indent(_help(spec.metadata), " " * 6).replace("%", "%%")
        for name, spec in settings()
    )


def _help(about: Mapping) -> str:
    choices = f" One of: {', '.join(about['choices'])}." if "choices" in about else ""
    return textwrap.fill(about["help"] + choices, 100)


def config_file(args: argparse.Namespace) -> Path | None:
    return None if args.config is None else find_config(args.config)


def config_of(args: argparse.Namespace, workdir: Path | None = None) -> Config:
    return load_config(config_file(args), args.overrides, workdir)


def work_folder(args: argparse.Namespace) -> Path:
    path = config_file(args)
    return (args.workdir or Path("runs") / (path.stem if path else "default")).expanduser()


def trained_folder(args: argparse.Namespace) -> Path:
    """For commands that read a run: a saved config stands for the run that it lies in."""
    path = config_file(args)
    if path and not args.workdir and path.suffix == ".json" and path.with_name("checkpoints").is_dir():
        return path.parent
    return work_folder(args)
