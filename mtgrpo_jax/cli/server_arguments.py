"""The arguments of the commands that take a server file in place of a config."""

import argparse
from typing import Any

from mtgrpo_jax.errors import UserError

_CHOICES = ("include", "exclude", "allow", "read_only", "stateful", "shared")
_TIMEOUTS = ("start_timeout", "call_timeout")


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    for name in _CHOICES:
        parser.add_argument(
            f"--{name.replace('_', '-')}", action="append", metavar="NAME", help=f"as tools.{name}; may be repeated"
        )
    for name in _TIMEOUTS:
        parser.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="SECONDS", help=f"as tools.{name}")
    parser.add_argument("--no-sandbox", action="store_true", help="as env.sandbox=false")


def server_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that `args.file` and those arguments stand for."""
    if not args.file:
        raise UserError("Name a server file.")
    given = {f"tools.{name}": getattr(args, name) for name in (*_CHOICES, *_TIMEOUTS)}
    settings = {"tools.servers": str(args.file)} | {name: value for name, value in given.items() if value is not None}
    return settings | ({"env.sandbox": False} if args.no_sandbox else {})
