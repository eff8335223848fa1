"""Takes learning runs, and writes their results to benchmarks/learning.json from the runs' own files.

All runs of a task start from one SFT model, and none sees the test split. `mtgrpo eval` scores that when the runs are
over. The same command goes on after a stop.
"""

import argparse
import itertools
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.learning.jobs import JOBS, Job, mtgrpo
from benchmarks.learning.results import COMMAND, RESULTS, Arm, compared, gain_text, record


def flags(job: Job, workdir: Path, settings: dict[str, Any]) -> list[str]:
    values = (f"--config.{name}={value}" for name, value in (job.settings | settings).items())
    return ["--config", job.config, "--workdir", str(workdir), *values]


def train(job: Job, folder: Path, arm: Arm, seed: int) -> Path:
    """Takes one GRPO run from the SFT model, unless it is finished already, and returns its work folder."""
    workdir = folder / f"{arm.advantage}_{arm.denominator}_{seed}"
    from_sft = {"sft.steps": 0, "sft.epochs": None, "model.init_from": folder / "sft"}
    choices = {"algo.advantage": arm.advantage, "algo.denominator": arm.denominator, "seed": seed}
    mtgrpo("train", *flags(job, workdir, from_sft | choices))
    return workdir


def score(job: Job, workdir: Path, split: str, decoding: str) -> Path:
    """Scores a run's model, unless that is done already, and returns the folder of the evaluation."""
    output = workdir.parent / split / decoding / workdir.name
    if not (output / "summary.json").exists():
        shutil.rmtree(output, ignore_errors=True)
        temperature, samples = (0, 1) if decoding == "greedy" else (1, job.samples)
        settings = (job.test if split == "test" else {}) | {"eval.temperature": temperature}
        options = [f"--model={workdir}", f"--samples={samples}", f"--output={output}"]
        mtgrpo("eval", *flags(job, workdir.parent / "sft", settings), *options)
    return output


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    parser.add_argument("task", choices=JOBS)
    parser.add_argument("--advantage", nargs="+", default=["grpo"], choices=("outcome", "grpo", "turn", "gae"))
    parser.add_argument("--denominator", nargs="+", default=["token"], choices=("token", "prompt"))
    parser.add_argument("--seed", nargs="+", type=int, default=[0])
    parser.add_argument("--dtype", default="bfloat16", choices=("float32", "bfloat16"))
    parser.add_argument("--greedy", action="store_true", help="score at temperature 0 too")
    parser.add_argument("--validation", action="store_true", help="score on validation, not the test; record nothing")
    parser.add_argument("--data", type=Path, default=Path(), help="holds xquad.en.json and gsm8k_train_500.jsonl")
    parser.add_argument("--runs", type=Path, help="by default runs/learning/DTYPE")
    parser.add_argument("--results", type=Path, default=RESULTS)
    return parser.parse_args()


def run(args: argparse.Namespace) -> None:
    folder = (args.runs or Path("runs/learning", args.dtype)).resolve() / args.task
    folder.mkdir(parents=True, exist_ok=True)
    job = JOBS[args.task](folder, args.data)
    job.settings["model.dtype"] = args.dtype
    split = "validation" if args.validation else "test"
    mtgrpo("train", *flags(job, folder / "sft", {"train.steps": 0}))

    for advantage, denominator in itertools.product(args.advantage, args.denominator):
        arm = Arm(task=args.task, advantage=advantage, denominator=denominator, dtype=args.dtype)
        workdirs = [train(job, folder, arm, seed) for seed in args.seed]
        scores = {}
        for decoding in ["sampled", "greedy"] if args.greedy else ["sampled"]:
            before, *after = (score(job, workdir, split, decoding) for workdir in (folder / "sft", *workdirs))
            scores[decoding] = compared(before, after)
            print(f"{advantage}, {denominator}, {decoding}, on {split}: {gain_text(scores[decoding])}", flush=True)
        if split == "test":
            record(args.results, arm, workdirs, scores)


def main() -> None:
    try:
        run(parse_arguments())
    except subprocess.CalledProcessError as error:  # the command has said what is wrong
        sys.exit(error.returncode)


if __name__ == "__main__":
    main()
