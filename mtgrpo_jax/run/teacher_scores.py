"""Gets a step's log-probs from either kind of teacher, and keeps the metrics of that."""

import time
from collections.abc import Sequence

import numpy as np

from mtgrpo_jax.episode import Metrics
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.learn.samples import Sample, target_columns
from mtgrpo_jax.learn.teacher import within_vocabulary
from mtgrpo_jax.run.session import Session
from mtgrpo_jax.sampling.vllm.teacher import ServedTeacher


class TeacherScores:
    """The `teach` of `to_samples`."""

    def __init__(self, session: Session) -> None:
        config = session.inputs.config
        self._session, self._served = session, ServedTeacher(config) if config.teacher.url else None
        self._metrics: Metrics = {}

    def __call__(self, samples: Sequence[Sample]) -> np.ndarray:
        start = time.perf_counter()
        logprobs = self._from_server(self._served, samples) if self._served else self._from_worker(samples)
        if not np.isfinite(logprobs).all():
            raise RunStopped("The teacher gives log-probs that are not finite. Check its weights.")
        kl = np.mean(target_columns(samples)["old_logprobs"] - logprobs, dtype=np.float64)
        self._metrics = {"teacher/kl": float(kl), "time/teacher": time.perf_counter() - start}
        return logprobs

    def metrics(self) -> Metrics:
        """Those since the last reading. A step without a scored episode has none."""
        metrics, self._metrics = self._metrics, {}
        return metrics

    def _from_worker(self, samples: Sequence[Sample]) -> np.ndarray:
        session, worker = self._session, self._session.worker
        assert worker.teacher is not None
        vocab = worker.teacher.spec.architecture.vocab
        return within_vocabulary(samples, vocab, lambda some: session.serve_during(worker.teach(some)))

    def _from_server(self, served: ServedTeacher, samples: Sequence[Sample]) -> np.ndarray:
        def score(some: list[Sample]) -> np.ndarray:
            scores = self._session.wait_for(served.logprobs([sample.token_ids for sample in some]))
            return np.concatenate([each[sample.sampled] for sample, each in zip(some, scores, strict=True)])

        most = self._session.worker.learner.spec.architecture.vocab
        return within_vocabulary(samples, self._session.wait_for(served.vocab(most)), score)
