"""The arguments of `mtgrpo install-vllm`."""

import argparse

from mtgrpo_jax.sampling.vllm.install import home, install_vllm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    builds = parser.add_mutually_exclusive_group()
    builds.add_argument("--cpu", action="store_true", help="the community's CPU build, for tests (default with no GPU)")
    builds.add_argument("--gpu", action="store_true", help="the official build, even where no NVIDIA GPU is seen")
    parser.add_argument("--python", metavar="PROGRAM", help="make vLLM's environment anew, from this Python")


def run(args: argparse.Namespace) -> None:
    package = install_vllm(cpu=args.cpu, gpu=args.gpu, chosen=args.python)
    print(f"{package} is installed in {home()}.")
