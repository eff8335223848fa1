"""The event loops of async agents. None is the endpoint's, so an agent that blocks still gets its replies.

Agents share one loop, because the SDKs keep async clients in globals, and such a client works on one loop only.
"""

import concurrent.futures
import contextlib
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from mtgrpo_jax.system.concurrency import BackgroundLoop, running_in

T = TypeVar("T")

BLOCKED_AFTER = 2.0  # seconds
_TICK = 0.1


class Blocked(Exception):
    """An agent has blocked the shared loop. The message says where."""


class _ThreadPerCall(concurrent.futures.ThreadPoolExecutor):
    """The SDKs run plain tools in the loop's executor. asyncio's own has few threads, and joins hung ones at exit."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True, name="mtgrpo-user-code").start()
        return future


class AgentLoop(BackgroundLoop):
    def __init__(self) -> None:
        super().__init__()
        self._loop.set_default_executor(_ThreadPerCall())

    def _watch(self) -> None:
        """The episode's deadline runs on another loop, so blocking this one harms nobody else."""


class SharedLoop(AgentLoop):
    """Once it is blocked, all that runs on it fails with `Blocked`."""

    _current: "SharedLoop | None" = None
    _making = threading.Lock()

    @classmethod
    def get(cls) -> "SharedLoop":
        """It lasts as long as the process, as the SDKs' clients do, unless it is blocked."""
        with cls._making:
            cls._current = cls._current or cls()
            return cls._current

    def _watch(self) -> None:
        """Hundreds of agents can keep a loop busy for long, so only ticks in which it stays in one frame count."""
        answered, stuck, last = threading.Event(), 0.0, None
        answered.set()
        while not self._closed.wait(_TICK):
            if answered.is_set():
                answered.clear()
                stuck, last = 0.0, None
                self._loop.call_soon_threadsafe(answered.set)
                continue
            frame = sys._current_frames()[self._thread.ident or 0]
            is_importing = any("importlib" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
            stuck, last = stuck + _TICK * (frame is last and not is_importing), frame
            if stuck >= BLOCKED_AFTER and self._futures:
                self._give_up(running_in(self._thread)[1])

    def _give_up(self, place: str) -> None:
        with self._making:
            if SharedLoop._current is self:
                SharedLoop._current = None
        for future in self._futures.copy():
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_exception(Blocked(place))
