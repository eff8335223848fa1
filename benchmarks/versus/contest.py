"""Runs sides one after the other on one workload, and keeps each one's raw result as it finishes."""

import argparse
import dataclasses
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.versus import figures, ours, results, trl_settings
from benchmarks.versus.machine import HUGE_PAGES, ceiling_gflops, mkl_unlocker, watch
from benchmarks.versus.start_model import MODEL, sft_export
from benchmarks.versus.workloads import KL_WEIGHT, LORA_RANK, WORKLOADS, Workload
from mtgrpo_jax.model.files.source import find_model

_ENGINES = {"ours": {}, "vllm": {"rollout.engine": "vllm"}}
_STEPS = 3
_OUR_STEPS = {"short": 9}  # more, since a shape that the warm-up missed is compiled inside a timed step


def add_arguments(parser: argparse.ArgumentParser, sides: Sequence[str]) -> None:
    results.add_arguments(parser)
    many: dict[str, Any] = {"nargs": "+", "choices": sides, "metavar": "SIDE"}
    parser.add_argument("--long", action="store_true", help="long episodes that share little")
    parser.add_argument("--sides", **many, help=f"those that take part, of {', '.join(sides)}")
    parser.add_argument("--rerun", **many, help="measure only these, and take the others' last results")
    parser.add_argument("--steps", type=int, help="timed steps of each side, after one to warm up")
    parser.add_argument("--ours", nargs="+", default=[], metavar="NAME=VALUE", help="further settings of our side")
    parser.add_argument("--trl-python", type=Path, default=Path(sys.executable), help="of TRL's environment")


def run(args: argparse.Namespace, program: str, usual_sides: Sequence[str]) -> dict[str, Any]:
    """A section of the results."""
    if args.steps is not None and args.steps < 1:
        sys.exit("--steps must be at least 1.")
    if not all("=" in setting for setting in args.ours):
        sys.exit("--ours takes settings as NAME=VALUE.")
    workload = WORKLOADS[("long" if args.long else "short") + "-small" * args.small]
    home = args.workdir.resolve() / workload.name
    model = sft_export(workload, home, args.trl_python)
    architecture = find_model(str(model)).architecture
    described = dataclasses.asdict(workload) | {"lora_rank": LORA_RANK, "kl_weight": KL_WEIGHT, "dtype": "float32"}
    described |= {"model": "tiny" if args.small else MODEL, "start": model.parents[1].name}

    raw, reused = dict[str, Any](), []
    for name in dict.fromkeys([*(args.sides or usual_sides), *(args.rerun or ())]):
        saved = home / program / f"{name}.json"
        if not args.rerun or name in args.rerun:
            raw[name] = _measure(name, workload, model, saved.with_suffix(""), args) | {"workload": described}
            saved.write_text(json.dumps(raw[name]), encoding="utf-8")
            summary = figures.summarise(raw[name], workload, architecture, raw[name]["ceiling_gflops"])
            _show(name, summary)
            if name == "ours" and (flaws := figures.flaws(summary)):
                sys.exit(f"The start model gives {' and '.join(flaws)}. Its episodes are in {saved.with_suffix('')}.")
        elif saved.is_file() and (side := json.loads(saved.read_bytes()))["workload"] == described:
            raw[name] = side
            reused.append(name)
        else:
            print(f"{name} is left out: it has no result for this workload.")

    ceilings = {name: side["ceiling_gflops"] for name, side in raw.items()}
    ceiling = max(ceilings.values())
    sides = {name: figures.summarise(side, workload, architecture, ceiling) for name, side in raw.items()}
    doubts = figures.doubts(sides) + [f"{name} is from an earlier run." for name in reused]
    doubts += [f"Before {name} the machine was slow or busy." for name in raw if ceilings[name] < 0.85 * ceiling]
    return {
        "from_one_run": not reused,
        "doubts": doubts,
        "workload": described,
        "ceiling_gflops": ceiling,
        "ceiling_gflops_before": ceilings,
        "sides": sides,
    }


def _measure(name: str, workload: Workload, model: Path, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    steps = 1 + (args.steps or (_OUR_STEPS.get(workload.name, _STEPS) if name == "ours" else _STEPS))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    print(f"{name}: {steps} steps. Its log is {folder / 'output.log'}.", flush=True)
    ceiling = ceiling_gflops(workload.small)
    if name in _ENGINES:
        settings = _ENGINES[name] | dict(setting.split("=", 1) for setting in args.ours)
        side, watched = ours.measure(workload, model, folder, steps, settings)
    else:
        if name == "generate":
            program = [sys.executable, "-m", "benchmarks.versus.generate_side"]
        else:
            program = [args.trl_python.absolute(), "-m", "benchmarks.versus.trl_side", name]
        variables = trl_settings.SIDES["trl_plain" if name == "generate" else name].variables
        variables = variables | (HUGE_PAGES | {"LD_PRELOAD": mkl_unlocker()} if name != "trl" else {})
        watched = watch(
            [*program, workload.name, model, steps, folder / "steps.json"], folder / "output.log", variables
        )
        side = json.loads((folder / "steps.json").read_bytes())
        side["settings"]["mkl_unlocked"] = bool(variables.get("LD_PRELOAD"))
    return side | {
        "ceiling_gflops": ceiling,
        "start_s": side["first_step_began"] - watched.began,
        "peak_gib": watched.peak_gib(),
        "peak_in_timed_steps_gib": watched.peak_gib(side["steps"][0]["ended"], side["steps"][-1]["ended"]),
    }


def _show(name: str, summary: dict[str, Any]) -> None:
    shown = summary["median"] | summary["mean"] | {key: summary[key] for key in ("start_s", "peak_gib")}
    shown["warm_up_s"] = summary["warm_up"]["step_s"]
    print(f"{name}:", "  ".join(f"{key} {value:.4g}" for key, value in shown.items()), flush=True)


def ratio(section: dict[str, Any], above: str | None, below: str | None, key: str) -> float | None:
    """Of two sides' medians or peaks, if both took part."""
    if above not in section["sides"] or below not in section["sides"]:
        return None
    first, second = (section["sides"][name] | section["sides"][name]["median"] for name in (above, below))
    return first[key] / second[key]
