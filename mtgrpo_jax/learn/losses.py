"""The loss of each target. Sums and denominators belong to the step."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from mtgrpo_jax.model.array_types import Array, Bool, Float, Int

PerTarget = Float[Array, "trees targets"]

MAX_IMPORTANCE = 2.0


class Predictions(NamedTuple):
    logprobs: PerTarget
    entropy: PerTarget
    values: PerTarget


class Targets(NamedTuple):
    """What is known of each sampled token. Padding has weight 0, and what a loss does not need is None."""

    weight: PerTarget  # 1 / denominator, which spans the whole update
    entropy_weight: PerTarget | None = None  # times `weight` it is 1 / tokens: the bonus is always a token mean
    advantage: PerTarget | None = None
    sampler_logprobs: PerTarget | None = None
    old_logprobs: PerTarget | None = None  # None in a batch's only update: old is then the policy itself
    reference_logprobs: PerTarget | None = None
    returns: PerTarget | None = None
    old_values: PerTarget | None = None
    episode_log_ratio: PerTarget | None = None  # GSPO's, for an episode of several sequences; NaN for the others


@dataclass(frozen=True)
class Objective:
    loss: str  # "sft", or a key of POLICY_LOSSES
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    value_coef: float = 0.0
    value_clip: float = 0.2
    correct_sampler: bool = False  # whether the sampler's weights or kernels can differ from the trainer's
    trust_region: float = 0.0  # 0 is none
    only_value_head: bool = False
    dropout: float = 0.0


class Ratio(NamedTuple):
    logprobs: PerTarget
    log_ratio: PerTarget  # to the old policy; 0 on padding
    episodes: Int[Array, "trees targets"]  # which sequence of its tree a target belongs to
    live: Bool[Array, "trees targets"]
    episode_log_ratio: PerTarget | None = None


def clip(ratio: Ratio, advantage: PerTarget, low: float, high: float) -> tuple[PerTarget, Array]:
    """PPO's loss: -min(r A, clip(r) A). Each policy loss also says where it clipped."""
    r = jnp.exp(ratio.log_ratio)
    clipped = jnp.where(advantage > 0, r > 1 + high, (r < 1 - low) & (advantage < 0))
    return -jnp.where(clipped, jnp.clip(r, 1 - low, 1 + high), r) * advantage, clipped


def gspo(ratio: Ratio, advantage: PerTarget, low: float, high: float) -> tuple[PerTarget, Array]:
    """The same with the geometric mean of an episode's ratios, in the form that lets advantages differ by token."""

    @jax.vmap
    def episode_sum(x: Array, episodes: Array) -> Array:
        return jax.ops.segment_sum(x, episodes, len(x))[episodes]

    length = episode_sum(ratio.live.astype(jnp.float32), ratio.episodes)
    mean = episode_sum(ratio.log_ratio, ratio.episodes) / jnp.maximum(length, 1)
    if ratio.episode_log_ratio is not None:
        mean = jnp.where(jnp.isnan(ratio.episode_log_ratio), mean, ratio.episode_log_ratio)
    return clip(ratio._replace(log_ratio=ratio.log_ratio + stop_gradient(mean - ratio.log_ratio)), advantage, low, high)


def cispo(ratio: Ratio, advantage: PerTarget, low: float, high: float) -> tuple[PerTarget, Array]:
    """-stop_gradient(clip(r)) A log p: the weight is clipped, and every token keeps its gradient."""
    r = jnp.exp(ratio.log_ratio)
    return -stop_gradient(jnp.clip(r, 1 - low, 1 + high)) * advantage * ratio.logprobs, (r < 1 - low) | (r > 1 + high)


POLICY_LOSSES = {"clip": clip, "gspo": gspo, "cispo": cispo}


def outside_trust_region(logprobs: PerTarget, sampler_logprobs: PerTarget, advantage: PerTarget, bound: float) -> Array:
    """DPPO's mask: whether a token's probability has moved more than `bound` in the direction of its advantage."""
    moved = jnp.exp(logprobs) - jnp.exp(sampler_logprobs)
    return jnp.sign(advantage) * moved > bound


def k3(log_ratio: PerTarget) -> PerTarget:
    """An estimate of KL(policy, reference) from log(reference / policy)."""
    return jnp.expm1(log_ratio) - log_ratio


def value_loss(values: PerTarget, old: PerTarget, returns: PerTarget, limit: float) -> PerTarget:
    near_old = old + jnp.clip(values - old, -limit, limit)
    return 0.5 * jnp.maximum((values - returns) ** 2, (near_old - returns) ** 2)


def target_losses(
    objective: Objective, new: Predictions, targets: Targets, episodes: Array
) -> tuple[PerTarget, dict[str, Array]]:
    """Each target's loss, and the metrics to log for it."""
    metrics = {"entropy": new.entropy}
    if objective.loss == "sft":
        return -new.logprobs, metrics
    assert targets.advantage is not None and targets.sampler_logprobs is not None

    live = targets.weight > 0

    def difference(a: PerTarget, b: PerTarget) -> PerTarget:
        return jnp.where(live, a - b, 0)  # masked before any exp, since inf times a weight of 0 is NaN

    old = stop_gradient(new.logprobs) if targets.old_logprobs is None else targets.old_logprobs
    ratio = Ratio(new.logprobs, difference(new.logprobs, old), episodes, live, targets.episode_log_ratio)
    loss, metrics["clipped"] = POLICY_LOSSES[objective.loss](
        ratio, targets.advantage, objective.clip_low, objective.clip_high
    )
    gap = difference(old, targets.sampler_logprobs)
    metrics["sampler_gap/mean"] = jnp.abs(gap)
    if objective.correct_sampler:
        metrics["importance"] = jnp.minimum(jnp.exp(gap), MAX_IMPORTANCE)
        loss *= metrics["importance"]
    if objective.trust_region:
        masked = outside_trust_region(new.logprobs, targets.sampler_logprobs, targets.advantage, objective.trust_region)
        metrics["trust_region/masked"] = masked
        loss = jnp.where(masked, 0, loss)
    if targets.reference_logprobs is not None:
        metrics["kl"] = k3(difference(targets.reference_logprobs, new.logprobs))
        loss += objective.kl_coef * metrics["kl"]
    if targets.entropy_weight is not None:
        loss -= objective.entropy_coef * targets.entropy_weight * new.entropy
    if targets.returns is not None and targets.old_values is not None:
        metrics["value/loss"] = value_loss(new.values, targets.old_values, targets.returns, objective.value_clip)
        loss = (0 if objective.only_value_head else loss) + objective.value_coef * metrics["value/loss"]
    return loss, metrics
