import json
import random

import pytest
from chat_families import tokenizer_of

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.formats import BareCalls, CallFormat, TaggedCalls, XmlCalls
from mtgrpo_jax.chat.replies import MAX_NESTING, ParsedToolCall

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
F = ParsedToolCall("f", {"x": 1})


def tagged(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'


def nested(levels):
    return '{"x": ' + "[" * (levels - 2) + "]" * (levels - 2) + "}"


@pytest.mark.parametrize(
    ("text", "thinking", "content", "requests"),
    [
        (" Paris\n", "", "Paris", []),
        ("<think>\nHm.\n</think>\n\nParis", "Hm.", "Paris", []),
        ("Hm.</think>Paris", "Hm.", "Paris", []),
        ("<think>It is Paris", "It is Paris", "", []),
        (f"<think>Try {CALL}</think>No.", f"Try {CALL}", "No.", []),
        (f"<think>Hm.</think>Look.\n{CALL}\n{CALL} Done.", "Hm.", "Look.\n\n Done.", [F, F]),
        (tagged('{"x": "</tool_call></think>"}'), "", "", [ParsedToolCall("f", {"x": "</tool_call></think>"})]),
        (tagged('{"x": "\\ud83d\\ude42"}'), "", "", [ParsedToolCall("f", {"x": "🙂"})]),
        ('<tool_call>{"name": "now"}</tool_call>', "", "", [ParsedToolCall("now", {})]),
        (tagged(nested(MAX_NESTING)), "", "", [ParsedToolCall("f", json.loads(nested(MAX_NESTING)))]),
    ],
)
def test_qwens_form(text, thinking, content, requests):
    reply = TaggedCalls().read_turn(text)
    assert (reply.thinking, reply.content, reply.calls) == (thinking, content, requests)


@pytest.mark.parametrize(
    ("text", "content", "requests"),
    [
        ('{"name": "f", "parameters": {"x": 1}}', "", [F]),
        ('<|python_tag|>{"type": "function", "name": "f", "parameters": {"x": 1}}', "", [F]),
        ('{"name": "f", "parameters": {"x": 1}}; {"name": "f", "arguments": {"x": 1}}\n', "", [F, F]),
        ('{"name": "f", "parameters": {"x": "<think>"}}', "", [ParsedToolCall("f", {"x": "<think>"})]),
        ('{"name": "Ada", "born": 1815}', '{"name": "Ada", "born": 1815}', []),
        ("Paris", "Paris", []),
    ],
)
def test_llamas_form(text, content, requests):
    reply = BareCalls().read_turn(text)
    assert (reply.content, reply.calls) == (content, requests)


MALFORMED = {
    "cut_json": ('<tool_call>{"name": "f", "argu</tool_call>', "Invalid JSON"),
    "empty": ("<tool_call></tool_call>", "Invalid JSON"),
    "extra": (tagged("{}} {"), "</tool_call> must follow"),
    "list": ("<tool_call>[1]</tool_call>", "A call must be"),
    "number_as_name": ('<tool_call>{"name": 3, "arguments": {}}</tool_call>', "A call must be"),
    "other_key": ('<tool_call>{"name": "f", "args": {"x": 1}}</tool_call>', "A call must be"),
    "text_as_arguments": (tagged('"{}"'), "A call must be"),
    "nan": (tagged('{"x": NaN}'), "NaN"),
    "infinite": (tagged('{"x": 1e999}'), "infinite"),
    "surrogate": (tagged('{"\\ud800": 1}'), "surrogate"),
    "long_number": (tagged('{"x": ' + "9" * 5000 + "}"), "too long"),
    "deep": (tagged(nested(MAX_NESTING + 1)), "nested"),
    "very_deep": (tagged(nested(100_000)), "nested"),
}


@pytest.mark.parametrize(("text", "problem"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_call_has_no_name_and_spares_the_next(text, problem):
    reply = TaggedCalls().read_turn(text + CALL)
    bad, good = reply.calls
    assert (bad.name, good) == ("", F)
    assert problem in bad.problem
    assert reply.message() == {"role": "assistant", "content": text + CALL}


@pytest.mark.parametrize(
    ("text", "form"),
    [
        (CALL.removesuffix("</tool_call>"), TaggedCalls()),
        ('{"name": "f", "parameters": {"x": ', BareCalls()),
        ("<|python_tag|>print(1)", BareCalls()),
    ],
)
def test_an_unfinished_call_is_malformed(text, form):
    (request,) = form.read_turn(text).calls
    assert request.problem and not request.name


TOOLS = [{"type": "function", "function": {"name": "f"}}]
BARE = '{"name": "f", "arguments": {"x": 1}}'


@pytest.mark.parametrize(
    ("form", "text", "problem"),
    [
        (TaggedCalls, f"<think>So. {CALL}", "inside the thinking"),
        (TaggedCalls, f"Well. <think>So. {CALL} Then", "inside the thinking"),
        (TaggedCalls, f"<think>So. {CALL}</think>\n", "inside the thinking"),
        (TaggedCalls, CALL.removeprefix("<tool_call>"), "must start with <tool_call>"),
        (TaggedCalls, CALL + CALL.removeprefix("<tool_call>"), "must start with <tool_call>"),
        (TaggedCalls, f"```json\n{BARE}\n```", "must start with <tool_call>"),
        (XmlCalls, BARE, "not with JSON"),
        (BareCalls, f"I will look. {BARE}", "the whole message"),
        (BareCalls, f"{BARE} and then {BARE}", "the whole message"),
    ],
)
def test_a_misplaced_call_is_malformed_and_not_lost(form, text, problem):
    assert problem in form(TOOLS).read_turn(text).calls[-1].problem


@pytest.mark.parametrize("form", [TaggedCalls, XmlCalls, BareCalls])
def test_json_that_names_no_tool_is_an_answer(form):
    assert form(TOOLS).read_turn('It is {"name": "g", "arguments": {}}').calls == []


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_llamas_parallel_calls_are_rendered_as_the_model_wrote_them(tools):
    tokenizer, text = tokenizer_of("llama3_1"), BareCalls().write("", [F, ParsedToolCall("f", {"x": "<|eot_id|>"})])
    results = [{"role": "tool", "content": result} for result in "ab"]
    history = [{"role": "user", "content": "Q"}, BareCalls().read_turn(text).message(), *results]
    ids = Chat(tokenizer, tools, thinking=False, expects_tools=True).prompt(history)
    assert f"assistant<|end_header_id|>\n\n{text}<|eot_id|>" in tokenizer.decode(ids)
    assert ids.count(tokenizer.eos_token_id) == 5  # the system message, the history, and none from the argument


def test_without_tools_nothing_is_a_call():
    assert CallFormat().read_turn(f"<think>{CALL}").calls == []
    assert CallFormat().read_turn(CALL).content == CALL


@pytest.mark.parametrize("form", [TaggedCalls(), BareCalls()])
def test_any_text_gives_a_message_that_can_be_logged(form):
    rng, well_formed = random.Random(0), 0
    pieces = [
        form.write("", [F]),
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "<|python_tag|>",
        '{"name": "f"',
    ]
    pieces += [', "arguments": {"x": ', "}", "{", "[", '"', ";", "NaN", '"\\ud800"', "\n"]
    for _ in range(3000):
        reply = form.read_turn("".join(rng.choices(pieces, k=rng.randrange(8))))
        json.dumps(reply.message(), allow_nan=False, ensure_ascii=False).encode()
        assert all(bool(request.name) != bool(request.problem) for request in reply.calls)
        well_formed += F in reply.calls
    assert well_formed > 50
