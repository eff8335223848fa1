"""Keys, retries, who may call, and the cost of a call."""

import asyncio
import contextlib
import json
import logging
import socket
import time
from urllib.parse import urlsplit

import aiohttp
import pytest
from chat_families import encode
from episode_bench import KEY, QWEN, TASK
from served_endpoint import ASK, CHAT, MESSAGES, RESPONSES, ROUTES, Served, asking, calling, chat_of, received

from mtgrpo_jax import Episode
from mtgrpo_jax.agents.endpoint import server
from mtgrpo_jax.agents.endpoint.recording import RecordingModel
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.sampling.protocol import Generation

RETRY = {"x-stainless-retry-count": "1"}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def content(result):
    return result[1]["choices"][0]["message"]["content"]


def settle(served):
    """Returns once the server has seen all that was sent before."""
    assert served.post("/models", b"", method="GET")[0] == 200


def test_a_key_works_in_either_header_and_dies_with_its_calls_and_responses():
    with Served("One.", "Two.") as served:
        assert (
            served.post(CHAT, asking(CHAT), {"Authorization": "Bearer other"})[1]["error"]["code"] == "invalid_api_key"
        )
        status, first = served.post(RESPONSES, asking(RESPONSES), {"Authorization": "other", "X-Api-Key": served.key})
        other = {"Authorization": f"Bearer {served.on_loop(served.new_key)}"}
        _, stolen = served.post(RESPONSES, asking(RESPONSES, previous_response_id=first["id"]), other)
        assert (status, stolen["error"]["code"]) == (200, "previous_response_not_found")

        served.script.gate.clear()
        in_flight = served.send(CHAT, asking(CHAT))
        until(lambda: served.script.started == 2)
        body = json.dumps(asking(CHAT)).encode()
        half_sent = served.send(CHAT, body[:5], {"Content-Length": str(len(body))})
        settle(served)
        served.end_keys()
        half_sent.send(body[5:])
        assert (received(in_flight)[0], received(half_sent)[0]) == (401, 401)
        assert served.post(MESSAGES, asking(MESSAGES))[1]["error"]["type"] == "authentication_error"
    assert (served.script.started, served.script.cancelled, len(served.episode().turns)) == (2, 1, 1)


def test_no_key_reaches_a_log_even_from_a_broken_request(caplog):
    caplog.set_level(logging.DEBUG)
    with Served("One.") as served:
        served.post(CHAT, asking(CHAT, **{served.key: 1}))
        served.post(f"/{served.key}", {})
        with socket.create_connection(("127.0.0.1", urlsplit(served.url).port)) as raw:
            raw.sendall(f"POST /v1{CHAT} HTTP/1.1\r\nAuthorization: Bearer {served.key}\0\r\n\r\n".encode())
            assert b" 400 " in raw.recv(100)
    assert caplog.text.count("[secret]") == 2 and served.key[10:30] not in caplog.text


@pytest.mark.parametrize("route", ROUTES)
def test_a_retry_gets_the_same_reply_and_an_honest_repeat_a_new_one(route):
    with Served("One.", "Two.", "Three.") as served:
        first = served.post(route, asking(route))
        assert served.post(route, asking(route), RETRY) == first
        second = served.post(route, asking(route), {"x-stainless-retry-count": "0"})
        assert "Two." in str(second) and served.post(route, asking(route), RETRY) == second
        assert "Three." in str(served.post(route, asking(route, user="its first try never came"), RETRY))
    assert len(served.episode().turns) == 3


def test_retries_of_equal_requests_each_get_their_own_first_try():
    with Served("One.", "Two.", "Three.") as served:
        served.script.gate.clear()
        tries = []
        for number in (1, 2, 3):
            tries.append(served.send(CHAT, asking(CHAT)))
            until(lambda number=number: served.script.started == number)
        for hung_up in tries[:2]:
            hung_up.close()
        settle(served)
        early = served.send(CHAT, asking(CHAT), RETRY)
        settle(served)
        served.on_loop(served.script.gate.set)
        replies = [received(tries[2]), received(early), served.post(CHAT, asking(CHAT), RETRY)]
    assert list(map(content, replies)) == ["Three.", "Two.", "One."] and served.script.started == 3


def test_a_request_that_is_sent_again_after_a_hang_up_is_a_retry_without_saying_so():
    with Served("One.", "Two.") as served:
        served.script.gate.clear()
        with contextlib.closing(served.send(CHAT, asking(CHAT))):
            until(lambda: served.script.started)
        settle(served)
        served.on_loop(served.script.gate.set)
        assert [content(served.post(CHAT, asking(CHAT))) for _ in range(2)] == ["One.", "Two."]
    assert len(served.episode().turns) == 2


def test_without_keys_a_call_that_nobody_waits_for_is_given_up(monkeypatch):
    monkeypatch.setattr(server, "RETRY_SECONDS", 0.01)
    with Served("One.", keyless=True) as served:
        served.script.gate.clear()
        with contextlib.closing(served.send(CHAT, asking(CHAT), {"Authorization": ""})):
            until(lambda: served.script.started)
        until(lambda: served.script.cancelled)
        served.on_loop(served.script.gate.set)
        assert content(served.post(CHAT, asking(CHAT), RETRY | {"Authorization": ""})) == "One."


@pytest.mark.parametrize(("keyless", "live_first"), [(True, False), (True, True), (False, False)])
def test_a_call_whose_client_has_gone_gives_way_to_a_live_one(keyless, live_first, monkeypatch):
    monkeypatch.setattr(server, "RETRY_SECONDS", 999)
    headers, other = {"Authorization": ""} if keyless else {}, asking(CHAT, user="another")
    with Served("One.", keyless=keyless) as served:
        served.script.gate.clear()
        live = served.send(CHAT, other, headers) if live_first else None
        with contextlib.closing(served.send(CHAT, asking(CHAT), headers)):
            until(lambda: served.script.started == 1 + live_first)
        settle(served)
        live = live or served.send(CHAT, other, headers)
        until(lambda: served.script.cancelled == 1)
        served.on_loop(served.script.gate.set)
        assert content(received(live)) == "One."
    assert len(served.episode().turns) == 1


def test_without_keys_programs_may_call_and_web_pages_may_not():
    with Served("One.", keyless=True) as served:
        for headers in ({"Origin": "null"}, {"Origin": served.url[:-3]}, {"Host": "localhost.example"}):
            for method in ("POST", "OPTIONS"):
                assert served.post(CHAT, asking(CHAT), headers | {"Authorization": ""}, method)[0] == 403
        assert (
            content(served.post(CHAT, asking(CHAT), {"Authorization": "Bearer any", "Host": "localhost:1"})) == "One."
        )


def test_notices_are_bounded(caplog):
    with Served("One.") as served:
        served.post(CHAT, asking(CHAT, **{f"{a}{b}": 1 for a in "abcdefghijklm" for b in "abcdefghijklm"}))
    assert len(caplog.messages) == server.MAX_NOTICES and "no further notices" in caplog.messages[-1]


class Instant:
    ids = encode(QWEN, calling(1) + QWEN.eos_token)

    async def generate(self, key, ids, sampling):
        return Generation(self.ids, [-1.0] * len(self.ids), 0)


async def play(episodes, turns, route=CHAT):
    """For each turn, the CPU-seconds until an episode has its reply. They include the client's."""
    config, seconds = RolloutConfig(max_turns=turns, max_episode_tokens=10**6), []
    tool = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "additionalProperties": True}}
    tools, result = [{"type": "function", **tool}], "The sum of the two numbers is 42. " * 6

    async def episode(session):
        transcript, history = RecordingModel(config, chat_of(), Instant(), KEY, 1.0), list(ASK)
        with endpoint.key(transcript) as key:
            for _ in range(turns):
                start, body = time.thread_time(), asking(route, history, tools=tools)
                async with session.post(endpoint.base_url + route, json=body, headers={"X-Api-Key": key}) as response:
                    reply = await response.json()
                seconds.append(time.thread_time() - start)
                if route == CHAT:
                    history.append(message := reply["choices"][0]["message"])
                    history.append({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result})
                else:
                    (call,) = reply["output"]
                    history += [call, {"type": "function_call_output", "call_id": call["call_id"], "output": result}]
        transcript.write(played := Episode(TASK))
        assert len(played.turns) == turns and not played.branches

    async with server.Endpoint("tiny") as endpoint, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as s:
        await asyncio.gather(*(episode(s) for _ in range(episodes)))
    return seconds


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(("episodes", "turns"), [(32, 4), pytest.param(512, 8, marks=pytest.mark.soak)])
def test_it_serves_300_calls_a_second(route, episodes, turns):
    asyncio.run(play(1, 2))  # compiles the template
    start = time.process_time()
    asyncio.run(play(episodes, turns, route))
    rate = episodes * turns / (time.process_time() - start)
    print(f"{rate:.0f} calls a CPU-second")
    assert rate >= 300


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    "turns", [pytest.param(160, marks=pytest.mark.slow), pytest.param(800, marks=pytest.mark.soak)]
)
def test_the_cost_of_a_call_grows_no_faster_than_its_request(route, turns):
    seconds = asyncio.run(play(1, turns, route))
    early, late = (min(seconds[end - 10 : end]) for end in (turns // 4, turns))
    print(f"{early * 1e3:.1f} ms at turn {turns // 4}, and {late * 1e3:.1f} ms at turn {turns}")
    assert late < 6 * early  # a square would give 16
