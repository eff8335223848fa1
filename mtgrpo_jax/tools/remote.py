"""Transports to a server behind a URL, which keep the HTTP status that the SDK would drop."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS

from mtgrpo_jax.tools.limits import retry_after_seconds
from mtgrpo_jax.tools.server_file import ServerSpec
from mtgrpo_jax.tools.stdio import MAX_MESSAGE

_REFUSALS = (401, 402, 429)
# A call's arguments can cause these: they are too large, a firewall dislikes them, or the tool fails or hangs on them.
_AMBIGUOUS = (400, 403, 413, 422, 500, 504, 524)
_SESSION = "mcp-session-id"
_CONNECT_TIMEOUT = 30.0  # seconds; all other deadlines are the pool's


class BadStatus(httpx2.RequestError):
    """An HTTP error status. The SDK fails only the call that met a `RequestError`, and gives this as the cause."""

    def __init__(self, response: httpx2.Response, reason: str = "") -> None:
        status = f"it answered HTTP {response.status_code} {response.reason_phrase}".strip()
        super().__init__(f"{status}: {reason}" if reason else status)
        self.refused = response.status_code in _REFUSALS
        self.ambiguous = response.status_code in _AMBIGUOUS
        self.session_lost = response.status_code in (400, 404)
        # Servers answer 400 for a session that they do not know, but outside a session it may come from the tool.
        self.not_run = self.session_lost and (response.status_code == 404 or _SESSION in response.request.headers)
        self.retry_after = retry_after_seconds(response.headers)


@contextlib.asynccontextmanager
async def remote_transport(spec: ServerSpec, on_end: Callable[[str], None]) -> AsyncIterator[Any]:
    """`on_end` gets the reason when no more messages can come."""

    async def check(response: httpx2.Response) -> None:
        if not response.is_error:
            return
        if spec.transport == "sse":  # the SDK stops sending after any error, and leaves calls waiting
            on_end(str(BadStatus(response)))
        elif response.request.method == "POST" and await _is_fault(response):
            raise BadStatus(response, str((await _rpc_error(response)).get("message", "")))

    def client(**_: Any) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=spec.headers,
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [check]},
        )

    if spec.transport == "sse":
        factory: Any = client
        async with sse_client(spec.url, httpx_client_factory=factory, max_sse_event_size=MAX_MESSAGE) as streams:
            yield streams
    else:
        async with (
            client() as http,
            streamable_http_client(
                spec.url, http_client=http, max_sse_event_size=MAX_MESSAGE, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


async def _is_fault(response: httpx2.Response) -> bool:
    if response.status_code in (*_REFUSALS, 403):
        return True
    if json.loads(response.request.content).get("method") == "server/discover":
        return False  # older servers answer this probe with all kinds of errors
    return (await _rpc_error(response)).get("code") != INVALID_PARAMS


async def _rpc_error(response: httpx2.Response) -> dict[str, Any]:
    try:
        return dict(json.loads(await response.aread())["error"])
    except (ValueError, LookupError, TypeError):
        return {}
