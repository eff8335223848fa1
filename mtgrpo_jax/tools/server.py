"""One server over a whole run: its connections, restarts, retries, budget and log."""

from __future__ import annotations

import asyncio
import functools
import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tenacity

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.system.sandbox.folder import EpisodeFolder
from mtgrpo_jax.system.sandbox.folders import EpisodeFolders
from mtgrpo_jax.system.sandbox.programs import EPISODE_FOLDER
from mtgrpo_jax.tools.catalog import Tool
from mtgrpo_jax.tools.faults import AmbiguousFault, FaultPatterns, NoAnswer, Queued, Refused, SessionLost, ToolFault
from mtgrpo_jax.tools.health import Caller, Health
from mtgrpo_jax.tools.ledger import Ledger
from mtgrpo_jax.tools.limits import Throttle
from mtgrpo_jax.tools.logs import LINE_CHARS, ServerLog
from mtgrpo_jax.tools.results import ToolResult, cut
from mtgrpo_jax.tools.server_file import ServerSpec

if TYPE_CHECKING:
    from mtgrpo_jax.tools.connection import Connection

logger = logging.getLogger(__name__)

_NOTICE_EVERY = 60.0  # seconds


@dataclass
class Channel:
    """A way to a server that outlives its restarts. All episodes share one, or each has its own if it is stateful."""

    connection: Connection | None = None
    holds_state: bool = False  # if so, a new connection would silently lose what the episode did
    closed: bool = False
    ended_by_model: bool = False
    folder: EpisodeFolder | None = None  # the episode's, for a server that works there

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
        ledger: Ledger,
        patterns: FaultPatterns,
        mask: Callable[[str], str],
        count: Callable[[str], None],
        scratch: Path | None,
    ) -> None:
        self.name = spec.name
        self.stateful = spec.name in config.stateful
        self.uses_folder = spec.uses_folder
        self.episode_tools = spec.episode_tools
        self.shared = Channel()
        self._spec = spec
        self._config = config
        self._ledger = ledger
        self._patterns = patterns
        self._mask = mask
        self._count = count
        self._throttle = Throttle(rate, config.fault_patience)
        self._health = Health()
        self._retrying = asyncio.Lock()
        self._slots = asyncio.Semaphore(config.max_concurrency)
        self._connections: set[Connection] = set()
        self._last_notices: dict[str, float] = {}
        self._log = ServerLog(scratch, spec.name, mask)
        self._legacy = False  # whether it is known to speak only the older protocols

    async def start(self, folders: EpisodeFolders | None = None) -> list[Any]:
        """Connects and returns the server's tools. A server that works in a folder gets one with a task's files."""
        self.shared = Channel()
        if not (folders and self.uses_folder):
            return await self._list_tools(None)
        if self._spec.command:
            await self._confine(folders)
        folder = await folders.new(folders.example)
        try:
            return await self._list_tools(folder)
        finally:
            await folders.remove(folder)

    def connect_ahead(self, channel: Channel) -> None:
        """Starts the channel's connection now, so that its first call need not wait for that."""
        if not (channel.connection or self._is_lost(channel)):
            channel.connection = self._connect(channel.folder)

    async def _confine(self, folders: EpisodeFolders) -> None:
        from mcp.client.stdio import get_default_environment  # the SDK takes seconds to import

        spec = self._spec
        cwd = None if EPISODE_FOLDER in str(spec.cwd) else spec.cwd
        try:
            command, confinement = await folders.confine(spec.command, get_default_environment() | spec.env, cwd)
        except UserError as error:
            raise UserError(self._mask(f"Server {self.name}: {error}")) from None
        self._spec = replace(spec, command=command, confinement=confinement)

    async def _list_tools(self, folder: EpisodeFolder | None) -> list[Any]:
        connection = self._connect(folder)
        if await self._ends_on_probe(connection):
            self._legacy = True
            connection = self._connect(folder)
        try:
            await connection.opened()
        except ToolFault as fault:
            where = f" (run in {self._spec.cwd})" if self._spec.command else ""
            file = self._config.servers and f" of {self._config.servers}"
            message = f"Server {self.name}{file}{where} did not start: {fault}."
            if folder and self._spec.confinement:
                message += self._spec.confinement.advice
            raise UserError(self._mask(message) + _last_output(connection)) from None
        self._legacy = connection.legacy
        for name, problem in connection.repair.unusable.items():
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
        self, tool: Tool, arguments: dict[str, Any], channel: Channel, caller: Caller, state: Any
    ) -> ToolResult:
        """Returns the tool's result, or an error for the model if its call failed on a server that works for others."""
        failure: ToolFault | None = None

        async def attempt() -> ToolResult:
            nonlocal failure
            send = self._try_alone if isinstance(failure, NoAnswer) and channel is self.shared else self._try
            try:
                return await send(tool, arguments, channel, state)
            except ToolFault as fault:
                failure = fault
                caller.has_hung |= isinstance(fault, NoAnswer)
                if isinstance(fault, AmbiguousFault):
                    self._health.failed(caller, _as_text(tool, arguments))
                raise

        def should_stop(progress: tenacity.RetryCallState) -> bool:
            retries = self._config.retries
            if isinstance(failure, NoAnswer):
                retries = min(retries, failure.max_retries)
            return progress.attempt_number > retries or self._is_lost(channel) or self._throttle.out_of_patience()

        # There is no wait here, because the throttle holds back all calls to a failing server.
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(ToolFault if tool.repeatable else Refused),
            stop=should_stop,
            before_sleep=lambda _: self._count("retries"),
            reraise=True,
        )
        try:
            return await retrying(attempt)
        except ToolFault as fault:
            failure = fault
        # Outside the `except`, so that the unmasked error does not become the context of the masked one.
        return await self._assign_blame(tool, failure, channel, caller)

    async def _assign_blame(self, tool: Tool, failure: ToolFault, channel: Channel, caller: Caller) -> ToolResult:
        """Blames the model or the server for a call that will not be tried again."""
        cause = self._mask(str(failure))
        message = f"Server {self.name}, tool {tool.remote_name}: {cause}"
        is_mistake = channel.ended_by_model
        if channel.folder and self._spec.command and caller.has_called:
            # The process is the episode's own, so other episodes' failures prove nothing about it.
            is_mistake |= isinstance(failure, AmbiguousFault)
            is_slow = channel.connection and channel.connection.start_timed_out
            if isinstance(failure, Refused) and channel.folder.uses > 1 and not is_slow:
                raise SessionLost(message)  # the model may have removed what it needs to start
        elif isinstance(failure, AmbiguousFault) and caller.has_called and not is_mistake:
            is_mistake = not await self._health.is_down(tool.remote_name, caller, failure)
        if self._throttle.out_of_patience() and (not is_mistake or self._health.fails_for_many()):
            raise RunStopped(
                f"Server {self.name} gave nothing but faults for {self._config.fault_patience:g} s "
                f"(tools.fault_patience). The last: {cause}{_last_output(channel.connection)}"
            )
        if is_mistake and self._is_lost(channel):
            channel.ended_by_model = True
            raise SessionLost(message)
        if is_mistake and isinstance(failure, AmbiguousFault):
            self._warn_now_and_then(message, "The model reads that as an error, and its episode is scored")
            return ToolResult(cut(self._mask(failure.as_result), self._config.max_result_chars), ok=False)
        if isinstance(failure, Queued) and caller.has_hung and caller.has_called:
            return ToolResult("The call gave no result, as it waited behind one that hung.", ok=False)
        self._warn_now_and_then(message, "Episodes that meet a fault get no score; tools/faults counts them")
        raise ToolFault(message)

    async def _try_alone(self, tool: Tool, arguments: dict[str, Any], channel: Channel, state: Any) -> ToolResult:
        """Retries one call at a time after a crash, so that only the call that caused it fails again."""
        async with self._retrying:
            return await self._try(tool, arguments, channel, state)

    async def _try(self, tool: Tool, arguments: dict[str, Any], channel: Channel, state: Any) -> ToolResult:
        async with self._slots:
            connection = await self._ready(channel)
            self._ledger.count_call(self.name)
            channel.holds_state |= self.stateful and not tool.read_only
            started = time.monotonic()
            try:
                result = await connection.call(tool.remote_name, arguments, state)
                text = self._mask(result.text)  # mask first: cutting could split a secret
                is_searched = not (tool.marks_faults or self.uses_folder)  # in its folder, the model can write any text
                if is_searched and self._patterns.match(text, ok=result.ok, call=_as_text(tool, arguments)):
                    # Not `Refused`: the call reached its tool, which may have done half its work.
                    raise AmbiguousFault(" ".join(cut(text, LINE_CHARS).split()), as_result=text)
            except ToolFault as fault:
                if isinstance(fault, AmbiguousFault):
                    fault.sent_at = started
                self._throttle.failed(started, fault.retry_after if isinstance(fault, Refused) else 0.0)
                raise
        self._throttle.answered()
        if result.ok:
            is_harmless = tool.read_only and channel is self.shared and tool.remote_name not in self.episode_tools
            again = functools.partial(self._try_alone, tool, arguments, channel, state)
            self._health.succeeded(tool.remote_name, again if is_harmless else None)
        return replace(result, text=cut(text, self._config.max_result_chars))

    async def _ready(self, channel: Channel) -> Connection:
        """Waits until a call may go out, and returns an open connection. It restarts the server if need be."""
        while True:
            self._ledger.check_budget(self.name)
            await self._throttle.wait_out_backoff()
            if self._is_lost(channel):
                problem = f"the episode's session is lost: {channel.connection and channel.connection.problem}"
                if self._spec.command and not (channel.closed or self.shared.closed):
                    raise NoAnswer(problem, problem, max_retries=0)  # the process had no calls but this episode's
                raise ToolFault(problem)
            if channel.connection is None or channel.connection.problem:
                if channel.connection:
                    self._count("restarts")
                channel.connection = self._connect(channel.folder)
            connection, started = channel.connection, time.monotonic()
            try:
                await connection.opened()
                if connection.problem:
                    raise Refused(connection.problem)
            except Refused as fault:
                self._throttle.failed(started)
                raise Refused(f"it did not start: {fault}") from None
            await self._throttle.wait_for_turn()
            if not connection.problem:
                return connection

    async def _ends_on_probe(self, connection: Connection) -> bool:
        """Whether the server quit at the newest protocol's first message, as some that expect `initialize` do."""
        try:
            await connection.opened()
        except ToolFault:
            await asyncio.wait([connection.task])  # its process may hold a lock or a port
            return not (
                connection.legacy or connection.handshake_done or connection.start_timed_out or self.shared.closed
            )
        return False

    def _is_lost(self, channel: Channel) -> bool:
        broken = bool(channel.connection and channel.connection.problem)
        return channel.closed or self.shared.closed or (channel.holds_state and broken)

    def _connect(self, folder: EpisodeFolder | None) -> Connection:
        from mtgrpo_jax.tools.connection import Connection  # the SDK takes seconds to import

        spec = self._spec.in_folder(folder) if folder else self._spec
        connection = Connection(spec, self._config, self._log.write, self._legacy)
        self._connections.add(connection)
        connection.task.add_done_callback(lambda _: self._forget(connection))
        return connection

    def _forget(self, connection: Connection) -> None:
        self._connections.remove(connection)
        if not self._connections:
            self._log.close()

    def _warn_now_and_then(self, message: str, outcome: str) -> None:
        if time.monotonic() - self._last_notices.get(outcome, -math.inf) >= _NOTICE_EVERY:
            self._last_notices[outcome] = time.monotonic()
            logger.warning("%s. %s.", message, outcome)


def _as_text(tool: Tool, arguments: dict[str, Any]) -> str:
    return tool.remote_name + json.dumps(arguments, ensure_ascii=False)


def _last_output(connection: Connection | None) -> str:
    lines = connection.last_lines if connection else ()
    return "\nIts last output:" + "".join(f"\n  {line}" for line in lines) if lines else ""
