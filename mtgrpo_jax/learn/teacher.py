"""Distillation: a teacher's log-probs of the tokens that the policy sampled.

All tokens that end a turn count as one, so that a teacher judges where the policy stops and not with which token.
A base model ends with <|endoftext|>, and its chat model with <|im_end|>. Each gives the other's token almost nothing.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.learn.samples import Sample, target_columns
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files.teacher_source import TeacherSource, about_the_teacher
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import Layout
from mtgrpo_jax.model.spec import ModelSpec

UNKNOWN_LOGPROB = -20.0  # of an id beyond the teacher's vocabulary, to which it would give a probability of 0
_CERTAIN = -1e-3  # a sampled end token with a higher log-prob leaves next to nothing for the others


class Teacher(Protocol):
    """A model that scores the policy's ids: `LocalTeacher` below, or `ServedTeacher` in `sampling/vllm/teacher.py`."""

    @property
    def vocab(self) -> int:
        """It may be given only ids below this."""

    @property
    def end_ids(self) -> list[int]:
        """The ids at which it stops."""

    def score(
        self, samples: Sequence[Sample], contexts: Sequence[np.ndarray], end_ids: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the log-probs of the sampled ids, and as [contexts, end_ids] those of each end after each context."""


@dataclass(frozen=True)
class LocalTeacher:
    """A model on the trainer's mesh. `forward` returns the log-prob of each sampled id."""

    forward: Callable[[Sequence[Sample]], np.ndarray]
    vocab: int
    end_ids: list[int]

    def score(
        self, samples: Sequence[Sample], contexts: Sequence[np.ndarray], end_ids: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        endings = [
            Sample(0, np.append(context, np.int32(end_id)), sampled=np.arange(len(context) + 1) == len(context))
            for context in contexts
            for end_id in end_ids
        ]
        logprobs = self.forward([*samples, *endings])  # in one pass, where an ending shares its context with a sample
        split = len(logprobs) - len(endings)
        return logprobs[:split], logprobs[split:].reshape(len(contexts), len(end_ids))


class _Stop(NamedTuple):
    """A place where the policy sampled an end token."""

    sample: int
    position: int  # in the sample's ids
    target: int  # among the sampled ids of all samples


class Distillation:
    """Sets the teacher's log-probs against the policy's. It asks `policy` only about its chances of stopping."""

    def __init__(self, teacher: Teacher, policy: Teacher, chat: Chat) -> None:
        self._teacher = teacher
        self._policy = policy
        self._template_end = chat.end_of_turn
        # gpt-oss ends a call and an answer with different tokens, neither of them its template's. Those stay apart.
        self._policy_ends = policy.end_ids if chat.end_of_turn in policy.end_ids else []
        self._ends_as_template: bool | None = None  # whether the teacher does; None until it has scored a stop

    def logprobs(self, samples: Sequence[Sample]) -> np.ndarray:
        """Returns the teacher's log-prob of each sampled id. The samples must have the policy's, as `old_logprobs`.

        At an end token, the result minus the policy's log-prob compares the two models' chances of stopping at all.
        """
        old = target_columns(samples)["old_logprobs"]
        stops = _find_stops(samples, self._policy_ends)
        all_ends = sorted({*self._policy_ends, *self._teacher.end_ids}) if self._policy_ends else []
        logprobs, endings = self._ask_teacher(samples, stops, all_ends)
        if stops:
            targets = [stop.target for stop in stops]
            share_of_this_end = old[targets] - self._policys_stop_logprobs(samples, stops, old[targets])
            logprobs[targets] = np.logaddexp.reduce(endings, axis=1) + share_of_this_end
        # An end token of the teacher's alone does not end the policy's turn, so it must not be paid as a stop.
        sampled_ids = np.concatenate([sample.token_ids[sample.sampled] for sample in samples])
        logprobs[np.isin(sampled_ids, np.setdiff1d(all_ends, self._policy_ends))] = UNKNOWN_LOGPROB
        if not np.isfinite(logprobs).all():
            raise RunStopped("The teacher gives log-probs that are not finite. Check its weights.")
        return logprobs

    def _ask_teacher(
        self, samples: Sequence[Sample], stops: list[_Stop], end_ids: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """If the teacher ends turns with the template's token, it also reads that token at the end of earlier turns."""
        shown = _with_end_token(samples, stops, self._template_end) if self._ends_as_template else samples
        logprobs, endings = _score_known_ids(self._teacher, shown, _contexts(shown, stops), end_ids)
        if stops and self._ends_as_template is None:
            self._ends_as_template = end_ids[np.exp(endings).sum(axis=0).argmax()] == self._template_end
            if self._ends_as_template:
                return self._ask_teacher(samples, stops, end_ids)
        return logprobs, endings

    def _policys_stop_logprobs(self, samples: Sequence[Sample], stops: list[_Stop], sampled: np.ndarray) -> np.ndarray:
        """Returns the log of the policy's chance of any end token at each stop. `sampled` is that of the one drawn."""
        totals, unsure = sampled.copy(), sampled < _CERTAIN
        if len(self._policy_ends) > 1 and unsure.any():
            contexts = _contexts(samples, list(itertools.compress(stops, unsure)))
            _, endings = self._policy.score([], contexts, self._policy_ends)
            totals[unsure] = np.logaddexp.reduce(endings, axis=1)
        return totals


def _score_known_ids(
    teacher: Teacher, samples: Sequence[Sample], contexts: Sequence[np.ndarray], end_ids: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """`teacher.score`, for a policy whose vocabulary may be padded further than the teacher's.

    A padding id stands for no text, so the teacher reads the sequence without it, and it gets `UNKNOWN_LOGPROB`.
    """
    shortened, is_scored = [], []
    for sample in samples:
        known = sample.token_ids < teacher.vocab
        shortened.append(Sample(sample.episode, sample.token_ids[known], sample.sampled[known]))
        is_scored.append(known[sample.sampled])
    scores, endings = teacher.score(shortened, [ids[ids < teacher.vocab] for ids in contexts], end_ids)
    logprobs = np.full(sum(map(len, is_scored)), UNKNOWN_LOGPROB, np.float32)
    logprobs[np.concatenate(is_scored)] = scores
    return logprobs, endings


def _find_stops(samples: Sequence[Sample], end_ids: list[int]) -> list[_Stop]:
    stops, first_target = [], 0
    for number, sample in enumerate(samples):
        positions = sample.sampled_positions
        for index in np.flatnonzero(np.isin(sample.token_ids[positions], end_ids)).tolist():
            stops.append(_Stop(sample=number, position=int(positions[index]), target=first_target + index))
        first_target += len(positions)
    return stops


def _contexts(samples: Sequence[Sample], stops: Sequence[_Stop]) -> list[np.ndarray]:
    """Returns the ids before each stop."""
    return [samples[stop.sample].token_ids[: stop.position] for stop in stops]


def _with_end_token(samples: Sequence[Sample], stops: Sequence[_Stop], end_id: int) -> list[Sample]:
    """Returns copies in which every stop has that token."""
    copies = [replace(sample, token_ids=sample.token_ids.copy()) for sample in samples]
    for stop in stops:
        copies[stop.sample].token_ids[stop.position] = end_id
    return copies


def teacher_spec(config: Config, teacher: TeacherSource, layout: Layout) -> ModelSpec:
    """Returns how a `LocalTeacher`'s model lies on the policy's mesh."""
    architecture, tensor = teacher.base.architecture, layout.mesh.shape["tensor"]
    with about_the_teacher():
        if architecture.kv_heads % tensor:
            raise UserError(
                f"The teacher shares the policy's mesh, but mesh.tensor={tensor} does not divide its "
                f"{architecture.kv_heads} key-value heads. Choose a mesh.tensor that does, or use teacher.url."
            )
        spec = make_spec(teacher.settings(config), architecture, layout)
        weight_shapes(spec)  # refuses matrices that cannot be quantised
    return spec
