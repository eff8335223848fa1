"""gpt-oss's harmony format: a turn is several messages, each on a channel, and it ends at an answer or at one call."""

import itertools
import json
import re
from typing import Any

from mtgrpo_jax.chat.replies import END_CALL, HARMONY_TAGS, ParsedToolCall, Reply, lines, merged, read_json
from mtgrpo_jax.chat.tokens import undefused
from mtgrpo_jax.episode import Message
from mtgrpo_jax.errors import UserError

START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = HARMONY_TAGS
HEADER = f"{START}assistant"  # a prompt ends here, and the model writes the rest of the header
FINAL = f"{CHANNEL}final{MESSAGE}"

_FUNCTIONS = "functions."
_OWN = re.compile(rf"{re.escape(HEADER)}(\s|<\|)")
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}([^\s<]*)")
_QUOTED_RESULT = re.compile(r"message\.content\s*\|\s*tojson(?!\s*\()")
_RECIPIENT = re.compile(r"\sto=([^\s<]+)")  # it may stand before the channel or after it


def read(text: str, stop: str = "") -> Reply:
    """The turn that follows `HEADER`, with tokens that were only spelt out defused. `stop` is its last token, if known.

    The content is the final channel, and in a turn with a call also the preamble. All other text counts as thinking:
    that of an unknown channel, or of a role that the model is not.
    """
    messages = [message for message in (HEADER + text).split(END) if message.strip()]
    texts: list[tuple[str | None, str, str]] = []  # channel (None for a call), text, all as it was written
    calls: list[ParsedToolCall] = []
    for number, message in enumerate(messages, 1):
        header, has_body, body = message.partition(MESSAGE)
        is_last, is_own = number == len(messages), bool(_OWN.match(message))
        channel, recipient = (_found(pattern, header) if is_own else "" for pattern in (_CHANNEL, _RECIPIENT))
        # The recipient makes a call, whatever the channel: gpt-oss writes many of its calls on the analysis channel.
        if (recipient and channel != "final") or (is_last and stop == CALL):
            calls.append(_parsed_call(recipient, undefused(body), is_ended=is_last and stop in (CALL, "")))
            texts.append((None, "", message + (stop if is_last else END)))
        elif has_body:
            texts.append((channel, body, message + END))
        else:
            texts.append(("", message.removeprefix(HEADER), ""))

    shown = ("final", "commentary", None) if calls else ("final",)
    thinking = lines(*(undefused(body).strip() for channel, body, _ in texts if channel not in shown))
    content = lines(*(undefused(body).strip() for channel, body, _ in texts if channel in shown))
    whole = undefused("".join(message for channel, _, message in texts if channel in shown))
    return Reply(thinking, whole if calls else content, content, calls)


def write(message: Message) -> tuple[str, str]:
    """What a model samples after `HEADER` to say a message of `in_turns`, and the token that it stops with."""
    thinking, content = message.get("reasoning_content"), message["content"]
    text = f"{CHANNEL}analysis{MESSAGE}{thinking}{END}{HEADER}" if thinking else ""
    if "tool_calls" not in message:
        return text + FINAL + content, RETURN
    if content:
        text += f"{CHANNEL}commentary{MESSAGE}{content}{END}{HEADER}"
    function = message["tool_calls"][0]["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return f"{text} to={_FUNCTIONS}{function['name']}{CHANNEL}commentary json{MESSAGE}{arguments}", CALL


def opened(prefill: str) -> str:
    """A prefill starts the answer, unless it brings its own header."""
    return FINAL + prefill if prefill and not prefill.startswith((CHANNEL, " to=")) else prefill


def in_turns(messages: list[Message]) -> list[Message]:
    """The conversation as harmony can hold it: one system message, and one call to a turn, followed by its result."""
    runs = [(role, list(run)) for role, run in itertools.groupby(messages, _role)]
    turns: list[Message] = []
    for number, (role, run) in enumerate(runs):
        if role == "assistant":
            results = runs[number + 1][1] if number + 1 < len(runs) and runs[number + 1][0] == "tool" else []
            turns += _exchanges(run, results)
        elif role == "system":
            if number:
                raise UserError("The harmony format has no place for a system message after the start.")
            turns.append({"role": "system", "content": "\n\n".join(message["content"] for message in run)})
        elif role != "tool":
            turns += run
        elif not number or runs[number - 1][0] != "assistant":
            raise UserError("A tool result follows no call.")
    return turns


def with_raw_results(template: str) -> str:
    """The published template writes a tool's text as a quoted JSON string. vLLM gives the model the text itself."""
    return _QUOTED_RESULT.sub("(message.content if message.content is string else (message.content)|tojson)", template)


def for_template(message: Message) -> Message:
    """The template takes a call's thinking or its text, never both, and writes either as analysis."""
    if "tool_calls" not in message:
        return message
    content = lines(message.get("reasoning_content"), message["content"])
    return {"role": "assistant", "content": content, "tool_calls": message["tool_calls"]}


def tool_for_template(tool: dict[str, Any]) -> dict[str, Any]:
    """The template fails on a tool without a description, and on a choice whose default is not text."""
    function = tool["function"] | {"description": tool["function"].get("description") or ""}
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
        properties = {name: _with_text_default(schema) for name, schema in parameters["properties"].items()}
        function["parameters"] = parameters | {"properties": properties}
    return tool | {"function": function}


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}


def _parsed_call(recipient: str, body: str, is_ended: bool) -> ParsedToolCall:
    name = recipient.removeprefix(_FUNCTIONS)
    arguments, end, problem = read_json(body, 0)
    if not name or name == recipient:
        problem = f"A call must be addressed to={_FUNCTIONS}NAME, with the name of a listed tool."
    elif not is_ended:
        problem = f"A call must end with {CALL}."
    elif not problem and (not isinstance(arguments, dict) or body[end:].strip()):
        problem = "The arguments must be one JSON object."
    return ParsedToolCall(problem=problem, addressee=name) if problem else ParsedToolCall(name, arguments)


def _exchanges(run: list[Message], results: list[Message]) -> list[Message]:
    """Neighbouring assistant messages as one turn, or with several calls as a turn and a result for each."""
    said = merged(run, thinks=True)
    calls = said.pop("tool_calls", [])
    if not results:  # a second call could only follow the first one's result
        return [said | {"tool_calls": calls[:1]} if calls else said]
    if not calls and any(tag in said["content"] for tag in (END_CALL, *HARMONY_TAGS)):
        return []  # the record of a malformed call, which cannot be written again
    if len(calls) != len(results):
        raise UserError(f"The harmony format needs a result for each call, not {len(results)} for {len(calls)}.")

    by_id = {result.get("tool_call_id"): result for result in results}
    if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
        results = [by_id[call.get("id")] for call in calls]
    exchanges = []
    for call, result in zip(calls, results, strict=True):
        exchanges += [said | {"tool_calls": [call]}, result | {"name": call["function"]["name"]}]
        said = {"role": "assistant", "content": ""} | ({"weight": 0} if "weight" in said else {})
    return exchanges


def _role(message: Message) -> str:
    return "system" if message["role"] == "developer" else message["role"]


def _found(pattern: re.Pattern[str], header: str) -> str:
    return found[1] if (found := pattern.search(header)) else ""
