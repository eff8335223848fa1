"""Decides whether a server is failing for all episodes, or only for the call that the model wrote."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from mtgrpo_jax.tools.faults import Doubtful, NoAnswer, ToolFault

# Episodes whose different calls fail in a row before the server is taken to be down. A few would prove nothing:
# the last episodes of a step may all have written bad calls.
_MANY_EPISODES = 8
_MANY_EPISODES_AT_FIRST = 3  # until the server has given its first good result
_WAIT_FOR_OTHERS = 1.0  # seconds


@dataclass(eq=False)
class Caller:
    """One episode, as the servers see it."""

    has_called: bool = False  # whether it has made a call that is not hidden, so that a failure may be the model's
    has_erred: bool = False  # one of its calls failed on a sound server, so further ones prove no outage


class Health:
    """The evidence about one server since its last good result."""

    def __init__(self) -> None:
        self._last_success = self._last_failed_control = -math.inf
        self._succeeded = asyncio.Event()
        self._first_failures: dict[Caller, str] = {}
        self._control: Callable[[], Awaitable[object]] | None = None
        self._controlling = asyncio.Lock()

    def succeeded(self, control: Callable[[], Awaitable[object]] | None) -> None:
        """Notes a good result. `control` makes the same call again, and is given only if that is harmless."""
        self._last_success = time.monotonic()
        self._first_failures.clear()
        self._control = control or self._control
        self._succeeded.set()
        self._succeeded = asyncio.Event()

    def failed(self, caller: Caller, call: str) -> None:
        if not caller.has_erred:
            self._first_failures.setdefault(caller, call)

    def fails_for_many(self) -> bool:
        """Whether many episodes have failed in a row, even if all made the same call."""
        return len(self._first_failures) >= _MANY_EPISODES

    async def is_down(self, caller: Caller, failure: Doubtful) -> bool:
        """Whether the server is to blame for the failure of a call. In doubt it is not."""
        started = failure.sent_at
        if self._last_success <= started:
            await self._gather_evidence(started)
        if self._last_success > started:
            caller.has_erred = True
            self._first_failures.pop(caller, None)
            return False
        if self._last_failed_control > started:
            return True
        different_calls = len(set(self._first_failures.values()))
        if self._last_success > -math.inf:
            return different_calls >= _MANY_EPISODES
        return different_calls >= _MANY_EPISODES_AT_FIRST or not isinstance(failure, NoAnswer)

    async def _gather_evidence(self, started: float) -> None:
        """Repeats a call that has worked before. Without one, it gives other episodes' calls a moment to end."""
        if not self._control:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._succeeded.wait(), _WAIT_FOR_OTHERS)
            return
        async with self._controlling:  # one control serves all the calls that failed together
            if max(self._last_success, self._last_failed_control) > started:
                return
            try:
                await self._control()
            except ToolFault:
                self._last_failed_control = time.monotonic()
