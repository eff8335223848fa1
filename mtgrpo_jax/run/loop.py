"""The training loop: SFT, then GRPO with its evaluations, then the export."""

import contextlib
import dataclasses
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import OptimConfig, SftConfig
from mtgrpo_jax.episode import Episode, Metrics
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.learn.optimiser import learning_rate
from mtgrpo_jax.learn.passes import finish
from mtgrpo_jax.learn.samples import (
    Sample,
    needs_predictions,
    note_advantages,
    sft_samples,
    teacher_gap,
    to_samples,
    with_predictions,
    with_teacher_advantage,
    without_zero_advantages,
)
from mtgrpo_jax.learn.teacher import Distillation, LocalTeacher, Teacher
from mtgrpo_jax.monitor.console import steps_with_bar
from mtgrpo_jax.monitor.episode_files import DiskLimit
from mtgrpo_jax.monitor.metrics import Stopwatch, batch_metrics, held_out_metrics, token_counts
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.monitor.speed import Speedometer, traced
from mtgrpo_jax.rollout.collector import Collector, evaluate
from mtgrpo_jax.rollout.environment import saved_state
from mtgrpo_jax.rollout.user_calls import wrap_user_errors
from mtgrpo_jax.run import results
from mtgrpo_jax.run.checkpoints import SaveFailed, checkpoint_size
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.reserve import DiskReserve
from mtgrpo_jax.run.session import Session
from mtgrpo_jax.sampling.vllm.teacher import ServedTeacher

logger = logging.getLogger(__name__)

_PROFILED_STEP = 3  # after a start; the first ones compile


class _StoppedByCallback(Exception):
    """A callback returned False."""


@dataclasses.dataclass
class Run:
    session: Session
    workdir: Path
    progress: Progress
    records: Records
    callbacks: Sequence[Callable[[dict[str, Any]], Any]]
    profile: bool

    def __post_init__(self) -> None:
        self.config = self.session.config
        self.data = self.session.data
        self.worker = self.session.worker
        self.signals = self.session.hosts.signals
        self._saved = self.progress.number  # the newest checkpoint
        self._synced = -1  # the step whose weights the engine has
        self._reserve = DiskReserve(self.workdir)
        self._saved_at = self._step_ended_at = time.monotonic()
        self._speed = Speedometer(self.worker.learner.spec, self.config.algo.passes)
        self._teacher = make_distillation(self.session, self.session.prompts.chat, self.session.tokenizer)
        self.progress.environment = saved_state(self.session.environment)
        self.records.episodes.limit = DiskLimit(self.config.train.keep_episodes_gib * 2**30, self.data.steps)
        # A line of metrics has the times since the line before it, so each wait is in one.
        self._watch = Stopwatch()

    def train(self) -> dict[str, Any]:
        if finished := results.is_finished(self.data, self.workdir, self.progress):
            logger.info("This work folder has taken all its steps, so its config.json and export stay as they are.")
        try:
            try:
                self.sft()
                self.grpo()
            except _StoppedByCallback:
                logger.info("A callback ended the run after %s.", self.progress)
                self.save()
        except (UserError, OSError) as error:
            if not isinstance(error, SaveFailed):  # safe to save: no error interrupts a weight update
                self.save_before_stopping()
            raise
        finally:
            self._reserve.release()
        self.worker.finish_saving()
        if not (finished and (self.workdir / "export").is_dir()):
            results.export(self.session, self.workdir / "export")
        summary = results.summarise(self.workdir, self.progress, self.records.lines)
        self.signals.check()  # one that came during the last save or the export
        return summary

    def sft(self) -> None:
        progress, total = self.progress, self.data.sft_steps
        if progress.sft_step < total:
            self.records.forget_evaluations()  # their model is no longer the one that GRPO starts from
        for step in steps_with_bar("SFT", progress.sft_step, total):
            with self._watch("checkpoint"):
                self.reserve_checkpoint_space()
            rate = _rate(self.config.sft, step, total)
            with self._watch("data"):
                episodes = self.session.prompts.demonstrations(self.data.conversations, progress.sft_position)
            with self._watch("update"):
                metrics = finish(self.worker.sft_update(sft_samples(episodes), step, rate))
            metrics |= token_counts(episodes) | {"learning_rate": rate}
            metrics |= {"skipped": self.config.sft.batch_size - len(episodes)} | self._watch.lap()
            progress.sft_step = step
            progress.sft_position += self.config.sft.batch_size
            self.end_step("sft", step, metrics | self._speed.read(metrics, episodes))
            self.save_if_due(step, total)

    def grpo(self) -> None:
        progress, total = self.progress, self.data.steps
        if not progress.grpo_step:
            with self._watch("update"):
                self.worker.start_grpo()
            if results.scoring_has_changed(self.session.provenance, self.workdir, 0):
                self.records.forget_evaluations()  # the model is still the same, so it is scored again
        if progress.environment is not None and progress.grpo_step < total and self.is_evaluation_due(total):
            # A checkpoint has the environment's state from before its step's evaluation, which may have changed it.
            self.records.forget_evaluations(since=progress.grpo_step)
        self.evaluate_if_due(total)
        if progress.grpo_step >= total:
            return
        with self._watch("rollout"):
            collector = self.session.collector(progress.cursor)
        profiled = self.profile and min(progress.grpo_step + _PROFILED_STEP, total)
        try:
            for step in steps_with_bar("GRPO", progress.grpo_step, total):
                with self._watch("checkpoint"):
                    self.reserve_checkpoint_space()
                with traced(self.workdir / "tensorboard", step) if step == profiled else contextlib.nullcontext():
                    self.grpo_step(collector, step, total)
                self.save_if_due(step, total)
                self.evaluate_if_due(total)
        finally:
            self.session.loop.finish(collector.abandon())

    def grpo_step(self, collector: Collector, step: int, total: int) -> None:
        config, session, worker = self.config, self.session, self.worker
        watch, rate = self._watch, _rate(config.optim, step, total)
        with watch("sync"):
            metrics = self.sync()  # engine.load(learner.weights, version=step - 1)
        with watch("rollout"):
            batch = session.wait_for(collector.batch(version=step - 1, steps_left=total - step + 1))
        episodes = [episode for group in batch.groups for episode in group]
        with watch("records"):
            self.records.episodes.check()

        with watch("update"):
            samples = to_samples(batch.groups, config)
            if samples and needs_predictions(config):
                predictions = session.serve_during(worker.predict(samples))
                samples = with_predictions(samples, predictions, episodes, config.algo)
        if samples and self._teacher:
            with watch("teacher"):
                teacher_logprobs = self._teacher.logprobs(samples)
                metrics["teacher/kl"] = -float(teacher_gap(samples, teacher_logprobs).mean(dtype=np.float64))
                samples = with_teacher_advantage(samples, teacher_logprobs, config.teacher.coef)
        with watch("update"):
            metrics |= session.serve_during(worker.update(without_zero_advantages(samples, config.algo), step, rate))

        with watch("records"):
            note_advantages(episodes, samples)
            metrics |= batch_metrics(batch, step - 1, config.algo) | self.session.pool.metrics()
            metrics |= worker.engine.metrics() | {"learning_rate": rate}
        metrics |= watch.lap()
        self.progress.grpo_step = step
        self.progress.cursor = batch.cursor
        self.end_step("grpo", step, metrics | self._speed.read(metrics, episodes), episodes)

    def is_evaluation_due(self, total: int) -> bool:
        step, every = self.progress.grpo_step, self.config.eval.every
        return bool(self.data.eval_tasks and (step == 0 or step >= total or (every and step % every == 0)))

    def evaluate_if_due(self, total: int) -> None:
        step, earlier = self.progress.grpo_step, self.records.lines["eval"]
        if not self.is_evaluation_due(total) or any(line["step"] == step for line in earlier):
            return
        watch = self._watch
        with watch("sync"):
            metrics = self.sync()
        with watch("rollout"):
            episodes = self.session.wait_for(evaluate(self.config, self.session.runner, self.data.eval_tasks, step))
        with watch("records"):
            metrics |= held_out_metrics(episodes) | self.session.pool.metrics() | self.worker.engine.metrics()
            results.note_scoring(self.session.provenance, self.workdir, step, earlier)
        if self.config.eval.export_best:
            with watch("export"):
                results.keep_if_best(self.session, self.workdir, {"step": step} | metrics, earlier)
        metrics |= watch.lap()
        with watch("records"):
            self.records.write("eval", step, metrics | self._speed.read(metrics), episodes)
        self.run_callbacks("eval")

    def end_step(self, phase: str, step: int, metrics: Metrics, episodes: Sequence[Episode] = ()) -> None:
        """Writes a step's records, calls the callbacks, and notes the environment's state.

        `progress` must count the step already, so that it is saved even if the disk is too full for the records.
        The state is noted now, since a run that is stopped saves in the middle of the next step.
        """
        try:
            with self._watch("records"):
                self.records.write(phase, step, metrics, episodes)
            self.run_callbacks(phase)
        finally:
            with self._watch("checkpoint"):
                self.progress.environment = saved_state(self.session.environment)

    def run_callbacks(self, phase: str) -> None:
        """Each callback gets its own copy of the phase's newest line of metrics.jsonl."""
        answers = []
        for callback in self.callbacks:
            with self._watch("callbacks"), wrap_user_errors(callback, f"A callback failed after {self.progress}"):
                answer = callback(dict(self.records.lines[phase][-1]))
                answers.append(self.session.loop.submit(answer).result() if inspect.iscoroutine(answer) else answer)
        if any(answer is False or answer is np.False_ for answer in answers):
            raise _StoppedByCallback

    def sync(self) -> dict[str, float]:
        """Gives the engine the newest weights, unless an evaluation has just done so."""
        if self._synced == self.progress.grpo_step:
            return {}
        self._synced = self.progress.grpo_step
        return self.worker.sync(self._synced)

    def reserve_checkpoint_space(self) -> None:
        """Before a step: holds the disk space in which it can be saved, or else stops the run."""
        size = checkpoint_size(self.worker.learner.state, self.worker.learner.reference)
        if self._reserve.size >= size:
            return
        if not self._reserve.has_free(2 * size):  # a save may be under way, and removes the oldest checkpoint when done
            self.worker.finish_saving()
        if not self._reserve.hold(size):
            raise RunStopped(
                f"No space left for the next checkpoint, of {size / 2**20:,.0f} MiB, on the disk of {self.workdir}. "
                "Free some, or lower checkpoint.keep."
            )

    def save_if_due(self, step: int, total: int) -> None:
        """Saves by `checkpoint.every` and `checkpoint.minutes`. Only host 0's clock counts: it tells the others."""
        checkpoint, now = self.config.checkpoint, time.monotonic()
        next_step_ends = now + (now - self._step_ended_at)
        is_late = checkpoint.minutes and next_step_ends - self._saved_at >= 60 * checkpoint.minutes
        self._step_ended_at = now
        if step == total or (checkpoint.every and step % checkpoint.every == 0) or is_late:
            self.save()
        self.signals.check()

    def save(self) -> None:
        with self._watch("records"):
            self.records.episodes.wait()  # a resumed run would not take these steps again
        with self._watch("checkpoint"):
            self._reserve.release()
            if self.progress.number > self._saved:
                self.progress.tools = self.session.pool.state()
                self.worker.save(self.progress)
                self._saved = self.progress.number
                self._saved_at = time.monotonic()

    def save_before_stopping(self) -> None:
        """Saves what was learnt, even if its episodes cannot be stored."""
        try:
            self.records.episodes.wait()
        except OSError as error:
            logger.warning("The last step's episodes could not be stored: %s", error)
        self.save()
        self.worker.finish_saving()
        if self._saved:
            logger.info("Saved after %s. The same command goes on from there.", self.progress)


def make_distillation(session: Session, chat: Chat, tokenizer: Any) -> Distillation | None:
    """Returns None for a run without a teacher."""
    worker, config = session.worker, session.worker.learner.config

    def policy_logprobs(samples: Sequence[Sample]) -> np.ndarray:
        return np.asarray(session.serve_during(worker.predict(samples)).logprobs)

    def teacher_logprobs(samples: Sequence[Sample]) -> np.ndarray:
        return np.asarray(session.serve_during(worker.teach(samples)).logprobs)

    policy = LocalTeacher(policy_logprobs, worker.learner.spec.architecture.vocab, sorted(chat.stop_ids))
    teacher: Teacher
    if worker.teacher:
        teacher = LocalTeacher(teacher_logprobs, worker.teacher.spec.architecture.vocab, worker.teacher.end_ids)
    elif config.teacher.url:
        teacher = ServedTeacher(config, tokenizer, policy.vocab, session.wait_for)
    else:
        return None
    return Distillation(teacher, policy, chat)


def _rate(config: OptimConfig | SftConfig, step: int, total: int) -> float:
    return learning_rate(step, peak=config.learning_rate, warmup=config.warmup_steps, total=total, decay=config.decay)
