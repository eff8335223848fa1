"""A model with its tools, ready to run episodes: for training, evaluating, collecting and chatting alike."""

import itertools
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from mtgrpo_jax.agents import AgentRunner, HiddenColumns
from mtgrpo_jax.learn.advantages import has_signal
from mtgrpo_jax.learn.passes import Yielding, finish
from mtgrpo_jax.rollout.collector import Batch, Collector, Cursor
from mtgrpo_jax.rollout.environment import overrides
from mtgrpo_jax.rollout.episodes import EpisodeRunner
from mtgrpo_jax.run.inputs import Inputs
from mtgrpo_jax.run.worker import HostWorker
from mtgrpo_jax.system.concurrency import BackgroundLoop
from mtgrpo_jax.system.signals import Signals

T = TypeVar("T")


class Session:
    def __init__(self, inputs: Inputs, worker: HostWorker, loop: BackgroundLoop, signals: Signals) -> None:
        self.inputs, self.worker, self._loop, self._signals = inputs, worker, loop, signals
        parts: dict[str, Any] = {
            "chat": inputs.chat,
            "sampler": worker.engine.sampler,
            "pool": inputs.pool,
            "environment": inputs.environment,
            "scorer": inputs.scorer,
        }
        config, agent = inputs.config.rollout, inputs.agent
        hidden = HiddenColumns(inputs.config.data)
        if agent:
            may_add = any(overrides(inputs.environment, hook) for hook in ("prompt", "open_episode", "start"))
            tasks = itertools.chain(inputs.eval_tasks, *inputs.tasks.parts.values())
            hidden.check(tasks, have_all_columns=bool(inputs.tasks) and not may_add)
        self.runner = AgentRunner(config, agent, hidden, **parts) if agent else EpisodeRunner(config, **parts)

    def close(self) -> None:
        """Ends the agents that still run, and their endpoint."""
        if isinstance(self.runner, AgentRunner):
            self._loop.finish(self.runner.close())

    def collector(self, place: Cursor) -> Collector:
        config, tasks = self.inputs.config, self.inputs.tasks
        return Collector(
            config, self.runner, tasks, place, fits=self.inputs.fits, has_signal=lambda g: has_signal(g, config.algo)
        )

    def batches(self, steps: Iterator[int], total: int) -> Iterator[Batch]:
        """What those steps of training would sample, if the weights never changed."""
        collector = self.collector(Cursor())
        for step in steps:
            yield self.wait_for(collector.batch(version=0, steps_left=total - step + 1))

    def wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs it on the event loop, while this thread serves the sampler."""
        engine = self.worker.engine
        future = self._loop.submit(coroutine)
        future.add_done_callback(lambda _: engine.wake())
        try:
            while not future.done():
                self._signals.check()
                engine.work(wait=0.2)
            return future.result()
        finally:
            future.cancel()

    def serve_during(self, work: Yielding[T]) -> T:
        """Runs the learner's work. With overlap, the embedded sampler has a turn before each micro-batch."""

        def serve(can_stop: bool) -> None:
            while self.inputs.config.rollout.max_staleness and self.worker.engine.work():  # until all wait for tools
                if can_stop:
                    self._signals.check()

        return finish(work, serve)
