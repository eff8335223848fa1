"""The arguments of `mtgrpo train`."""

import argparse

from mtgrpo_jax.cli.arguments import add_mirror_argument, add_run_arguments, config_of, work_folder
from mtgrpo_jax.config.recipes import parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_mirror_argument(parser, "keep the work folder in this store too, and resume from there")
    parser.add_argument("--debug", action="store_true", help="print an episode of each step, and errors' tracebacks")
    parser.add_argument("--profile", action="store_true", help="trace the third GRPO step, for TensorBoard")


def run(args: argparse.Namespace) -> None:
    workdir, mirror = work_folder(args), None
    if args.mirror is not None:
        from mtgrpo_jax.run.mirror.background import Mirror

        parse_overrides(args.overrides)  # a mistyped flag need not wait for the download
        mirror = Mirror(args.mirror, workdir)
        mirror.fetch()  # before the config, which keeps some of a saved run's settings
    config = config_of(args, workdir)

    from mtgrpo_jax.run.start import train

    train(config, workdir, profile=args.profile, mirror=mirror)
