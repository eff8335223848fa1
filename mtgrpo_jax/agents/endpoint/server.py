"""The HTTP server: routes, keys, streams and errors."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import socket
from collections.abc import Callable, Iterator
from typing import Self

from aiohttp import web

from mtgrpo_jax.agents.endpoint.account import Account
from mtgrpo_jax.agents.endpoint.calls import Model, Refusal
from mtgrpo_jax.agents.endpoint.chat_completions import ChatCompletion
from mtgrpo_jax.agents.endpoint.exchange import MAX_REQUEST_BYTES, Answer, Exchange, Json, as_json
from mtgrpo_jax.agents.endpoint.messages import AnthropicMessage
from mtgrpo_jax.agents.endpoint.repeats import ToolList
from mtgrpo_jax.agents.endpoint.responses import Response
from mtgrpo_jax.errors import UserError, printable
from mtgrpo_jax.system.masking import ENDPOINT_KEY_PREFIX, without_endpoint_keys

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 3.0  # below the 5 seconds for which httpx waits by default
RETRY_SECONDS = 30.0  # for which a call without a key goes on after its client hung up; SDKs retry within 8
MAX_NOTICES = 100

_COUNT = "/messages/count_tokens"
_ROUTES: dict[str, type[Exchange]] = {
    "/chat/completions": ChatCompletion,
    "/responses": Response,
    "/messages": AnthropicMessage,
    _COUNT: AnthropicMessage,
}
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_FAILED = 424  # clients retry a status of 500 or more, and the sampler has had its own retries
_SILENT = logging.Logger("aiohttp", logging.CRITICAL)  # it would log broken requests with their headers, so with keys


class _HttpRefusal(Refusal):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _KeyEnded(_HttpRefusal):
    def __init__(self) -> None:
        super().__init__(401, "The API key's episode has ended.")


class Endpoint:
    """Serves OpenAI's and Anthropic's APIs on loopback, within `async with`. Call its methods on that event loop.

    A request goes to the model behind its key, and `default` serves those with any other key or none.
    """

    def __init__(self, model_name: str, *, port: int = 0, default: Model | None = None) -> None:
        self.model_name, self._port = model_name, port
        self._accounts: dict[str, Account] = {}
        self._tool_lists: list[ToolList] = []
        self._default = None if default is None else Account(default, self._tool_lists, RETRY_SECONDS)
        self._noticed: set[str] = set()

    async def __aenter__(self) -> Self:
        listener = listen(self._port)
        self._port = listener.getsockname()[1]
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, access_log=None, logger=_SILENT, handler_cancellation=True, shutdown_timeout=1
        )
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=4096).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        for account in filter(None, (self._default, *self._accounts.values())):
            account.close()
        await self._runner.cleanup()

    @property
    def base_url(self) -> str:
        return f"http://127.0.0.1:{self._port}/v1"

    @contextlib.contextmanager
    def key(self, model: Model, on_too_large: Callable[[int], None] | None = None) -> Iterator[str]:
        """A new API key for `model`. On leaving, its calls in flight are cancelled and its responses forgotten.

        `on_too_large` gets the size in bytes of each call that is refused unread.
        """
        key = ENDPOINT_KEY_PREFIX + secrets.token_hex(24)
        self._accounts[key] = Account(model, self._tool_lists)
        self._accounts[key].on_too_large = on_too_large
        try:
            yield key
        finally:
            self._accounts.pop(key).close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        # Anthropic's SDK adds /v1 to its base URL and OpenAI's does not, so either may be given either URL.
        route = request.path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
        form = _ROUTES.get(route) or (AnthropicMessage if "anthropic-version" in request.headers else Exchange)
        try:
            account = self._account(request)
            if request.method == "GET" and (route == "/models" or route.startswith("/models/")):
                return web.json_response(self._models(route.removeprefix("/models").removeprefix("/")))
            if request.method != "POST" or route not in _ROUTES:
                routes = ", ".join(f"/v1{each}" for each in _ROUTES)
                problem = (
                    f"There is no {request.method} {request.path!r:.80}. There are GET /v1/models and POST {routes}."
                )
                raise _HttpRefusal(405 if route in _ROUTES else 404, problem)
            raw = await _body(request, None if route == _COUNT else account.on_too_large)
            if not account.is_open:
                raise _KeyEnded
            client = request.headers.get("User-Agent", "")
            exchange = form(raw, self.model_name, account.store, self._notice, client, account.repeats)
            if route == _COUNT:
                return web.json_response({"input_tokens": await account.model.count_tokens(exchange.call)})
            is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
            with account.sampling(exchange.call, hash((route, raw)), is_retry=is_retry) as task:
                return await self._respond(request, exchange, task)
        except ConnectionResetError:  # from a write to a client that has hung up
            return web.Response(status=_FAILED)
        except Exception as error:
            return _error_response(form, self._status(error), error)

    async def _respond(
        self, request: web.Request, exchange: Exchange, task: "asyncio.Task[Answer | Exception]"
    ) -> web.StreamResponse:
        """A stream begins only once it needs a keep-alive, so that an error before then has its own HTTP status."""
        stream = web.StreamResponse(headers=_STREAM_HEADERS)
        while not task.done():
            await asyncio.wait([task], timeout=KEEP_ALIVE_SECONDS if exchange.stream else None)
            if not task.done():
                await stream.prepare(request)
                await stream.write(exchange.keep_alive)
        answer = _KeyEnded() if task.cancelled() else task.result()
        if isinstance(answer, Exception):
            status = self._status(answer)
            if not stream.prepared:
                return _error_response(type(exchange), status, answer)
            events = exchange.error_event(status, answer)
        else:
            reply = exchange.reply(answer)
            if not exchange.stream:
                return web.json_response(body=as_json(reply))
            events = b"".join(exchange.events(reply))
        await stream.prepare(request)
        await stream.write_eof(events)
        return stream

    def _account(self, request: web.Request) -> Account:
        headers = request.headers
        for key in (headers.get("Authorization", "").rpartition(" ")[2], headers.get("X-Api-Key", "")):
            if key in self._accounts:
                return self._accounts[key]
        if not self._default:
            raise _HttpRefusal(401, "The API key is missing or unknown, or its episode has ended.")
        # A page's request to another site has an Origin. One that points its own name at 127.0.0.1 has that as Host.
        if "Origin" in headers or not _LOOPBACK.fullmatch(headers.get("Host", "localhost")):
            raise _HttpRefusal(403, "Web pages may not call this server. Send no Origin, and 127.0.0.1 as the Host.")
        return self._default

    def _models(self, name: str) -> Json:
        """Has the fields of both providers. Any name is a model's."""
        model = {"id": name or self.model_name, "object": "model", "created": 0, "owned_by": "mtgrpo"}
        model |= {"type": "model", "display_name": model["id"], "created_at": "1970-01-01T00:00:00Z"}
        page = {"object": "list", "data": [model], "has_more": False, "first_id": model["id"], "last_id": model["id"]}
        return model if name else page

    def _status(self, error: Exception) -> int:
        """Also tells the user of the error, which an agent may well swallow."""
        if not isinstance(error, Refusal):
            logger.debug("A request to the endpoint failed.", exc_info=error)
            self._notice(f"A request to the endpoint failed: {type(error).__name__}: {error}")
            return _FAILED
        if not isinstance(error, _KeyEnded):
            self._notice(f"The endpoint refused a request: {error}")
        return error.status if isinstance(error, _HttpRefusal) else 400

    def _notice(self, text: str) -> None:
        """Once for each cause. Texts that differ only in their numbers have the same cause."""
        text = without_endpoint_keys(text)
        if (cause := re.sub(r"\d+", "", text)) not in self._noticed and len(self._noticed) < MAX_NOTICES:
            self._noticed.add(cause)
            last = " The endpoint gives no further notices." * (len(self._noticed) == MAX_NOTICES)
            logger.warning("%s", printable(text) + last)


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from None


async def _body(request: web.Request, on_too_large: Callable[[int], None] | None) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        if on_too_large:
            on_too_large(max(request.content_length or 0, MAX_REQUEST_BYTES))
        raise _HttpRefusal(413, f"A request may have at most {MAX_REQUEST_BYTES >> 20} MiB.") from None
    except web.RequestPayloadError:
        raise Refusal("The request's body does not fit its Content-Encoding or its length.") from None


def _error_response(form: type[Exchange], status: int, error: Exception) -> web.Response:
    return web.json_response(form.error(status, error), status=status, headers={"x-should-retry": "false"})
