"""A model with its tools, ready to run episodes: for training, evaluating, collecting and chatting alike."""

import dataclasses
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from mtgrpo_jax.agents import Agent, AgentRunner, make_runner
from mtgrpo_jax.config import Config
from mtgrpo_jax.distributed.hosts import HostGroup
from mtgrpo_jax.learn.advantages import has_signal
from mtgrpo_jax.learn.passes import Yielding, finish
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.rollout.collector import Batch, Collector, Cursor
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.run.data import Data
from mtgrpo_jax.run.prompts import Prompts
from mtgrpo_jax.run.provenance import Provenance
from mtgrpo_jax.run.worker import HostWorker
from mtgrpo_jax.system.concurrency import BackgroundLoop
from mtgrpo_jax.tools import ToolPool

T = TypeVar("T")


@dataclasses.dataclass
class Session:
    """Each field is the value of the start-up stage of that name."""

    config: Config
    environment: Environment
    scorer: Scorer
    agent: Agent | None
    pool: ToolPool
    data: Data
    provenance: Provenance
    model: ModelSource
    tokenizer: Any
    prompts: Prompts
    worker: HostWorker
    loop: BackgroundLoop
    hosts: HostGroup

    def __post_init__(self) -> None:
        self.runner = make_runner(
            self.config,
            self.agent,
            chat=self.prompts.chat,
            sampler=self.worker.engine.sampler,
            pool=self.pool,
            environment=self.environment,
            scorer=self.scorer,
        )

    def close(self) -> None:
        """Ends the agents that still run, and their endpoint."""
        if isinstance(self.runner, AgentRunner):
            self.loop.finish(self.runner.close())

    def collector(self, cursor: Cursor) -> Collector:
        return Collector(
            self.config,
            self.runner,
            self.data.tasks,
            cursor,
            fits=self.prompts.fits,
            has_signal=lambda group: has_signal(group, self.config.algo),
            prepare=self.runner.prepare if self.pool.folders else None,
        )

    def batches(self, steps: Iterator[int], total: int) -> Iterator[Batch]:
        """What those steps of training would sample, if the weights never changed."""
        collector = self.collector(Cursor())
        for step in steps:
            yield self.wait_for(collector.batch(version=0, steps_left=total - step + 1))

    def wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs it on the event loop, while this thread serves the sampler."""
        engine = self.worker.engine
        future = self.loop.submit(coroutine)
        future.add_done_callback(lambda _: engine.wake())
        try:
            while not future.done():
                self.hosts.signals.check()
                engine.work(wait=0.2)
            return future.result()
        finally:
            future.cancel()

    def serve_during(self, work: Yielding[T]) -> T:
        """Runs the learner's work. With overlap, the embedded sampler has a turn before each micro-batch."""

        def serve(can_stop: bool) -> None:
            while self.config.rollout.max_staleness and self.worker.engine.work():  # until all wait for tools
                if can_stop:
                    self.hosts.signals.check()

        return finish(work, serve)
