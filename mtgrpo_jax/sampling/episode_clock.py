"""The clock of an episode's time limit. It stands still while the episode waits for a place in the sampler.

Otherwise the episodes at the end of a long queue would run out of time, and be scored as the model's failures.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Iterator

_ASKING: contextvars.ContextVar["EpisodeClock | None"] = contextvars.ContextVar("asking_episode", default=None)


class EpisodeClock:
    def __init__(self, seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout = asyncio.timeout(seconds)
        self._is_in_force = False
        self._queued_requests = 0  # an agent may make several at once
        self._left_when_stopped = seconds

    @property
    def seconds_left(self) -> float:
        end = self._timeout.when()
        return self._left_when_stopped if end is None else end - self._loop.time()

    @property
    def has_run_out(self) -> bool:
        return self._timeout.expired()

    @contextlib.asynccontextmanager
    async def limit(self) -> AsyncIterator[None]:
        """Cancels the block and raises `TimeoutError` when the time is up."""
        async with self._timeout:
            self._is_in_force = True
            try:
                yield
            finally:
                self._is_in_force = False

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Goes around a call of the sampler, which can then stop this clock with `queued`."""
        token = _ASKING.set(self)
        try:
            yield
        finally:
            _ASKING.reset(token)

    def count_queued(self, change: int) -> None:
        left = self._left_when_stopped = self.seconds_left
        self._queued_requests += change
        if self._is_in_force and not self.has_run_out:
            self._timeout.reschedule(None if self._queued_requests else self._loop.time() + left)


@contextlib.contextmanager
def queued() -> Iterator[None]:
    """Stops the clock of the episode that has called the sampler, if it has one."""
    clock = _ASKING.get() or EpisodeClock(0)
    clock.count_queued(1)
    try:
        yield
    finally:
        clock.count_queued(-1)
