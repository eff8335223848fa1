"""An agent that is a function in this process: `env.agent`.

It never runs on the endpoint's event loop, so an agent that blocks still gets its replies. Async agents share one other
loop, because the SDKs keep async clients in globals, and such a client works on one loop only.
"""

import asyncio
import concurrent.futures
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from mtgrpo_jax.agents.protocol import AgentEndpoint, Crash, Output
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.rollout.user_calls import source_of
from mtgrpo_jax.system.concurrency import BackgroundLoop, Stall, in_thread, is_interruption, stack_of, without_blocking
from mtgrpo_jax.system.user_code import describe
from mtgrpo_jax.tools import ToolFault

logger = logging.getLogger(__name__)

T = TypeVar("T")

BLOCKED_AFTER = 2.0  # seconds


class Blocked(Exception):
    """An agent has blocked the shared loop. The message says where."""


class _InOurThreads(concurrent.futures.ThreadPoolExecutor):
    """Runs the SDKs' plain tools. asyncio's own executor has few threads, and waits for hung ones at exit."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        running = in_thread(functools.partial(fn, *args, **kwargs))
        return asyncio.run_coroutine_threadsafe(running, asyncio.get_running_loop())


class _AgentLoop(BackgroundLoop):
    def __init__(self, patience: float | None) -> None:
        super().__init__(patience)
        self._loop.set_default_executor(_InOurThreads())


class _SharedLoop(_AgentLoop):
    """Once it is blocked, all that runs on it fails with `Blocked`."""

    _current: "_SharedLoop | None" = None
    _making = threading.Lock()

    @classmethod
    def get(cls) -> "_SharedLoop":
        """The current one. It lasts as long as the process, as the SDKs' clients do, unless it is blocked."""
        with cls._making:
            cls._current = cls._current or cls(BLOCKED_AFTER)
            return cls._current

    def _on_stall(self, stall: Stall) -> None:
        # Hundreds of agents can keep a loop busy for long, so only the time in which it stays in one frame counts.
        if stall.in_one_frame >= BLOCKED_AFTER and self._futures:
            with self._making:
                if _SharedLoop._current is self:
                    _SharedLoop._current = None
            self._fail_all(Blocked, stall.place)


class FunctionAgent:
    why_no_call = "Give its client endpoint.base_url and endpoint.api_key."

    def __init__(self, function: Callable[..., Any], limit: int) -> None:
        self._function, self.limit = function, limit
        self._blocks = False

    async def run(self, task: Task, endpoint: AgentEndpoint, output: Output) -> str | None:
        """Plays the episode. If it raises `Blocked`, the episode should start again."""
        # A loop of its own needs no watchdog, since the episode's deadline runs on another.
        loop = _AgentLoop(patience=None) if self._blocks else _SharedLoop.get()
        call = _Call(self._function, task, endpoint)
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
            call.is_over = True
            output.place = call.place()
            running.cancel()
            if not isinstance(loop, _SharedLoop):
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
        except BaseException as error:
            if isinstance(error, ToolFault | RunStopped) or is_interruption(error):
                raise
            raise Crash(f"failed: {describe(error, self._file)}") from None
        if not isinstance(answer, str | None):
            raise UserError(
                f"The agent at {self._file}:{self._line} returned a value of the type {type(answer).__name__} on task "
                f"{self._task.id}. Return the answer as text, or None for the model's last reply."
            )
        return answer

    def place(self) -> str:
        """The line of the function's file at which it waits, if it still runs."""
        frames, awaited = stack_of(self._thread), self._returned
        while frame := getattr(awaited, "cr_frame", None):
            frames, awaited = [frame, *frames], awaited.cr_await
        return next((f"{self._file}:{each.f_lineno}" for each in frames if each.f_code.co_filename == self._file), "")

    def _start(self) -> Any:
        """Runs a plain function, or makes the coroutine of an async one."""
        self._thread = threading.get_ident()
        try:
            self._returned = self._function(self._task, self._endpoint)
        finally:
            self._thread = 0
        return self._returned
