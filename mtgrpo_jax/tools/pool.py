"""The servers of a run, and each episode's view of them."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import Report, RunStopped, UserError, did_you_mean, refuse, reporting
from mtgrpo_jax.system.masking import Masker, is_word, secrets_in_arguments, secrets_in_environment
from mtgrpo_jax.tools.cache import ResultCache
from mtgrpo_jax.tools.catalog import Tool, catalog
from mtgrpo_jax.tools.consent import allow_line, open_question
from mtgrpo_jax.tools.faults import FaultPatterns, SessionLost, ToolFault
from mtgrpo_jax.tools.given import gather_servers
from mtgrpo_jax.tools.health import Caller
from mtgrpo_jax.tools.ledger import FORMAT, read_ledger, write_ledger
from mtgrpo_jax.tools.limits import check_server_name, per_server
from mtgrpo_jax.tools.logs import ServerLog, sdk_servers_log_to, undo_sdk_log_level
from mtgrpo_jax.tools.results import ToolResult, cut
from mtgrpo_jax.tools.server import Line, Server

logger = logging.getLogger(__name__)

_COUNTS = ("calls", "errors", "faults", "retries", "restarts", "cache_hits")
_MAX_DEPTH = 64  # of arguments; a server drops a deeper request unanswered at some point
# These log URLs and what servers send.
_SDK_LOGGERS = ("client", "mcp.client.sse", "mcp.client.streamable_http", "mcp.shared.jsonrpc_dispatcher", "httpx2")


class ToolPool:
    """Reads and checks `config.servers`; `async with` starts the servers. Their masked logs go into `scratch`.

    `mask`, `state`, `restore` and `metrics` may be called from any thread, also before and after the block.
    `given` are further tools: functions, server files and their contents. Secrets in `arguments` are masked too.
    `environment_file` and `environment_tools` are the environment's own, which the user is not asked about.
    """

    def __init__(
        self,
        config: ToolsConfig,
        scratch: Path | None = None,
        given: Sequence[Any] = (),
        report: Report = refuse,
        arguments: Sequence[str] = (),
        *,
        environment_file: str = "",
        environment_tools: Sequence[Any] = (),
    ) -> None:
        undo_sdk_log_level()
        self.is_whole, self._report = True, report  # once a server is missing, names that lead nowhere prove nothing
        specs, secrets = gather_servers(
            config.servers, given, self._lose, environment_file=environment_file, environment_tools=environment_tools
        )
        config = dataclasses.replace(config, servers=config.servers or environment_file)
        names, rates, budgets = [spec.name for spec in specs], dict[str, float](), dict[str, float]()
        if self.is_whole:
            for setting in ("stateful", "shared"):
                for name in getattr(config, setting):
                    with reporting(report):
                        check_server_name(setting, name, names)
            for name in sorted(set(config.stateful) & set(config.shared)):
                report(f"The server {name} is in both tools.stateful and tools.shared. Keep one.")
            with reporting(report):
                rates = per_server("rate_limits", config.rate_limits, names)
            with reporting(report):
                budgets = per_server("budgets", config.budgets, names)
        patterns = FaultPatterns(config.fault_patterns, report)
        self.schemas: list[dict[str, Any]] = []
        self.tools: list[Tool] = []  # the withheld ones too
        self._config, self._scratch = config, scratch
        self._specs, self._logs = specs, contextlib.ExitStack()
        secrets.update(secrets_in_arguments(arguments), secrets_in_environment(os.environ))
        self._masker = Masker(secrets)
        # A password that is a plain word, such as postgres, is in a schema's enum by chance, and calls need it there.
        self._exact_masker = Masker(secret for secret in secrets if not is_word(secret))
        self._counts, self._counting = dict.fromkeys(_COUNTS, 0), threading.Lock()
        self._offered: dict[str, Tool] = {}
        self._all: dict[str, Tool] = {}
        self._cache = ResultCache(config.cache_size)
        # One slot stands for a session with each stateful server, so two episodes never wait for each other.
        self._session_slots = asyncio.Semaphore(config.max_sessions)
        self._spent_elsewhere: dict[str, int] = {}  # by servers that are not in the file for now
        self._ledger: Path | None = None
        self._servers = {
            spec.name: Server(
                spec,
                config,
                rate=rates.get(spec.name, math.inf),
                budget=budgets.get(spec.name, math.inf),
                mask=self._masker,
                count=self._count,
                scratch=scratch,
                spending=self._write_ledger if spec.name in budgets else None,
                patterns=patterns,
            )
            for spec in specs
        }

    async def __aenter__(self) -> Self:
        if self._scratch and self._servers:
            self._scratch.mkdir(parents=True, exist_ok=True)
        for name in _SDK_LOGGERS:
            logging.getLogger(name).addFilter(self._masker)
        if any(spec.instance for spec in self._specs):
            self._logs.enter_context(sdk_servers_log_to(ServerLog(self._scratch, "in_process", self._masker)))
        starts = [asyncio.create_task(self._start(server)) for server in self._servers.values()]
        try:
            listed = dict(zip(self._servers, await asyncio.gather(*starts), strict=True))
            with reporting(self._report):
                self._offer(self._catalog(listed))
        except BaseException:
            for start in starts:
                start.cancel()
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if closing := [task for server in self._servers.values() for task in server.close()]:
            await asyncio.wait(closing)
        for name in _SDK_LOGGERS:
            logging.getLogger(name).removeFilter(self._masker)
        self._logs.close()
        if any(server.spent for server in self._servers.values()):
            try:
                self._write_ledger()
            except RunStopped as error:  # it would hide why the run ends
                logger.warning("%s", error)

    def session(self) -> "ToolSession":
        """For one episode, in `async with`."""
        return ToolSession(self)

    def mask(self, text: str) -> str:
        return self._masker(text)

    def open_question(self) -> str:
        """What the user must still decide before a run may use these tools, if anything."""
        return open_question(self.tools, self._specs, self._config)

    def check_offer(self) -> None:
        """For a run, once the servers have started: reports what the user must decide, and an offer of no tool."""
        if question := self.open_question():
            self._report(question)
            return
        guarded = [tool for tool in self.tools if tool.risk and tool.withheld.startswith(tool.risk)]
        advice = f"To offer them: {allow_line(self._config, guarded)}" if guarded else ""
        if self._servers and self.is_whole and not self._offered:
            reasons = [f"  {tool.full_name} {tool.withheld}." for tool in self.tools[:20]]
            problem = f"The servers of {self._config.servers or 'this run'} leave no tool to offer."
            self._report("\n".join([problem, *reasons, advice]).rstrip())
        elif guarded:
            names = ", ".join(tool.full_name for tool in guarded)
            logger.warning("Withheld until named in tools.allow, as they may destroy or post: %s. %s", names, advice)

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps for `restore`: the number of calls sent to each server."""
        spent = {name: server.spent for name, server in self._servers.items()}
        return {"format": FORMAT, "calls": self._spent_elsewhere | spent}

    def restore(self, state: dict[str, Any]) -> None:
        """Lowers no count: a checkpoint is older than the ledger."""
        if state.get("format") != FORMAT:
            raise UserError(f"The saved tool budgets have format {state.get('format')}, not {FORMAT}.")
        for name, calls in state["calls"].items():
            if server := self._servers.get(name):
                server.spent = max(server.spent, calls)
            else:
                self._spent_elsewhere[name] = max(self._spent_elsewhere.get(name, 0), calls)

    def keep_ledger(self, path: Path) -> None:
        """Counts on from this file, and writes it before each call that has a budget and when the servers close."""
        self.restore(read_ledger(path))
        self._ledger = path

    def metrics(self) -> dict[str, float]:
        """Counts since the last call."""
        with self._counting:
            counts, self._counts = self._counts, dict.fromkeys(_COUNTS, 0)
        return {f"tools/{name}": float(count) for name, count in counts.items()}

    async def _start(self, server: Server) -> list[Any]:
        with reporting(self._lose):
            return await server.start()
        return []

    def _lose(self, problem: str) -> None:
        self.is_whole = False
        self._report(problem)

    def _write_ledger(self) -> None:
        if self._ledger:
            write_ledger(self._ledger, self.state())

    def _count(self, name: str) -> None:
        with self._counting:
            self._counts[name] += 1

    def _catalog(self, listed: dict[str, list[Any]]) -> list[Tool]:
        return catalog(
            listed,
            self._config,
            self._masker,
            self._report if self.is_whole else _ignore,
            filters={spec.name: spec.filters for spec in self._specs},
            users_servers={spec.name for spec in self._specs if spec.is_users},
            mask_exact=self._exact_masker,
        )

    def _offer(self, tools: list[Tool]) -> None:
        self.tools = tools
        self._offered = {tool.name: tool for tool in tools if not tool.withheld}
        self._all = {name: tool for tool in tools for name in (tool.name, tool.full_name)} | self._offered
        self.schemas = [tool.schema for tool in self._offered.values()]


class ToolSession:
    """One episode's tools. Its first call to a stateful server opens a session that no other episode shares."""

    def __init__(self, pool: ToolPool) -> None:
        self._pool = pool
        self._lines: dict[str, Line] = {}
        self._states: dict[str, Any] = {}
        self._only: dict[str, Tool] | None = None
        self._caller = Caller()
        self._opening = asyncio.Lock()
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Never waits, so a cancellation cannot cut it short. The slot is free once the processes are gone."""
        self._closed = True
        for line in self._lines.values():
            line.close()
        if self._lines:
            closing = [line.connection.task for line in self._lines.values() if line.connection]
            gone = asyncio.gather(*closing, return_exceptions=True)
            gone.add_done_callback(lambda _: self._pool._session_slots.release())

    @contextlib.contextmanager
    def offering(self, tools: Sequence[Tool] | None) -> Iterator[None]:
        """Meanwhile, a call to any other tool is a mistake. None stands for all that the run offers."""
        self._only = None if tools is None else {tool.name: tool for tool in tools}
        try:
            yield
        finally:
            self._only = None

    def set_state(self, server: str, state: Any) -> None:
        """Sends this JSON value with each of the episode's calls to that server, whose results may replace it."""
        if server not in self._pool._servers:
            raise UserError(f"There is no server {server}.{did_you_mean(server, self._pool._servers)}")
        self._states[server] = json.loads(json.dumps(state, allow_nan=False))

    def state(self, server: str) -> Any:
        """What `set_state` gave, as the episode's calls have left it."""
        return self._states.get(server)

    async def call(self, name: str, arguments: dict[str, Any], *, hidden: bool = False) -> ToolResult:
        """A model's mistake is a result with `ok` false. Raises `ToolFault` or `RunStopped` for all else.

        The one mistake that raises is `SessionLost`, since the episode cannot go on without its state.
        `hidden` is for an environment's own calls: it also reaches the tools that are withheld from the model.
        """
        pool = self._pool
        pool._count("calls")
        self._caller.has_called |= not hidden
        known = pool._all if hidden else pool._offered if self._only is None else self._only
        if mistake := _mistake(name, arguments, known):
            result = ToolResult(cut(mistake, pool._config.max_result_chars), ok=False)
        else:
            try:
                result = await self._call(known[name], arguments)
            except ToolFault as fault:
                pool._count("errors" if isinstance(fault, SessionLost) else "faults")
                raise
        if not result.ok:
            pool._count("errors")
        return result

    async def _call(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        pool, server = self._pool, self._pool._servers[tool.server]
        state = self._states.get(server.name)
        line = await self._own_line(server) if server.stateful else server.shared
        send = functools.partial(server.call, tool, arguments, line, self._caller, state)
        if state is not None or server.stateful:
            result = await send()
            if result._state is not None:
                self._states[server.name] = result._state
            return result
        if not tool.read_only:
            with pool._cache.writing(server.name):
                return await send()
        if not (tool.cached and pool._config.cache_size):
            return await send()
        call = json.dumps([tool.remote_name, arguments], sort_keys=True)
        result, hit = await pool._cache.get(server.name, call, send)
        if hit:
            pool._count("cache_hits")
        return result

    async def _own_line(self, server: Server) -> Line:
        async with self._opening:
            if not self._lines:
                await self._pool._session_slots.acquire()
            if self._closed:
                if not self._lines:
                    self._pool._session_slots.release()
                raise ToolFault(f"Server {server.name}: the episode's session is closed")
            return self._lines.setdefault(server.name, Line())


def _ignore(problem: str) -> None:
    pass


def _mistake(name: Any, arguments: Any, offered: dict[str, Tool]) -> str:
    """What is wrong with a call that should not be sent. Types are left to the server, which may coerce them."""
    if not isinstance(name, str) or name not in offered:
        shown = str(name)[:100]
        return f"There is no tool {shown}.{did_you_mean(shown, offered)}"
    if not isinstance(arguments, dict):
        return "The arguments must be a JSON object."
    if deeper_than(_MAX_DEPTH, arguments):
        return f"The arguments are nested more than {_MAX_DEPTH} deep."
    try:
        json.dumps(arguments, ensure_ascii=False, allow_nan=False, sort_keys=True).encode()
    except (TypeError, ValueError):
        return "The arguments hold a number or a character that JSON cannot carry."
    required = offered[name].schema["function"]["parameters"].get("required")
    missing = [str(key) for key in required if str(key) not in arguments] if isinstance(required, list) else []
    return f"Missing arguments: {', '.join(missing)}." if missing else ""


def deeper_than(depth: int, value: Any) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(deeper_than(depth - 1, item) for item in items)
