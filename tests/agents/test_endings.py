"""How an agent's episode ends and is scored: with a call, at a limit, and with results that may be errors."""

import contextlib
import dataclasses
import os
import shlex
import sys
import threading
import urllib.error

import pytest
from agent_bench import ask, call_text, play
from episode_bench import TASK

from mtgrpo_jax.agents.endpoint import limits, server
from mtgrpo_jax.rollout import rewards

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("add", "finish")]
ADDING = dataclasses.replace(TASK, extra={"expected_tools": ["add"]})


def looping(result="3", on_refusal=None, **marks):
    """An agent that ends at the tool `finish`. `on_refusal` gets its messages, and may change them."""

    def agent(task, endpoint):
        messages = list(task.messages)
        while True:
            try:
                reply = ask(endpoint, messages, tools=TOOLS)
            except urllib.error.HTTPError as error:
                if error.code != 400 or not on_refusal:
                    raise
                on_refusal(messages)
                continue
            if "tool_calls" not in reply or (call := reply["tool_calls"][0])["function"]["name"] == "finish":
                return "hello"
            messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": result} | marks]

    return agent


@pytest.mark.parametrize("max_turns", [2, 3])
def test_an_agent_that_finishes_with_a_call_ends_as_an_answer(max_turns):
    env = {"rewards": ("expected_tools", "format")}
    turns = call_text("add"), call_text("finish")
    episode = play(looping(is_error=False), *turns, task=ADDING, env=env, max_turns=max_turns)
    assert (episode.end_reason, [call.ok for call in episode.calls]) == ("answer", [True, True])
    assert episode.rewards == pytest.approx({"expected_tools": 1, "format": 1})


def test_a_finishing_call_that_breaks_its_schema_has_failed():
    assert not play(looping(), call_text("finish", a="x")).calls[0].ok


def test_an_agent_that_runs_out_of_its_own_turns_without_an_answer_ends_at_the_limit():
    episode = play(lambda task, end: ask(end, task.messages, tools=TOOLS) and None, call_text("add"), max_turns=1)
    assert (episode.end_reason, episode.calls[0].ok) == ("max_turns", False)


def test_expected_tools_does_not_pay_for_a_result_that_may_be_an_error(caplog):
    rewards._warn_of_unconfirmed_calls.cache_clear()
    env = {"rewards": ("expected_tools",)}
    assert play(looping("The disk is full."), call_text("add"), "hello", task=ADDING, env=env).reward == 0.5
    assert "env.agent_tool_error" in caplog.text


@pytest.mark.parametrize(
    ("settings", "on_refusal"),
    [
        ({"max_turns": 1}, lambda messages: None),
        ({"max_episode_tokens": 1000}, lambda messages: None),
        ({"max_episode_tokens": 1000}, lambda messages: messages.append({"role": "user", "content": "Try again."})),
    ],
)
def test_an_agent_that_retries_a_refusal_is_ended_and_scored(settings, on_refusal):
    episode = play(looping("1 " * 999, on_refusal), call_text("add"), **settings)
    assert (episode.end_reason, episode.reward, episode.answer) == (*settings, 0, "")
    assert episode.calls[0].result == "1 " * 999 and "was ended" in episode.notes["agent"]


def test_an_agent_that_retries_a_request_that_is_too_large_to_be_read_is_ended_too(monkeypatch):
    monkeypatch.setattr(server, "MAX_REQUEST_BYTES", 2000)

    def agent(task, endpoint):
        ask(endpoint, task.messages)
        for _ in range(500):
            try:
                ask(endpoint, [{"role": "user", "content": "x" * 3000}])
            except urllib.error.HTTPError as error:
                if error.code != 413:
                    raise

    episode = play(agent, "hello")
    assert episode.end_reason == "max_episode_tokens" and "was ended" in episode.notes["agent"]


RETRYING = """
import contextlib, os, sys, urllib.request
print(os.getpid(), file=sys.stderr)
body, headers = b'{"messages": [{"role": "user", "content": "Go."}]}', {"X-Api-Key": os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
while True:
    with contextlib.suppress(OSError):
        urllib.request.urlopen(urllib.request.Request(url, body, headers))
"""


def test_a_command_that_retries_for_ever_is_killed():
    episode = play(shlex.join([sys.executable, "-c", RETRYING]), "So.", max_turns=1)
    assert (episode.end_reason, episode.reward) == ("max_turns", 0)
    with pytest.raises(ProcessLookupError):
        os.kill(int(episode.notes["agent"].split()[-1]), 0)


def test_an_agent_that_waits_after_its_last_turn_is_ended(monkeypatch):
    monkeypatch.setattr(limits, "GRACE_SECONDS", 0.01)
    released = threading.Event()
    episode = play(looping(on_refusal=lambda messages: released.wait()), call_text("add"), max_turns=1)
    released.set()
    assert (episode.end_reason, episode.error) == ("max_turns", "")


def test_an_agent_that_takes_the_refusal_keeps_its_answer():
    def agent(task, endpoint):
        with contextlib.suppress(urllib.error.HTTPError):
            while True:
                ask(endpoint, task.messages)
        return "hello"

    episode = play(agent, "So.", max_turns=1)
    assert (episode.end_reason, episode.reward) == ("max_turns", 1)


def test_an_agent_may_compact_its_history_in_many_tries():
    def shorten(messages):
        messages[-1]["content"] = messages[-1]["content"][:-200]

    episode = play(looping("1 " * 2000, shorten), call_text("add"), "hello", max_episode_tokens=1000)
    assert (episode.end_reason, episode.reward, len(episode.turns)) == ("answer", 1, 2)
