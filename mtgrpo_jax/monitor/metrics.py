"""The metrics of a step that come from its episodes, and the time that its parts took."""

import collections
import contextlib
import dataclasses
import statistics
import time
import typing
from collections.abc import Iterator, Sequence

from mtgrpo_jax.config import AlgoConfig
from mtgrpo_jax.episode import EndReason, Episode, Metrics, ToolCall
from mtgrpo_jax.learn.advantages import has_signal
from mtgrpo_jax.rollout.collector import Batch
from mtgrpo_jax.rollout.failures import rank_errors_last
from mtgrpo_jax.rollout.rewards import judge
from mtgrpo_jax.tools.results import has_unseen_part


def episode_metrics(episodes: Sequence[Episode], sources: Sequence[str] = ()) -> Metrics:
    """Means are over the scored episodes, and are left out if there are none. `sources` may have no episode here."""
    scored = [episode for episode in episodes if episode.scored]
    series: dict[str, list[float]] = {
        "reward/mean": [episode.reward or 0.0 for episode in scored],
        "reward/with_turns": [episode.total_reward for episode in scored],
        "success_rate": _verdicts(scored),
        "turns/mean": [len(episode.turns) for episode in scored],
        "branches/mean": [len(episode.branches) for episode in scored],
        "tools/error_share": [not call.ok for episode in scored for call in _answered_calls(episode)],
    }
    for name in dict.fromkeys(name for episode in scored for name in episode.rewards):
        series[f"rewards/{name}"] = [episode.rewards[name] for episode in scored if name in episode.rewards]
    for name in dict.fromkeys(name for episode in scored for turn in episode.turns for name in turn.rewards):
        series[f"turn_rewards/{name}"] = [
            sum(turn.rewards.get(name, 0) for turn in episode.turns) for episode in scored
        ]
    for reason in typing.get_args(EndReason):
        series[f"end/{reason}"] = [episode.end_reason == reason for episode in episodes]
    means = {name: statistics.fmean(values) for name, values in series.items() if values}
    return (
        means
        | _failure_counts(episodes)
        | token_counts(episodes)
        | _judge_tokens(episodes)
        | _unseen_results(episodes)
        | _source_metrics(episodes, sources)
    )


def with_unscored_as_errors(episodes: Sequence[Episode]) -> list[Episode]:
    """Copies in which an episode that stayed unscored has the reward of one that ended with an error."""
    counted = [dataclasses.replace(episode) for episode in episodes]
    for episode in counted:
        if not episode.scored:
            episode.error = episode.fault or "unscored"
    rank_errors_last(counted)
    return counted


def held_out_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Success and rewards cover every episode: one that stayed unscored counts as one that ended with an error."""
    counted = with_unscored_as_errors(episodes)
    unplayed = sum(bool(episode.error) and not episode.turns for episode in episodes)
    metrics = episode_metrics(counted) | _failure_counts(episodes) | {"unplayed": unplayed}
    if all(episode.error for episode in counted):  # their 0 would be the best score where rewards are negative
        return {name: value for name, value in metrics.items() if not name.startswith("reward/")}
    return metrics


def _failure_counts(episodes: Sequence[Episode]) -> Metrics:
    return {
        "unscored": sum(not episode.scored for episode in episodes),
        "errors": sum(bool(episode.error) for episode in episodes),
    }


def _verdicts(episodes: Sequence[Episode]) -> list[float]:
    """Whether each succeeded, for those whose task has a rule of success."""
    return [episode.success for episode in episodes if episode.success is not None]


def _answered_calls(episode: Episode) -> list[ToolCall]:
    """A last turn's calls count only if they were run."""
    last = [turn for turn in episode.turns[-1:] if turn.ran_calls]
    return [call for turn in episode.turns[:-1] + last for call in turn.calls]


def _unseen_results(episodes: Sequence[Episode]) -> Metrics:
    """The results in which the model got a note in place of an image, audio or a file. Left out if there are none."""
    count = sum(has_unseen_part(call.result) for episode in episodes for call in episode.calls)
    return {"tools/unseen_results": count} if count else {}


def _judge_tokens(episodes: Sequence[Episode]) -> Metrics:
    """A user's own reward may be called judge too, and then its notes have any form."""
    notes = [note for episode in episodes if isinstance(note := episode.notes.get(judge.NAME), dict)]
    names = ("prompt_tokens", "completion_tokens")
    counts = {name: [note[name] for note in notes if isinstance(note.get(name), int)] for name in names}
    return {f"judge/{name}": sum(each) for name, each in counts.items() if each}


def _source_metrics(episodes: Sequence[Episode], sources: Sequence[str]) -> Metrics:
    by_source: dict[str, list[Episode]] = {name: [] for name in sources}
    for episode in episodes:
        by_source.setdefault(episode.task.source, []).append(episode)
    metrics: Metrics = {}
    for name, own in by_source.items():
        scored = [episode for episode in own if episode.scored]
        if verdicts := _verdicts(scored):
            metrics[f"sources/{name}/success_rate"] = statistics.fmean(verdicts)
        if scored:
            metrics[f"sources/{name}/reward"] = statistics.fmean(episode.reward or 0.0 for episode in scored)
        metrics[f"sources/{name}/episodes"] = len(own)
    return metrics if len(by_source) > 1 else {}


def token_counts(episodes: Sequence[Episode]) -> Metrics:
    return {
        "episodes": len(episodes),
        "tokens/episodes": sum(sum(episode.lengths) for episode in episodes),
        "tokens/sampled": sum(turn.end - turn.start for episode in episodes for turn in episode.turns),
    }


def batch_metrics(batch: Batch, version: int, algo: AlgoConfig) -> Metrics:
    episodes = [episode for group in batch.groups for episode in group]
    lags = [version - episode.policy_version for episode in episodes if episode.turns] or [0]
    metrics = episode_metrics(episodes, batch.sources) | {
        "groups/no_signal": statistics.fmean(not has_signal(group, algo) for group in batch.groups),
        "staleness/mean": statistics.fmean(lags),
        "staleness/max": max(lags),
        "tasks/skipped": batch.cursor.skipped,
        **batch.curriculum,
        "time/sampler_waited": batch.idle,
    }
    if algo.replace_rounds:
        sampled = [episode for group in batch.groups + batch.replaced for episode in group]
        metrics |= _judge_tokens(sampled) | {"groups/replaced": len(batch.replaced)}
        if verdicts := _verdicts([episode for episode in sampled if episode.scored]):
            metrics["groups/success_with_replaced"] = statistics.fmean(verdicts)
    return metrics


class Stopwatch:
    """Times the parts of one step after another."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._parts: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._parts[f"time/{part}"] += time.perf_counter() - start

    def lap(self) -> Metrics:
        """Returns the times since the last lap."""
        start, self._start = self._start, time.perf_counter()
        times = {**self._parts, "time/step": self._start - start}
        self._parts.clear()
        return times
