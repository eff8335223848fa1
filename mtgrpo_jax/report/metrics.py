"""The page's view of `metrics.jsonl`: the headlines, where the time went, and a curve for each metric of each phase."""

import contextlib
import json
import math
import re
import statistics
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mtgrpo_jax.report.intervals import Outcomes, gain, success

Line = dict[str, Any]
Phases = dict[str, list[Line]]
Chart = dict[str, Any]

MAX_POINTS = 1000  # of one curve

# In the page's order: a pattern of metrics, the section and the title. Metrics with one title share a chart.
_LAYOUT = [
    ("success_rate", "learning", "Success"),
    ("reward/mean", "learning", "Reward"),
    ("reward/with_turns", "learning", "Reward with turn rewards"),
    ("rewards/*", "learning", "Reward: {}"),
    ("turn_rewards/*", "learning", "Turn reward: {}"),
    ("sources/*/success_rate", "sources", "Success on {}"),
    ("sources/*/reward", "sources", "Reward on {}"),
    ("judge/*", "judge", "Judge: {}"),
    ("loss", "update", "Loss"),
    ("kl", "update", "KL from the reference"),
    ("teacher/kl", "update", "KL from the teacher"),
    ("entropy", "update", "Entropy"),
    ("grad_norm", "update", "Gradient norm"),
    ("sampler_gap/mean", "update", "Sampler gap"),
    ("learning_rate", "update", "Learning rate"),
    ("groups/no_signal", "behaviour", "Groups with equal rewards"),
    ("tasks/retired", "behaviour", "Retired tasks"),
    ("turns/mean", "behaviour", "Turns per episode"),
    ("branches/mean", "behaviour", "Branches per episode"),
    ("tools/calls", "behaviour", "Tool calls"),
    ("tokens/sampled_per_episode", "behaviour", "Sampled tokens per episode"),
    ("tools/error_share", "behaviour", "Tool calls that failed"),
    ("unscored", "behaviour", "Unscored episodes"),
    ("errors", "behaviour", "Episodes that ended with an error"),
    ("end/*", "behaviour", "How episodes ended"),
    ("time/sync", "time", "Seconds per step"),
    ("time/rollout", "time", "Seconds per step"),
    ("time/update", "time", "Seconds per step"),
    ("time/teacher", "time", "Seconds per step"),
    ("speed/tokens_per_s", "time", "Tokens per second"),
]
_SHARES = ("success_rate*", "groups/no_signal", "tools/error_share", "end/*", "clipped", "speed/utilisation")
_OF_A_SOURCE = re.compile(r"sources/(?P<source>.+)/(?P<metric>success_rate|reward|episodes)", re.DOTALL)
_TOTALS = {"success_rate": "success_rate", "reward": "reward/mean", "episodes": "episodes"}  # of a source's figures
_HIDDEN_IF_ZERO = ("errors", "unplayed", "end/", "branches/mean", "tasks/retired")
_SFT_SHOWN = ("loss", "entropy", "grad_norm")
_LABELS = {"sft": "SFT", "grpo": "training", "eval": "held-out"}
_STEP_PARTS = {
    "time/rollout": "Rollouts",
    "time/update": "Updates",
    "time/teacher": "Teacher",
    "time/sync": "Weight sync",
}


def parsed(text: bytes) -> Line:
    """Parses a line, or returns {} if it is damaged. NaN and infinity, which a browser's JSON lacks, become None."""
    try:
        line = json.loads(text, parse_constant=lambda _: None)
    except ValueError:
        return {}
    return line if isinstance(line, dict) else {}


def read_lines(path: Path) -> Iterator[Line]:
    """The whole lines of a file that a run may be writing, or that a kill or a full disk has cut short."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        yield from filter(None, map(parsed, file))


def read_metrics(workdir: Path) -> Phases:
    """Each phase's lines in the order of their steps, with only their numbers."""
    steps: dict[str, dict[int, Line]] = {phase: {} for phase in _LABELS}
    for line in read_lines(workdir / "metrics.jsonl"):
        numbers: Line = {name: value for name, value in line.items() if isinstance(value, int | float)}
        if "step" in numbers and str(line.get("phase")) in steps:
            steps[line["phase"]][numbers["step"]] = numbers
    return {phase: [lines[step] for step in sorted(lines)] for phase, lines in steps.items()}


def with_lone_sources(phases: Phases, source_at: Callable[[str, int], str | None]) -> Phases:
    """A step with one source has no figures by source. Where other steps have some, it gets its totals as those."""

    def has_sources(line: Line) -> bool:
        return any(map(_OF_A_SOURCE.fullmatch, line))

    def completed(phase: str, line: Line) -> Line:
        if has_sources(line) or not (source := source_at(phase, line["step"])):
            return line
        return line | {f"sources/{source}/{part}": line[name] for part, name in _TOTALS.items() if name in line}

    mixed = [phase for phase, lines in phases.items() if any(map(has_sources, lines))]
    return phases | {phase: [completed(phase, line) for line in phases[phase]] for phase in mixed}


def headlines(phases: Phases, outcomes: Callable[[int], Outcomes]) -> list[dict[str, Any]]:
    """Returns the page's tiles: each has a `value`, maybe one from `before`, and `labels` that say when.

    `phases` has only lines that may be compared, and `outcomes` gives those of the evaluation at a step.
    """
    trained = phases["grpo"] or phases["sft"]
    reward = "reward/with_turns" if turn_reward_names(phases) else "reward/mean"
    wanted = [("Held-out success" if trained else "Success", "eval", "success_rate")]
    if phases["grpo"]:
        if not any("success_rate" in line for line in phases["eval"]):
            wanted += [("Held-out reward", "eval", "reward/mean")]
        wanted += [("Training success", "grpo", "success_rate"), ("Training reward", "grpo", reward)]
    else:
        wanted += [("Held-out reward" if trained else "Reward", "eval", reward), ("SFT loss", "sft", "loss")]
    start = "after SFT" if phases["sft"] else "before training" if trained else ""
    tiles = []
    for title, phase, name in wanted:
        if lines := [line for line in phases[phase] if name in line]:
            tile = {"title": title, "share": name == "success_rate"}
            tile |= _evaluated(lines, name, start) if phase == "eval" else _trend(lines, name)
            if name == "reward/with_turns":
                tile["note"] = "with turn rewards"
            elif (phase, name) == ("eval", "success_rate"):
                tile |= _intervals(lines, outcomes, is_once_each=bool(trained))
            tiles.append(tile)
    return tiles


def turn_reward_names(phases: Phases) -> list[str]:
    names = dict.fromkeys(name for line in phases["grpo"] + phases["eval"] for name in line)
    return [name.removeprefix("turn_rewards/") for name in names if name.startswith("turn_rewards/")]


def _evaluated(lines: list[Line], name: str, start: str) -> dict[str, Any]:
    """Returns a tile's values from the first and last evaluation. `start` says what the model is at step 0."""
    ends = lines[:-1][:1] + lines[-1:]
    labels = [f"after step {line['step']:,}" if line["step"] else start for line in ends]
    count, unscored = (round(ends[-1].get(part, 0)) for part in ("episodes", "unscored"))
    note = f"{count:,} episode{'s' * (count > 1)}" if count else ""
    if unscored:
        note += f", of which {unscored:,} stayed unscored and count as failed"
    if (tasks := ends[-1].get("tasks", 0)) < ends[-1].get("held_out", 0):
        note += f", on a sample of {tasks:,} of the {ends[-1]['held_out']:,} held-out tasks"
    return _ends([line[name] for line in ends]) | {"labels": labels, "note": note}


def _intervals(lines: list[Line], outcomes: Callable[[int], Outcomes], *, is_once_each: bool) -> dict[str, Any]:
    """Returns the intervals of `mtgrpo eval`. If each task is tried once, only the gain needs the episode files."""
    ends = lines[:-1][:1] + lines[-1:]
    sides = [outcomes(line["step"]) for line in ends]
    for n, line in enumerate(ends):
        count = round(line.get("episodes", 0))
        has_some_without_rule = "digest" in line and sides[n]  # earlier releases gave each episode a verdict
        if sum(map(len, sides[n].values())) != count and not has_some_without_rule:  # the file is gone or not whole
            successes = round(count * line["success_rate"])
            sides[n] = {(n, task): [task < successes] for task in range(count if is_once_each else 0)}
    if not all(sides):
        return {}
    estimates = list(map(success, sides))
    found = {"intervals": [estimate[1:] for estimate in estimates], "gain": gain(*sides) if sides[1:] else None}
    return _ends([estimate.value for estimate in estimates]) | found


def _trend(lines: list[Line], name: str, weight: str = "") -> dict[str, Any]:
    """One step is noisy, so this compares the run's first tenth with its last. `weight` names a count in each line."""
    size = max(1, len(lines) // 10)
    parts = [lines[:size], lines[-size:]] if lines[1:] else [lines]
    means = [
        statistics.fmean([line[name] for line in part], [line.get(weight) or 1 for line in part]) for part in parts
    ]
    labels = [
        f"steps {part[0]['step']:,} to {part[-1]['step']:,}" if size > 1 else f"step {part[0]['step']:,}"
        for part in parts
    ]
    return _ends(means) | {"labels": labels}


def _ends(values: list[float]) -> dict[str, Any]:
    return {"value": values[-1]} | ({"before": values[0]} if values[1:] else {})


def source_rows(phases: Phases, compared: Phases) -> list[dict[str, Any]]:
    """For each source of each phase: its episodes, and its success and reward in the form of the headlines.

    `compared` has those lines of `phases` that may be compared.
    """
    rows = []
    for phase in ("grpo", "eval"):
        names = dict.fromkeys(name for line in phases[phase] for name in line)
        for source in sorted({found["source"] for found in map(_OF_A_SOURCE.fullmatch, names) if found}):
            count = f"sources/{source}/episodes"
            row = {"phase": phase, "source": source, "episodes": _total(phases[phase], count)}
            for metric in ("success_rate", "reward"):
                name = f"sources/{source}/{metric}"
                if lines := [line for line in compared[phase] if name in line]:
                    row[metric] = _trend(lines, name, count) if phase == "grpo" else _evaluated(lines, name, "step 0")
            rows.append(row)
    return rows


def time_spent(phases: Phases) -> dict[str, Any]:
    """Returns the seconds of each part. Compiling happens inside the parts, so it is not one of them."""
    parts = {label: _total(phases["grpo"], name) for name, label in _STEP_PARTS.items()}
    parts["Rest of GRPO"] = _total(phases["grpo"], "time/step") - sum(parts.values())
    parts |= {"Evaluation": _total(phases["eval"], "time/step"), "SFT": _total(phases["sft"], "time/step")}
    lines = [line for phase in phases.values() for line in phase]
    stamped = [line for line in lines if "timestamp" in line]
    last = max((line["timestamp"] for line in stamped), default=None)
    return {
        "parts": list(parts.items()),
        "compiling": _total(lines, "compile/seconds"),
        "last": last,
        "elapsed": last and last - min(line["timestamp"] - line.get("time/step", 0) for line in stamped),
    }


def counts(phases: Phases) -> dict[str, Any]:
    rollouts = phases["grpo"] + phases["eval"]
    steps = {phase: phases[phase][-1]["step"] if phases[phase] else 0 for phase in ("sft", "grpo")}
    return steps | {"episodes": _total(rollouts, "episodes"), "unscored": _total(rollouts, "unscored")}


def _total(lines: list[Line], name: str) -> float:
    return sum(line.get(name, 0) for line in lines)


def make_charts(phases: Phases) -> list[Chart]:
    charts: dict[tuple[str, str], Chart] = {}
    repeated = () if turn_reward_names(phases) else ("reward/with_turns",)  # it equals reward/mean then
    for phase in ("grpo", "eval", "sft"):
        lines = list(map(_with_length, phases[phase]))
        for name in dict.fromkeys(name for line in lines for name in line):
            is_idle = name.startswith(_HIDDEN_IF_ZERO) and not any(line.get(name) for line in lines)
            if is_idle or name in ("step", "timestamp", *repeated):
                continue
            rank, section, title, label = _chart_of(name, phase, has_training=bool(phases["grpo"]))
            axis = "SFT step" if phase == "sft" else "step"
            share = any(fnmatchcase(name, pattern) for pattern in _SHARES)
            new = {"rank": rank, "section": section, "title": title, "axis": axis, "share": share, "curves": []}
            if found := _OF_A_SOURCE.fullmatch(name):
                new |= {"source": found["source"], "share": found["metric"] == "success_rate"}
            curve = {"metric": name, "phase": phase, "label": label} | _points(lines, name)
            charts.setdefault((axis, title), new)["curves"].append(curve)
    return sorted(charts.values(), key=lambda chart: chart["rank"])


def _with_length(line: Line) -> Line:
    if line.get("episodes") and "tokens/sampled" in line:
        return line | {"tokens/sampled_per_episode": line["tokens/sampled"] / line["episodes"]}
    return line


def _chart_of(name: str, phase: str, *, has_training: bool) -> tuple[int, str, str, str]:
    """The chart's rank, section and title, and the curve's label."""
    label, (family, _, part) = _LABELS[phase], name.partition("/")
    part = part.rpartition("/")[0] if family == "sources" else part
    for rank, (pattern, section, title) in enumerate(_LAYOUT):
        if not fnmatchcase(name, pattern):
            continue
        if phase == "sft":
            if name in _SFT_SHOWN:
                return rank, "sft", title, label
        elif family in ("end", "time"):  # these charts have a curve for each part, so they show only one phase
            if phase == "grpo" or not has_training:
                return rank, section, title, part
        elif phase == "grpo" or section != "time":
            return rank, section, title.format(part), label
    return len(_LAYOUT), "other", name, label


def _points(lines: list[Line], name: str) -> dict[str, Any]:
    """Returns a metric's curve. A long one has the mean of each `span` lines, at the last of their steps."""
    points = [(line["step"], line[name]) for line in lines if name in line]
    span = math.ceil(len(points) / MAX_POINTS)
    runs = [points[first : first + span] for first in range(0, len(points), span)]
    return {
        "span": span,
        "steps": [run[-1][0] for run in runs],
        "values": [float(f"{statistics.fmean(value for _, value in run):.5g}") for run in runs],
    }
