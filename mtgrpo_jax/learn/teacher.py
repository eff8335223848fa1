"""A teacher's log-probs of the policy's tokens, from a second model on the trainer's mesh."""

from collections.abc import Callable, Sequence

import numpy as np

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.learn.passes import Passes, Yielding
from mtgrpo_jax.learn.samples import Sample
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files.teacher_source import TeacherSource, about_the_teacher
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import Layout
from mtgrpo_jax.model.spec import ModelSpec, Weights

UNKNOWN_LOGPROB = -20.0  # of an id beyond the teacher's vocabulary, to which it would give a probability of 0


class Teacher:
    def __init__(self, config: Config, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.weights, self._temperature = spec, weights, config.rollout.temperature
        self._passes = Passes(spec, config.train.budget)

    def logprobs(self, samples: Sequence[Sample]) -> Yielding[np.ndarray]:
        """Of each sampled token. All ids must be in the teacher's vocabulary."""
        predictions = yield from self._passes.predict(self._passes.pack(samples), self.weights, self._temperature)
        return np.asarray(predictions.logprobs)


def teacher_spec(config: Config, teacher: TeacherSource, layout: Layout) -> ModelSpec:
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


def within_vocabulary(samples: Sequence[Sample], vocab: int, score: Callable[[list[Sample]], np.ndarray]) -> np.ndarray:
    """The log-probs that `score` gives, which gets only ids below `vocab`.

    The policy's vocabulary may be padded further than the teacher's. Such an id stands for no text, so the teacher
    reads the sequence without it, and the id itself gets `UNKNOWN_LOGPROB`.
    """
    shortened, scored = [], []
    for sample in samples:
        known = sample.token_ids < vocab
        shortened.append(Sample(sample.episode, sample.token_ids[known], sample.sampled[known]))
        scored.append(known[sample.sampled])
    logprobs = np.full(sum(map(len, scored)), UNKNOWN_LOGPROB, np.float32)
    logprobs[np.concatenate(scored)] = score(shortened)
    return logprobs
