"""An OpenEnv server over the wire: one WebSocket is one session, and the server has a limit on those."""

import asyncio
import contextlib
import json
import logging
import weakref
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import aiohttp  # for the WebSocket, which httpx2 opens only with a further package
import httpx2
import tenacity

from mtgrpo_jax import ToolFault, UserError

logger = logging.getLogger("mtgrpo_jax.envs.openenv")

_LARGEST_MESSAGE = 32 * 2**20  # bytes
_CLOSE_SECONDS = 2.0
_WHILE_FULL = tenacity.wait_exponential(0.05, max=1.0)  # seconds between tries
_MENTION_AFTER = 30  # tries
_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}


class Rejected(Exception):
    """The server found a message invalid, or its environment raised an error. The session goes on."""


class _Full(Exception):
    def __init__(self, limit: Any) -> None:
        self.limit = limit if type(limit) is int and limit > 0 else 1


class Session:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, name: str, timeout: float) -> None:
        self._socket, self._name, self._timeout = socket, name, timeout
        # The next message is always being read, or the server's pings would go unanswered while the model writes.
        self._next = asyncio.ensure_future(socket.receive())
        self._is_idle = True

    @property
    def has_ended(self) -> bool:
        """Whether the server has hung up, or spoken, while nothing was asked of it."""
        return self._is_idle and self._next.done()

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """The `data` of the answer. Raises `Rejected`, or `ToolFault` if the session is lost."""
        if not self._is_idle:
            raise ToolFault(f"{self._name} still owes the answer to an earlier step.")
        self._is_idle = False
        try:
            async with asyncio.timeout(self._timeout):
                # A server that has hung up may have said why.
                with contextlib.suppress(aiohttp.ClientError, OSError):
                    await self._socket.send_json({"type": kind} if data is None else {"type": kind, "data": data})
                message = await asyncio.shield(self._next)
        except TimeoutError:
            raise ToolFault(f"{self._name} gave no answer in {self._timeout:g} s (its option timeout).") from None
        if message.type is not aiohttp.WSMsgType.TEXT:
            cause = f": {message.data}" if message.type is aiohttp.WSMsgType.ERROR else ""
            raise ToolFault(f"{self._name} ended the session{cause}.")
        self._next, self._is_idle = asyncio.ensure_future(self._socket.receive()), True
        return self._data(message.data)

    async def aclose(self) -> None:
        """The server hangs up once it has freed the session, so the next episode finds room at its first try."""
        try:
            with contextlib.suppress(aiohttp.ClientError, OSError):  # a time-out is an OSError
                async with asyncio.timeout(_CLOSE_SECONDS):
                    if self._is_idle:
                        await self._socket.send_json({"type": "close"})
                        await asyncio.shield(self._next)
                    await self._socket.close()
        finally:
            self._next.cancel()

    def _data(self, text: str) -> dict[str, Any]:
        try:
            answer = json.loads(text)
            kind, data = answer["type"], dict(answer["data"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ToolFault(f"{self._name} sent {text!r:.80}, which is no message of OpenEnv.") from None
        if kind != "error":
            return data
        code, message = data.get("code"), str(data.get("message"))
        if code == "CAPACITY_REACHED":
            raise _Full(data.get("max_sessions"))
        if code in ("VALIDATION_ERROR", "EXECUTION_ERROR"):
            details = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in data.get("errors", ()))
            raise Rejected("; ".join(details) or message)
        raise ToolFault(f"{self._name} failed with {code}: {message:.500}")


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        try:
            parts = urlsplit(url.strip())
            is_valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError("Give the server's address, as in env.options=url=http://127.0.0.1:8000")
        self._url = parts._replace(scheme=_SCHEMES[parts.scheme], path=parts.path.rstrip("/").removesuffix("/ws"))
        self.name = f"The OpenEnv server at {parts.netloc.rpartition('@')[2]}"  # the rest may hold a secret
        self._timeout = timeout
        # A queue belongs to one event loop, and an environment may serve several in its life.
        self._queues = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()

    async def get(self, route: str, seconds: float) -> Any:
        """The JSON at this route. Like the sessions, the request passes no proxy."""
        try:
            async with (
                asyncio.timeout(seconds),
                httpx2.AsyncClient(timeout=None, trust_env=False, follow_redirects=True) as http,
            ):
                return (await http.get(self._address(route))).raise_for_status().json()
        except (httpx2.HTTPError, OSError, ValueError) as error:
            raise ToolFault(f"{self.name} does not answer at /{route}: {_cause(error)}.") from None

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        """Waits for as long as the server is full. Its first refusal tells its limit, and from then on we queue."""
        loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as held:
            session = None
            if loop not in self._queues:
                try:
                    session = await held.enter_async_context(self._connected())
                except _Full as full:
                    if loop not in self._queues:
                        self._queues[loop] = asyncio.Semaphore(full.limit)
                        logger.warning("%s has room for %d at once, so episodes queue.", self.name, full.limit)
            if session is None:
                await held.enter_async_context(self._queues[loop])
                session = await self._when_free(held)
            yield session

    async def _when_free(self, held: contextlib.AsyncExitStack) -> Session:
        """Tries until the server has room, since other clients may hold sessions too."""

        def mention(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == _MENTION_AFTER:
                logger.warning("%s is still full. An episode waits until another client leaves.", self.name)

        @tenacity.retry(retry=tenacity.retry_if_exception_type(_Full), wait=_WHILE_FULL, before_sleep=mention)
        async def connect() -> Session:
            return await held.enter_async_context(self._connected())

        return await connect()

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[Session]:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(self._timeout)) as http:
            try:
                socket = await http.ws_connect(self._address("ws"), max_msg_size=_LARGEST_MESSAGE)
            except (aiohttp.ClientError, OSError) as error:
                raise ToolFault(f"{self.name} opens no session: {_cause(error)}.") from None
            async with contextlib.aclosing(Session(socket, self.name, self._timeout)) as session:
                # A full server accepts the socket too, and only its first message tells.
                with contextlib.suppress(Rejected):
                    await session.ask("state")
                yield session

    def _address(self, route: str) -> str:
        return self._url._replace(path=f"{self._url.path}/{route}").geturl()


def _cause(error: Exception) -> str:
    """Says why a request failed, without the address, which the libraries' own messages show whole."""
    if isinstance(error, ValueError):
        return "it sent no JSON"
    if isinstance(error, httpx2.ConnectError):
        return "no connection could be made"
    if isinstance(error, httpx2.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"HTTP {error.status}"
    return "it timed out" if isinstance(error, TimeoutError) else getattr(error, "strerror", "") or type(error).__name__
