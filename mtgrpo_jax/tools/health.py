"""Decides whether a server is failing for all episodes, or only for the call that the model wrote."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from mtgrpo_jax.tools.faults import AmbiguousFault, NoAnswer, ToolFault

# Episodes whose different calls fail in a row before the server is taken to be down. A few would prove nothing:
# the last episodes of a step may all have written bad calls.
_MANY_EPISODES = 8
_MANY_EPISODES_AT_FIRST = 3  # until the server has given its first good result
_WAIT_FOR_OTHERS = 1.0  # seconds


@dataclass(eq=False)
class Caller:
    """One episode, as the servers see it."""

    has_called: bool = False  # whether it has made a call that is not hidden, so that a failure may be the model's
    has_hung: bool = False  # one of its calls got no answer, so its other calls may have waited behind that one
    has_erred: bool = False  # one of its calls failed on a healthy server, so its later failures prove no outage


@dataclass
class _HealthProbe:
    """A harmless call that once succeeded. Repeating it shows whether its tool still works."""

    repeat: Callable[[], Awaitable[object]]
    succeeded_at: float
    failed_at: float = -math.inf


class Health:
    """The evidence about one server."""

    def __init__(self) -> None:
        self._last_success = -math.inf
        self._succeeded = asyncio.Event()
        self._first_failures: dict[Caller, str] = {}  # since the last success
        self._controls: dict[str, _HealthProbe] = {}  # by tool
        self._controlling = asyncio.Lock()

    def succeeded(self, tool: str, repeat: Callable[[], Awaitable[object]] | None) -> None:
        """Notes a good result. `repeat` makes the same call again, and is given only if that is harmless."""
        self._last_success = time.monotonic()
        self._first_failures.clear()
        if repeat:
            self._controls[tool] = _HealthProbe(repeat, succeeded_at=self._last_success)
        self._succeeded.set()
        self._succeeded = asyncio.Event()

    def failed(self, caller: Caller, call: str) -> None:
        if not caller.has_erred:
            self._first_failures.setdefault(caller, call)

    def fails_for_many(self) -> bool:
        """Whether many episodes have failed in a row, even if all made the same call."""
        return len(self._first_failures) >= _MANY_EPISODES

    async def is_down(self, tool: str, caller: Caller, failure: AmbiguousFault) -> bool:
        """Whether the server is to blame for the failure of a call to this tool. In doubt it is not."""
        sent_at = failure.sent_at
        if tool in self._controls:  # one tool's service may be down while the server's other tools work
            if await self._control_fails(tool, sent_at):
                return True
        elif self._last_success <= sent_at and self._controls:
            newest = max(self._controls, key=lambda name: self._controls[name].succeeded_at)
            if await self._control_fails(newest, sent_at):
                return True
        elif self._last_success <= sent_at:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._succeeded.wait(), _WAIT_FOR_OTHERS)

        if self._last_success > sent_at:
            caller.has_erred = True
            self._first_failures.pop(caller, None)
            return False
        different_calls = len(set(self._first_failures.values()))
        if self._last_success > -math.inf:
            return different_calls >= _MANY_EPISODES
        if isinstance(failure, NoAnswer):  # a group's episodes may all have written the same call that hangs
            return different_calls >= _MANY_EPISODES_AT_FIRST
        return len(self._first_failures) >= _MANY_EPISODES_AT_FIRST  # a wrong key, say, fails equal calls too

    async def _control_fails(self, tool: str, since: float) -> bool:
        """Whether the tool's control call has failed since then. One repeat serves all calls that fail together."""
        async with self._controlling:
            control = self._controls[tool]
            if max(control.succeeded_at, control.failed_at) <= since:
                try:
                    await control.repeat()
                except ToolFault:
                    control.failed_at = time.monotonic()
            return self._controls[tool].succeeded_at <= since < control.failed_at
