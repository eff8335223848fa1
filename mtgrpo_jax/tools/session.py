"""One episode's view of the tools: it checks each call, and sends it to the cache or the right server."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.system.nesting import deeper_than
from mtgrpo_jax.tools.cache import ResultCache
from mtgrpo_jax.tools.catalog import Tool
from mtgrpo_jax.tools.faults import SessionLost, ToolFault
from mtgrpo_jax.tools.health import Caller
from mtgrpo_jax.tools.results import ToolResult, cut
from mtgrpo_jax.tools.server import Channel, Server

_MAX_DEPTH = 64  # of arguments; servers drop much deeper requests without an answer


class SharedTools:
    """What all episodes of a run share. `count` adds one to a metric, such as "calls"."""

    def __init__(self, config: ToolsConfig, servers: dict[str, Server], count: Callable[[str], None]) -> None:
        self.config = config
        self.servers = servers
        self.count = count
        self.cache = ResultCache(config.cache_size)
        # One permit covers all stateful servers, so two episodes cannot deadlock.
        self.session_permits = asyncio.Semaphore(config.max_sessions)
        self.offered: dict[str, Tool] = {}  # by the name that the model sees
        self.all_tools: dict[str, Tool] = {}  # by that name, and also as server.tool

    def set_tools(self, tools: Sequence[Tool]) -> None:
        self.offered = {tool.name: tool for tool in tools if not tool.withheld}
        self.all_tools = {name: tool for tool in tools for name in (tool.name, tool.full_name)} | self.offered


class ToolSession:
    """One episode's tools. Its first call to a stateful server opens a session that no other episode shares."""

    def __init__(self, shared: SharedTools) -> None:
        self._shared = shared
        self._channels: dict[str, Channel] = {}
        self._states: dict[str, Any] = {}
        self._only: dict[str, Tool] | None = None
        self._caller = Caller()
        self._opening = asyncio.Lock()
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Closes the episode's own sessions without waiting, so that a cancellation cannot cut this short."""
        self._closed = True
        for channel in self._channels.values():
            channel.close()
        if self._channels:
            closing = [channel.connection.task for channel in self._channels.values() if channel.connection]
            # The permit is released only once the processes are gone.
            gone = asyncio.gather(*closing, return_exceptions=True)
            gone.add_done_callback(lambda _: self._shared.session_permits.release())

    @contextlib.contextmanager
    def offering(self, tools: Sequence[Tool] | None) -> Iterator[None]:
        """Offers only these tools inside the block. None stands for all that the run offers."""
        self._only = None if tools is None else {tool.name: tool for tool in tools}
        try:
            yield
        finally:
            self._only = None

    def set_state(self, server: str, state: Any) -> None:
        """Sends this JSON value with each of the episode's calls to that server, whose results may replace it."""
        if server not in self._shared.servers:
            raise UserError(f"There is no server {server}.{did_you_mean(server, self._shared.servers)}")
        self._states[server] = json.loads(json.dumps(state, allow_nan=False))

    def state(self, server: str) -> Any:
        """Returns the value from `set_state`, as the episode's calls have changed it."""
        return self._states.get(server)

    async def call(self, name: str, arguments: dict[str, Any], *, hidden: bool = False) -> ToolResult:
        """Calls a tool. A model's mistake is a result with `ok` false. Other failures raise `ToolFault`.

        The one mistake that raises is `SessionLost`, since the episode cannot go on without its state.
        `hidden` is for an environment's own calls: it also reaches the tools that are withheld from the model.
        """
        shared = self._shared
        shared.count("calls")
        if hidden:
            known = shared.all_tools
        else:
            known = shared.offered if self._only is None else self._only
            self._caller.has_called = True
        if mistake := _mistake(name, arguments, known):
            result = ToolResult(cut(mistake, shared.config.max_result_chars), ok=False)
        else:
            try:
                result = await self._call(known[name], arguments)
            except ToolFault as fault:
                shared.count("errors" if isinstance(fault, SessionLost) else "faults")
                raise
        if not result.ok:
            shared.count("errors")
        return result

    async def _call(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        shared = self._shared
        server = shared.servers[tool.server]
        state = self._states.get(server.name)
        channel = await self._own_channel(server) if server.stateful else server.shared
        send = functools.partial(server.call, tool, arguments, channel, self._caller, state)
        if state is not None or server.stateful:
            result = await send()
            if result._state is not None:
                self._states[server.name] = result._state
            return result
        if not tool.read_only:
            with shared.cache.writing(server.name):
                return await send()
        if not (tool.cached and shared.config.cache_size):
            return await send()
        call = json.dumps([tool.remote_name, arguments], sort_keys=True)
        result, hit = await shared.cache.get(server.name, call, send)
        if hit:
            shared.count("cache_hits")
        return result

    async def _own_channel(self, server: Server) -> Channel:
        async with self._opening:
            if not self._channels:
                await self._shared.session_permits.acquire()
            if self._closed:
                if not self._channels:
                    self._shared.session_permits.release()
                raise ToolFault(f"Server {server.name}: the episode's session is closed")
            return self._channels.setdefault(server.name, Channel())


def _mistake(name: Any, arguments: Any, offered: dict[str, Tool]) -> str:
    """Returns why the call cannot be sent, or "". Types are left to the server, which may coerce them."""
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
