import json
import random

import pytest

from mtgrpo_jax.chat.formats import BareCalls, CallFormat, TaggedCalls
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


def test_without_tools_nothing_is_a_call():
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
