"""Keeps finished episodes open, with their folders and what `open_episode` holds, until their group has its rewards."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mtgrpo_jax.episode import Episode
from mtgrpo_jax.system.concurrency import cancel_all

logger = logging.getLogger(__name__)

STUCK_AFTER = 20.0  # seconds


@dataclass
class _Life:
    task: asyncio.Task[None]
    is_waiting: asyncio.Event = field(default_factory=asyncio.Event)  # or is over
    may_close: asyncio.Event = field(default_factory=asyncio.Event)  # its open_episode
    is_released: asyncio.Event = field(default_factory=asyncio.Event)


class HeldEpisodes:
    """Each episode lives in a task of its own, since a context manager may have to be left by the task that entered it.

    `open_episode` may have room for fewer episodes than a group, and would then wait for ever for the held ones. Once
    that shows, they leave it early, and keep only their folders.
    """

    def __init__(self) -> None:
        self._lives: dict[int, _Life] = {}  # by the id of the episode
        self._busy = self._finished = 0
        self._is_short_of_room = False

    async def run(self, episode: Episode, life: Coroutine[Any, Any, None]) -> None:
        """Returns when `life` has ended, or has called `hold`."""
        own = self._lives[id(episode)] = _Life(asyncio.create_task(life))
        own.task.add_done_callback(lambda _: own.is_waiting.set())
        try:
            await own.is_waiting.wait()
        except asyncio.CancelledError:
            await cancel_all([self._lives.pop(id(episode)).task])
            raise
        if own.task.done():
            self._lives.pop(id(episode)).task.result()

    async def hold(self, episode: Episode, opened: contextlib.AsyncExitStack) -> None:
        """Waits for `release`, and closes `opened` at the latest then."""
        own = self._lives[id(episode)]
        if self._is_short_of_room:
            await opened.aclose()
        own.is_waiting.set()
        await own.may_close.wait()
        await opened.aclose()
        await own.is_released.wait()

    async def release(self, episodes: Iterable[Episode]) -> None:
        lives = [self._lives.pop(id(episode)) for episode in episodes if id(episode) in self._lives]
        for life in lives:
            life.may_close.set()
            life.is_released.set()
        await asyncio.gather(*(life.task for life in lives))

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Marks work after which some episode may leave `open_episode`."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._finished += 1

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Marks an episode's wait to enter `open_episode`."""
        watching = asyncio.create_task(self._make_room_if_stuck())
        try:
            yield
        finally:
            watching.cancel()

    async def _make_room_if_stuck(self) -> None:
        while not self._is_short_of_room:
            finished = self._finished
            await asyncio.sleep(STUCK_AFTER)
            waiting = [life for life in self._lives.values() if life.is_waiting.is_set()]
            if waiting and not (self._busy or self._finished > finished or self._is_short_of_room):
                self._is_short_of_room = True
                logger.warning(
                    "The environment's open_episode() has no room for a whole group at once. "
                    "From now on it ends before the group rewards."
                )
                for life in waiting:
                    life.may_close.set()
