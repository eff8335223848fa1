"""The client's connections, against a stand-in on a Unix socket."""

import asyncio
import contextlib
import tempfile

import pytest
from aiohttp import web

from mtgrpo_jax.sampling.vllm.client import Client, ServerFault


@contextlib.asynccontextmanager
async def client_of(tokenize, patience=60):
    app = web.Application()
    app.router.add_post("/tokenize", tokenize)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        await web.UnixSite(runner, f"{folder}/http").start()
        try:
            yield Client(f"unix:{folder}/http", patience)
        finally:
            await runner.cleanup()


def test_hundreds_of_requests_are_in_flight_at_once_and_none_is_logged(caplog):
    caplog.set_level("INFO", "httpx2")
    all_arrived = asyncio.Barrier(300)  # more than the socket's backlog

    async def tokenize(request):
        await all_arrived.wait()
        return web.json_response({"tokens": [int((await request.json())["prompt"])]})

    async def main():
        async with client_of(tokenize) as client:
            return await asyncio.gather(*(client.tokenize("policy", str(number)) for number in range(300)))

    assert asyncio.run(main()) == [[number] for number in range(300)]
    assert not [record for record in caplog.records if record.name == "httpx2"]


def test_a_request_that_runs_out_of_time_hangs_up():
    hung_up = asyncio.Event()

    async def tokenize(request):
        try:
            await asyncio.Event().wait()
        finally:
            hung_up.set()

    async def main():
        async with client_of(tokenize, patience=0.3) as client:
            with pytest.raises(ServerFault, match="no answer in time"):
                await client.tokenize("policy", "1")
            await asyncio.wait_for(hung_up.wait(), 60)

    asyncio.run(main())
