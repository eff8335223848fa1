"""One server over a whole run: its connections, restarts, retries, budget and log."""

from __future__ import annotations

import asyncio
import functools
import itertools
import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.tools.catalog import Tool
from mtgrpo_jax.tools.faults import Doubtful, FaultPatterns, NoAnswer, Refused, SessionLost, ToolFault
from mtgrpo_jax.tools.health import Caller, Health
from mtgrpo_jax.tools.limits import Pace
from mtgrpo_jax.tools.logs import LINE_CHARS, ServerLog
from mtgrpo_jax.tools.results import ToolResult, cut
from mtgrpo_jax.tools.server_file import ServerSpec

if TYPE_CHECKING:
    from mtgrpo_jax.tools.connection import Connection

logger = logging.getLogger(__name__)

_NOTICE_EVERY = 60.0  # seconds


@dataclass
class Line:
    """A connection and its successors: the one that all episodes share, or one episode's own."""

    connection: Connection | None = None
    holds_state: bool = False  # then a successor would silently lose what the episode did
    closed: bool = False
    ended_by_model: bool = False

    def close(self) -> None:
        self.closed = True
        if self.connection:
            self.connection.close()


class Server:
    def __init__(
        self,
        spec: ServerSpec,
        config: ToolsConfig,
        *,
        rate: float,
        budget: float,
        mask: Callable[[str], str],
        count: Callable[[str], None],
        scratch: Path | None,
        spending: Callable[[], None] | None = None,
        patterns: FaultPatterns | None = None,
    ) -> None:
        self.name, self.stateful = spec.name, spec.name in config.stateful
        self.shared = Line()
        self.spent = 0  # calls sent, earlier parts of the run included
        self._spec, self._config, self._budget, self._mask, self._count = spec, config, budget, mask, count
        self._spending = spending  # runs once a call is counted, before it is sent
        self._patterns = patterns or FaultPatterns(config.fault_patterns)
        self._pace = Pace(rate, config.fault_patience)
        self._health = Health()
        self._retrying = asyncio.Lock()
        self._slots = asyncio.Semaphore(config.max_concurrency)
        self._connections: set[Connection] = set()
        self._last_notices: dict[str, float] = {}
        self._log = ServerLog(scratch, spec.name, mask)
        self._legacy = False  # whether it is known to speak only the older protocols

    async def start(self) -> list[Any]:
        """Connects and returns the server's tools."""
        self.shared = Line()
        connection = self._connect()
        if await self._ends_on_probe(connection):
            self._legacy = True
            connection = self._connect()
        try:
            await connection.opened()
        except ToolFault as fault:
            where = f" (run in {self._spec.cwd})" if self._spec.command else ""
            file = self._config.servers and f" of {self._config.servers}"
            message = f"Server {self.name}{file}{where} did not start: {fault}."
            raise UserError(self._mask(message) + _last_output(connection)) from None
        self._legacy = connection.legacy
        for name, problem in connection.mender.unusable.items():
            message = f"Server {self.name}: the tool {name} is left out, as its schema is not valid MCP ({problem})."
            logger.warning("%s", self._mask(message))
        if self.stateful:
            connection.close()
            await asyncio.wait([connection.task])
        else:
            self.shared.connection = connection
        return connection.tools

    def close(self) -> list[asyncio.Task[None]]:
        """Closes every connection. The tasks end when their processes are gone."""
        self.shared.close()
        for connection in self._connections:
            connection.close()
        return [connection.task for connection in self._connections]

    async def call(
        self, tool: Tool, arguments: dict[str, Any], line: Line, caller: Caller, state: Any = None
    ) -> ToolResult:
        """The tool's result, or an error for the model if its call failed on a server that works for others."""
        failure: ToolFault | None = None
        for retries in itertools.count():
            attempt = self._try_alone if isinstance(failure, NoAnswer) and line is self.shared else self._try
            try:
                return await attempt(tool, arguments, line, state)
            except ToolFault as fault:
                failure = fault
            if isinstance(failure, Doubtful):
                self._health.failed(caller, _as_text(tool, arguments))
            if not self._may_retry(tool, failure, retries) or self._is_lost(line) or self._pace.out_of_patience():
                break
            self._count("retries")
        assert failure
        return await self._settle(tool, failure, line, caller)

    def _may_retry(self, tool: Tool, failure: ToolFault, retries: int) -> bool:
        if retries >= self._config.retries or (isinstance(failure, NoAnswer) and retries >= failure.retries):
            return False
        return tool.repeatable or isinstance(failure, Refused)

    async def _settle(self, tool: Tool, failure: ToolFault, line: Line, caller: Caller) -> ToolResult:
        """Blames the model or the server for a call that will not be tried again."""
        cause = self._mask(str(failure))
        message = f"Server {self.name}, tool {tool.remote_name}: {cause}"
        is_mistake = line.ended_by_model
        if isinstance(failure, Doubtful) and caller.has_called and not is_mistake:
            is_mistake = not await self._health.is_down(tool.remote_name, caller, failure)
        if self._pace.out_of_patience() and (not is_mistake or self._health.fails_for_many()):
            raise RunStopped(
                f"Server {self.name} gave nothing but faults for {self._config.fault_patience:g} s "
                f"(tools.fault_patience). The last: {cause}{_last_output(line.connection)}"
            )
        if is_mistake and self._is_lost(line):
            line.ended_by_model = True
            raise SessionLost(message)
        if is_mistake and isinstance(failure, Doubtful):
            self._notice(message, "The model reads that as an error, and its episode is scored")
            return ToolResult(cut(self._mask(failure.as_result), self._config.max_result_chars), ok=False)
        self._notice(message, "Episodes that meet a fault get no score; tools/faults counts them")
        raise ToolFault(message)

    async def _try_alone(self, tool: Tool, arguments: dict[str, Any], line: Line, state: Any) -> ToolResult:
        """Calls that were in flight when the server ended go again one by one, so only the guilty one fails again."""
        async with self._retrying:
            return await self._try(tool, arguments, line, state)

    async def _try(self, tool: Tool, arguments: dict[str, Any], line: Line, state: Any) -> ToolResult:
        async with self._slots:
            connection = await self._ready(line)
            self._check_budget()
            self.spent += 1
            if self._spending:
                self._spending()
            line.holds_state |= self.stateful and not tool.read_only
            started = time.monotonic()
            try:
                result = await connection.call(tool.remote_name, arguments, state)
                text = self._mask(result.text)  # before the cut, which could leave half a secret
                if not tool.marks_faults and self._patterns.match(text, ok=result.ok, call=_as_text(tool, arguments)):
                    # Not `Refused`: the call reached its tool, which may have done half its work.
                    raise Doubtful(" ".join(cut(text, LINE_CHARS).split()), as_result=text)
            except ToolFault as fault:
                if isinstance(fault, Doubtful):
                    fault.sent_at = started
                self._pace.failed(started, getattr(fault, "retry_after", 0.0))
                raise
        self._pace.answered()
        if result.ok:
            is_harmless = tool.read_only and line is self.shared
            again = functools.partial(self._try_alone, tool, arguments, line, state)
            self._health.succeeded(tool.remote_name, again if is_harmless else None)
        return replace(result, text=cut(text, self._config.max_result_chars))

    async def _ready(self, line: Line) -> Connection:
        """An open connection, at a moment when a call may go out."""
        while True:
            self._check_budget()
            await self._pace.pause()
            if self._is_lost(line):
                problem = f"the episode's session is lost: {line.connection and line.connection.problem}"
                if self._spec.command and not (line.closed or self.shared.closed):
                    raise NoAnswer(problem, problem, retries=0)  # the process had no calls but this episode's
                raise ToolFault(problem)
            if line.connection is None or line.connection.problem:
                if line.connection:
                    self._count("restarts")
                line.connection = self._connect()
            connection, started = line.connection, time.monotonic()
            try:
                await connection.opened()
                if connection.problem:
                    raise Refused(connection.problem)
            except Refused as fault:
                self._pace.failed(started, 0.0)
                raise Refused(f"it did not start: {fault}") from None
            await self._pace.turn()
            if not connection.problem:
                return connection

    async def _ends_on_probe(self, connection: Connection) -> bool:
        """Some servers end or hang up on any first message but `initialize`, so they get a second start with that."""
        try:
            await connection.opened()
        except ToolFault:
            await asyncio.wait([connection.task])  # its process may hold a lock or a port
            return not (connection.legacy or connection.greeted or connection.start_timed_out or self.shared.closed)
        return False

    def _is_lost(self, line: Line) -> bool:
        broken = bool(line.connection and line.connection.problem)
        return line.closed or self.shared.closed or (line.holds_state and broken)

    def _check_budget(self) -> None:
        if self.spent + 1 > self._budget:
            raise RunStopped(
                f"Server {self.name} has used its budget of {self._budget:.0f} calls. Raise tools.budgets to go on."
            )

    def _connect(self) -> Connection:
        from mtgrpo_jax.tools.connection import Connection  # the SDK takes seconds to import

        connection = Connection(self._spec, self._config, self._log.write, self._legacy)
        self._connections.add(connection)
        connection.task.add_done_callback(lambda _: self._forget(connection))
        return connection

    def _forget(self, connection: Connection) -> None:
        self._connections.remove(connection)
        if not self._connections:
            self._log.close()

    def _notice(self, message: str, outcome: str) -> None:
        if time.monotonic() - self._last_notices.get(outcome, -math.inf) >= _NOTICE_EVERY:
            self._last_notices[outcome] = time.monotonic()
            logger.warning("%s. %s.", message, outcome)


def _as_text(tool: Tool, arguments: dict[str, Any]) -> str:
    return tool.remote_name + json.dumps(arguments, ensure_ascii=False)


def _last_output(connection: Connection | None) -> str:
    lines = connection.last_lines if connection else ()
    return "\nIts last output:" + "".join(f"\n  {line}" for line in lines) if lines else ""
