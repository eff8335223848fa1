"""benchmarks/learning.json: for each arm, the mean over its seeds with a 95% interval."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import stdtrit

from benchmarks.versus.machine import hardware
from mtgrpo_jax.report.intervals import Estimate, Outcomes
from mtgrpo_jax.report.metrics import read_metrics
from mtgrpo_jax.report.tasks import held_out_outcomes

RESULTS = Path(__file__).parent.with_suffix(".json")
FORMAT = 2
COMMAND = "python -m benchmarks.learning"
_CURVE_POINTS = 15


class Arm(NamedTuple):
    """Runs that differ only in their seed."""

    task: str
    advantage: str
    denominator: str
    dtype: str


def mean_gain(before: Outcomes, after: Sequence[Outcomes]) -> Estimate:
    """The gain of several seeds over one model, with an interval for other seeds and other test tasks alike.

    Each of the two adds its variance of the mean, and Welch's rule gives the degrees of freedom of their sum.
    """
    gains = [[statistics.fmean(seed[task]) - statistics.fmean(before[task]) for task in before] for seed in after]
    by_seed = [statistics.fmean(tasks) for tasks in gains]
    by_task = [statistics.fmean(seeds) for seeds in zip(*gains, strict=True)]
    parts = [(statistics.variance(means) / len(means), len(means) - 1) for means in (by_seed, by_task) if means[1:]]
    value, variance = statistics.fmean(by_seed), sum(part for part, _ in parts)
    if not variance:
        return Estimate(value, value, value)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    reach = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return Estimate(value, value - reach, value + reach)


def compared(before: Path, after: Sequence[Path]) -> dict[str, Any]:
    """Compares the SFT model with each seed's, from their folders of `mtgrpo eval`."""
    old, *new = (_read(folder / "summary.json")["models"][0] for folder in (before, *after))
    gain = mean_gain(held_out_outcomes(before, 0), [held_out_outcomes(folder, 0) for folder in after])
    rewards = [name for name in old if "rewards/" in name]
    return {
        "before": old["success_rate"],
        "after": statistics.fmean(each["success_rate"] for each in new),
        "after_by_seed": [each["success_rate"] for each in new],
        "gain": gain.value,
        "gain_interval": [gain.low, gain.high],
        "rewards": {name: [old[name], statistics.fmean(each[name] for each in new)] for name in rewards},
        "test_tasks": old["tasks"],
        "test_episodes": old["episodes"],
    }


def curves(workdirs: Sequence[Path]) -> dict[str, list[float]]:
    """Success and calls for each training episode, as means over the seeds and over the steps up to each point."""
    runs = [read_metrics(workdir)["grpo"] for workdir in workdirs]
    width = math.ceil(len(runs[0]) / _CURVE_POINTS)
    points = [[line for run in runs for line in run[at : at + width]] for at in range(0, len(runs[0]), width)]
    return {
        "step": [lines[-1]["step"] for lines in points],
        "success": [statistics.fmean(line["success_rate"] for line in lines) for lines in points],
        "calls": [statistics.fmean(line["tools/calls"] / line["episodes"] for line in lines) for lines in points],
    }


def record(results: Path, arm: Arm, workdirs: Sequence[Path], scores: dict[str, Any]) -> None:
    """Replaces the arm's entry, and leaves the other entries as they are."""
    configs = [_read(workdir / "config.json") for workdir in workdirs]
    seeds, model = [config["seed"] for config in configs], configs[0]["model"]["name"]
    choices = f"--advantage {arm.advantage} --denominator {arm.denominator} --seed {' '.join(map(str, seeds))}"
    entry = arm._asdict() | {
        "command": f"{COMMAND} {arm.task} {choices} --dtype {arm.dtype}" + " --greedy" * ("greedy" in scores),
        "model": Path(model).name,
        "hardware": hardware(),
        "seeds": seeds,
        "steps": _read(workdirs[0] / "summary.json")["grpo_steps"],
        **scores,
        "training": curves(workdirs),
    }
    entries = (read_results(results) if results.exists() else {}) | {arm: entry}
    text = json.dumps({"format": FORMAT, "arms": [entries[key] for key in sorted(entries)]})
    rounded = json.loads(text, parse_float=lambda number: round(float(number), 4))
    results.write_text(json.dumps(rounded, indent=1) + "\n")


def read_results(results: Path = RESULTS) -> dict[Arm, dict[str, Any]]:
    return {Arm(**{name: entry[name] for name in Arm._fields}): entry for entry in _read(results)["arms"]}


def gain_text(score: dict[str, Any]) -> str:
    """In points, with the interval."""
    gain, low, high = (100 * share for share in (score["gain"], *score["gain_interval"]))
    return f"{gain:+.1f} ({low:+.1f} to {high:+.1f})"


def _read(file: Path) -> Any:
    return json.loads(file.read_text())
