"""An episode's time limit, and whether it was the sampler that used the time up."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from mtgrpo_jax.rollout.failures import EpisodeError
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampler, Sampling
from mtgrpo_jax.tools import ToolFault


class TimedSampler:
    """A sampler that knows since when each episode has been waiting for it."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._asked_at: dict[EpisodeKey, dict[int, float]] = {}  # by episode, then by branch

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        asked_at = self._asked_at.get(key._replace(branch=0), {})
        asked_at[key.branch] = time.monotonic()
        generation = await self._sampler.generate(key, ids, sampling)
        asked_at.pop(key.branch, None)  # a call that the deadline cancels stays noted
        return generation

    def release(self, key: EpisodeKey) -> None:
        self._sampler.release(key)

    @contextlib.asynccontextmanager
    async def deadline(self, key: EpisodeKey, seconds: float) -> AsyncIterator[None]:
        """Raises `EpisodeError` after `seconds`, or `ToolFault` if one unanswered call took most of them."""
        asked_at = self._asked_at[key] = {}
        end = time.monotonic() + seconds
        try:
            async with asyncio.timeout(seconds) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            late = f"The episode ran past rollout.episode_timeout={seconds:g} s."
            waited = end - min(asked_at.values(), default=end)
            if waited > seconds / 2:
                raise ToolFault(f"{late} The sampler had not answered for {waited:.3g} s.") from None
            raise EpisodeError(late) from None
        finally:
            self._asked_at.pop(key, None)
