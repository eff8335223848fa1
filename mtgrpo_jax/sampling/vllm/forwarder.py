"""Lets process 0 sample on another host's replicas. Both ways are encrypted, and no control route is behind it."""

import dataclasses
import hashlib
import json
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx2
import tenacity
from aiohttp import web

from mtgrpo_jax.distributed.cipher import Cipher, NotAuthentic
from mtgrpo_jax.distributed.coordination import Cause, HostStopped
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling
from mtgrpo_jax.sampling.vllm.client import ServerFault, exchange
from mtgrpo_jax.sampling.vllm.sampler import Generate

_MAX_REQUEST_BYTES = 16 * 2**20  # two million ids
_BACKLOG = 4096  # a step's episodes connect all at once
_TRIES = 4
_RETRY_SECONDS = 0.5


class Forwarder:
    def __init__(self, replicas: Sequence[Generate], cipher: Cipher) -> None:
        self._cipher = cipher
        self._replicas = {f"/generate/{number}": replica for number, replica in enumerate(replicas)}
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.add_routes(web.post(path, self._generate) for path in self._replicas)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)

    async def start(self, address: str) -> list[str]:
        """Returns a URL for each replica."""
        await self._runner.setup()
        await web.TCPSite(self._runner, address, 0, backlog=_BACKLOG).start()
        host = f"[{address}]" if ":" in address else address
        return [f"http://{host}:{self._runner.addresses[0][1]}{path}" for path in self._replicas]

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _generate(self, request: web.Request) -> web.Response:
        encrypted = await request.read()
        try:
            body = json.loads(self._cipher.decrypt(request.path, encrypted))
        except NotAuthentic:
            return web.Response(status=401, text="The key is wrong.")
        sampling = Sampling(**body["sampling"] | {"stop_ids": frozenset(body["sampling"]["stop_ids"])})
        try:
            generation = await self._replicas[request.path](EpisodeKey(*body["key"]), body["ids"], sampling)
            answer = dataclasses.asdict(generation)
        except RunStopped as error:
            answer = {"error": str(error)}
        return web.Response(body=self._cipher.encrypt(_answer_name(encrypted), json.dumps(answer).encode()))


@dataclass(frozen=True)
class RemoteReplica:
    host: int
    url: str
    cipher: Cipher

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        body = {"key": key, "ids": ids, "sampling": vars(sampling) | {"stop_ids": sorted(sampling.stop_ids)}}
        request = self.cipher.encrypt(urlsplit(self.url).path, json.dumps(body).encode())
        response = await self._post(request)
        try:
            answer = json.loads(self.cipher.decrypt(_answer_name(request), response.content))
        except NotAuthentic:
            problem = f"{self.url} gave {response.status_code}, without the run's key."
            raise HostStopped(Cause(f"Host {self.host}: {problem}")) from None
        if "error" in answer:
            raise HostStopped(Cause(f"Host {self.host}: {answer['error']}"))
        return Generation(**answer)

    async def _post(self, request: bytes) -> httpx2.Response:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(ServerFault),
            wait=tenacity.wait_incrementing(start=_RETRY_SECONDS, increment=_RETRY_SECONDS),
            stop=tenacity.stop_after_attempt(_TRIES),
            reraise=True,
        )
        try:
            return await retrying(exchange, "POST", self.url, None, content=request)
        except ServerFault as fault:
            raise HostStopped(Cause(f"Host {self.host} does not answer at {self.url}: {fault}.")) from fault


def _answer_name(request: bytes) -> str:
    """Ties an answer to its request, so that it cannot be given again for another."""
    return f"answer to {hashlib.sha256(request).hexdigest()}"


def address_towards(host: str, port: int) -> str:
    """Returns this host's address on the network by which it has reached that one."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # only picks a route: nothing is sent
        return route.getsockname()[0]
