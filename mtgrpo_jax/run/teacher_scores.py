"""Gets a step's log-probs from either kind of teacher, and keeps the metrics of that."""

import functools
import itertools
import time
from collections.abc import Sequence

import numpy as np

from mtgrpo_jax.episode import Metrics
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.learn import end_tokens
from mtgrpo_jax.learn.end_tokens import Stop
from mtgrpo_jax.learn.samples import Sample, target_columns
from mtgrpo_jax.learn.teacher import UNKNOWN_LOGPROB, within_vocabulary
from mtgrpo_jax.run.session import Session
from mtgrpo_jax.run.teacher import held_teachers_end_ids
from mtgrpo_jax.sampling.vllm.teacher import ServedTeacher

_CERTAIN = -1e-3  # a sampled end token with a higher log-prob leaves next to nothing for the others


class TeacherScores:
    """The `teach` of `to_samples`."""

    def __init__(self, session: Session) -> None:
        config, chat = session.inputs.config, session.inputs.chat
        self._session = session
        self._teacher = _Served(session) if config.teacher.url else _Held(session)
        self._metrics: Metrics = {}
        self._template_end = chat.end_of_turn
        # gpt-oss ends a call and an answer with different tokens, neither of them its template's. Those stay apart.
        self._policy_ends = sorted(chat.stop_ids) if chat.end_of_turn in chat.stop_ids else []
        self._ends_as_template: bool | None = None  # whether the teacher does; None until it has scored a stop

    def __call__(self, samples: Sequence[Sample]) -> np.ndarray:
        """Each sampled token's log-prob. Minus the policy's, that of an end token compares the chances of stopping."""
        start = time.perf_counter()
        old = target_columns(samples)["old_logprobs"]
        stops = end_tokens.find_stops(samples, self._policy_ends)
        logprobs, endings = self._teachers_scores(samples, stops)
        if stops:
            targets = [stop.target for stop in stops]
            share = old[targets] - self._policys_stop_logprobs(samples, stops, old)
            logprobs[targets] = np.logaddexp.reduce(endings, axis=1) + share
        # An end token of the teacher's alone does not end the policy's turn, so it must not be paid as a stop.
        teachers_alone = sorted(set(self._ends) - set(self._policy_ends))
        logprobs[np.isin(end_tokens.sampled_ids(samples), teachers_alone)] = UNKNOWN_LOGPROB
        if not np.isfinite(logprobs).all():
            raise RunStopped("The teacher gives log-probs that are not finite. Check its weights.")
        kl = np.mean(old - logprobs, dtype=np.float64)
        self._metrics = {"teacher/kl": float(kl), "time/teacher": time.perf_counter() - start}
        return logprobs

    def metrics(self) -> Metrics:
        """Those since the last reading. A step without a scored episode has none."""
        metrics, self._metrics = self._metrics, {}
        return metrics

    @functools.cached_property
    def _ends(self) -> list[int]:
        """The end tokens of both models."""
        return sorted({*self._policy_ends, *self._teacher.end_ids()}) if self._policy_ends else []

    def _teachers_scores(self, samples: Sequence[Sample], stops: list[Stop]) -> tuple[np.ndarray, np.ndarray]:
        """A teacher that ends turns as the template does reads earlier turns so too. Another token would mislead it."""
        read = end_tokens.with_end_token(samples, stops, self._template_end) if self._ends_as_template else samples
        logprobs, endings = self._teacher.score(read, end_tokens.contexts(read, stops), self._ends)
        if stops and self._ends_as_template is None:
            self._ends_as_template = self._ends[np.exp(endings).sum(axis=0).argmax()] == self._template_end
            if self._ends_as_template:
                return self._teachers_scores(samples, stops)
        return logprobs, endings

    def _policys_stop_logprobs(self, samples: Sequence[Sample], stops: list[Stop], old: np.ndarray) -> np.ndarray:
        """The log of the policy's chance of any of its end tokens, at each stop."""

        def predict(some: list[Sample]) -> np.ndarray:
            return np.asarray(self._session.serve_during(self._session.worker.predict(some)).logprobs)

        totals = old[[stop.target for stop in stops]]
        unsure = totals < _CERTAIN
        if len(self._policy_ends) > 1 and unsure.any():
            contexts = end_tokens.contexts(samples, list(itertools.compress(stops, unsure)))
            _, endings = end_tokens.score_with_endings(predict, [], contexts, self._policy_ends)
            totals[unsure] = np.logaddexp.reduce(endings, axis=1)
        return totals


class _Held:
    """The teacher of `teacher.name`. Its `score` and that of `_Served` return what `score_with_endings` does."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def end_ids(self) -> list[int]:
        return held_teachers_end_ids(self._session.inputs.config)

    def score(
        self, samples: Sequence[Sample], contexts: list[np.ndarray], end_ids: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        return end_tokens.score_with_endings(self._logprobs, samples, contexts, end_ids)

    def _logprobs(self, samples: list[Sample]) -> np.ndarray:
        session, worker = self._session, self._session.worker
        assert worker.teacher is not None
        vocab = worker.teacher.spec.architecture.vocab
        return within_vocabulary(samples, vocab, lambda some: session.serve_during(worker.teach(some)))


class _Served:
    """The teacher of `teacher.url`."""

    def __init__(self, session: Session) -> None:
        self._session, self._server = session, ServedTeacher(session.inputs.config)

    def end_ids(self) -> list[int]:
        added = self._session.inputs.tokenizer.added_tokens_decoder
        return self._session.wait_for(self._server.end_ids([number for number in added if added[number].special]))

    def score(
        self, samples: Sequence[Sample], contexts: list[np.ndarray], end_ids: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        wait_for = self._session.wait_for
        vocab = wait_for(self._server.vocab(self._session.worker.learner.spec.architecture.vocab))
        logprobs = within_vocabulary(samples, vocab, self._logprobs)
        endings = wait_for(self._server.next_logprobs([ids[ids < vocab] for ids in contexts], end_ids))
        return logprobs, np.array(endings, np.float32)

    def _logprobs(self, samples: list[Sample]) -> np.ndarray:
        scores = self._session.wait_for(self._server.logprobs([sample.token_ids for sample in samples]))
        return np.concatenate([each[sample.sampled] for sample, each in zip(samples, scores, strict=True)])
