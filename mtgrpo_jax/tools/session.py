"""One episode's view of the tools: it checks each call, and sends it to the cache or the right server."""

import asyncio
import contextlib
import functools
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.system.nesting import deeper_than
from mtgrpo_jax.system.sandbox.folder import EpisodeFolder
from mtgrpo_jax.tools.cache import ResultCache
from mtgrpo_jax.tools.catalog import Tool
from mtgrpo_jax.tools.faults import SessionLost, ToolFault
from mtgrpo_jax.tools.health import Caller
from mtgrpo_jax.tools.results import ToolResult, cut
from mtgrpo_jax.tools.server import Channel, Server

_MAX_DEPTH = 64  # of arguments; servers drop much deeper requests without an answer

# A call carries only JSON, so a function tool gets its episode's number here.
CALLING_EPISODES: weakref.WeakValueDictionary[Any, Episode] = weakref.WeakValueDictionary()


class SharedTools:
    """What all episodes of a run share. `count` adds one to a metric, such as "calls"."""

    def __init__(self, config: ToolsConfig, servers: dict[str, Server], count: Callable[[str], None]) -> None:
        self.config = config
        self.servers = servers
        self.count = count
        self.cache = ResultCache(config.cache_size)
        # One permit covers all stateful servers, so two episodes cannot deadlock.
        self.session_permits = asyncio.Semaphore(config.max_sessions)
        # As many again may have started their servers ahead. Nothing that is needed waits for one of these.
        self.ahead_permits = asyncio.Semaphore(config.max_sessions)
        self.offered: dict[str, Tool] = {}  # by the name that the model sees
        self.all_tools: dict[str, Tool] = {}  # by that name, and also as server.tool

    def set_tools(self, tools: Sequence[Tool]) -> None:
        self.offered = {tool.name: tool for tool in tools if not tool.withheld}
        self.all_tools = {name: tool for tool in tools for name in (tool.name, tool.full_name)} | self.offered


class ToolSession:
    """One episode's tools. Its first call to a stateful server opens a session that no other episode shares."""

    def __init__(self, shared: SharedTools, folder: EpisodeFolder | None = None) -> None:
        self._shared = shared
        self._folder = folder
        self._episode: Episode | None = None
        self._deadline: asyncio.Timeout | None = None
        self._channels: dict[str, Channel] = {}
        self._states: dict[str, Any] = {}
        self._only: dict[str, Tool] | None = None
        self._caller = Caller()
        self._opening = asyncio.Lock()
        self._permit: asyncio.Semaphore | None = None  # the kind that it holds one of
        self._starting: asyncio.Task[None] | None = None
        self._gone: asyncio.Future[Any] | None = None  # once it is closed; done when its processes have ended

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the episode's own sessions without waiting, so that a cancellation cannot cut this short."""
        if self._gone:
            return
        if self._starting:
            self._starting.cancel()
        if self._folder:
            self._folder.resume()
        for channel in self._channels.values():
            channel.close()
        closing = [channel.connection.task for channel in self._channels.values() if channel.connection]
        self._gone = asyncio.gather(*closing, return_exceptions=True)
        self._gone.add_done_callback(lambda _: self._hold(None))

    async def wait_closed(self) -> None:
        """Closes it, and waits until its processes are gone."""
        self.close()
        assert self._gone
        await asyncio.shield(self._gone)

    def belongs_to(self, episode: Episode, deadline: asyncio.Timeout | None) -> Self:
        """Says which episode its function tools get, and whose deadline stops while it waits for a session."""
        self._episode = episode
        self._deadline = deadline
        return self

    def start_ahead(self) -> None:
        """Starts the servers that work in its folder, as soon as there is room, without waiting for a call."""

        async def start() -> None:
            await self._shared.ahead_permits.acquire()
            self._hold(self._shared.ahead_permits)
            self._start_folder_servers()

        has_begun = self._starting or self._permit or self._gone
        if not has_begun and any(server.uses_folder for server in self._shared.servers.values()):
            self._starting = asyncio.create_task(start())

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
        turn: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
        if self._episode and tool.remote_name in server.episode_tools:
            state = id(self._episode)
            CALLING_EPISODES[state] = self._episode
            turn = self._folder.visited() if self._folder else turn
        elif self._folder and server.uses_folder:
            turn = self._folder.in_use()
        channel = await self._own_channel(server) if server.stateful else server.shared
        send = functools.partial(server.call, tool, arguments, channel, self._caller, state)
        if state is not None or server.stateful:
            async with turn:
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
            permits = self._shared.session_permits
            if self._permit is not permits and not self._gone:
                with _stopped(self._deadline):
                    await permits.acquire()
                if self._gone:
                    permits.release()
                else:
                    self._hold(permits)
            if self._gone:
                raise ToolFault(f"Server {server.name}: the episode's session is closed")
            if server.uses_folder and not self._folder:
                raise ToolFault(f"Server {server.name} works in an episode's folder, and this session has none")
            if self._starting:
                self._starting.cancel()
            if server.uses_folder:
                self._start_folder_servers()
            return self._channels.setdefault(server.name, Channel())

    def _hold(self, permit: asyncio.Semaphore | None) -> None:
        """Gives back the permit that it held until now."""
        if self._permit:
            self._permit.release()
        self._permit = permit

    def _start_folder_servers(self) -> None:
        for server in self._shared.servers.values():
            if server.uses_folder:
                server.connect_ahead(self._channels.setdefault(server.name, Channel(folder=self._folder)))


@contextlib.contextmanager
def _stopped(deadline: asyncio.Timeout | None) -> Iterator[None]:
    """Puts the deadline off by the time that the block takes."""
    if not deadline or deadline.expired() or (end := deadline.when()) is None:
        yield
        return
    loop = asyncio.get_running_loop()
    left = end - loop.time()
    deadline.reschedule(None)
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # the episode has been cancelled meanwhile
            deadline.reschedule(loop.time() + left)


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
