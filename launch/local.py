#!/usr/bin/env python3
"""Trains on this machine. One process uses all its GPUs; several rehearse a run on several hosts."""

from __future__ import annotations

import os
import socket
import sys

from processes import Host, launch, place, replace_process
from variables import Refusal, new_parser, parse


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--processes", type=int, default=1, metavar="N", help="they divide CUDA_VISIBLE_DEVICES")
    args, training = parse(parser)
    count, command = args.processes, training.command()
    if count < 1:
        raise Refusal("--processes must be at least 1.")
    if count == 1:
        replace_process(command, {}, dry_run=args.dry_run)
        return 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [Host(f"host {n}", command, place(coordinator, count, n) | _gpus(count, n)) for n in range(count)]
    return launch(hosts, dry_run=args.dry_run)[0]


def _gpus(count: int, number: int) -> dict[str, str]:
    gpus = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip() not in ("", "-1")]
    each, left = divmod(len(gpus), count)
    if left:
        raise Refusal(f"{count} processes cannot divide the {len(gpus)} GPU(s) of CUDA_VISIBLE_DEVICES evenly.")
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[number * each : (number + 1) * each])} if gpus else {}


if __name__ == "__main__":
    sys.exit(main())
