"""Treats all tokens that end a turn as one, so that a teacher judges where the policy stops and not with which token.

A base model ends with <|endoftext|>, and its chat model with <|im_end|>. Each gives the other's token almost nothing.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtgrpo_jax.learn.samples import Sample


class Stop(NamedTuple):
    """A place where the policy sampled an end token."""

    sample: int
    position: int  # in the sample's ids
    target: int  # among the sampled ids of all samples


def sampled_ids(samples: Sequence[Sample]) -> np.ndarray:
    return np.concatenate([sample.token_ids[sample.sampled] for sample in samples])


def find_stops(samples: Sequence[Sample], end_ids: Collection[int]) -> list[Stop]:
    stops, first_target = [], 0
    for number, sample in enumerate(samples):
        positions = sample.sampled_positions
        for index in np.flatnonzero(np.isin(sample.token_ids[positions], list(end_ids))).tolist():
            stops.append(Stop(number, int(positions[index]), first_target + index))
        first_target += len(positions)
    return stops


def contexts(samples: Sequence[Sample], stops: Sequence[Stop]) -> list[np.ndarray]:
    """The ids before each stop."""
    return [samples[stop.sample].token_ids[: stop.position] for stop in stops]


def with_end_token(samples: Sequence[Sample], stops: Sequence[Stop], end_id: int) -> list[Sample]:
    """Copies in which every stop has that token."""
    copies = [replace(sample, token_ids=sample.token_ids.copy()) for sample in samples]
    for stop in stops:
        copies[stop.sample].token_ids[stop.position] = end_id
    return copies


def score_with_endings(
    score: Callable[[list[Sample]], np.ndarray],
    samples: Sequence[Sample],
    contexts: Sequence[np.ndarray],
    end_ids: Sequence[int],
) -> tuple[np.ndarray, np.ndarray]:
    """The samples' log-probs, and those of each end token after each context, as [contexts, end_ids].

    Both come from one call of `score`. In its prefix trees an ending shares its context with the samples.
    """
    endings = [
        Sample(0, np.append(context, np.int32(end_id)), np.arange(len(context) + 1) == len(context))
        for context in contexts
        for end_id in end_ids
    ]
    logprobs = score([*samples, *endings])
    split = len(logprobs) - len(endings)
    return logprobs[:split], logprobs[split:].reshape(len(contexts), len(end_ids))
