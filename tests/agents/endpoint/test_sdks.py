"""The real SDKs against the endpoint."""

import functools
import json
import threading

import anthropic
import openai
import pytest
from episode_bench import QWEN
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response
from served_endpoint import ASK, Served, calling, chat_of

from mtgrpo_jax import ToolFault
from mtgrpo_jax.agents.endpoint import server

SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "string"}}}
ADD = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
TURNS = ("<think>\nHm.\n</think>\n\nSo.\n" + calling(1, 2), calling(3), "<think>\nAh.\n</think>\n\nIt is 6 €.")
OPENAI, ANTHROPIC = openai.OpenAI(api_key="unset"), anthropic.Anthropic(api_key="unset")  # copies share their set-up


def openai_of(served):
    return OPENAI.copy(base_url=served.url, api_key=served.key)


def anthropic_of(served):
    return ANTHROPIC.copy(base_url=served.url.removesuffix("/v1"), api_key=served.key)


def add(arguments):
    return f"sum {arguments['a']}{arguments['b']}"


def chat_agent(served, stream):
    """Like the others, it yields each reply's thinking, text and usage."""
    completions, messages = openai_of(served).chat.completions, [{"role": "developer", "content": "Be brief."}, *ASK]
    while True:
        request = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": ADD}]}
        if stream:
            with completions.stream(**request, stream_options={"include_usage": True}) as events:
                for each in events:
                    if each.type == "chunk":
                        ChatCompletionChunk.model_validate(each.chunk.to_dict())
                reply = events.get_final_completion()
        else:
            reply = ChatCompletion.model_validate(completions.create(**request).to_dict())
        message, usage = reply.choices[0].message, reply.usage
        yield (
            getattr(message, "reasoning_content", ""),
            message.content or "",
            usage.prompt_tokens,
            usage.completion_tokens,
        )
        if reply.choices[0].finish_reason != "tool_calls":
            return
        messages.append(message)
        for call in reversed(message.tool_calls):
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": add(json.loads(call.function.arguments))}
            )


def responses_agent(served, stream, history="whole"):
    responses, items, previous = openai_of(served).responses, list(ASK), openai.omit
    while True:
        request = {"model": "any", "instructions": "Be brief.", "input": items, "previous_response_id": previous}
        request["tools"] = [{"type": "function", "strict": True, **ADD}]
        if stream:
            with responses.stream(**request) as events:
                seen = list(events)
                reply = events.get_final_response()
            for each in seen:
                type(each).model_validate(each.to_dict(warnings=False))
            assert [each.sequence_number for each in seen] == list(range(len(seen)))
            assert (
                "".join(each.delta for each in seen if each.type == "response.output_text.delta") == reply.output_text
            )
        else:
            reply = Response.model_validate(responses.create(**request).to_dict())
        thinking = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        yield thinking, reply.output_text, reply.usage.input_tokens, reply.usage.output_tokens
        if reply.output[-1].type != "function_call":
            return
        if history == "previous":
            items, previous = [], reply.id
        for item in reply.output:  # each result comes right after its call
            items += {"whole": [item], "references": [{"type": "item_reference", "id": item.id}]}.get(history, [])
            if item.type == "function_call":
                output = add(json.loads(item.arguments))
                items.append({"type": "function_call_output", "call_id": item.call_id, "output": output})


def anthropic_agent(served, stream):
    client, messages = anthropic_of(served), list(ASK)
    while True:
        request = {"model": "any", "messages": messages, "system": [{"type": "text", "text": "Be brief."}]}
        request["tools"] = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
        request["thinking"] = {"type": "adaptive"}
        counted = client.messages.count_tokens(**request).input_tokens
        if stream:
            with client.messages.stream(**request, max_tokens=500) as events:
                reply = events.get_final_message()
        else:
            reply = anthropic.types.Message.model_validate(client.messages.create(**request, max_tokens=500).to_dict())
        assert counted == reply.usage.input_tokens
        texts = ("".join(getattr(block, kind, "") for block in reply.content) for kind in ("thinking", "text"))
        yield *texts, reply.usage.input_tokens, reply.usage.output_tokens
        if reply.stop_reason != "tool_use":
            return
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": add(call.input)} for call in calls]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


AGENTS = {"chat": chat_agent, "responses": responses_agent, "anthropic": anthropic_agent}
STORED = {each: functools.partial(responses_agent, history=each) for each in ("previous", "references")}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
@pytest.mark.parametrize("name", AGENTS | STORED)
def test_an_episode_with_tools_is_one_sequence_whichever_sdk_plays_it(name, stream, caplog):
    with Served(*TURNS) as served:
        replies = list((AGENTS | STORED)[name](served, stream))
    episode, chat = served.episode(), chat_of().with_tools([{"type": "function", "function": ADD}])
    assert [reply[:2] for reply in replies] == [("Hm.", "So."), ("", ""), ("Ah.", "It is 6 €.")]
    assert [reply[2:] for reply in replies] == [(turn.start, turn.end - turn.start) for turn in episode.turns]
    first, second, third = served.script.turns
    results = [{"role": "tool", "name": "add", "content": f"sum {number}é"} for number in (1, 2, 3)]
    prompt = chat.prompt([{"role": "system", "content": "Be brief."}, *ASK])
    assert episode.token_ids == prompt + first + chat.between(results[:2]) + second + chat.between(results[2:]) + third
    assert not episode.branches and [call.result for call in episode.calls] == ["sum 1é", "sum 2é", "sum 3é"]
    assert [text for text in caplog.messages if "'thinking'" not in text] == []


@both_ways
@pytest.mark.parametrize("name", AGENTS)
def test_a_context_that_is_too_long_has_the_status_and_words_that_clients_look_for(name, stream, caplog):
    with Served(max_episode_tokens=50) as served:
        for _ in range(2):
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
                next(AGENTS[name](served, stream))
    if name == "anthropic":
        assert raised.match(r"prompt is too long: \d+ tokens > 50 maximum")
    else:
        assert raised.match("maximum context length is 50 tokens") and raised.value.code == "context_length_exceeded"
        assert raised.match("context_length_exceeded")  # LangChain reads only the text
    assert sum("rollout.max_episode_tokens=50" in text for text in caplog.messages) == 1


@pytest.mark.parametrize("name", AGENTS)
def test_a_fault_of_the_sampler_is_not_retried(name):
    errors = (openai.APIStatusError, anthropic.APIStatusError)
    with Served(ToolFault("vLLM is gone")) as served, pytest.raises(errors, match="vLLM is gone") as raised:
        next(AGENTS[name](served, False))
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"
    assert isinstance(served.transcript.error, ToolFault)


@pytest.mark.parametrize("name", AGENTS)
def test_a_slow_stream_is_kept_alive_and_can_still_fail(name, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.01)
    write, sent = server.web.StreamResponse.write, threading.Event()

    async def write_then_sample(self, data):
        await write(self, data)
        sent.set()
        served.script.gate.set()

    monkeypatch.setattr(server.web.StreamResponse, "write", write_then_sample)
    with Served(calling(1), ToolFault("vLLM is gone")) as served:
        agent = AGENTS[name](served, True)
        served.script.gate.clear()
        assert next(agent)[3] == len(served.script.turns[0]) and sent.is_set()
        served.script.gate.clear()
        with pytest.raises((openai.APIError, anthropic.APIError), match="vLLM is gone"):
            next(agent)


def test_the_retry_of_an_sdk_that_timed_out_is_no_new_turn(monkeypatch):
    with Served("One.", "Two.") as served:
        client = openai_of(served).copy(max_retries=50, timeout=0.2)
        served.script.gate.clear()

        def back_off(*_, **__):
            if served.script.started:
                served.on_loop(served.script.gate.set)
            return 0

        monkeypatch.setattr(client, "_calculate_retry_timeout", back_off)
        raw = client.chat.completions.with_raw_response.create(model="any", messages=ASK)
    assert raw.retries_taken and raw.parse().choices[0].message.content == "One."
    assert len(served.episode().turns) == served.script.started == 1


def test_limits_and_stop_strings_end_a_reply_in_each_providers_words():
    with Served(*["one two STOP three"] * 5) as served:
        client, messages = openai_of(served), anthropic_of(served).messages
        cut = client.chat.completions.create(model="any", messages=ASK, max_completion_tokens=2)
        assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 2)
        (stopped,) = client.chat.completions.create(model="any", messages=ASK, stop="STOP").choices
        assert (stopped.finish_reason, stopped.message.content.strip()) == ("stop", "one two")
        *_, last = client.responses.create(model="any", input="Add.", max_output_tokens=2, stream=True)
        assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
        assert messages.create(model="any", messages=ASK, max_tokens=2).stop_reason == "max_tokens"
        with messages.stream(model="any", messages=ASK, max_tokens=99, stop_sequences=["STOP"]) as events:
            reply = events.get_final_message()
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "STOP")


def test_anthropics_prefill_and_is_error_reach_the_episode_and_thinking_is_shown_only_if_asked_for():
    with Served(" 4.", "<think>\nHm.\n</think>\n\nSo.\n" + calling(1), "No.") as served:
        tools = [{"name": "add", "input_schema": SCHEMA}]
        ask = functools.partial(anthropic_of(served).messages.create, model="any", max_tokens=200, tools=tools)
        history = [*ASK, {"role": "assistant", "content": "It is"}]
        reply = ask(messages=history)
        assert reply.content[0].text == " 4." and QWEN.decode(served.script.asked[0][0]).endswith("assistant\nIt is")
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Check."}]
        text, call = ask(messages=history).content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "broken", "is_error": True}
        ask(messages=[*history, {"role": "assistant", "content": [text, call]}, {"role": "user", "content": [result]}])
    episode = served.episode()
    assert not episode.branches and [(call.result, call.ok) for call in episode.calls] == [("broken", False)]


def test_both_sdks_list_the_model_from_either_form_of_the_url():
    with Served() as served:
        for client in (openai_of(served), anthropic_of(served)):
            for url in (served.url, served.url.removesuffix("/v1")):
                assert [model.id for model in client.copy(base_url=url).models.list()] == ["tiny"]
            assert client.models.retrieve("other").id == "other"
