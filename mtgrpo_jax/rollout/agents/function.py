"""An agent that is a function in this process: `env.agent`."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

from mtgrpo_jax.concurrency import is_interruption, without_blocking
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.rollout.agents.event_loops import AgentLoop, Blocked, SharedLoop
from mtgrpo_jax.rollout.agents.protocol import AgentEndpoint, Crash, Output
from mtgrpo_jax.rollout.user_calls import source_of
from mtgrpo_jax.tools import ToolFault
from mtgrpo_jax.user_code import describe

logger = logging.getLogger(__name__)


class FunctionAgent:
    why_no_call = "Give its client endpoint.base_url and endpoint.api_key."

    def __init__(self, function: Callable[..., Any], limit: int) -> None:
        self._function, self.limit = function, limit
        self._blocks = False

    async def run(self, task: Task, endpoint: AgentEndpoint, output: Output) -> str | None:
        """After `Blocked`, the episode should start again."""
        loop, over = AgentLoop() if self._blocks else SharedLoop.get(), threading.Event()
        try:
            return await loop.run(self._answer(task, endpoint, over))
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
            over.set()
            if not isinstance(loop, SharedLoop):
                loop.leave()

    async def _answer(self, task: Task, endpoint: AgentEndpoint, over: threading.Event) -> str | None:
        if over.is_set():  # while it waited on a blocked loop
            return None
        file, line = source_of(self._function)
        try:
            answer = await without_blocking(functools.partial(self._function, task, endpoint))
        except (ToolFault, RunStopped):
            raise
        except BaseException as error:
            if is_interruption(error):
                raise
            raise Crash(f"failed: {describe(error, file)}") from None
        if not isinstance(answer, str | None):
            raise UserError(
                f"The agent at {file}:{line} returned a value of the type {type(answer).__name__} on task {task.id}. "
                "Return the answer as text, or None for the model's last reply."
            )
        return answer
