"""Requests in the shapes that third-party agents send, and what the rewards then see."""

import json
import threading

import pytest
from chat_families import tokenizer_of
from episode_bench import QWEN
from served_endpoint import ASK, CHAT, MESSAGES, RESPONSES, ROUTES, Served, asking, calling

from mtgrpo_jax.agents.endpoint.verdicts import fits_schema, worked
from mtgrpo_jax.chat.tokens import Tokens
from mtgrpo_jax.monitor.metrics import episode_metrics

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}, "required": ["a"]}
FUNCTION = {"type": "function", "name": "add", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [FUNCTION],
    MESSAGES: [{"name": "add", "input_schema": SCHEMA}],
}


class Client:
    """Keeps a history in one provider's form."""

    def __init__(self, served, route, **fields):
        self.served, self.route, self.history = served, route, list(ASK)
        self.fields = {"tools": TOOLS[route]} | fields

    def ask(self, **fields):
        """Adds the reply to the history, and returns its calls."""
        status, reply = self.served.post(self.route, asking(self.route, self.history, **self.fields | fields))
        assert status == 200, reply
        if self.route == CHAT:
            self.history.append(reply["choices"][0]["message"])
            return self.history[-1].get("tool_calls", [])
        if self.route == RESPONSES:
            self.history += reply["output"]
            return [item for item in reply["output"] if item["type"] == "function_call"]
        self.history.append({"role": "assistant", "content": reply["content"]})
        return [block for block in reply["content"] if block["type"] == "tool_use"]

    def rewrite(self, call, **arguments):
        if self.route == MESSAGES:
            call["input"] = arguments
        else:
            call.get("function", call)["arguments"] = json.dumps(arguments)

    def answer(self, call, content, **fields):
        if self.route == CHAT:
            self.history.append({"role": "tool", "tool_call_id": call["id"], "content": content} | fields)
        elif self.route == RESPONSES:
            self.history.append({"type": "function_call_output", "call_id": call["call_id"], "output": content})
        else:
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": content}
            self.history.append({"role": "user", "content": [result]})


def seen(episode):
    return [(call.result, call.ok) for call in episode.calls]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("change", [{"b": "é", "replace_all": False}, {}], ids=["a default", "stripped"])
def test_a_call_that_comes_back_changed_keeps_its_sequence_and_gets_its_result(route, change):
    with Served(calling(1, 2), calling(3), "Done.") as served:
        client = Client(served, route)
        for results in (["one", "two"], ["three"]):
            for call, result in reversed(list(zip(client.ask(), results, strict=True))):
                client.rewrite(call, a=1, **change)
                client.answer(call, result)
        client.ask()
    episode = served.episode()
    assert not episode.branches and seen(episode) == [("one", True), ("two", True), ("three", True)]
    assert [call.arguments["a"] for call in episode.calls] == [1, 2, 3] and "replace_all" not in str(episode.messages)
    assert {call.confirmed for call in episode.calls} == {route == MESSAGES}


def test_an_old_call_that_the_agent_shortens_is_shown_short():
    with Served(calling(123456), calling(2), "Done.") as served:
        client = Client(served, CHAT)
        client.answer(old := client.ask()[0], "one")
        client.answer(client.ask()[0], "two")
        client.rewrite(old)
        client.ask()
    episode = served.episode()
    assert "123456" not in QWEN.decode(episode.branches[0].token_ids) and seen(episode)[1] == ("two", True)


def test_a_result_goes_to_the_call_that_it_names_even_by_qwen_agents_field():
    with Served(calling(1, 2), "Done.") as served:
        client = Client(served, CHAT)
        second = client.ask()[1]
        client.history.append({"role": "tool", "id": second["id"], "content": "two"})
        client.ask()
    assert seen(served.episode()) == [("", False), ("two", True)]


@pytest.mark.parametrize("route", ROUTES)
def test_a_call_that_breaks_its_schema_or_names_no_tool_is_not_ok(route):
    with Served("\n".join([calling(1, '"x"'), calling(1).replace("add", "other")]), "Done.") as served:
        client = Client(served, route)
        for call in client.ask():
            client.answer(call, "fine")
        client.ask()
    assert seen(served.episode()) == [("fine", True), ("fine", False), ("fine", False)]


@pytest.mark.parametrize(
    ("property", "arguments", "fits"),
    [
        ({"type": "integer"}, {}, False),
        ({"type": "integer"}, {"a": None}, False),
        ({"type": "integer", "default": 2}, {}, True),
        ({"type": "integer", "nullable": True}, {"a": None}, True),
        ({"$ref": "#/$defs/small"}, {"a": 10}, False),
        ({"$ref": "#/$defs/missing"}, {"a": 1}, True),
        ({"type": "any"}, {"a": 1}, True),
        ({"pattern": r"\p{L}"}, {"a": "x"}, True),
    ],
)
def test_only_the_models_own_mistakes_break_a_schema(property, arguments, fits):
    schema = {"properties": {"a": property}, "required": ["a"], "$defs": {"small": {"maximum": 9}}}
    assert fits_schema(arguments, schema) == fits


@pytest.mark.parametrize(
    ("result", "pattern", "verdict"),
    [
        ("An error occurred while running the tool.", "", False),
        ("Error: 3 is odd\n Please fix your mistakes.", "", False),
        ('{"error": "gone"}', "", False),
        ('{"error": null, "sum": 3}', "", None),
        ('{\n  "returncode": 2,\n  "output": ""}', "", False),
        ("<returncode>0</returncode>\n<output>Error: as expected", "", True),
        ("The disk is full.", "", None),
        ("The disk is full.", "is full", False),
        ("3", "is full", True),
    ],
)
def test_a_result_without_a_mark_is_a_success_only_if_errors_can_be_told(result, pattern, verdict):
    assert worked(result, pattern, has_known_errors=False) is verdict


def test_the_users_pattern_tells_errors_from_results_that_worked():
    with Served(calling(1, 2), "Done.", error_pattern="is full") as served:
        client = Client(served, RESPONSES)
        for call, result in zip(client.ask(), ("The disk is full.", "3"), strict=True):
            client.answer(call, result)
        client.ask()
    assert [(call.ok, call.confirmed) for call in served.episode().calls] == [(False, True), (True, True)]


def test_an_agent_may_mark_its_results_itself():
    with Served(calling(1, 2), "Done.") as served:
        client = Client(served, CHAT)
        for call, is_error in zip(client.ask(), (True, False), strict=True):
            client.answer(call, "Error: or not", is_error=is_error)
        client.ask()
    assert [(call.ok, call.confirmed) for call in served.episode().calls] == [(False, True), (True, True)]


def test_codexs_namespaces_are_flat_for_the_model_and_named_on_the_call():
    def namespace(name, *tools):
        return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": list(tools)}

    tools = [FUNCTION, namespace("maths", FUNCTION), namespace("files", FUNCTION | {"name": "read"})]
    said = "\n".join(calling(1).replace("add", name) for name in ("add", "maths.add", "read"))
    with Served(said, "Done.") as served:
        client = Client(served, RESPONSES, tools=tools)
        calls = client.ask()
        for call in calls:
            client.answer(call, "3")
        client.ask()
    assert [(call.get("namespace"), call["name"]) for call in calls] == [
        (None, "add"),
        ("maths", "add"),
        ("files", "read"),
    ]
    episode = served.episode()
    assert not episode.branches and seen(episode) == [("3", True)] * 3 and "All of files." in str(episode.tools)


@pytest.mark.parametrize(
    ("route", "part", "note"),
    [
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "A" * 2**21}}, "[image not shown]"),
        (MESSAGES, {"type": "document"}, "[file not shown]"),
        (MESSAGES, {"type": "tool_reference", "tool_name": "add"}, "[tool: add]"),
        (RESPONSES, {"type": "input_image"}, "[image not shown]"),
        (CHAT, {"type": "image_url"}, "[image not shown]"),
    ],
)
def test_a_part_of_a_result_that_is_not_text_becomes_a_note(route, part, note, caplog):
    with Served(calling(1), "Done.") as served:
        served.transcript._chat._notices.clear()
        client = Client(served, route)
        client.answer(client.ask()[0], [{"type": "text", "text": "See."}, part])
        client.ask()
    assert seen(served.episode()) == [(f"See.\n{note}", True)]
    assert episode_metrics([served.episode()]).get("tools/unseen_results", 0) == ("not shown" in note)
    assert ("the model reads only text" in caplog.text) == ("not shown" in note)


def test_an_image_that_follows_the_results_as_a_users_message_belongs_to_them():
    with Served(calling(1), "Done.") as served:
        client = Client(served, CHAT)
        client.answer(client.ask()[0], "See.")
        client.history.append({"role": "user", "content": [{"type": "image_url"}]})
        client.ask()
    assert seen(served.episode()) == [("See.\n[image not shown]", True)]


@pytest.mark.parametrize("as_blocks", [False, True])
def test_claude_codes_billing_line_is_no_part_of_the_prompt(as_blocks):
    def system(number):
        texts = [f"x-anthropic-billing-header: cch={number};", "Be brief."]
        return [{"type": "text", "text": text} for text in texts] if as_blocks else "\n".join(texts)

    with Served(calling(1), "Done.") as served:
        client = Client(served, MESSAGES)
        client.answer(client.ask(system=system(1))[0], "3")
        client.ask(system=system(2))
    episode = served.episode()
    assert not episode.branches and episode.messages[0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "llama3_1"])
def test_a_history_without_a_users_message_is_answered_and_continued(family):
    with Served("Rye.", "Oats.", tokenizer=tokenizer_of(family)) as served:
        client = Client(served, CHAT)
        client.history = [{"role": "system", "content": "Name a grain."}]
        client.ask()
        client.history.append({"role": "user", "content": "Another."})
        client.ask()
    assert [turn.sequence for turn in served.episode().turns] == [0, 0]


@pytest.mark.parametrize("route", ROUTES)
def test_a_reply_without_a_required_call_is_returned_and_counts_as_a_malformed_call(route):
    with Served(calling(1), "No call.") as served:
        client = Client(served, route, tool_choice={"type": "any"} if route == MESSAGES else "required")
        client.answer(client.ask()[0], "3")
        assert client.ask() == [] and "No call." in str(client.history[-1])
    assert [(call.name, call.ok) for call in served.episode().calls] == [("add", True), ("", False)]


def huge(size):
    text = "word " * (size // 5)
    call = {"id": "a", "function": {"name": "add", "arguments": "{}"}}
    return {
        "a tool": {"tools": [FUNCTION | {"description": text}]},
        "spaces": {"messages": [{"role": "user", "content": f".{' ' * size}."}]},
        "text beside a call": {"messages": [*ASK, {"role": "assistant", "content": text, "tool_calls": [call]}]},
        "thinking": {"messages": [*ASK, {"role": "assistant", "content": "So.", "reasoning_content": text}]},
        "empty messages": {"messages": [{"role": "user", "content": ""}] * (size // 40)},
    }


@pytest.mark.parametrize(("kind", "size"), [*((kind, 3 * 2**19) for kind in huge(0)), ("a tool", 2**19)])
def test_a_huge_request_is_refused_before_it_is_tokenised_and_the_event_loop_never_tokenises(kind, size, monkeypatch):
    encode, tokenised = Tokens.encode, []

    def noting(tokens, text):
        tokenised.append((threading.current_thread().name, len(text)))
        return encode(tokens, text)

    monkeypatch.setattr(Tokens, "encode", noting)
    with Served("Fine.", max_episode_tokens=2000) as served:
        tokenised.clear()
        status, body = served.post(CHAT, asking(CHAT) | huge(size)[kind])
        assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
        for route in ("/messages/count_tokens", MESSAGES):
            assert served.post(route, asking(MESSAGES, system=route))[0] == 200
    threads, sizes = zip(*tokenised, strict=True)
    assert set(threads) == {"tokenising_0"} and sum(sizes) < 50_000


def test_stored_items_count_towards_a_requests_size():
    with Served("word " * 400, max_turn_tokens=2000) as served:
        (item,) = served.post(RESPONSES, asking(RESPONSES))[1]["output"]
        status, body = served.post(RESPONSES, asking(RESPONSES, [{"id": item["id"]}] * 10_000))
    assert status == 400 and "with the items that it names" in body["error"]["message"]
