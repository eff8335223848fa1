"""One server over a whole run: its connections, restarts, retries, budget and log."""

from __future__ import annotations

import asyncio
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
from mtgrpo_jax.tools.faults import CallTimeout, FaultPatterns, Refused, ToolFault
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
        self._slots = asyncio.Semaphore(config.max_concurrency)
        self._connections: set[Connection] = set()
        self._last_notice = -math.inf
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

    async def call(self, tool: Tool, arguments: dict[str, Any], line: Line, state: Any = None) -> ToolResult:
        tries_left = self._config.retries
        while True:
            try:
                return await self._try(tool, arguments, line, state)
            except ToolFault as fault:
                message = self._mask(f"Server {self.name}, tool {tool.remote_name}: {fault}")
                if self._is_mistake(fault):
                    return ToolResult(f"The call gave no result in {self._config.call_timeout:g} s.", ok=False)
                if self._pace.out_of_patience():
                    raise RunStopped(
                        f"Server {self.name} gave nothing but faults for {self._config.fault_patience:g} s "
                        f"(tools.fault_patience). The last: {self._mask(str(fault))}{_last_output(line.connection)}"
                    ) from None
                if not (tries_left and (tool.repeatable or isinstance(fault, Refused))) or self._is_lost(line):
                    self._notice(message)
                    raise ToolFault(message) from None
            tries_left -= 1
            self._count("retries")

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
                call = tool.remote_name + json.dumps(arguments, ensure_ascii=False)
                if not tool.marks_faults and self._patterns.match(text, ok=result.ok, call=call):
                    # Not `Refused`: the call reached its tool, which may have done half its work.
                    raise ToolFault(" ".join(cut(text, LINE_CHARS).split()))
            except ToolFault as fault:
                if not self._is_mistake(fault):
                    self._pace.failed(started, getattr(fault, "retry_after", 0.0))
                raise
        self._pace.answered()
        return replace(result, text=cut(text, self._config.max_result_chars))

    async def _ready(self, line: Line) -> Connection:
        """An open connection, at a moment when a call may go out."""
        while True:
            self._check_budget()
            await self._pace.pause()
            if self._is_lost(line):
                raise ToolFault(f"the episode's session is lost: {line.connection and line.connection.problem}")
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

    def _is_mistake(self, fault: ToolFault) -> bool:
        return isinstance(fault, CallTimeout) and fault.is_own and self.name in self._config.timeout_is_mistake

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

    def _notice(self, message: str) -> None:
        if time.monotonic() - self._last_notice >= _NOTICE_EVERY:
            self._last_notice = time.monotonic()
            logger.warning("%s. Episodes that meet a fault get no score; tools/faults counts them.", message)


def _last_output(connection: Connection | None) -> str:
    lines = connection.last_lines if connection else ()
    return "\nIts last output:" + "".join(f"\n  {line}" for line in lines) if lines else ""
