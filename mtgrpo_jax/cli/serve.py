"""The arguments of `mtgrpo serve`."""

import argparse
import contextlib
import signal
from pathlib import Path

from mtgrpo_jax.cli.arguments import add_mirror_argument
from mtgrpo_jax.config.recipes import parse_overrides
from mtgrpo_jax.errors import URL_AS_MIRROR, UserError, printable, refuse_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="WORKDIR_OR_MODEL", help="a work folder, checkpoint, export, adapter or hub name"
    )
    add_mirror_argument(parser)
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes a free one")
    parser.add_argument("--debug", action="store_true", help="print errors' tracebacks")
    parser.set_defaults(overrides=[])
    parser.epilog = (
        "Settings are given as --config.NAME=VALUE: rollout.max_episode_tokens for the context, "
        "rollout.max_turn_tokens for a reply, rollout.thinking, and the others in docs/agents.md."
    )


def run(args: argparse.Namespace) -> None:
    from mtgrpo_jax.run.serving import serve

    def announce(url: str) -> None:
        print(printable(f"Serving {args.model} at {url} until Ctrl-C."), flush=True)

    if not 0 <= args.port < 2**16:
        raise UserError(f"--port must be from 0 to 65535, not {args.port}.")
    refuse_url(args.model, "The model", remedy=URL_AS_MIRROR)
    overrides = parse_overrides(args.overrides)
    if args.mirror is not None:
        from mtgrpo_jax.run.mirror.fetching import fetch_models
        from mtgrpo_jax.run.mirror.layout import split_path

        fetch_models(args.mirror, split_path(Path(args.model).expanduser())[0], [args.model])
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):  # which is how a server is meant to end
            serve(args.model, args.port, overrides, announce)
    finally:
        signal.signal(signal.SIGTERM, before)
