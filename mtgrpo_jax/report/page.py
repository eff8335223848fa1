"""Puts the data, the style and the scripts into one file."""

import base64
import functools
import hashlib
import itertools
import json
import string
import time
from collections import Counter
from pathlib import Path
from typing import Any

from mtgrpo_jax.config.saved import read_config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.old_formats import stored_failures_without_a_rule
from mtgrpo_jax.report.metrics import (
    Line,
    Phases,
    counts,
    headlines,
    make_charts,
    read_metrics,
    source_rows,
    time_spent,
    turn_reward_names,
    with_lone_sources,
)
from mtgrpo_jax.report.scoring_log import ScoringLog, setting_changes
from mtgrpo_jax.report.selection import as_json, select_episodes
from mtgrpo_jax.report.tasks import first_source, held_out_outcomes, unsolved_tasks
from mtgrpo_jax.system.files import write_text

REPORT_FORMAT = 2
MAX_DATA_BYTES = 10_000_000

_SCRIPTS = ("elements.js", "address.js", "chart.js", "tokens.js", "group.js", "browser.js", "tables.js", "page.js")
_SIGNS_OF_A_RUN = ("config.json", "metrics.jsonl", "train.log")  # only the log is there while the model loads


def write_report(workdir: Path, output: Path | None = None) -> Path:
    """Writes the work folder's report, by default to `report.html` in it, and returns that path."""
    workdir = Path(workdir).expanduser()
    output = Path(output).expanduser() if output else workdir / "report.html"
    if not any((workdir / name).is_file() for name in _SIGNS_OF_A_RUN):
        inside = sorted(str(path.parent) for path in workdir.glob("*/metrics.jsonl"))[:5]
        hint = f" Give one of these: {', '.join(inside)}" if inside else ""
        raise UserError(f"{workdir} is not a work folder: it has no config.json or metrics.jsonl.{hint}")
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise UserError(f"The report cannot be written to {output}. Give a file whose name ends in .html.")
    page = _page(_gather(workdir))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_text(output, page, private=output.parent != workdir)
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error.strerror}. Choose another place with --output.") from error
    return output


def _gather(workdir: Path) -> dict[str, Any]:
    settings = read_config(workdir / "config.json") if (workdir / "config.json").is_file() else {}
    if settings and "model.name" not in settings:
        raise UserError(f"{workdir} is not a work folder: its config.json is not a run's.")
    model = str(settings.get("model.name", ""))
    phases = with_lone_sources(read_metrics(workdir), functools.partial(first_source, workdir))
    totals, unsolved = counts(phases), unsolved_tasks(workdir)
    sources = {phase: tasks["onlySource"] for phase, tasks in unsolved["phases"].items()}
    if stored_failures_without_a_rule(settings, itertools.chain(*phases.values())):
        unsolved["phases"] = {}
    compared = _compared(phases, ScoringLog(workdir))
    is_finished = (workdir / "summary.json").is_file()
    has_teacher = settings.get("teacher.name") or settings.get("teacher.url")
    data = {
        "format": REPORT_FORMAT,
        "name": workdir.resolve().name,
        "model": model,
        "written": time.time(),
        "finished": is_finished,
        "counts": totals,
        "headlines": headlines(compared, functools.partial(held_out_outcomes, workdir)),
        "time": time_spent(phases),
        "charts": make_charts(phases),
        "sources": source_rows(phases, compared),
        "sampledSteps": _sampled_steps(phases["grpo"], unsolved.pop("stored"), unsolved["since"], is_finished),
        "unsolved": unsolved,
        "replacesGroups": bool(settings.get("algo.replace_rounds")) and not has_teacher,
        "turnRewardNames": turn_reward_names(phases),
        "changes": setting_changes(workdir, totals["sft"]),
        "settings": [(name, json.dumps(value, ensure_ascii=False)) for name, value in settings.items()],
    }
    return data | {"episodes": select_episodes(workdir, model, MAX_DATA_BYTES - len(as_json(data)), sources)}


def _sampled_steps(steps: list[Line], stored: Counter[int], since: int | None, is_finished: bool) -> dict[str, int]:
    """Counts the steps after `since` whose files lack some of their episodes, and the episodes of those steps."""
    if steps and not is_finished and not stored[steps[-1]["step"]]:
        steps = steps[:-1]  # its file may still be on the way
    sampled = [line for line in steps if line["step"] > (since or 0) and stored[line["step"]] < line.get("episodes", 0)]
    return {
        "steps": len(sampled),
        "stored": sum(stored[line["step"]] for line in sampled),
        "episodes": sum(line["episodes"] for line in sampled),
    }


def _compared(phases: Phases, log: ScoringLog) -> Phases:
    """The lines that the page may show as before and after: those that were scored as the last one was."""
    since = max((step for step in log.changes("rollout.temperature") if step < counts(phases)["grpo"]), default=0)
    return phases | {
        "grpo": [line for line in phases["grpo"] if line["step"] > since],
        "eval": [line | log.at(line["step"]) for line in log.compared(phases["eval"])],
    }


def _page(data: dict[str, Any]) -> str:
    style, script = _asset("page.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    return string.Template(_asset("page.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script), data=as_json(data)
    )


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
