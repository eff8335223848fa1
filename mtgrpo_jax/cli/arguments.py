"""The arguments that several commands share: the config, the work folder and its mirror."""

import argparse
import textwrap
from collections.abc import Mapping
from pathlib import Path

from mtgrpo_jax.config import Config, settings
from mtgrpo_jax.config.recipes import find_config, load_config


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--workdir", type=Path, metavar="DIR", help="default: runs/<config name>, or runs/default")


def add_mirror_argument(parser: argparse.ArgumentParser, help: str = "first fetch the run from this store") -> None:
    parser.add_argument("--mirror", metavar="URL", help=f"{help}, as in s3://bucket/runs/first")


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
    if args.workdir:
        return args.workdir.expanduser()
    path = config_file(args)
    return Path("runs") / (path.stem if path else "default")


def trained_folder(args: argparse.Namespace) -> Path:
    """For commands that read a run: a saved config stands for the run that it lies in."""
    if args.workdir:
        return work_folder(args)
    if getattr(args, "mirror", None) and Path(args.config or "").name == "config.json":  # which is yet to be fetched
        return Path(args.config).expanduser().parent
    path = config_file(args)
    if path and path.suffix == ".json" and path.with_name("checkpoints").is_dir():
        return path.parent
    return work_folder(args)
