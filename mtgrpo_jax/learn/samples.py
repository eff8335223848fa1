"""From scored episodes to Samples, the flat data that an update takes. Advantages and denominators are settled here."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mtgrpo_jax.config import AlgoConfig, Config
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.learn import gae
from mtgrpo_jax.learn.advantages import Group, token_advantages
from mtgrpo_jax.learn.losses import Predictions, Targets


@dataclass
class Sample:
    """One sequence to train on. The fields that may be None are those of `Targets`, with a value per sampled id."""

    episode: int  # its place among the step's episodes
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
    sequence: int = 0  # its place in `Episode.sequences`

    @property
    def sampled_positions(self) -> np.ndarray:
        return np.flatnonzero(self.sampled)


def to_samples(
    groups: Sequence[Group],
    config: Config,
    predict: Callable[[list[Sample]], Predictions] | None = None,
    teach: Callable[[list[Sample]], np.ndarray] | None = None,
) -> list[Sample]:
    """A GRPO step's samples: one for each sequence that is trained on.

    GAE asks `predict` for the policy's values, and without it gets no advantages. `teach` gives a teacher's log-prob of
    each sampled token. It needs `predict` too, and its samples already have the policy's as `old_logprobs`.
    """
    algo, everything = config.algo, list(itertools.chain(*groups))
    numbers = {id(episode): number for number, episode in enumerate(everything)}
    samples: list[Sample] = []
    for minibatch, part in enumerate(np.array_split(np.arange(len(groups)), algo.minibatches)):
        episodes, advantages = _trained_episodes([groups[group] for group in part.tolist()], algo)
        if not episodes:
            continue
        own = [sample for episode in episodes for sample in _samples(episode, numbers[id(episode)], minibatch)]
        for sample in own:
            logprobs = everything[sample.episode].sequences[sample.sequence].logprobs
            sample.sampler_logprobs = np.array(logprobs)[sample.sampled]
        _set_weights(own, episodes, config)
        if algo.advantage != "gae":
            set_targets(own, advantage=np.concatenate(advantages)[_by_sequence(episodes)])
        if predict and (teach or algo.advantage == "gae"):
            old = predict(own)
            set_targets(own, old_logprobs=np.asarray(old.logprobs))
            if algo.advantage == "gae":
                _set_gae(own, episodes, np.asarray(old.values), algo)
        samples += own
    if teach and samples:
        columns = target_columns(samples)
        gap = teach(samples) - columns["old_logprobs"]
        set_targets(samples, advantage=columns["advantage"] + config.teacher.coef * gap)
    if algo.kl_coef or algo.entropy_coef or algo.advantage == "gae":
        return samples
    return [sample for part in minibatches(samples) for sample in _without_zero_advantages(part, everything)]


def sft_samples(episodes: Sequence[Episode]) -> list[Sample]:
    samples = [sample for number, episode in enumerate(episodes) for sample in _samples(episode, number)]
    if samples:
        set_targets(samples, weight=loss_weights(episodes))
    return samples


def _trained_episodes(groups: Sequence[Group], algo: AlgoConfig) -> tuple[list[Episode], list[np.ndarray]]:
    """With the advantages of their tokens, in the order of their turns. GAE's come later, so they are empty here."""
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
    """Only a turn's own sequence trains its ids. A sequence in which nothing was sampled gives no sample."""
    ids = [np.array(sequence.token_ids, np.int32) for sequence in episode.sequences]
    sampled = [np.zeros(len(each), bool) for each in ids]
    for turn in episode.turns:
        sampled[turn.sequence][turn.start : turn.end] = True
    return [Sample(number, ids[n], sampled[n], minibatch, sequence=n) for n in range(len(ids)) if sampled[n].any()]


def _by_sequence(episodes: Sequence[Episode]) -> np.ndarray | slice:
    """The index that takes sampled tokens from the order of their turns to the order of their samples.

    Turns of 2, 1 and 2 tokens in the sequences 0, 1 and 0 give [0, 1, 3, 4, 2].
    """
    if not any(episode.branches for episode in episodes):
        return slice(None)
    turns = [(n, t.sequence, t.start, t.end - t.start) for n, episode in enumerate(episodes) for t in episode.turns]
    *keys, lengths = np.transpose(turns)
    return np.lexsort(np.repeat(keys[::-1], lengths, axis=1))


def _set_weights(samples: Sequence[Sample], episodes: Sequence[Episode], config: Config) -> None:
    """An episode's tokens all have one weight, whichever sequence they are in."""
    algo, rollout = config.algo, config.rollout
    longest = min(rollout.max_turns * rollout.max_turn_tokens, rollout.max_episode_tokens)
    set_targets(samples, weight=(weights := loss_weights(episodes, algo.denominator, longest)))
    if algo.entropy_coef:
        set_targets(samples, entropy_weight=loss_weights(episodes) / weights)


def _set_gae(samples: Sequence[Sample], episodes: Sequence[Episode], values: np.ndarray, algo: AlgoConfig) -> None:
    order, by_turn = _by_sequence(episodes), np.empty_like(values)
    by_turn[order] = values
    estimates, returns = gae.advantages_and_returns(episodes, by_turn, algo)
    set_targets(samples, advantage=gae.whitened(estimates)[order], returns=returns[order], old_values=values)


def _without_zero_advantages(samples: Sequence[Sample], everything: Sequence[Episode]) -> list[Sample]:
    """An episode's sequences stay or go together, since GSPO's ratio needs them all."""
    parts = by_episode(samples)
    advantages = [np.concatenate([np.asarray(sample.advantage) for sample in part]) for part in parts]
    useful = worth_training([everything[part[0].episode] for part in parts], advantages)
    return list(itertools.chain(*itertools.compress(parts, useful)))


def worth_training(episodes: Sequence[Episode], advantages: Sequence[np.ndarray | None]) -> list[bool]:
    """The policy loss has no gradient where advantages are 0, so those episodes can go once denominators are set.

    If that is all of them the first group stays, so that the step still reports entropy and the sampler's gap.
    """
    useful = [each is None or bool(each.any()) for each in advantages]
    return useful if any(useful) else [episode.group == episodes[0].group for episode in episodes]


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


def set_targets(samples: Sequence[Sample], **columns: np.ndarray) -> None:
    """Gives each sample its part of each column, which has a value for every sampled id of them all."""
    ends = np.cumsum([np.count_nonzero(sample.sampled) for sample in samples])
    for name, column in columns.items():
        for sample, part in zip(samples, np.split(column, ends[:-1]), strict=True):
            setattr(sample, name, part)


def target_columns(samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """The reverse of `set_targets`."""
    names = (name for name in Targets._fields if getattr(samples[0], name, None) is not None)
    return {name: np.concatenate([getattr(sample, name) for sample in samples]) for name in names}


def note_advantages(episodes: Sequence[Episode], samples: Sequence[Sample]) -> None:
    """Writes the advantages into the step's episodes, for their files. Ids that were not trained on get 0."""
    trained = {(sample.episode, sample.sequence): sample for sample in samples}
    for number, episode in enumerate(episodes):
        for place, sequence in enumerate(episode.sequences):
            per_id = np.zeros(len(sequence.token_ids))
            if sample := trained.get((number, place)):
                per_id[sample.sampled] = sample.advantage
            sequence.advantages = per_id.tolist()
