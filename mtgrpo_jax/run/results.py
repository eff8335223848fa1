"""What a run leaves behind: its exports and its summary."""

import contextlib
import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.report.scoring_log import MOST_UNSCORED, ScoringLog, is_complete
from mtgrpo_jax.run.data import Data
from mtgrpo_jax.run.earlier_releases import was_scored_as_today
from mtgrpo_jax.run.model_card import ModelCard
from mtgrpo_jax.run.progress import Progress, newest_progress
from mtgrpo_jax.run.provenance import Provenance, scoring_digest
from mtgrpo_jax.system.files import new_folder, read_json, write_text

if TYPE_CHECKING:  # it imports JAX, and a run that is refused need not wait for that
    from mtgrpo_jax.run.session import Session

logger = logging.getLogger(__name__)

SUMMARY_FORMAT = 1


def is_finished(data: Data, workdir: Path, progress: Progress) -> bool:
    """Whether no step is left, and the folder's config, export and summary are those of this checkpoint."""
    if not progress.number or progress.sft_step < data.sft_steps or progress.grpo_step < data.steps:
        return False
    with contextlib.suppress(UserError, KeyError, TypeError):
        summary = read_json(workdir / "summary.json")
        return (summary["sft_steps"], summary["grpo_steps"]) == (progress.sft_step, progress.grpo_step)
    return False


def export(session: "Session", folder: Path, evaluation: dict[str, Any] | None = None) -> None:
    """Exports the session's weights to a folder of its work folder.

    They are the best so far if `evaluation` gives their line of metrics, and otherwise those of the newest checkpoint.
    """
    from mtgrpo_jax.run.exports import export_folder  # it imports JAX

    workdir, note = folder.parent, {}
    if evaluation:
        note = {"format": SUMMARY_FORMAT, "step": evaluation["step"], "scoring": scoring_digest(session.provenance)}
        note |= {name: evaluation[name] for name in ("episodes", "unscored")} | _ranked_scores(evaluation)
        card = ModelCard.of_best(workdir, session.model, note)
    else:
        saved = newest_progress(workdir) or Progress({})
        card = ModelCard.after(workdir, session.model, saved.sft_step, saved.grpo_step)
    folder = folder.resolve()  # it may be a link to a larger disk
    partial = folder.with_name(".export.partial")
    with export_folder(folder, session.prompts.chat, partial, card):
        session.worker.export(partial, sorted(session.prompts.chat.stop_ids))
        if note:
            write_text(partial / "evaluation.json", json.dumps(note, indent=2) + "\n")


def note_scoring(run: Provenance, folder: Path, step: int, earlier: Sequence[dict[str, Any]] = ()) -> None:
    """Records how the evaluation at this step was scored, and which of an earlier release's were scored alike."""
    log, digest = ScoringLog(folder), scoring_digest(run)
    unrecorded = [line["step"] for line in earlier if not log.at(line["step"])]
    for each in [*(old for old in unrecorded if was_scored_as_today(run, folder, old)), step]:
        log.note(each, digest=digest, tasks=len(run.data.eval_tasks), held_out=len(run.data.held_out))


def scoring_has_changed(run: Provenance, workdir: Path, step: int) -> bool:
    """Whether the evaluation at this step is known to have had other tasks or another scoring than this run has."""
    digest = ScoringLog(workdir).at(step).get("digest")
    return bool(digest and run.data.eval_tasks) and digest != scoring_digest(run)


def summarise(workdir: Path, progress: Progress, lines: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Writes and returns summary.json. `lines` are each phase's lines of metrics.jsonl."""
    log, evaluations = ScoringLog(workdir), lines["eval"]
    first, last = (evaluations[0], evaluations[-1]) if evaluations else ({}, {})
    after = last if last.get("step") == progress.grpo_step else {}  # not so if a callback ended the run
    before = first
    if first is not last and evaluations and (obstacle := _why_not_compared(first, last, log)):
        logger.warning("%s, so the summary has no score from before training.", obstacle)
        before = {}
    if (steps := lines.get("grpo")) and all(line.get("grad_norm") == 0 for line in steps):
        logger.warning("No GRPO step had a gradient, so GRPO taught nothing. `mtgrpo report` shows the rewards.")
    sizes = log.at(last["step"]) if last else {}
    summary = {
        "format": SUMMARY_FORMAT,
        "sft_steps": progress.sft_step,
        "grpo_steps": progress.grpo_step,
        "success_before": before.get("success_rate"),
        "success_after": after.get("success_rate"),
        "reward_before": before.get("reward/mean"),
        "reward_after": after.get("reward/mean"),
        "unscored_before": first.get("unscored"),
        "unscored_after": after.get("unscored"),
        "scored_tasks": sizes.get("tasks"),
        "held_out_tasks": sizes.get("held_out"),
        "step_seconds": sum(line["time/step"] for phase in lines.values() for line in phase),
        "export": str(workdir / "export"),
    }
    write_text(workdir / "summary.json", json.dumps(summary, indent=2) + "\n")
    return summary


def _why_not_compared(first: dict[str, Any], last: dict[str, Any], log: ScoringLog) -> str:
    for line in first, last:
        if not is_complete(line):
            count = f"{line['unscored']} of {line['episodes']} held-out episodes"
            return f"At step {line['step']}, {count} stayed unscored, which is over {MOST_UNSCORED:.0%}"
    return "" if log.alike(first, last) else "The held-out tasks or their scoring changed during the run"


def _ranked_scores(evaluation: dict[str, Any]) -> dict[str, float]:
    """Returns the scores that rank an evaluation: success, then reward. There are none if no episode was scored."""
    if evaluation.get("unscored", 0) >= evaluation.get("episodes", 1):
        return {}
    return {name: evaluation[name] for name in ("success_rate", "reward/mean") if evaluation.get(name) is not None}


def _ranking_key(evaluation: dict[str, Any]) -> list[float]:
    return list(_ranked_scores(evaluation).values())


def keep_if_best(session: "Session", workdir: Path, evaluation: dict[str, Any], earlier: list[dict[str, Any]]) -> None:
    """Exports the model to export_best/ if its evaluation beats the one that is noted there."""
    folder, ours = workdir / "export_best", _ranking_key(evaluation)
    best: dict[str, Any] = {}
    if earlier:  # else the folder holds a model from before more SFT
        with contextlib.suppress(UserError):
            best = read_json(folder / "evaluation.json")  # its step may be one that a resume has dropped
    best_digest = best and (best.get("scoring") or ScoringLog(workdir).at(best["step"]).get("digest"))
    if best and ours and best_digest != scoring_digest(session.provenance):
        kept, best = new_folder(workdir / "earlier_best"), {}
        kept.rmdir()
        shutil.move(folder.resolve(), kept)
        logger.warning(
            "The held-out tasks or their scoring have changed, so export_best starts anew. The last is in %s.", kept
        )
    # A teacher teaches what no reward measures, and without rewards all evaluations may tie. So the later one wins.
    wins_tie = ours and ours == _ranking_key(best) and session.provenance.config.teacher.is_set
    if ours > _ranking_key(best) or wins_tie:
        try:
            export(session, folder, evaluation)
        except OSError as error:
            logger.warning("%s was not brought up to date: %s", folder, error)
