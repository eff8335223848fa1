import argparse
import json
import sys
import time
from datetime import date
from pathlib import Path
from typing import Any

from benchmarks import gpu_speed
from benchmarks.gpu_speed.measurements import MEASUREMENTS, default_names
from benchmarks.gpu_speed.report import lines
from benchmarks.gpu_speed.worker import run_all

FORMAT = 1
_RESULTS = Path(__file__).resolve().parents[2] / "runs" / "bench" / "gpu.json"
_TO_FINISH = 10  # seconds that are kept for ending the last process


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_speed", description=gpu_speed.__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model: tries the program, and measures nothing")
    parser.add_argument("--only", nargs="+", choices=list(MEASUREMENTS), help="these measurements, in this order")
    parser.add_argument("--minutes", type=float, default=8, help="what does not fit is left out and named; default: 8")
    parser.add_argument("--results", type=Path, default=_RESULTS, help="default: runs/bench/gpu.json")
    args = parser.parse_args()
    names = dict.fromkeys(["machine", *(args.only or default_names(args.small))])
    chosen, began = {name: MEASUREMENTS[name] for name in names}, time.monotonic()
    results: dict[str, dict[str, Any]] = {}
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for name, result in run_all(chosen, args.small, 60 * args.minutes - _TO_FINISH):
        results[name] = result
        print(*lines(name, result), sep="\n", flush=True)
        if name == "machine" and result.get("platform") == "cpu" and not args.small:
            sys.exit("JAX sees no GPU. Install the cuda extra, or pass --small (make bench-gpu ARGS=--small).")
        whole = {"format": FORMAT, "date": date.today().isoformat(), "small": args.small} | results
        args.results.write_text(json.dumps(whole, indent=1) + "\n", encoding="utf-8")

    print(f"Written to {args.results}, after {time.monotonic() - began:.0f} s.")
    if left := [name for name, result in results.items() if result["status"] == "out of time"]:
        print(f'Left for lack of time: make bench-gpu ARGS="--only {" ".join(left)}"')
    if failed := [name for name, result in results.items() if result["status"] == "failed" or result.get("errors")]:
        print(f"FAILED: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
