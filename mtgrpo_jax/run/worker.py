"""All that a run does on its devices. Each host has a worker, and host 0 sends the others each call as a command."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mtgrpo_jax.config import Config
from mtgrpo_jax.distributed.hosts import HostGroup
from mtgrpo_jax.episode import Metrics
from mtgrpo_jax.learn.losses import Predictions
from mtgrpo_jax.learn.passes import Passes, Yielding, finish
from mtgrpo_jax.learn.samples import Sample
from mtgrpo_jax.learn.step import TrainState
from mtgrpo_jax.learn.teacher import teacher_spec
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.decoder import snapshot
from mtgrpo_jax.model.files.export import model_tensors
from mtgrpo_jax.model.files.load import load_adapter, load_weights
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.model.files.teacher_source import TeacherSource, about_the_teacher
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import Layout, make_layout
from mtgrpo_jax.model.spec import ModelSpec, Variants, Weights
from mtgrpo_jax.run.checkpoints import CheckpointStore
from mtgrpo_jax.run.exports import write_model
from mtgrpo_jax.run.init_from import find_start, start_weights
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.sampling.embedded.engine import EmbeddedEngine
from mtgrpo_jax.sampling.protocol import Engine

T = TypeVar("T")

# How the arguments of a command come back from arrays and JSON.
_DECODE: dict[str, Callable[[Any], Any]] = {
    "samples": lambda rows: [Sample(**row) for row in rows],
    "progress": Progress.from_record,
    "folder": Path,
}


class TeacherModel(NamedTuple):
    """The model of `teacher.name`, on the policy's mesh."""

    spec: ModelSpec
    weights: Weights
    end_ids: list[int]


class HostWorker:
    """`sidecar` makes the engine, unless that is the embedded one. `devices` are those of the mesh, by default all.

    `variants` are the tuned tilings.
    """

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        workdir: Path,
        hosts: HostGroup,
        *,
        sidecar: Callable[[ModelSpec], Engine] | None,
        trains: bool = True,
        devices: Sequence[Any] | None = None,
        teacher: TeacherSource | None = None,
        variants: Variants = (),
    ) -> None:
        self._source = source
        self._hosts = hosts
        layout = make_layout(config.mesh, source.architecture, devices)
        value_head = config.algo.advantage == "gae"
        spec = make_spec(config.model, source.architecture, layout, value_head=value_head, variants=variants)
        self._checkpoints = CheckpointStore(workdir, config.checkpoint.keep)
        starts_from_other_run = config.model.init_from and not self._checkpoints.exist()
        start = find_start(config, spec.lora_targets) if starts_from_other_run else None
        files = source.weight_files()
        engine = sidecar(spec) if sidecar else None  # it boots while the weights load
        weights = load_weights(spec, files, seed=config.seed)
        if start:
            weights |= start_weights(start, spec)
        self.learner = Learner(config, spec, weights, trains=trains)
        self.teacher = _load_teacher(config, teacher, layout) if teacher else None
        self.engine: Engine = engine or EmbeddedEngine(spec, config.rollout)

    def run_command(self, name: str, data: dict[str, Any]) -> None:
        """Makes the call that host 0 has sent."""
        arguments = {key: _DECODE[key](value) if key in _DECODE else value for key, value in data.items()}
        result = getattr(self, name)(**arguments)
        if isinstance(result, Generator):
            finish(result)

    def restore(self) -> Progress | None:
        with self._hosts.command("restore"):
            return restore_learner(self.learner, self._checkpoints)

    def start_grpo(self) -> None:
        with self._hosts.command("start_grpo"):
            self.learner.start_grpo()

    def sync(self, version: int) -> Metrics:
        with self._hosts.command("sync", version=version):
            return self.engine.load(self.learner.weights, version)

    def predict(self, samples: Sequence[Sample]) -> Yielding[Predictions]:
        return self._stoppable(self.learner.predict(samples), "predict", samples)

    def teach(self, samples: Sequence[Sample]) -> Yielding[Predictions]:
        """As `predict`, but by the teacher."""
        assert self.teacher is not None
        config = self.learner.config
        passes = Passes(self.teacher.spec, config.train.budget)
        work = passes.predict(passes.pack(samples), self.teacher.weights, config.rollout.temperature)
        return self._stoppable(work, "teach", samples)

    def sft_update(self, samples: Sequence[Sample], step: int, rate: float) -> Yielding[Metrics]:
        work = self.learner.sft_update(samples, step, rate)
        return self._stoppable(work, "sft_update", samples, step=step, rate=rate)

    def update(self, samples: Sequence[Sample], step: int, rate: float) -> Yielding[Metrics]:
        return self._stoppable(self.learner.update(samples, step, rate), "update", samples, step=step, rate=rate)

    def _stoppable(self, work: Yielding[T], name: str, samples: Sequence[Sample], **data: Any) -> Yielding[T]:
        """Runs the work on all hosts. After a signal they drop it together, unless it has changed the weights."""
        with self._hosts.command(name, samples=[vars(sample) for sample in samples], **data), contextlib.closing(work):
            while True:
                try:
                    can_stop = next(work)
                except StopIteration as end:
                    return end.value
                if can_stop:
                    self._hosts.check_signals()
                yield can_stop

    def save(self, progress: Progress) -> None:
        with self._hosts.command("save", progress=progress.record()):
            self._checkpoints.save(self.learner.spec, self.learner.state, self.learner.reference, progress)

    def finish_saving(self) -> None:
        with self._hosts.command("finish_saving"):
            self._checkpoints.wait()

    def export(self, folder: Path, stop_ids: list[int]) -> None:
        """Writes the model's part of a Hugging Face folder. The chat template is the caller's."""
        spec, weights = self.learner.spec, self.learner.weights
        with self._hosts.command("export", folder=str(folder), stop_ids=stop_ids):
            whole = model_tensors(spec, weights) if spec.merges_cheaply else None
            write_model(folder, spec, self._source, weights, whole, stop_ids, self.learner.config)


def _load_teacher(config: Config, source: TeacherSource, layout: Layout) -> TeacherModel:
    spec = teacher_spec(config, source, layout)
    with about_the_teacher():
        weights = load_weights(spec, source.base.weight_files(), seed=config.seed)
        if source.adapter:
            weights |= load_adapter(spec, source.adapter)
        end_ids = {*source.base.stop_ids, source.base.tokenizer().eos_token_id} - {None}
    return TeacherModel(spec=spec, weights=weights, end_ids=sorted(end_ids))


def restore_learner(learner: Learner, checkpoints: CheckpointStore) -> Progress | None:
    if not checkpoints.exist():
        return None
    learner.state = TrainState({}, None)  # so that no memory has to hold two states
    progress, learner.state, reference = checkpoints.restore(learner.spec, learner.config)
    if reference:
        learner.keep_reference(snapshot(learner.spec, reference, learner.reference_dtype))
    return progress
