"""`mtgrpo plan`. It reads the model's config.json, and touches no GPU."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

from mtgrpo_jax.cli.arguments import add_config_arguments, config_of
from mtgrpo_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = config_of(args)
    os.environ["JAX_PLATFORMS"] = "cpu"

    from mtgrpo_jax.distributed.hosts import HostGroup
    from mtgrpo_jax.plan.advice import describe, instead_of_offloading
    from mtgrpo_jax.plan.machine import named_gpus, named_machine
    from mtgrpo_jax.run.stage_runner import Scope
    from mtgrpo_jax.run.stages import STAGES, new_runner

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        runner = new_runner(config, scratch, stack, folder=scratch, hosts=HostGroup(), host_count=config.plan.hosts)
        runner.values |= {"machine": named_machine(config), "gpus": named_gpus(config)}
        runner.examine(STAGES, Scope.MODEL)
    if runner.problems.errors:
        raise UserError("\n".join(map(str, runner.problems.errors)))
    plan = runner.values["plan"]
    print(describe(plan), *instead_of_offloading(plan), sep="\n")
