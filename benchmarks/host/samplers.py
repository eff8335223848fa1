"""What the two samplers spend on the host for each request, where the device or the server answers at once."""

import asyncio
import dataclasses
import multiprocessing
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import orjson
from aiohttp import web

from benchmarks.host.measuring import Figures, Size, cpu_seconds
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.sampling.embedded import sampler as embedded
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampler, Sampling
from mtgrpo_jax.sampling.vllm.client import Client
from mtgrpo_jax.sampling.vllm.sampler import VllmSampler

_VOCAB = 150_000
_CACHED_EPISODES = 32  # that the embedded sampler's cache holds whole


def vllm_client(size: Size) -> Figures:
    """Routing, counting tokens, HTTP and JSON. The server is a stand-in in another process, which is not counted."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(Path(folder, "socket")))
        listener.listen(4096)
        server = multiprocessing.get_context("spawn").Process(target=_serve, args=(listener, _sampled(size)))
        server.start()
        listener.close()  # so that requests fail, and do not wait, if the server has ended
        client = Client(f"unix:{path}", patience=600)

        async def generate(key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
            sampled = await client.generate("policy", ids, sampling, seed=key.entropy(len(ids)), salt="weights")
            return Generation(sampled.ids, sampled.logprobs, version=0)

        try:
            sampler = VllmSampler([generate], groups=size.episodes // size.group_size, group_size=size.group_size)
            return asyncio.run(_play(sampler, size))
        finally:
            server.kill()
            server.join()


def embedded_sampler(size: Size) -> Figures:
    """Queueing, admission and the prefix cache. A stand-in takes the place of the stepper, so no burst is planned."""
    config = RolloutConfig(max_turns=size.turns, max_episode_tokens=2 * size.tokens)
    config = dataclasses.replace(config, cache_tokens=_CACHED_EPISODES * size.tokens)
    with (
        mock.patch.object(embedded, "_make_stepper", lambda spec, index, rows: _InstantStepper(index)),
        mock.patch.object(embedded.decoding, "sampling_spec"),
    ):
        sampler = embedded.EmbeddedSampler(mock.Mock(**{"architecture.recurrent": None}), config)
    return asyncio.run(_play(sampler, size, sampler.work))


class _InstantStepper:
    def __init__(self, index: Any) -> None:
        self._index = index
        self._rng = np.random.default_rng(0)

    def advance(self, weights: Any, requests: list[Any]) -> int:
        tokens = 0
        for request in requests:
            request.ids += self._rng.integers(0, _VOCAB, request.left).tolist()
            request.logprobs += [-1.0] * request.left
            tokens += self._index.extend(request.key, request.ids, request.missing(self._index) - 1).size
        return tokens


def _sampled(size: Size) -> int:
    return size.tokens // size.turns // 3


async def _play(sampler: Sampler, size: Size, work: Callable[[], Any] | None = None) -> Figures:
    sampling = Sampling(max_tokens=_sampled(size), temperature=1.0, top_p=1.0, stop_ids=frozenset())
    rng, vocabulary = np.random.default_rng(1), np.array(range(_VOCAB), object)

    def text(length: int) -> list[int]:
        return vocabulary[rng.integers(0, _VOCAB, length)].tolist()

    async def episode(key: EpisodeKey, ids: list[int]) -> None:
        for _ in range(size.turns):
            ids += (await sampler.generate(key, ids, sampling)).ids + text(2 * sampling.max_tokens - 2)
        sampler.release(key)

    figures: Figures = {}
    prompt = text(size.turns)
    keys = [EpisodeKey(0, "grpo", 0, *divmod(number, size.group_size)) for number in range(size.episodes)]
    with cpu_seconds(figures, "cpu_s"):
        playing = asyncio.gather(*(episode(key, list(prompt)) for key in keys))
        while work and not playing.done():
            work()
            for _ in range(3):  # an answer takes so many rounds of the event loop to become the next request
                await asyncio.sleep(0)
        await playing
    return figures | {"cpu_ms_per_request": 1000 * figures["cpu_s"] / (size.episodes * size.turns)}


def _serve(listener: socket.socket, tokens: int) -> None:
    """Answers in the form of vLLM's /inference/v1/generate."""
    ids = np.random.default_rng(0).integers(0, _VOCAB, tokens).tolist()
    entries = [{"token": f"token_id:{token}", "logprob": -token / _VOCAB, "bytes": None} for token in ids]
    logprobs = {"content": [entry | {"top_logprobs": [entry]} for entry in entries]}
    choice = {"token_ids": ids, "logprobs": logprobs, "finish_reason": "length", "weight_versions": None}
    answer = orjson.dumps({"choices": [choice]})

    async def generate(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response(body=answer)

    app = web.Application(client_max_size=2**28)
    app.router.add_post("/inference/v1/generate", generate)
    web.run_app(app, sock=listener, print=None, backlog=4096)
