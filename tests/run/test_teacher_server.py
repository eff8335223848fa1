"""A teacher's server that is slow, fails or is the wrong one. `tests/sampling/vllm` has the real server."""

import asyncio
import contextlib
import types

import numpy as np
import pytest
from aiohttp import web
from running import metrics, train

from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.learn.samples import Sample
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.run.teacher_checks import check_teacher
from mtgrpo_jax.sampling.vllm.teacher import MOST_REQUESTS, ServedTeacher
from mtgrpo_jax.system.concurrency import BackgroundLoop


@pytest.fixture
def server():
    """It gives the id n a log-prob of -n / 100. It answers 503 to the requests whose numbers are in `failing`."""
    tokenizer = byte_tokenizer()
    state = types.SimpleNamespace(failing=(), requests=0, running=0, most=0, context=4097, shift=0)

    async def models(_):
        return web.json_response({"data": [{"id": "teacher", "max_model_len": state.context}]})

    async def tokenize(request):
        return web.json_response(
            {"tokens": [n + state.shift for n in tokenizer.encode((await request.json())["prompt"])]}
        )

    async def completions(request):
        state.requests += 1
        if state.requests in state.failing:
            return web.Response(status=503, text="busy")
        state.running += 1
        state.most = max(state.most, state.running)
        await asyncio.sleep(0.05)
        state.running -= 1
        body = await request.json()
        entries = [{n: {"logprob": -n / 100}} for n in body["prompt"][1:]]
        following = {"top_logprobs": [{f"token_id:{n}": -n / 100 for n in body.get("logprob_token_ids", ())}]}
        return web.json_response({"choices": [{"prompt_logprobs": [None, *entries], "logprobs": following}]})

    async def start():
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/tokenize", tokenize)])
    app.add_routes([web.post("/v1/completions", completions)])
    runner = web.AppRunner(app)
    with contextlib.closing(BackgroundLoop()) as loop:
        loop.submit(start()).result()
        state.url, state.stop = f"http://127.0.0.1:{runner.addresses[0][1]}", lambda: loop.finish(runner.cleanup())
        yield state
        state.stop()


def scored(settings, sequences):
    teacher = ServedTeacher(resolve(settings), byte_tokenizer(), 320, asyncio.run)
    return teacher.score([Sample(0, ids, np.ones(len(ids), bool)) for ids in sequences], [], [])[0]


def test_requests_are_bounded_sent_once_for_equal_sequences_and_tried_again(server):
    server.failing, sequences = (2, 5), [np.array([1, n % 40, 3], np.int32) for n in range(60)]
    scores = scored({"teacher.url": f"{server.url}/v1/"}, sequences).reshape(-1, 3)
    np.testing.assert_allclose(scores, [[0, -ids[1] / 100, -0.03] for ids in sequences], atol=1e-6)
    assert server.requests == 42 and 1 < server.most <= MOST_REQUESTS


def test_a_server_that_stays_down_stops_the_run(server):
    server.failing = range(10**6)
    with pytest.raises(RunStopped, match=r"has failed for tools.fault_patience=0.3 seconds: .*503: busy"):
        scored({"teacher.url": server.url, "tools.fault_patience": 0.3}, [np.array([1, 2])])


def test_the_start_refuses_a_server_that_cannot_teach(server):
    def check(url=server.url):
        check_teacher(resolve({"teacher.url": url}), byte_tokenizer())

    check()
    server.shift = 1
    with pytest.raises(UserError, match=r"teacher\.url: The teacher's tokenizer differs"):
        check()
    server.context = 4096
    with pytest.raises(UserError, match="--max-model-len=4097"):
        check()
    with pytest.raises(UserError, match=r"teacher\.url: .* is not a URL"):
        check(server.url.removeprefix("http://"))
    server.stop()
    with pytest.raises(UserError, match="does not answer"):
        check()


@pytest.mark.soak
def test_a_run_whose_teacher_goes_down_saves_and_goes_on_later(server, tmp_path):
    settings = {"teacher.url": server.url, "tools.fault_patience": 5, "eval.enabled": False, "checkpoint.every": 0}
    server.failing, server.context = range(4, 10**6), 8192  # the first three requests are the check at the start
    stderr = train(tmp_path, settings | {"sft.steps": 2}, status=1)
    assert "The teacher at" in stderr and "Saved after SFT step 2" in stderr
    server.failing = ()
    assert "Going on after SFT step 2" in train(tmp_path, settings)
    assert [("teacher/kl" in line) for line in metrics(tmp_path)] == [True, True]
