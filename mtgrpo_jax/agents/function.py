"""An agent that is a function in this process: `env.agent`."""

import asyncio
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from mtgrpo_jax.agents.event_loops import AgentLoop, Blocked, SharedLoop
from mtgrpo_jax.agents.protocol import AgentEndpoint, Crash, Output
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.rollout.user_calls import source_of
from mtgrpo_jax.system.concurrency import is_interruption, without_blocking
from mtgrpo_jax.system.user_code import describe
from mtgrpo_jax.tools import ToolFault

logger = logging.getLogger(__name__)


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
