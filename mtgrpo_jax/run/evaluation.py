"""Scores models one after the other, on the same tasks and with the same random numbers."""

import collections
import contextlib
import json
import logging
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.monitor.metrics import Stopwatch, held_out_metrics, with_unscored_as_errors
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.report.intervals import Outcomes, Rewards, gain, reward_gain, success
from mtgrpo_jax.report.scoring_log import MOST_UNSCORED, ScoringLog, is_complete
from mtgrpo_jax.rollout.collector import evaluate
from mtgrpo_jax.run.given import NOTHING, Given
from mtgrpo_jax.run.model_names import with_model
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.results import note_scoring
from mtgrpo_jax.run.start import open_session
from mtgrpo_jax.system.files import write_text

logger = logging.getLogger(__name__)

FORMAT = 1


class _Scores(NamedTuple):
    """One model's, by task."""

    outcomes: Outcomes
    rewards: Rewards


_NO_SCORES = _Scores({}, {})


def evaluate_models(
    config: Config, models: Sequence[str], folder: Path, samples: int, given: Given = NOTHING
) -> dict[str, Any]:
    """What it writes to `summary.json`. Each model gets a folder inside, which `mtgrpo report` reads."""
    config = changed(config, {"train.steps": 0, "train.epochs": None, "eval.enabled": True})
    configs = [with_model(config, model) for model in models]
    summary: dict[str, Any] = {"format": FORMAT, "samples": samples, "models": []}
    first = _NO_SCORES
    for number, (model, own) in enumerate(zip(models, configs, strict=True), 1):
        own_folder = folder / f"model_{number}" if len(models) > 1 else folder
        episodes, metrics = _play(own, own_folder, samples, given, model, is_baseline=number < len(models))
        scores = _scores(episodes)
        sizes = {"tasks": len(episodes) // samples, "held_out_tasks": ScoringLog(own_folder).at(0)["held_out"]}
        result = {"model": model, "folder": str(own_folder)} | sizes | metrics
        baseline = first if is_complete(metrics) else _NO_SCORES
        if len(models) > 1 and not is_complete(metrics):
            logger.warning(
                "%d of the %d episodes of %s stayed unscored, which is over %s, so no gain is shown for it.",
                metrics["unscored"], len(episodes), model, f"{MOST_UNSCORED:.0%}",
            )  # fmt: skip
        result |= _estimated(scores, baseline)
        if scores.outcomes:
            shown = [k for k in range(1, samples + 1) if k == samples or k.bit_count() == 1]
            result |= {f"pass@{k}": pass_at(k, scores.outcomes) for k in shown}
        for source in dict.fromkeys(episode.task.source for episode in episodes):
            if f"sources/{source}/episodes" in metrics:
                of_source = _scores([episode for episode in episodes if episode.task.source == source])
                result |= {f"sources/{source}/{name}": value for name, value in _estimated(of_source, baseline).items()}
        if number == 1 and is_complete(metrics):
            first = scores
        summary["models"].append(result)
        write_text(folder / "summary.json", json.dumps(summary, indent=2) + "\n")
    return summary


def outcomes(episodes: Sequence[Episode]) -> Outcomes:
    """By the task's position in the held-out set, since ids may repeat. An episode that stayed unscored has failed."""
    by_task = collections.defaultdict(list)
    for episode in episodes:
        if episode.success is not None:
            by_task[episode.group].append(episode.success)
    return by_task


def pass_at(k: int, tasks: Outcomes) -> float:
    """The unbiased estimate that one of k episodes succeeds. Each task has at least k."""
    return statistics.fmean(1 - math.comb(task.count(False), k) / math.comb(len(task), k) for task in tasks.values())


def _scores(episodes: Sequence[Episode]) -> _Scores:
    counted, rewards = with_unscored_as_errors(episodes), collections.defaultdict(list)
    if not all(episode.error for episode in counted):  # else no reward was ever given
        for episode in counted:
            rewards[episode.group].append(episode.reward or 0.0)
    return _Scores(outcomes(episodes), rewards)


def _estimated(scores: _Scores, first: _Scores) -> dict[str, Any]:
    """Success, and the gain over the first model, with intervals. With no rule of success, it is the gain in reward."""
    found: dict[str, Any] = {}
    if scores.outcomes:
        rate = success(scores.outcomes)
        found |= {"success_rate": rate.value, "success_interval": rate[1:]}
        measure, gained = "success_rate", gain(first.outcomes, scores.outcomes)
    else:
        measure, gained = "reward/mean", reward_gain(first.rewards, scores.rewards)
    if gained:
        found |= {"gain": gained.value, "gain_interval": gained[1:], "gain_in": measure}
    return found


def _play(
    config: Config, folder: Path, samples: int, given: Given, name: str, *, is_baseline: bool
) -> tuple[list[Episode], dict[str, Any]]:
    folder.mkdir(parents=True, exist_ok=True)
    with open_session(config, folder, given, needs_held_out=True) as session:
        tasks, mask = session.data.eval_tasks, session.pool.mask
        logger.info("Scoring %s on %d tasks, with %d episodes each.", name, len(tasks), samples)
        write_config(folder, config, mask)
        watch = Stopwatch()
        episodes = session.wait_for(evaluate(config, session.runner, tasks, 0, samples, is_baseline=is_baseline))
        metrics = held_out_metrics(episodes) | watch.lap()
        note_scoring(session.provenance, folder, 0)
        with contextlib.closing(Records(folder, Progress({}), mask=mask, tokenizer=session.tokenizer)) as records:
            records.write("eval", 0, metrics, episodes)
        return episodes, metrics


def usual_samples(config: Config, asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise UserError(f"--samples must be at least 1, not {asked}.")
    return asked or (4 if config.eval.temperature else 1)
