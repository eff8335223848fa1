"""The `mtgrpo` command. It parses and calls; `--help` loads no JAX."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mtgrpo_jax.errors import URL_AS_MIRROR, UserError, refuse_url
from mtgrpo_jax.system.signals import discarding_if_gone
from mtgrpo_jax.system.user_code import bundled, load_file

COMMANDS = {
    "train": ("mtgrpo_jax.cli.train", "Train a model, or go on from the work folder's last checkpoint."),
    "doctor": ("mtgrpo_jax.cli.doctor", "Check a config without training, and list every problem."),
    "eval": ("mtgrpo_jax.cli.eval", "Score a model on the held-out tasks, or several side by side."),
    "collect": ("mtgrpo_jax.cli.collect", "Write episodes without training."),
    "screen": ("mtgrpo_jax.cli.screen", "Play each training task several times, and write those that can teach."),
    "draft": ("mtgrpo_jax.cli.draft", "Have a model write tasks and a rubric for the tools of a server file."),
    "report": ("mtgrpo_jax.cli.report", "Write a run's curves and episodes as one HTML page."),
    "plan": ("mtgrpo_jax.cli.plan", "Say whether a run fits the GPUs that plan.gpu and plan.gpus name."),
    "export": ("mtgrpo_jax.cli.export", "Write a checkpoint as a Hugging Face folder."),
    "serve": ("mtgrpo_jax.cli.serve", "Serve a model with OpenAI's and Anthropic's APIs, on this machine."),
    "tasks": ("mtgrpo_jax.cli.tasks", "Print what is understood of a task file."),
    "tools": ("mtgrpo_jax.cli.tools", "List the tools of a server file, or call one."),
    "index": ("search/search_command.py", "Index a corpus for the search environment."),
    "install-vllm": ("mtgrpo_jax.cli.install_vllm", "Install vLLM into an environment of its own."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    gc.set_threshold(50_000)  # at Python's own, a fifth of the imports' time goes to looking for garbage
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="mtgrpo", description="Multi-turn GRPO for models that use MCP tools.")
    parser.set_defaults(debug=False, overrides=None)  # the commands that take these set their own
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, help) in COMMANDS.items():
        subparser = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        if name in arguments[:1]:  # only the chosen command's imports are paid for
            command = load_file(bundled("envs") / module) if "/" in module else importlib.import_module(module)
            command.add_arguments(subparser)
    args, rest = parser.parse_known_args(arguments)
    if rest and args.overrides is None:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = rest

    from mtgrpo_jax.monitor.console import show_notices

    show_notices(debug=args.debug)
    try:
        _refuse_urls(args)
        command.run(args)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        if args.debug:
            raise
        with discarding_if_gone(sys.stderr):
            print(f"Error: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        return 130
    return 0


def _refuse_urls(args: argparse.Namespace) -> None:
    for name, value in vars(args).items():
        for path in value if isinstance(value, list) else [value]:
            if name == "workdir":
                refuse_url(path, "The work folder", remedy=URL_AS_MIRROR)
            elif isinstance(path, Path):
                refuse_url(path, f"The argument {name}")
