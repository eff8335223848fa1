#!/usr/bin/env python3
"""Submits a Slurm job with a process on each node. At its time limit or on pre-emption it saves and is requeued."""

from __future__ import annotations

import shlex

from processes import replace_process
from variables import CHECKOUT, new_parser, parse


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--nodes", type=int, default=1, metavar="N")
    parser.add_argument("--sbatch", type=shlex.split, action="extend", default=[], metavar="OPTIONS",
                        help="for sbatch, as in --sbatch='--time=4:00:00 --gpus-per-node=8'")  # fmt: skip
    args, training = parse(parser)
    script = CHECKOUT / "launch" / "slurm_job.sh"
    # sbatch hands a script its arguments as they are, so nothing is quoted for a shell.
    command = ["sbatch", f"--nodes={args.nodes}", *args.sbatch, str(script), *training.command()]
    replace_process(command, {}, dry_run=args.dry_run, advice="Start this on the cluster's login node.")


if __name__ == "__main__":
    main()
