#!/usr/bin/env python3
"""Trains on a list of hosts over ssh. Each needs this checkout, its Python and the current folder at the same paths."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from processes import PORT, Host, launch, place
from variables import Refusal, new_parser, parse

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=15", "ServerAliveCountMax=6")


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--hosts", required=True, type=Path, metavar="FILE", help="a host a line; the first leads")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help=f"default: the first host, port {PORT}")
    parser.add_argument("--ssh", type=shlex.split, default=["ssh"], metavar="COMMAND", help="such as 'ssh -i key'")
    parser.add_argument("--env", action="append", default=[], metavar="NAME", help="a variable of yours to pass on")
    args, training = parse(parser)
    if unset := [name.partition("=")[0] for name in args.env if name not in os.environ]:
        raise Refusal(f"--env takes the name of a variable that is set here, and {unset[0]} is not given so.")
    names = _read_hosts(args.hosts)
    ssh = [*args.ssh, "-T", *(f"-o{option}" for option in _OPTIONS)]
    coordinator = args.coordinator or f"{_address(ssh, names[0])}:{PORT}"
    hidden = {name: os.environ[name] for name in args.env}
    hosts = [
        Host(f"{n} {name}", training.command(), place(coordinator, len(names), n), hidden, [*ssh, name])
        for n, name in enumerate(names)
    ]
    return launch(hosts, dry_run=args.dry_run)[0]


def _read_hosts(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise Refusal(f"--hosts {path} cannot be read as UTF-8 text: {error}") from error
    names = []
    for number, line in enumerate(lines, 1):
        if words := [word for word in line.partition("#")[0].split() if "=" not in word]:  # MPI's files add slots=8
            if len(words) > 1 or not re.fullmatch(r"\w[\w.@:%-]*", words[0]):
                raise Refusal(f"{path}, line {number}: {line.strip()!r} is not one host, as name or user@name.")
            names.append(words[0])
    if not names:
        raise Refusal(f"{path} names no host.")
    return names


def _address(ssh: list[str], name: str) -> str:
    """What ssh's configuration makes of a name, which may be an alias that the other hosts do not know."""
    try:
        settings = subprocess.run([*ssh, "-G", name], stdout=subprocess.PIPE, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise Refusal(f"ssh cannot look {name} up: {error}") from error
    address = next(line.split()[1] for line in settings.splitlines() if line.startswith("hostname "))
    return f"[{address}]" if ":" in address else address


if __name__ == "__main__":
    sys.exit(main())
