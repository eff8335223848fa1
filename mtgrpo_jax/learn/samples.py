"""From scored episodes to Samples, the flat data that an update takes. Advantages and denominators are settled here."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtgrpo_jax.config import AlgoConfig, Config
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.learn import gae
from mtgrpo_jax.learn.advantages import Group, token_advantages
from mtgrpo_jax.learn.losses import Predictions, Targets
from mtgrpo_jax.packed import Packed


@dataclass
class Sample:
    """One sequence to train on. The fields that may be None are those of `Targets`, with a value per sampled id."""

    episode: int  # its index among the step's episodes
    token_ids: np.ndarray
    sampled: np.ndarray  # a mask over `token_ids`
    minibatch: int = 0  # the samples of one minibatch make one update of the weights
    weight: np.ndarray | None = None
    entropy_weight: np.ndarray | None = None
    advantage: np.ndarray | None = None
    sampler_logprobs: np.ndarray | None = None
    old_logprobs: np.ndarray | None = None
    reference_logprobs: np.ndarray | None = None
    returns: np.ndarray | None = None
    old_values: np.ndarray | None = None
    sequence: int = 0  # its index in `Episode.sequences`
    group: int = 0  # its episode's

    @property
    def sampled_positions(self) -> np.ndarray:
        return np.flatnonzero(self.sampled)


def to_samples(groups: Sequence[Group], config: Config) -> list[Sample]:
    """Returns a GRPO step's samples: one for each sequence that is trained on, with its weights and advantages.

    Under GAE they get their advantages only from `with_predictions`.
    """
    algo, rollout = config.algo, config.rollout
    longest = min(rollout.max_turns * rollout.max_turn_tokens, rollout.max_episode_tokens)
    everything = list(itertools.chain(*groups))
    numbers = {id(episode): number for number, episode in enumerate(everything)}
    samples: list[Sample] = []
    for minibatch, part in enumerate(np.array_split(np.arange(len(groups)), algo.minibatches)):
        episodes, advantages = _trained_episodes([groups[group] for group in part.tolist()], algo)
        if not episodes:
            continue
        columns = {"weight": loss_weights(episodes, algo.denominator, longest)}
        if algo.entropy_coef:
            columns["entropy_weight"] = loss_weights(episodes) / columns["weight"]
        if algo.advantage != "gae":
            columns["advantage"] = np.concatenate(advantages)[_by_sequence(episodes)]
        own = [sample for episode in episodes for sample in _samples(episode, numbers[id(episode)], minibatch)]
        columns["sampler_logprobs"] = np.concatenate([_sampler_logprobs(sample, everything) for sample in own])
        samples += _with_targets(own, **columns)
    return samples


def needs_predictions(config: Config) -> bool:
    """Whether a step's advantages need a forward pass of the policy."""
    return config.algo.advantage == "gae" or config.teacher.is_set


def with_predictions(
    samples: Sequence[Sample], predictions: Predictions, episodes: Sequence[Episode], algo: AlgoConfig
) -> list[Sample]:
    """Adds the policy's log-probs, and under GAE the advantages and returns. `episodes` are all the step's."""
    samples = _with_targets(samples, old_logprobs=np.asarray(predictions.logprobs))
    if algo.advantage != "gae":
        return samples
    samples = _with_targets(samples, old_values=np.asarray(predictions.values))
    return [sample for part in minibatches(samples) for sample in _with_gae(part, episodes, algo)]


def teacher_gap(samples: Sequence[Sample], teacher_logprobs: np.ndarray) -> np.ndarray:
    """Returns the teacher's log-prob of each sampled token minus the policy's. Its mean is minus the KL."""
    return teacher_logprobs - target_columns(samples)["old_logprobs"]


def with_teacher_advantage(samples: Sequence[Sample], teacher_logprobs: np.ndarray, coef: float) -> list[Sample]:
    advantage = target_columns(samples)["advantage"] + coef * teacher_gap(samples, teacher_logprobs)
    return _with_targets(samples, advantage=advantage)


def without_zero_advantages(samples: Sequence[Sample], algo: AlgoConfig) -> list[Sample]:
    """Drops the episodes that add nothing to the gradient. The denominators are set by now, so the loss is the same.

    An episode's sequences stay or go together, since GSPO's ratio needs them all. If a whole minibatch would go, its
    first group stays, so that the step still reports entropy and the sampler's gap.
    """
    if algo.kl_coef or algo.entropy_coef or algo.advantage == "gae":  # these terms have a gradient anyway
        return list(samples)
    kept: list[Sample] = []
    for part in minibatches(samples):
        useful = {sample.episode for sample in part if np.any(np.asarray(sample.advantage))}
        first_group = [sample for sample in part if sample.group == part[0].group]
        kept += [sample for sample in part if sample.episode in useful] or first_group
    return kept


def sft_samples(episodes: Sequence[Episode]) -> list[Sample]:
    samples = [sample for number, episode in enumerate(episodes) for sample in _samples(episode, number)]
    return _with_targets(samples, weight=loss_weights(episodes)) if samples else []


def _trained_episodes(groups: Sequence[Group], algo: AlgoConfig) -> tuple[list[Episode], list[np.ndarray]]:
    """Returns the episodes to train on, and their tokens' advantages in the order of the turns. GAE's are empty."""
    episodes, advantages = [], []
    for group in groups:
        scored = [episode for episode in group if episode.scored and episode.turns]
        estimates = [np.zeros(0)] * len(scored) if algo.advantage == "gae" else token_advantages(scored, algo)
        for episode, advantage in zip(scored, estimates, strict=True):
            if not (algo.drop_cut_off and episode.cut_off):
                episodes.append(episode)
                advantages.append(advantage)
    return episodes, advantages


def _samples(episode: Episode, number: int, minibatch: int = 0) -> list[Sample]:
    """Returns a sample for each sequence in which something was sampled. Only a turn's own sequence trains its ids."""
    ids = [np.asarray(episode.per_token(n, "token_ids"), np.int32) for n in range(len(episode.sequences))]
    sampled = [np.zeros(len(each), bool) for each in ids]
    for turn in episode.turns:
        sampled[turn.sequence][turn.start : turn.end] = True
    return [
        Sample(episode=number, token_ids=ids[n], sampled=mask, minibatch=minibatch, sequence=n, group=episode.group)
        for n, mask in enumerate(sampled)
        if mask.any()
    ]


def _sampler_logprobs(sample: Sample, episodes: Sequence[Episode]) -> np.ndarray:
    logprobs = episodes[sample.episode].per_token(sample.sequence, "logprobs")
    return np.concatenate([logprobs[start:end] for start, end in _sampled_runs(sample)], dtype=np.float64)


def _sampled_runs(sample: Sample) -> list[list[int]]:
    """The start and the end of each stretch of sampled ids."""
    return np.flatnonzero(np.diff(sample.sampled, prepend=False, append=False)).reshape(-1, 2).tolist()


def _by_sequence(episodes: Sequence[Episode]) -> np.ndarray | slice:
    """The index that takes sampled tokens from the order of their turns to the order of their samples.

    Turns of 2, 1 and 2 tokens in the sequences 0, 1 and 0 give [0, 1, 3, 4, 2].
    """
    if not any(episode.branches for episode in episodes):
        return slice(None)
    turns = [(n, t.sequence, t.start, t.end - t.start) for n, episode in enumerate(episodes) for t in episode.turns]
    *keys, lengths = np.transpose(turns)
    return np.lexsort(np.repeat(keys[::-1], lengths, axis=1))


def _with_gae(minibatch: Sequence[Sample], everything: Sequence[Episode], algo: AlgoConfig) -> list[Sample]:
    episodes = [everything[part[0].episode] for part in by_episode(minibatch)]
    values, order = target_columns(minibatch)["old_values"], _by_sequence(episodes)
    values_by_turn = np.empty_like(values)
    values_by_turn[order] = values
    estimates, returns = gae.advantages_and_returns(episodes, values_by_turn, algo)
    return _with_targets(minibatch, advantage=gae.whitened(estimates)[order], returns=returns[order])


def sampled_counts(episodes: Sequence[Episode]) -> np.ndarray:
    return np.array([sum(turn.end - turn.start for turn in episode.turns) for episode in episodes], np.int64)


def loss_weights(episodes: Sequence[Episode], denominator: str = "token", longest: int = 1) -> np.ndarray:
    """1 / denominator for each sampled token. `longest` is the most tokens that an episode can sample."""
    counts = sampled_counts(episodes)
    if denominator == "prompt":
        _, groups = np.unique([episode.group for episode in episodes], return_inverse=True)
        group_tokens = np.bincount(groups, counts)
        return np.repeat(1 / (len(group_tokens) * group_tokens[groups]), counts)
    lengths = {"token": counts.mean(), "episode": counts, "constant": longest}[denominator]
    return np.repeat(np.ones(len(counts)) / (len(counts) * lengths), counts)


def minibatches(samples: Sequence[Sample]) -> list[list[Sample]]:
    return [list(part) for _, part in itertools.groupby(samples, lambda sample: sample.minibatch)]


def by_episode(samples: Sequence[Sample]) -> list[list[Sample]]:
    return [list(part) for _, part in itertools.groupby(samples, lambda sample: sample.episode)]


def _with_targets(samples: Sequence[Sample], **columns: np.ndarray) -> list[Sample]:
    """Returns copies that each have their part of each column, which has a value for every sampled id of them all."""
    ends = np.cumsum([np.count_nonzero(sample.sampled) for sample in samples])
    parts: dict[str, Any] = {name: np.split(column, ends[:-1]) for name, column in columns.items()}
    return [replace(sample, **{name: parts[name][n] for name in parts}) for n, sample in enumerate(samples)]


def target_columns(samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """Returns each target that the samples have, as one array with a value for every sampled id of them all."""
    names = (name for name in Targets._fields if getattr(samples[0], name, None) is not None)
    return {name: np.concatenate([getattr(sample, name) for sample in samples]) for name in names}


def note_advantages(episodes: Sequence[Episode], samples: Sequence[Sample]) -> None:
    """Writes the advantages into the step's episodes, for their files. Ids that were not trained on get 0."""
    trained = {(sample.episode, sample.sequence): sample for sample in samples}
    for number, episode in enumerate(episodes):
        first, *others = (_advantages(trained.get((number, n)), length) for n, length in enumerate(episode.lengths))
        episode.advantages = first.tolist()
        for branch, advantages in zip(episode.branches, others, strict=True):
            branch.advantages = advantages


def _advantages(sample: Sample | None, length: int) -> Packed:
    per_id, taken = Packed("d"), 0
    if sample:
        values = np.asarray(sample.advantage, np.float64)
        for start, end in _sampled_runs(sample):
            per_id = per_id.padded(start).extended(values[taken : taken + end - start].tobytes())
            taken += end - start
    return per_id.padded(length)
