"""What a run leaves behind: its exports and its summary."""

import contextlib
import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import Any

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.files import new_folder, write_text
from mtgrpo_jax.model.source import read_json
from mtgrpo_jax.monitor.episode_text import each_text
from mtgrpo_jax.report.metrics import read_lines
from mtgrpo_jax.report.tasks import held_out_outcomes
from mtgrpo_jax.run.exports import export_folder
from mtgrpo_jax.run.inputs import Inputs
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.worker import HostWorker
from mtgrpo_jax.tasks import fingerprint

logger = logging.getLogger(__name__)

SUMMARY_FORMAT = 1


def is_finished(inputs: Inputs, workdir: Path, progress: Progress) -> bool:
    """Whether no step is left, and the folder's config, export and summary are those of this checkpoint."""
    if not progress.number or progress.sft_step < inputs.sft_steps or progress.grpo_step < inputs.steps:
        return False
    with contextlib.suppress(UserError, KeyError, TypeError):
        summary = read_json(workdir / "summary.json")
        return (summary["sft_steps"], summary["grpo_steps"]) == (progress.sft_step, progress.grpo_step)
    return False


def export(worker: HostWorker, inputs: Inputs, folder: Path, evaluation: dict[str, Any] | None = None) -> None:
    folder = folder.resolve()  # it may be a link to a larger disk
    with export_folder(folder, inputs.tokenizer, inputs.chat, partial := folder.with_name(".export.partial")):
        worker.export(partial, sorted(inputs.chat.stop_ids))
        if evaluation:
            note = (
                {"format": SUMMARY_FORMAT, "step": evaluation["step"]}
                | _merit(evaluation)
                | {"held_out": _held_out(inputs)}
            )
            write_text(partial / "evaluation.json", json.dumps(note, indent=2) + "\n")


def summarise(workdir: Path, progress: Progress, lines: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    evaluations = lines["eval"]
    is_current = evaluations and evaluations[-1]["step"] == progress.grpo_step  # not so if a callback ended the run
    has_start = evaluations and _had_the_same_tasks(workdir, evaluations[0], evaluations[-1])
    if evaluations and not has_start:
        logger.warning("The held-out tasks changed during the run, so the summary has no success_before.")
    if (steps := lines.get("grpo")) and all(line.get("grad_norm") == 0 for line in steps):
        logger.warning("No GRPO step had a gradient, so GRPO taught nothing. `mtgrpo report` shows the rewards.")
    summary = {
        "format": SUMMARY_FORMAT,
        "sft_steps": progress.sft_step,
        "grpo_steps": progress.grpo_step,
        "success_before": evaluations[0].get("success_rate") if has_start else None,
        "success_after": evaluations[-1].get("success_rate") if is_current else None,
        "step_seconds": sum(line["time/step"] for phase in lines.values() for line in phase),
        "export": str(workdir / "export"),
    }
    write_text(workdir / "summary.json", json.dumps(summary, indent=2) + "\n")
    logger.info("Done. The model is in %s.", summary["export"])
    return summary


def _had_the_same_tasks(workdir: Path, first: dict[str, Any], last: dict[str, Any]) -> bool:
    """One task in common is enough, since unscored episodes leave gaps. So is a lack of episodes to compare."""
    before, after = (held_out_outcomes(workdir, line["step"]).keys() for line in (first, last))
    return first.get("episodes") == last.get("episodes") and bool(before & after or not (before and after))


def _merit(evaluation: dict[str, Any]) -> dict[str, float]:
    """Success first, and the reward between equals. Nothing if no episode was scored."""
    return {name: evaluation[name] for name in ("success_rate", "reward/mean") if evaluation.get(name) is not None}


def _held_out(inputs: Inputs) -> str:
    """A digest of all that an evaluation's score depends on, apart from the model."""
    env, temperature = inputs.config.env, inputs.config.eval.temperature
    scoring = [fingerprint(inputs.eval_tasks), env.rewards, env.reward_weights, env.success, temperature]
    if env.group_rewards:
        scoring += [env.group_rewards, env.group_reward_weights, inputs.config.judge.model, inputs.scorer.rubric]
    return hashlib.sha256(json.dumps(scoring).encode()).hexdigest()[:16]


def _is_comparable(best: dict[str, Any], inputs: Inputs, workdir: Path) -> bool:
    """An older export has no digest, but the episodes of its evaluation show which tasks it was given."""
    if "held_out" in best:
        return best["held_out"] == _held_out(inputs)
    episodes = list(read_lines(workdir / "eval" / f"step_{best['step']:06d}.jsonl"))
    return not episodes or (
        len(episodes) == len(inputs.eval_tasks)
        and all(
            each_text(task.messages[-1], inputs.pool.mask) in episode["messages"]
            for task, episode in zip(inputs.eval_tasks, episodes, strict=True)
        )
    )


def keep_if_best(
    worker: HostWorker, inputs: Inputs, workdir: Path, evaluation: dict[str, Any], earlier: list[dict[str, Any]]
) -> None:
    folder, best = workdir / "export_best", dict[str, Any]()
    if earlier:  # else the folder holds a model from before more SFT
        with contextlib.suppress(UserError):
            best = read_json(folder / "evaluation.json")  # its step may be one that a resume has dropped
    if best and _merit(evaluation) and not _is_comparable(best, inputs, workdir):
        kept, best = new_folder(workdir / "earlier_best"), {}
        kept.rmdir()
        shutil.move(folder.resolve(), kept)
        logger.warning(
            "The held-out tasks or their scoring have changed, so export_best starts anew. The last is in %s.", kept
        )
    merit, rival = list(_merit(evaluation).values()), list(_merit(best).values())
    # A teacher teaches what no reward measures, and without rewards all evaluations may tie. So the later one wins.
    if merit > rival or (merit and merit == rival and inputs.config.teacher.is_set):
        try:
            export(worker, inputs, folder, evaluation)
        except OSError as error:
            logger.warning("%s was not brought up to date: %s", folder, error)
