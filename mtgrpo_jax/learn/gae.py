"""Generalised advantage estimation. Time runs over sampled tokens only, and skips tool results."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.config import AlgoConfig
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.learn.advantages import outcome_reward, with_errors_last
from mtgrpo_jax.model.array_types import Array, Float

Series = Float[Array, " tokens"]


@jax.jit
def gae(rewards: Series, values: Series, gamma: Series, trace: Series) -> Series:
    """A(t) = delta(t) + gamma(t) lambda(t) A(t + 1), where delta(t) = r(t) + gamma(t) V(t + 1) - V(t).

    Episodes lie end to end: gamma is 0 on an episode's last token.
    """
    delta = rewards + gamma * jnp.append(values[1:], 0) - values

    def prepend(later: tuple[Series, Series], earlier: tuple[Series, Series]) -> tuple[Series, Series]:
        return earlier[0] * later[0], earlier[1] + earlier[0] * later[1]

    return jax.lax.associative_scan(prepend, (gamma * trace, delta), reverse=True)[1]


def advantages_and_returns(
    episodes: Sequence[Episode], values: np.ndarray, algo: AlgoConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Returns both for each sampled token. They and `values` are in the order of the turns, across sequences.

    A turn's reward lands on its last token, and the outcome on the episode's.
    """
    size = 1 << max(12, len(values).bit_length())  # few shapes, so few compilations
    per_token = algo.discount_per == "token"
    rewards, padded = np.zeros(size, np.float32), np.zeros(size, np.float32)
    gamma = np.full(size, algo.gamma if per_token else 1, np.float32)
    trace = np.full(size, algo.gae_lambda if per_token else 1, np.float32)
    padded[: len(values)] = values
    last = -1
    for episode in episodes:
        for turn in episode.turns:
            last += turn.end - turn.start
            rewards[last], gamma[last], trace[last] = turn.reward, algo.gamma, algo.gae_lambda
        rewards[last] += outcome_reward(episode)
        gamma[last] = 0
    advantages = np.asarray(gae(rewards, padded, gamma, trace))[: len(values)]
    return _errors_last(episodes, advantages), advantages + values


def _errors_last(episodes: Sequence[Episode], advantages: np.ndarray) -> np.ndarray:
    """Applies `with_errors_last` to each group. A group's episodes must lie side by side."""
    if not any(episode.error for episode in episodes):
        return advantages
    ends = np.cumsum([sum(turn.end - turn.start for turn in episode.turns) for episode in episodes])
    by_episode = iter(np.split(advantages, ends[:-1]))
    ranked: list[np.ndarray] = []
    for _, members in itertools.groupby(episodes, lambda episode: episode.group):
        group = list(members)
        ranked += with_errors_last(group, list(itertools.islice(by_episode, len(group))))
    return np.concatenate(ranked)


def whitened(advantages: np.ndarray) -> np.ndarray:
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    return float(1 - np.var(returns - values) / np.var(returns)) if np.var(returns) > 0 else 0.0
