"""The arguments of `mtgrpo train`."""

import argparse

from mtgrpo_jax.cli.arguments import add_run_arguments, config_of, work_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--debug", action="store_true", help="print an episode of each step, and errors' tracebacks")
    parser.add_argument("--profile", action="store_true", help="trace the third GRPO step, for TensorBoard")


def run(args: argparse.Namespace) -> None:
    config = config_of(args, work_folder(args))

    from mtgrpo_jax.run.start import train

    train(config, work_folder(args), profile=args.profile)
