"""Takes one learning run, and writes its result to benchmarks/learning.json from the run's own files.

All runs of a task start from one SFT model. Training sees the validation split only. The test split is scored once, by
`mtgrpo eval`, when the run is over. The same command goes on with a run that was stopped.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.learning.jobs import JOBS, Job, mtgrpo

RESULTS = Path(__file__).parent.with_suffix(".json")
FORMAT = 1


def flags(job: Job, workdir: Path, settings: dict[str, Any]) -> list[str]:
    values = (f"--config.{name}={value}" for name, value in (job.settings | settings).items())
    return ["--config", job.config, "--workdir", str(workdir), *values]


def train(job: Job, folder: Path, advantage: str, seed: int) -> list[str]:
    """Returns the flags of the run."""
    mtgrpo("train", *flags(job, folder / "sft", {"train.steps": 0, "eval.enabled": False}))
    settings = {"algo.advantage": advantage, "seed": seed, "sft.steps": 0, "model.init_from": folder / "sft"}
    own = flags(job, folder / f"{advantage}_{seed}", settings)
    mtgrpo("train", *own)
    return own


def score(job: Job, own: list[str], workdir: Path) -> dict[str, Any]:
    summary = json.loads((workdir / "summary.json").read_text())
    output = workdir / f"test_after_{summary['grpo_steps']}"
    if not output.is_dir():
        both = ["--model", "base", "--model", str(workdir)]
        mtgrpo("eval", *own, f"--config.data.eval={job.test}", *both, "--samples", "1", "--output", str(output))
    models = json.loads((output / "summary.json").read_text())["models"] if (output / "summary.json").exists() else []
    if len(models) < 2:
        sys.exit(f"The evaluation in {output} was stopped. Remove that folder, and run this again.")
    before, after = models
    return {
        "before": before["success_rate"],
        "after": after["success_rate"],
        "gain": after["gain"],
        "gain_interval": after["gain_interval"],
        "test_tasks": after["tasks"],
        "rewards": {name: [before.get(name), value] for name, value in after.items() if "rewards/" in name},
        "steps": summary["grpo_steps"],
        "model": json.loads((workdir / "config.json").read_text())["model"]["name"],
    }


def record(run: dict[str, Any], results: Path) -> None:
    def name(each: dict[str, Any]) -> tuple[str, str, int]:
        return each["task"], each["advantage"], each["seed"]

    earlier = json.loads(results.read_text()) if results.exists() else []
    runs = {name(each): each for each in [*earlier, run]}
    results.write_text(json.dumps([runs[key] for key in sorted(runs)], indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    parser.add_argument("task", choices=JOBS)
    parser.add_argument("--advantage", default="grpo", choices=("outcome", "grpo", "turn", "gae"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path(), help="the folder with xquad.en.json, for search")
    parser.add_argument("--runs", type=Path, default=Path("runs/learning"))
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--no-test", action="store_true", help="train only, as while choosing settings")
    args = parser.parse_args()
    (folder := args.runs / args.task).mkdir(parents=True, exist_ok=True)
    try:
        job = JOBS[args.task](folder, args.data)
        own = train(job, folder, args.advantage, args.seed)
        if args.no_test:
            return
        result = score(job, own, folder / f"{args.advantage}_{args.seed}")
    except subprocess.CalledProcessError as error:  # the command has said what is wrong
        sys.exit(error.returncode)
    command = f"{parser.prog} {args.task} --advantage {args.advantage} --seed {args.seed}"
    name = {"format": FORMAT, "task": args.task, "advantage": args.advantage, "seed": args.seed}
    record(name | result | {"command": command}, args.results)


if __name__ == "__main__":
    main()
