"""Ends an episode at `rollout.episode_timeout`, and tells whether the episode or the sampler was too slow."""

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from mtgrpo_jax.rollout.failures import EpisodeError
from mtgrpo_jax.sampling.episode_clock import EpisodeClock
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampler, Sampling
from mtgrpo_jax.tools import ToolFault


class _Timing(NamedTuple):
    clock: EpisodeClock
    left_when_asked: dict[int, float]  # the seconds on the clock, for each branch that has an unanswered call


class TimedSampler:
    """A sampler that knows since when each episode has been waiting for it."""

    def __init__(self, sampler: Sampler, episode_timeout: float) -> None:
        self._sampler = sampler
        self._seconds = episode_timeout
        self._timings: dict[EpisodeKey, _Timing] = {}

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        if not (timing := self._timings.get(key._replace(branch=0))):
            return await self._sampler.generate(key, ids, sampling)
        timing.left_when_asked[key.branch] = timing.clock.seconds_left
        with timing.clock.asking():
            generation = await self._sampler.generate(key, ids, sampling)
        timing.left_when_asked.pop(key.branch, None)  # a call that the deadline cancels stays noted
        return generation

    def release(self, key: EpisodeKey) -> None:
        self._sampler.release(key)

    @contextlib.asynccontextmanager
    async def deadline(self, key: EpisodeKey) -> AsyncIterator[None]:
        """Raises `EpisodeError` once the time is up, or `ToolFault` if one unanswered call took most of it."""
        timing = self._timings[key] = _Timing(clock=EpisodeClock(self._seconds), left_when_asked={})
        try:
            async with timing.clock.limit():
                yield
        except TimeoutError:
            if not timing.clock.has_run_out:
                raise
            late = f"The episode ran past rollout.episode_timeout={self._seconds:g} s."
            waited = max(timing.left_when_asked.values(), default=0)
            if waited > self._seconds / 2:
                raise ToolFault(f"{late} The sampler had not answered for {waited:.3g} s.") from None
            raise EpisodeError(late) from None
        finally:
            self._timings.pop(key, None)
