"""What every episode goes through, whether our loop plays it or the user's agent."""

import abc
import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import Episode, Task
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.scoring import Scorer
from mtgrpo_jax.rollout.user_calls import blaming, call
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampler
from mtgrpo_jax.tools import ToolFault, ToolPool


class Runner(abc.ABC):
    def __init__(
        self,
        config: RolloutConfig,
        *,
        chat: Chat,
        sampler: Sampler,
        pool: ToolPool,
        environment: Environment,
        scorer: Scorer,
    ) -> None:
        self._config, self._chat, self._sampler = config, chat, sampler
        self._pool, self._environment, self._scorer = pool, environment, scorer

    async def run(self, task: Task, key: EpisodeKey, temperature: float) -> Episode:
        """A scored episode, or an unscored one whose `fault` says why."""
        episode = Episode(copy.deepcopy(task), key.group, key.number)  # hooks keep their notes in the task's `extra`
        with self._unscoring([episode]):
            async with self._opened(episode):
                await self._play(episode, key, temperature)
            await self._scorer.score(episode)
        return episode

    async def score_group(self, group: Sequence[Episode]) -> None:
        """Adds the rewards that see all the episodes of one task, once `run` has returned them."""
        if scored := [episode for episode in group if episode.scored]:
            with self._unscoring(scored):
                await self._scorer.score_group(scored, self._pool.mask)

    @abc.abstractmethod
    async def _play(self, episode: Episode, key: EpisodeKey, temperature: float) -> None:
        """Fills in the sequences, the turns and the reason for the end. `ToolFault` leaves the episode unscored."""

    @contextlib.asynccontextmanager
    async def _opened(self, episode: Episode) -> AsyncIterator[None]:
        """The environment's block is left without the episode's error, so it always cleans up and hides none."""
        hook, held = self._environment.open_episode, contextlib.AsyncExitStack()
        what = f"The environment's open_episode() failed on task {episode.task.id}"
        with blaming(hook, what):
            await held.enter_async_context(hook(episode))
        try:
            yield
        finally:
            with blaming(hook, what):
                await held.aclose()

    @contextlib.asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        seconds = self._config.episode_timeout
        try:
            async with asyncio.timeout(seconds) as deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ToolFault(f"The episode ran past rollout.episode_timeout={seconds:g} s.") from None

    async def _hook(self, name: str, episode: Episode, *arguments: Any) -> Any:
        what = f"The environment's {name}() failed on task {episode.task.id}"
        return await call(getattr(self._environment, name), episode, *arguments, what=what)

    @contextlib.contextmanager
    def _unscoring(self, episodes: Sequence[Episode]) -> Iterator[None]:
        try:
            yield
        except ToolFault as fault:
            for episode in episodes:
                _unscore(episode, self._pool.mask(str(fault)))
        except UserError as error:
            error.args = (self._pool.mask(str(error)),)
            raise


def _unscore(episode: Episode, fault: str) -> None:
    episode.end_reason, episode.fault = "fault", fault or "A tool failed."
    episode.reward, episode.rewards, episode.success = None, {}, False
    for turn in episode.turns:
        turn.reward, turn.rewards = 0.0, {}
