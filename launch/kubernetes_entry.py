#!/usr/bin/env python3
"""The command of a pod that kubernetes.py describes. It waits for the other pods, and then becomes the trainer."""

from __future__ import annotations

from container import add_cuda_argument, await_hosts, cuda_variables
from processes import replace_process
from variables import new_parser, parse

_JOIN_SECONDS = 3600  # a pod may wait for a new node, and then for its image


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME", help="a host whose name must resolve")
    add_cuda_argument(parser)
    args, training = parse(parser)
    if not args.dry_run:
        await_hosts(args.peer, _JOIN_SECONDS)
    replace_process(training.command(), cuda_variables(args.cuda_compat), dry_run=args.dry_run)


if __name__ == "__main__":
    main()
