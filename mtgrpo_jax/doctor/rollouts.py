"""`--rollouts N`: whether the rewards of a few real groups vary enough to learn from."""

import collections
import statistics
from pathlib import Path

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.learn.advantages import has_signal
from mtgrpo_jax.monitor.health import signal_advice
from mtgrpo_jax.monitor.metrics import episode_metrics
from mtgrpo_jax.run.model_names import BASE, usual_model, with_model
from mtgrpo_jax.run.start import open_session

_ENOUGH = 0.1  # of groups with signal, as in the warning of a run


def sample_groups(config: Config, workdir: Path, scratch: Path, groups: int, *, has_sft: bool) -> str:
    """Says how the rewards of so many groups vary, or raises if GRPO could not learn from them."""
    if not config.train.runs:
        raise UserError("--rollouts samples training tasks, and this config has no GRPO steps.")
    model = usual_model(config, workdir)
    one_step = {"train.steps": 1, "train.epochs": None, "train.groups_per_step": groups, "algo.replace_rounds": 0}
    with open_session(changed(with_model(config, model), one_step | {"eval.enabled": False}), scratch) as session:
        (batch,) = session.batches(iter([1]), 1)
    episodes = [episode for group in batch.groups for episode in group]
    scored = [episode for episode in episodes if episode.scored]
    if 2 * len(scored) < len(episodes):
        fault = collections.Counter(episode.fault for episode in episodes if episode.fault).most_common(1)[0][0]
        unscored = len(episodes) - len(scored)
        raise UserError(f"{unscored} of {len(episodes)} episodes got no score. The commonest cause: {fault}")

    # A value head compares an episode with those of other tasks too.
    varied = sum(
        has_signal(episodes if config.algo.advantage == "gae" else group, config.algo) for group in batch.groups
    )
    success = episode_metrics(scored).get("success_rate")  # None without a rule of success
    found = f"Rewards vary in {varied} of {groups} groups from {model}: {_described(scored, success)}"
    if varied > _ENOUGH * groups:
        return f"{found}. That is enough to learn from."
    if config.teacher.is_set:
        return f"{found}. The teacher gives a signal in every group."
    if model == BASE and has_sft:
        return f"{found}. SFT comes first and may change that: run it with train.steps=0, then ask again."
    advice = signal_advice(success or 0.0, statistics.fmean(episode.cut_off for episode in scored))
    raise UserError(f"{found}. GRPO learns nothing from the other groups. {advice}")


def _described(episodes: list[Episode], success: float | None) -> str:
    rewards = [episode.reward or 0.0 for episode in episodes]
    ends = collections.Counter(episode.end_reason for episode in episodes).most_common()
    ended = ", ".join(f"{reason} {count}" for reason, count in ends)
    rate = "" if success is None else f"success {success:.0%}, "
    return f"{rate}rewards {min(rewards):.3g} to {max(rewards):.3g}, ended by {ended}"
