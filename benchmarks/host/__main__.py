"""Runs each part in a fresh process, at each size, and keeps the figures in benchmarks/host.json.

To add a part, write a function from a `Size` to `Figures` in a file of its own, and name it in `PARTS`.
"""

import argparse
import concurrent.futures
import dataclasses
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from datetime import date
from pathlib import Path
from typing import Any

from benchmarks.host.measuring import SIZES, Figures, Size, run_part
from benchmarks.versus.machine import REPOSITORY, hardware

FORMAT = 1
PARTS = {
    "loop": "own_loop:with_20_tools",
    "loop_200_tools": "own_loop:with_200_tools",
    "agent": "agent:with_20_tools",
    "agent_200_tools": "agent:with_200_tools",
    "branching": "branching:in_our_loop",
    "branching_agent": "branching:through_an_agent",
    "writing": "writing:all_episodes",
    "writing_limited": "writing:within_the_limit",
    "first_run": "commands:first_run",
    "commands_with_a_model": "commands:with_a_model",
    "commands_without_a_model": "commands:without_a_model",
    "long_run": "commands:of_a_long_run",
    "vllm_client": "samplers:vllm_client",
    "embedded_sampler": "samplers:embedded_sampler",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    for name in ("episodes", "turns", "tokens"):
        parser.add_argument(f"--{name}", type=int, help="in place of the size's own")
    parser.add_argument("--against", metavar="COMMIT", help="also runs each part on that commit's package, by turns")
    parser.add_argument("--results", type=Path, default=REPOSITORY / "benchmarks" / "host.json")
    args = parser.parse_args(arguments)
    changes = {name: value for name in ("episodes", "turns", "tokens") if (value := getattr(args, name))}

    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as earlier:
        if args.against:
            _check_out(args.against, earlier)
        for size_name in args.sizes:
            size = dataclasses.replace(SIZES[size_name], **changes)
            label = " ".join([size_name, *(f"{name}={value}" for name, value in changes.items())])
            for part in args.only:
                entry = {"date": date.today().isoformat(), "size": dataclasses.asdict(size)}
                entry |= {"figures": _in_fresh_process(part, size, str(REPOSITORY))}
                print(f"{part}, {label}: {entry['figures']}", flush=True)
                if args.against:
                    entry |= {"against": args.against, "its_figures": _in_fresh_process(part, size, earlier)}
                    print(f"    at {args.against}: {entry['its_figures']}", flush=True)
                _store(args.results, part, label, entry)
    print(f"Written to {args.results}.")


def _check_out(commit: str, folder: str) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"--against: git cannot give the files of {commit}.")
    subprocess.run(["tar", "-x", "-C", folder, "--exclude=benchmarks"], input=archive.stdout, check=True)


def _in_fresh_process(part: str, size: Size, checkout: str) -> Figures:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures = process.submit(run_part, f"benchmarks.host.{PARTS[part]}", size, checkout).result()
    return {name: float(f"{value:.4g}") for name, value in figures.items()}


def _store(path: Path, part: str, label: str, entry: dict[str, Any]) -> None:
    """Replaces one entry, and leaves the others."""
    results = json.loads(path.read_bytes()) if path.is_file() else {}
    parts = results["parts"] if results.get("format") == FORMAT else {}
    parts.setdefault(part, {})[label] = entry
    results = {"format": FORMAT, "hardware": hardware(), "parts": parts}
    path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
