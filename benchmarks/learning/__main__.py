"""Takes learning runs, and writes their results to benchmarks/learning.json from the runs' own files.

All runs of a task start from one SFT model, and none sees the test split. `mtgrpo eval` scores that when the runs are
over. The same command goes on after a stop.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.learning.jobs import JOBS, Job, mtgrpo

RESULTS = Path(__file__).parent.with_suffix(".json")
FORMAT = 1
COMMAND = "python -m benchmarks.learning"
KEY = ("task", "advantage", "seed", "dtype")  # of a run


def flags(job: Job, workdir: Path, settings: dict[str, Any]) -> list[str]:
    values = (f"--config.{name}={value}" for name, value in (job.settings | settings).items())
    return ["--config", job.config, "--workdir", str(workdir), *values]


def train(job: Job, folder: Path, runs: Iterable[tuple[str, int]]) -> Iterator[Path]:
    """The work folder of each run, which is an advantage and a seed."""
    mtgrpo("train", *flags(job, folder / "sft", {"train.steps": 0}), program=job.program)
    from_sft = {"sft.steps": 0, "sft.epochs": None, "model.init_from": folder / "sft"}
    for advantage, seed in runs:
        workdir = folder / f"{advantage}_{seed}"
        mtgrpo(
            "train", *flags(job, workdir, from_sft | {"algo.advantage": advantage, "seed": seed}), program=job.program
        )
        yield workdir


def score(job: Job, folder: Path, workdirs: list[Path], temperature: float) -> list[dict[str, Any]]:
    """What `mtgrpo eval` says of the SFT model and then of each run, on the test split."""
    names = (f"{workdir.name}_at_{_read(workdir / 'summary.json')['grpo_steps']}" for workdir in workdirs)
    output = folder / ("test" if temperature else "greedy_test") / "+".join(names)
    summary = output / "summary.json"
    if not summary.exists() or len(_read(summary)["models"]) <= len(workdirs):
        shutil.rmtree(output, ignore_errors=True)
        models = [f"--model={workdir}" for workdir in (folder / "sft", *workdirs)]
        settings = flags(job, folder / "sft", job.test | {"eval.temperature": temperature})
        samples = job.samples if temperature else 1
        mtgrpo("eval", *settings, *models, f"--samples={samples}", f"--output={output}", program=job.program)
    return list(_read(summary)["models"])


def change(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {
        "before": before["success_rate"],
        "after": after["success_rate"],
        "gain": after["gain"],
        "gain_interval": after["gain_interval"],
        "rewards": {name.partition("/")[2]: [before[name], after[name]] for name in after if "rewards/" in name},
        "test_tasks": after["tasks"],
    }


def record(task: str, workdir: Path, result: dict[str, Any], results: Path) -> None:
    """Adds to the run's entry, and leaves the other entries as they are."""
    config, summary = _read(workdir / "config.json"), _read(workdir / "summary.json")
    advantage, seed, dtype = config["algo"]["advantage"], config["seed"], config["model"]["dtype"]
    key = task, advantage, seed, dtype
    runs = {tuple(run[name] for name in KEY): run for run in (_read(results) if results.exists() else [])}
    run = runs.setdefault(key, {"format": FORMAT} | dict(zip(KEY, key, strict=True)))
    run |= result | {"model": config["model"]["name"], "steps": summary["grpo_steps"]}
    more = " --greedy" * ("greedy" in run) + " --gpu-forms" * (config["model"]["attention"] == "blockwise")
    run["command"] = f"{COMMAND} {task} --advantage {advantage} --seed {seed} --dtype {dtype}{more}"
    rounded = json.loads(
        json.dumps([runs[key] for key in sorted(runs)]), parse_float=lambda text: round(float(text), 4)
    )
    results.write_text(json.dumps(rounded, indent=2) + "\n")


def _read(file: Path) -> Any:
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    parser.add_argument("task", choices=JOBS)
    parser.add_argument("--advantage", nargs="+", default=["grpo"], choices=("outcome", "grpo", "turn", "gae"))
    parser.add_argument("--seed", nargs="+", type=int, default=[0])
    parser.add_argument(
        "--dtype", default="float32", choices=("float32", "bfloat16"), help="bfloat16 pays only with AMX"
    )
    parser.add_argument("--gpu-forms", action="store_true", help="take a GPU's route on the CPU, without its kernels")
    parser.add_argument("--data", type=Path, default=Path(), help="holds xquad.en.json and gsm8k_train_500.jsonl")
    parser.add_argument("--runs", type=Path, help="by default runs/learning/DTYPE")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--no-test", action="store_true", help="train only, as while choosing settings")
    parser.add_argument("--greedy", action="store_true", help="score at temperature 0 too")
    args = parser.parse_args()
    folder = (args.runs or Path("runs/learning", args.dtype)).resolve() / args.task
    folder.mkdir(parents=True, exist_ok=True)
    try:
        job = JOBS[args.task](folder, args.data)
        job.settings["model.dtype"] = args.dtype
        job = job._replace(program="benchmarks.gpu_forms") if args.gpu_forms else job
        workdirs = list(train(job, folder, itertools.product(args.advantage, args.seed)))
        for temperature in [] if args.no_test else [1, 0] if args.greedy else [1]:
            before, *after = score(job, folder, workdirs, temperature)
            for workdir, scores in zip(workdirs, after, strict=True):
                result = change(before, scores)
                record(args.task, workdir, result if temperature else {"greedy": result}, args.results)
    except subprocess.CalledProcessError as error:  # the command has said what is wrong
        sys.exit(error.returncode)


if __name__ == "__main__":
    main()
