"""From scored groups to updates: which episodes each one trains on, and what is known of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mtgrpo_jax.config import AlgoConfig, RolloutConfig
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.learn.advantages import token_advantages


@dataclass
class Update:
    """`columns` are the fields of `Targets`, with one value for each sampled token of `episodes`."""

    episodes: list[Episode]
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    def per_episode(self, column: str) -> list[np.ndarray]:
        return np.split(self.columns[column], np.cumsum(sampled_counts(self.episodes))[:-1])

    def without_zero_advantages(self) -> "Update":
        """The same gradient from fewer tokens, if the policy loss is the only term. Denominators stay."""
        useful = [bool(advantages.any()) for advantages in self.per_episode("advantage")]
        if not any(useful):  # one group stays, so that the step still reports entropy and the sampler's gap
            useful = [episode.group == self.episodes[0].group for episode in self.episodes]
        kept = np.repeat(useful, sampled_counts(self.episodes))
        episodes = [episode for episode, keep in zip(self.episodes, useful, strict=True) if keep]
        return Update(episodes, {name: column[kept] for name, column in self.columns.items()})


def sampled_counts(episodes: Sequence[Episode]) -> np.ndarray:
    return np.array([sum(turn.end - turn.start for turn in episode.turns) for episode in episodes], np.int64)


def loss_weights(episodes: Sequence[Episode], denominator: str = "token", longest: int = 1) -> np.ndarray:
    """1 / denominator for each sampled token. `longest` is the most tokens that an episode can sample."""
    counts = sampled_counts(episodes)
    lengths = {"token": counts.mean(), "episode": counts, "constant": longest}[denominator]
    return np.repeat(np.ones(len(counts)) / (len(counts) * lengths), counts)


def plan_updates(groups: Sequence[Sequence[Episode]], algo: AlgoConfig, rollout: RolloutConfig) -> list[Update]:
    """One update for each minibatch that has anything to train on. GAE's advantages are added later."""
    longest = min(rollout.max_turns * rollout.max_turn_tokens, rollout.max_episode_tokens)
    updates = []
    for numbers in np.array_split(np.arange(len(groups)), algo.minibatches):
        episodes, advantages = [], []
        for number in numbers.tolist():
            scored = [episode for episode in groups[number] if episode.scored and episode.turns]
            trained = [n for n, episode in enumerate(scored) if not (algo.drop_cut_off and episode.cut_off)]
            episodes += [scored[n] for n in trained]
            if algo.advantage != "gae":
                by_episode = token_advantages(scored, algo)
                advantages += [by_episode[n] for n in trained]
        if episodes:
            columns = {
                "weight": loss_weights(episodes, algo.denominator, longest),
                "sampler_logprobs": np.array([e.logprobs[p] for e in episodes for p in e.sampled_positions]),
            }
            if advantages:
                columns["advantage"] = np.concatenate(advantages)
            if algo.entropy_coef:
                columns["entropy_weight"] = loss_weights(episodes) / columns["weight"]
            updates.append(Update(episodes, columns))
    return updates
