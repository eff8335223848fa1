"""From each provider's JSON to a call, a notice or a refusal."""

import copy
import json
import random

import pytest
from served_endpoint import ASK, CHAT, MESSAGES, RESPONSES, ROUTES, Served, asking, calling

from mtgrpo_jax.agents.endpoint import exchange as exchanges
from mtgrpo_jax.agents.endpoint.calls import Completion, Refusal
from mtgrpo_jax.agents.endpoint.chat_completions import ChatCompletion
from mtgrpo_jax.agents.endpoint.exchange import Answer
from mtgrpo_jax.agents.endpoint.fields import MAX_ENTRIES
from mtgrpo_jax.agents.endpoint.messages import AnthropicMessage
from mtgrpo_jax.agents.endpoint.repeats import Repeats
from mtgrpo_jax.agents.endpoint.responses import Response
from mtgrpo_jax.agents.endpoint.server import MAX_REQUEST_BYTES
from mtgrpo_jax.agents.endpoint.store import ResponseStore

FORMS = {CHAT: ChatCompletion, RESPONSES: Response, MESSAGES: AnthropicMessage}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("add", "b")],
    RESPONSES: [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in ("add", "b")],
    MESSAGES: [{"name": name, "input_schema": {"type": "object"}} for name in ("add", "b")],
}


def says(role, content, **fields):
    return {"role": role, "content": content} | fields


def text(words, kind="text"):
    return {"type": kind, "text": words}


def read(route, body, notices=None, store=None):
    notice = pytest.fail if notices is None else notices.append
    return FORMS[route](json.dumps(body).encode(), "tiny", store or ResponseStore(), notice)


CALLS = [{"id": id, "type": "function", "function": {"name": id, "arguments": '{"x": 1}'}} for id in "ab"]
CONVERSATIONS = {
    CHAT: [
        *(says("system", "One."), says("developer", [text("Two.")]), says("user", [text("Q"), text("R")])),
        *(says("assistant", "So.", reasoning_content="Hm."), says("assistant", None, tool_calls=CALLS)),
        *(says("tool", "B", tool_call_id="b"), says("system", "Hurry."), says("tool", [text("A")], tool_call_id="a")),
    ],
    RESPONSES: [
        *(says("system", "One."), says("developer", "Two."), says("user", [text("Q\nR", "input_text")])),
        {"type": "reasoning", "id": "rs", "summary": [text("Hm.", "summary_text")]},
        says("assistant", [text("So.", "output_text")], type="message", id="msg"),
        *({"type": "function_call", "call_id": id, "name": id, "arguments": '{"x": 1}'} for id in "ab"),
        says("developer", "Hurry."),
        *({"type": "function_call_output", "call_id": id, "output": id.upper()} for id in "ba"),
    ],
    MESSAGES: [
        *(says("system", "One."), says("system", "Two."), says("user", [text("Q"), text("R")])),
        says("assistant", [{"type": "thinking", "thinking": "Hm.", "signature": ""}, text("So"), text(".")]),
        says("assistant", [{"type": "tool_use", "id": id, "name": id, "input": {"x": 1}} for id in "ab"]),
        says("user", [{"type": "tool_result", "tool_use_id": id, "content": [text(id.upper())]} for id in "ba"]),
        says("system", "Hurry."),
    ],
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_providers_form_of_a_conversation_gives_the_same_messages(route):
    calls = [{"type": "function", "function": {"name": id, "arguments": {"x": 1}}} for id in "ab"]
    assert read(route, asking(route, CONVERSATIONS[route])).call.messages == [
        *(says("system", "One.\n\nTwo."), says("user", "Q\nR")),
        says("assistant", "So.", reasoning_content="Hm.", tool_calls=calls),
        *(says("tool", "A", name="a"), says("tool", "B", name="b"), says("user", "Hurry.")),
    ]


def test_ids_that_a_client_uses_again_stay_with_their_own_turn():
    turn = [says("assistant", None, tool_calls=[CALLS[0]] * 2), *(says("tool", n, tool_call_id="a") for n in "12")]
    messages = read(CHAT, asking(CHAT, [*ASK, *turn, *turn])).call.messages
    assert [message["content"] for message in messages] == ["Add.", "", "1", "2", "", "1", "2"]


def test_a_last_message_of_the_assistant_is_a_prefill_for_openai_only_if_the_request_says_so():
    body = asking(CHAT, [*ASK, says("assistant", "It is")])
    assert read(CHAT, body).call.messages == body["messages"]
    call = read(CHAT, body | {"continue_final_message": True, "add_generation_prompt": False}).call
    assert (call.messages, call.prefill) == (ASK, "It is")


@pytest.mark.parametrize(
    ("route", "choice", "shown"),
    [
        (CHAT, "auto", ["add", "b"]),
        (CHAT, "none", []),
        (CHAT, "required", ["add", "b"]),
        (MESSAGES, {"type": "any"}, ["add", "b"]),
        (CHAT, {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[CHAT][1:]}}, ["b"]),
        (RESPONSES, {"type": "allowed_tools", "mode": "auto", "tools": TOOLS[RESPONSES][1:]}, ["b"]),
        (MESSAGES, {"type": "none"}, []),
    ],
)
def test_the_model_is_shown_only_the_tools_that_it_may_call(route, choice, shown):
    tools = read(route, asking(route, tools=TOOLS[route], tool_choice=choice)).call.tools
    assert [each["function"]["name"] for each in tools] == shown


def test_a_client_that_takes_one_call_at_a_time_gets_the_first(caplog):
    with Served(*[calling(1, 2)] * 3) as served:
        for route in ROUTES:
            one = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
            fields = one if route == MESSAGES else {"parallel_tool_calls": False}
            reply = json.dumps(served.post(route, asking(route, tools=TOOLS[route], **fields))[1]).replace("\\", "")
            assert '"a": 1' in reply and '"a": 2' not in reply
    assert len(caplog.messages) == 1 and "only the first" in caplog.text


def test_only_fields_that_ask_for_something_get_a_notice():
    harmless = {"n": 1, "user": "u", "store": False, "frequency_penalty": 0.0, "logprobs": False, "logit_bias": {}}
    read(CHAT, asking(CHAT, seed=None, response_format={"type": "text"}, stream_options={}, **harmless))
    read(RESPONSES, asking(RESPONSES, include=["reasoning.encrypted_content"], truncation="disabled", background=False))
    for route, name, fields in [
        *((CHAT, name, {name: 0.5}) for name in ("presence_penalty", "reasoning_effort", "made_up")),
        (CHAT, "seed", {"seed": 0}),
        (CHAT, "logit_bias", {"logit_bias": {"1": 5}}),
        (RESPONSES, "verbosity", {"text": {"verbosity": "low"}}),
        (MESSAGES, "top_k", {"top_k": 5}),
    ]:
        read(route, asking(route, **fields), notices := [])
        assert len(notices) == 1 and f"'{name}' has no effect" in notices[0]


def parts(kind):
    return [says("user", [text("See."), {"type": kind}])]


REFUSED = [
    (CHAT, {"n": 2}, "n above 1"),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "add"}}}, "forced tool"),
    (MESSAGES, {"tool_choice": {"type": "tool"}}, "forced tool"),
    (RESPONSES, {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]}, "Only function"),
    *((CHAT, {"response_format": {"type": kind}}, "JSON schema") for kind in ("json_schema", "json_object")),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format asks for a JSON schema"),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "JSON schema"),
    (MESSAGES, {"output_format": {"type": "json_schema"}}, "JSON schema"),
    (CHAT, {"guided_regex": "a+"}, "constrains the reply"),
    *(
        (CHAT, {"messages": parts(kind)}, f"content[1].type is '{kind}'")
        for kind in ("image_url", "input_audio", "file")
    ),
    *((RESPONSES, {"input": parts(kind)}, "no images") for kind in ("input_image", "input_file")),
    *((MESSAGES, {"messages": parts(kind)}, "no images") for kind in ("image", "document")),
    (CHAT, {"modalities": ["text", "audio"]}, "no audio"),
    (CHAT, {"web_search_options": {}}, "hosted tool"),
    (CHAT, {"functions": [{"name": "add"}]}, "Use tools"),
    *((route, {"tools": [{"type": "web_search"}]}, "no hosted") for route in ROUTES),
    (MESSAGES, {"mcp_servers": [{}]}, "hosted tools"),
    (RESPONSES, {"input": [{"type": "web_search_call"}]}, "Only messages"),
    *((RESPONSES, {name: True}, f"{name} ") for name in ("background", "conversation", "prompt")),
    (RESPONSES, {"previous_response_id": "resp_0"}, "previous_response_id was not found"),
    (RESPONSES, {"input": [{"id": "msg_0"}]}, "input[0].id was not found"),
    (CHAT, {"messages": [*ASK, says("tool", "4", tool_call_id="a")]}, "names no call"),
    (CHAT, {"messages": [says("robot", "")]}, "messages[0].role: Input should be 'system'"),
    (CHAT, {"messages": []}, "no message"),
    (CHAT, {"max_tokens": 0}, "max_tokens: Input should be greater than 0"),
    (CHAT, {"max_tokens": True}, "max_tokens: Input should be a valid integer"),
    (CHAT, {"temperature": float("nan")}, "temperature: "),
    (CHAT, {"stop": ["a"] * 65}, "at most 64"),
    (CHAT, {"tools": TOOLS[CHAT] * 513}, "at most 1024 tools"),
    (
        RESPONSES,
        {"input": [{"type": "function_call", "call_id": "a", "name": "a", "arguments": "{"}]},
        "not valid JSON",
    ),
]


def test_each_refusal_names_its_cause_in_the_providers_form_with_one_notice(caplog):
    with Served() as served:
        for route, fields, words in REFUSED:
            for stream in (False, True):
                status, body = served.post(route, asking(route, stream=stream) | fields)
                assert status == 400 and words in body["error"]["message"], (fields, body)
                assert body["error"]["type"] == "invalid_request_error"
                assert body.get("type") == ("error" if route == MESSAGES else None)
            assert caplog.text.count(body["error"]["message"]) == 1
    assert not served.script.started


def test_a_body_that_is_no_request_is_refused_and_the_next_is_served(caplog):
    with Served("Fine.") as served:
        for body, words in [
            *((raw, "not valid JSON") for raw in (b"", b'{"messages": [', b'{"n": %s}' % (b"9" * 5000))),
            (b"[]", "The request: Input should be a valid dictionary"),
            (b'{"a": "\xff"}', "not UTF-8"),
            *((b'{"a": %s%s}' % (b"[" * depth, b"]" * depth), "more than 100 levels") for depth in (100, 100_000)),
        ]:
            for route in ROUTES:
                status, reply = served.post(route, body)
                assert status == 400 and words in reply["error"]["message"]
        assert served.post(CHAT, b"{}", {"Content-Encoding": "gzip"})[0] == 400
        status, reply = served.post(MESSAGES, b" " * (MAX_REQUEST_BYTES + 1))
        assert (status, reply["error"]) == (
            413,
            {"type": "request_too_large", "message": "A request may have at most 16 MiB."},
        )
        assert (served.post("/embeddings", {})[0], served.post(CHAT, b"", method="GET")[0]) == (404, 405)
        assert served.post(CHAT, b"\xef\xbb\xbf" + json.dumps(asking(CHAT)).encode() + b" " * 2**21)[0] == 200
    assert "Traceback" not in caplog.text


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


@pytest.mark.parametrize("route", ROUTES)
def test_a_wrong_type_in_any_place_is_a_refusal_or_harmless(route):
    body = copy.deepcopy(asking(route, CONVERSATIONS[route], tools=TOOLS[route]))
    names = "n stream stream_options stop stop_sequences temperature top_p max_tokens max_output_tokens tool_choice"
    names += " text reasoning thinking system instructions store previous_response_id output_config response_format"
    body |= dict.fromkeys(names.split())
    refused = 0
    for owner, key in list(places(body)):
        right = owner[key]
        for owner[key] in (None, True, -1, 1e999, "x", [], [[]], {}, {"type": {}}, [{"type": []}]):
            try:
                exchange = read(route, body, [])
            except Refusal:
                refused += 1
                continue
            assert all(isinstance(message["content"], str) for message in exchange.call.messages)
            assert list(exchange.events(exchange.reply(Answer(Completion("Hm.", "So.", [], "stop", 1, 1)))))
        owner[key] = right
    assert refused > 300


def test_half_a_surrogate_pair_is_replaced_and_a_whole_one_is_kept():
    call = {"id": "a", "function": {"name": "a", "arguments": json.dumps({"x": "\udc00"})}}
    body = asking(CHAT, [says("user", "😀 \ud83d"), says("assistant", "", tool_calls=[call])])
    user, assistant = read(CHAT, body, notices := []).call.messages
    assert user["content"] == "😀 \ufffd" and assistant["tool_calls"][0]["function"]["arguments"] == {"x": "\ufffd"}
    assert "surrogate" in notices[0]
    assert read(CHAT, asking(CHAT, [says("user", "😀 \\ud83d")])).call.messages[0]["content"] == "😀 \\ud83d"


class NoRepeats(Repeats):
    def read(self, raw, parse):
        return None


def outcome(route, raw, repeats):
    try:
        return FORMS[route](raw, "tiny", ResponseStore(), print, repeats=repeats).call
    except Refusal as refusal:
        return str(refusal)


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_is_read_alike_whatever_came_before_it(route):
    rng, repeats, count, calls = random.Random(0), Repeats(), 1, []
    conversation = [*CONVERSATIONS[route], says("assistant", "é 😀"), says("user", "\u4e2d")] * 3
    for _ in range(400):
        count = count % len(conversation) + 1 if rng.random() < 0.9 else rng.randrange(len(conversation))
        items = conversation[:count]
        if items and rng.random() < 0.2:
            items[rng.randrange(count)] = rng.choice(conversation)
        tools, system = TOOLS[route][: rng.choice([0, 1, 2, 2, 2])], rng.choice(["A"] * 9 + ["B"])
        body = asking(route, items, tools=tools, system=system, instructions=system)
        raw = json.dumps(body, ensure_ascii=False, indent=rng.choice([None] * 9 + [1])).encode()
        if rng.random() < 0.15:
            at = rng.randrange(len(raw) + 1)
            raw = raw[:at] + rng.choice([b"", b",", b"]", b"1", b"\xff"]) + raw[at + 1 :]
        calls.append((outcome(route, raw, repeats), outcome(route, raw, NoRepeats())))
    assert all(ours == plain for ours, plain in calls)  # only now, since a later request must not change a call
    assert 100 < sum(not isinstance(plain, str) for _, plain in calls) < 400


@pytest.mark.parametrize("route", ROUTES)
def test_tools_and_messages_that_a_key_sends_again_are_not_read_again(route, monkeypatch):
    parsed, parse_json, repeats, calls = [], exchanges.parse_json, Repeats(), []
    monkeypatch.setattr(exchanges, "parse_json", lambda text, *rest: parsed.append(text) or parse_json(text, *rest))
    for count in (5, 6):
        items = [says("assistant" if n % 2 else "user", f"Text {n}.") for n in range(2 * count + 1)]
        calls.append(outcome(route, json.dumps(asking(route, items, tools=TOOLS[route])).encode(), repeats))
    assert "".join(parsed).count("Text") == 13
    assert calls[0].tools is calls[1].tools and calls[0].messages[5] is calls[1].messages[5]


@pytest.mark.parametrize("route", ROUTES)
def test_a_vast_number_of_tiny_items_is_refused_before_any_is_read(route):
    with pytest.raises(Refusal, match=f"at most {MAX_ENTRIES} entries"):
        read(route, asking(route, [{}] * (MAX_ENTRIES + 1)))


def stored_response(store, items, **fields):
    exchange = read(RESPONSES, asking(RESPONSES, items, **fields), store=store)
    return exchange.reply(Answer(Completion("", "So.", [], "stop", 1, 1)))


def test_the_store_grows_by_what_is_new_even_if_each_request_holds_the_whole_history():
    store, items, sizes = ResponseStore(), [], []
    for _ in range(40):
        items.append(says("user", "x" * 1000))
        items += stored_response(store, items)["output"]
        sizes.append(store.bytes)
    assert sizes[-1] == 40 * sizes[0]


def test_a_full_store_drops_what_was_used_longest_ago_and_store_false_keeps_nothing():
    store = ResponseStore(50_000)
    old, going_on = (stored_response(store, [says("user", name)])["id"] for name in "ab")
    for number in range(10):
        stored_response(store, [says("user", f"{number}" * 5000)])
        going_on = stored_response(store, ASK, previous_response_id=going_on)["id"]
    assert (
        store.bytes <= 50_000
        and len(json.loads(store.conversation(going_on))) == 22
        and store.conversation(old) is None
    )
    exchange = read(RESPONSES, asking(RESPONSES) | {"store": False}, store=store)
    assert store.conversation(exchange.reply(Answer(Completion("", "", [], "stop", 1, 1)))["id"]) is None
