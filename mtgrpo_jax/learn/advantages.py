"""Advantages that compare the scored episodes of one group. Each estimator gives one value for each turn."""

from collections.abc import Sequence

import numpy as np

from mtgrpo_jax.config import AlgoConfig
from mtgrpo_jax.episode import Episode

Group = Sequence[Episode]


def normalised(rewards: Sequence[float], *, scale: bool) -> np.ndarray:
    """(x - mean) / (unbiased standard deviation + 1e-4). Equal rewards give exactly 0."""
    x = np.array(rewards, np.float64)
    if np.allclose(x, x[:1], rtol=1e-12, atol=0):  # equal sums may differ by their order of adding
        return np.zeros_like(x)
    return (x - x.mean()) / (x.std(ddof=1) + 1e-4 if scale else 1)


def outcome_reward(episode: Episode) -> float:
    assert episode.reward is not None, "an unscored episode stays out of its group's statistics"
    return episode.reward


def grpo(group: Group, algo: AlgoConfig) -> list[np.ndarray]:
    """N(outcome + the sum of turn rewards), for all turns alike."""
    return _for_all_turns(group, normalised([episode.total_reward for episode in group], scale=algo.scale_rewards))


def outcome(group: Group, algo: AlgoConfig) -> list[np.ndarray]:
    """N(outcome), for all turns alike."""
    return _for_all_turns(group, normalised([outcome_reward(episode) for episode in group], scale=algo.scale_rewards))


def turn(group: Group, algo: AlgoConfig) -> list[np.ndarray]:
    """MT-GRPO: A(k) = sum over l >= k of discount^(l - k) N(reward of turn l), with N(outcome) on the last turn."""
    credit = [np.zeros(len(episode.turns)) for episode in group]
    for number in range(max(map(len, credit), default=0)):
        reached = [i for i, episode in enumerate(group) if number < len(episode.turns) and not episode.error]
        values = normalised([group[i].turns[number].reward for i in reached], scale=algo.scale_rewards)
        for i, value in zip(reached, values, strict=True):
            credit[i][number] = value
    for turns, final in zip(credit, outcome(group, algo), strict=True):
        turns[-1:] += final[-1:]
        for number in reversed(range(len(turns) - 1)):
            turns[number] += algo.turn_discount * turns[number + 1]
    return with_errors_last(group, credit)


def with_errors_last(group: Group, advantages: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Gives an episode that had an error the lowest advantage of its group throughout.

    Its reward is the lowest already. That is not enough where credit goes by turn or by token: an episode that crashes
    early would skip the turns that cost the others.
    """
    lowest = min((values.min() for values in advantages if values.size), default=0.0)
    return [
        np.full_like(values, lowest) if episode.error else values
        for episode, values in zip(group, advantages, strict=True)
    ]


def _for_all_turns(group: Group, values: np.ndarray) -> list[np.ndarray]:
    return [np.full(len(episode.turns), value) for episode, value in zip(group, values, strict=True)]


ESTIMATORS = {"grpo": grpo, "outcome": outcome, "turn": turn}


def token_advantages(group: Group, algo: AlgoConfig) -> list[np.ndarray]:
    """For each episode, the advantage of each sampled token."""
    return [
        np.repeat(turns, [turn.end - turn.start for turn in episode.turns])
        for episode, turns in zip(group, ESTIMATORS[algo.advantage](group, algo), strict=True)
    ]


def has_signal(group: Group, algo: AlgoConfig) -> bool:
    """Whether the rewards tell any of the group's scored episodes apart."""
    estimator = ESTIMATORS.get(algo.advantage, grpo)
    return any(turns.any() for turns in estimator([episode for episode in group if episode.scored], algo))
