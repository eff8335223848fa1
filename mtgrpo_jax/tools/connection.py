"""One MCP session. A task of its own opens and closes it, as the SDK requires; any task may call through it."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import anyio
import httpx2
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.types import INVALID_REQUEST, PARSE_ERROR

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.tools.answers import AnswerRepair
from mtgrpo_jax.tools.faults import AmbiguousFault, NoAnswer, Queued, Refused, ToolFault
from mtgrpo_jax.tools.remote import BadStatus, remote_transport
from mtgrpo_jax.tools.results import DONE_KEY, FAULT_KEY, STATE_KEY, STOP_KEY, ToolResult, as_text
from mtgrpo_jax.tools.server_file import ServerSpec
from mtgrpo_jax.tools.stdio import child_transport

_MAX_ABANDONED = 8  # calls; each may keep one of a Python server's 40 threads for ever
_PROBE_SECONDS = 5.0
_MAX_PAGES = 1000  # of a tool list


class Connection:
    """Starts to open when it is made. `log` stores a line of the server's output and returns it masked.

    It first asks for the newest protocol, unless `legacy` makes it begin with the older ones' `initialize`.
    """

    def __init__(self, spec: ServerSpec, config: ToolsConfig, log: Callable[[str], str], legacy: bool) -> None:
        # The newest protocol has no sessions over HTTP, and none of it runs over SSE.
        self.legacy = legacy or spec.transport == "sse" or bool(spec.url and spec.name in config.stateful)
        self.handshake_done = self.start_timed_out = False
        self.tools: list[Any] = []
        self.repair = AnswerRepair()
        self.last_lines: deque[str] = deque(maxlen=8)
        self.problem = ""  # why it takes no more calls
        self._spec = spec
        self._config = config
        self._log = log
        self._client: Client | None = None
        self._has_crashed = False
        self._calls: set[anyio.CancelScope] = set()
        self._answers = self._abandoned = 0
        self._numbers = itertools.count(1)  # of calls, in the order in which they are sent
        self._newest_answered = self._newest_abandoned = 0
        self._last_answer_time = -float("inf")
        self._start_is_over = asyncio.Event()
        self._closing = asyncio.Event()
        self._opening = anyio.CancelScope(deadline=anyio.current_time() + config.start_timeout)
        self.task = asyncio.create_task(self._run_session())

    async def opened(self) -> None:
        await self._start_is_over.wait()
        if self._client is None:
            raise Refused(self.problem)

    def close(self, problem: str = "its connection was closed") -> None:
        """Fails the calls in flight. `task` ends once the server is gone."""
        self.problem = self.problem or problem
        self._closing.set()
        if self._client is None:
            self._opening.cancel()
        for call in self._calls:
            call.cancel()

    async def call(self, name: str, arguments: dict[str, Any], state: Any) -> ToolResult:
        """Sends the call once. Raises `Refused` if the server surely did not act, and `ToolFault` if it may have."""
        assert self._client
        answers_before = self._answers
        number = next(self._numbers)
        started = anyio.current_time()
        scope = anyio.move_on_after(self._config.call_timeout)
        self._calls.add(scope)
        try:
            with scope:
                result = await self._answer(self._client, name, arguments, state)
                self._answers += 1
                self._newest_answered = max(number, self._newest_answered)
                self._last_answer_time = anyio.current_time()
                return result
            if self._closing.is_set():
                raise self._fault_at_close()
            raise await self._timed_out(self._client, number, started, answered_others=self._answers > answers_before)
        finally:
            self._calls.remove(scope)
            if self.problem and not self._calls:  # the last call in flight has ended
                self.close()

    async def _timed_out(self, client: Client, number: int, started: float, *, answered_others: bool) -> ToolFault:
        """Returns the error for a call that got no answer: `Queued` if it only waited behind other calls."""
        seconds = self._config.call_timeout
        problem = f"no answer in {seconds:g} s (tools.call_timeout)"
        as_result = f"The call gave no result in {seconds:g} s."
        # A server may take one call at a time. Earlier calls may then be stuck, or have taken most of this one's time.
        is_behind_a_hang = self._newest_abandoned > self._newest_answered
        is_behind_slow_calls = self._last_answer_time >= started + seconds / 2
        was_overtaken = self._newest_answered > number
        self._abandoned += 1
        self._newest_abandoned = number
        is_responsive = was_overtaken or await _lists_tools_within(client, min(seconds, _PROBE_SECONDS))

        # A restart frees what the hung call holds, such as a lock. It would also lose an episode's own state.
        is_episodes_own = self._spec.name in self._config.stateful  # so it can have waited only behind its own calls
        keeps_state = is_responsive and is_episodes_own
        if not keeps_state and (not answered_others or self._abandoned >= _MAX_ABANDONED):
            self.problem = self.problem or "it stopped answering"
        was_queued = not was_overtaken and (is_behind_slow_calls or (is_behind_a_hang and not is_responsive))
        if was_queued and not is_episodes_own:
            return Queued(problem)
        return NoAnswer(problem, as_result, max_retries=0 if is_responsive else 1)  # it may have frozen by itself

    async def _answer(self, client: Client, name: str, arguments: dict[str, Any], state: Any) -> ToolResult:
        meta: Any = None if state is None else {STATE_KEY: state}
        try:
            result = await client.call_tool(name, arguments, meta=meta)
        except MCPError as error:
            from_transport = (PARSE_ERROR, INVALID_REQUEST) if self._spec.url else (PARSE_ERROR,)
            if isinstance(error, ConnectionClosedError) or error.code in from_transport:
                raise self._fault(error) from None
            return ToolResult(error.message, ok=False)  # many servers report a tool's own error in this way
        except Exception as error:  # the SDK's checks of an answer raise errors of many kinds
            problem = f"its answer breaks the protocol ({type(error).__name__})"
            raise AmbiguousFault(problem, "The tool's answer could not be read.") from None
        marks = result.meta or {}
        if marks.get(STOP_KEY) is True and self._spec.instance:
            raise RunStopped(self._log(as_text(result)))
        if marks.get(FAULT_KEY) is True:
            raise ToolFault(self._log(as_text(result)).partition("\n")[0])
        state = None if state is None else marks.get(STATE_KEY)
        return ToolResult(as_text(result), not result.is_error, state, done=marks.get(DONE_KEY) is True)

    def _fault(self, error: MCPError) -> ToolFault:
        cause = error.__cause__
        if self._has_crashed:
            return self._fault_at_close()
        if isinstance(cause, BadStatus) and cause.ambiguous and not cause.not_run:
            if cause.session_lost:
                self.problem = self.problem or str(cause)
            return AmbiguousFault(str(cause), f"The call failed: {cause}.")
        if isinstance(cause, BadStatus) and not cause.session_lost:
            return Refused(str(cause), cause.retry_after) if cause.refused else ToolFault(str(cause))
        self.problem = self.problem or _describe(error)
        # A GET that finds no server was meant to resume the answer to a call that had arrived.
        unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and cause.request.method == "POST"
        not_run = unsent or (isinstance(cause, BadStatus) and cause.not_run)
        return Refused(self.problem) if not_run else ToolFault(self.problem)

    def _fault_at_close(self) -> ToolFault:
        """The failure of a call that was in flight when the connection ended."""
        if self._has_crashed:
            return NoAnswer(self.problem, "The tool's server ended during the call.", max_retries=self._config.retries)
        return ToolFault(self.problem)

    def _note_crash(self, problem: str) -> None:
        self._has_crashed |= not self._closing.is_set()
        self.close(problem)

    async def _run_session(self) -> None:
        spec = self._spec
        transport = spec.instance or (
            remote_transport(spec, self.close)
            if spec.url
            else child_transport(spec, self._note_output, self._note_crash)
        )
        mode = "legacy" if self.legacy else "auto"
        client = Client(transport, mode=mode, validate_tool_results=False, cache=None, middleware=[self.repair])
        try:
            with self._opening:
                async with client:
                    self.handshake_done, self.legacy = True, client.session.discover_result is None
                    self.tools = await _list_tools(client)
                    self._opening.deadline = float("inf")
                    self._client = client
                    self._start_is_over.set()
                    await self._closing.wait()
        except Exception as error:
            self.problem = self.problem or _describe(error)
        finally:
            if self._client is None and anyio.current_time() >= self._opening.deadline:
                self.start_timed_out = True
                self.problem = f"it listed no tools in {self._config.start_timeout:g} s (tools.start_timeout)"
            self.close()
            self._start_is_over.set()

    def _note_output(self, line: str) -> None:
        if line.strip():
            self.last_lines.append(self._log(line))


async def _lists_tools_within(client: Client, seconds: float) -> bool:
    """Whether the server still responds. Every server lists its tools, but not all answer `ping`."""
    with anyio.move_on_after(seconds), contextlib.suppress(Exception):  # the SDK raises errors of many kinds
        await client.list_tools()
        return True
    return False


async def _list_tools(client: Client) -> list[Any]:
    if client.server_capabilities.tools is None:  # it has only resources or prompts
        return []
    tools, cursor = [], None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ToolFault(f"its list of tools has over {_MAX_PAGES} pages")


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError):
        error = error.__cause__ or error
    if isinstance(error, BadStatus | MCPError | ToolFault):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
