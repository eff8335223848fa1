"""An agent that is a function in this process: `env.agent`."""

import asyncio
import concurrent.futures
import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from mtgrpo_jax.agents.protocol import AgentEndpoint, Crash, Output
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.rollout.user_calls import source_of
from mtgrpo_jax.system.concurrency import BackgroundLoop, is_interruption, running_in, without_blocking
from mtgrpo_jax.system.user_code import describe
from mtgrpo_jax.tools import ToolFault

logger = logging.getLogger(__name__)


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


class FunctionAgent:
    why_no_call = "Give its client endpoint.base_url and endpoint.api_key."

    def __init__(self, function: Callable[..., Any], limit: int) -> None:
        self._function, self.limit = function, limit
        self._blocks = False

    async def run(self, task: Task, endpoint: AgentEndpoint, output: Output) -> str | None:
        """After `Blocked`, the episode should start again."""
        loop, call = AgentLoop() if self._blocks else SharedLoop.get(), _Call(self._function, task, endpoint)
        running = loop.submit(call.answer())
        try:
            # Shielded, since a cancellation could unwind the agent on its own thread before its place is read.
            return await asyncio.shield(asyncio.wrap_future(running))
        except Blocked as place:
            if not self._blocks:
                logger.warning(
                    "%s blocks the event loop that the agents share. Their episodes start again, and from now on each "
                    "gets a loop of its own, so an async client that they share may fail. Use asyncio.to_thread there.",
                    place,
                )
            self._blocks = True
            raise
        finally:
            call.is_over, output.place = True, call.place()
            running.cancel()
            if not isinstance(loop, SharedLoop):
                loop.leave()


class _Call:
    """The function's call for one episode."""

    def __init__(self, function: Callable[..., Any], task: Task, endpoint: AgentEndpoint) -> None:
        self._function, self._task, self._endpoint = function, task, endpoint
        self._file, self._line = source_of(function)
        self._thread, self.is_over = 0, False
        self._returned: Any = None

    async def answer(self) -> str | None:
        if self.is_over:  # it has waited on a blocked loop
            return None
        try:
            answer = await without_blocking(self._start)
        except BaseException as raised:
            error = raised
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, ToolFault | RunStopped) or is_interruption(error):
                raise error from None
            raise Crash(f"failed: {describe(error, self._file)}") from None
        if not isinstance(answer, str | None):
            raise UserError(
                f"The agent at {self._file}:{self._line} returned a value of the type {type(answer).__name__} on task "
                f"{self._task.id}. Return the answer as text, or None for the model's last reply."
            )
        return answer

    def place(self) -> str:
        """The line of the function's file at which it waits, if it still runs."""
        innermost = sys._current_frames().get(self._thread) if self._thread else None
        frames, awaited = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else [], self._returned
        while frame := getattr(awaited, "cr_frame", None):
            frames, awaited = [frame, *frames], awaited.cr_await
        return next((f"{self._file}:{each.f_lineno}" for each in frames if each.f_code.co_filename == self._file), "")

    def _start(self) -> Any:
        """All of a plain function, and the making of an async one's coroutine."""
        self._thread = threading.get_ident()
        try:
            self._returned = self._function(self._task, self._endpoint)
        finally:
            self._thread = 0
        return self._returned
