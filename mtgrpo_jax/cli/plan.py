"""`mtgrpo plan`. It reads the model's config.json, and touches no GPU."""

import argparse
import os
import tempfile
from pathlib import Path

from mtgrpo_jax.cli.arguments import add_config_arguments, config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = config_of(args)
    os.environ["JAX_PLATFORMS"] = "cpu"

    from mtgrpo_jax.model.files.teacher_source import find_teacher
    from mtgrpo_jax.run.inputs import model_source

    with tempfile.TemporaryDirectory() as folder:
        architecture = model_source(config, Path(folder)).architecture
        teacher = find_teacher(config, Path(folder))

    from mtgrpo_jax.plan.advice import describe
    from mtgrpo_jax.plan.machine import named_machine
    from mtgrpo_jax.plan.plan import Plan

    print(describe(Plan(config, architecture, named_machine(config), teacher=teacher)))
