"""The formats in which models write tool calls. To add one, subclass `CallFormat` and list it in `FORMATS`."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from mtgrpo_jax.chat import harmony, xml_calls
from mtgrpo_jax.chat.replies import (
    CALL,
    END_CALL,
    END_THINK,
    PYTHON_TAG,
    ParsedToolCall,
    Reply,
    lines,
    read_json,
    split_thinking,
)
from mtgrpo_jax.chat.tokens import Tokens
from mtgrpo_jax.episode import Message

Tool = dict[str, Any]
PROBE = ParsedToolCall("probe", {"text": "MARKofTHEreply"})  # a template shows its format by how it writes this call

_JSON_CALL = re.compile(r'"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:')
_UNOPENED_CALL = re.compile(rf"(?:\}}|</function>)\s*{END_CALL}")


class CallFormat:
    """This base is for a chat without tools, in which nothing is a call.

    A format whose calls stand in the text of a message overrides only `read` and `write`.
    """

    answer_header = ""  # what the model itself writes between the assistant's header and an answer
    stops: tuple[str, ...] = ()  # the tokens that end a turn, if they are not the one that ends a message
    decode = staticmethod(Tokens.decode)  # gives the text for `read_turn`

    def __init__(self, tools: Sequence[Tool] = ()) -> None:
        self.tools = tools  # for a format that needs the schemas to know the types of arguments

    def read(self, body: str) -> tuple[str, list[ParsedToolCall]]:
        """The content and the calls of what follows the thinking."""
        return body, []

    def write(self, content: str, calls: list[ParsedToolCall]) -> str:
        return content

    def fits(self, source: str, tokens: Tokens, written: str) -> bool:
        """Whether this is the format of a template, which has `written` the call `PROBE`."""
        text = self.write("", [PROBE])
        return text in written and self.read_turn(written[written.find(text[0]) :]).calls == [PROBE]

    def follow(self, written: Callable[[Message], str]) -> None:
        """Takes on the habits of one template, where `written` gives that template's text for a reply."""

    def read_turn(self, text: str, stop: str = "") -> Reply:
        thinking, body = split_thinking(text)
        content, calls = self.read(body)
        # A call in the thinking is only a draft, unless the turn ends with nothing else to show.
        ends_in_thinking = not (body and END_THINK in text)
        if ends_in_thinking and not calls and self.read(thinking)[1]:
            calls = [ParsedToolCall(problem=f"A call inside the thinking is not run. Write it after {END_THINK}.")]
        return Reply(thinking, body, content, calls)

    @functools.cached_property
    def schemas(self) -> dict[str, Any]:
        """Each tool's parameters, by its name."""
        functions = [tool.get("function", tool) for tool in self.tools]
        return {function.get("name"): function.get("parameters") for function in functions}

    def holds_json_call(self, text: str) -> bool:
        """Whether the text holds a call to one of the tools as JSON, wherever that stands."""
        return any(name in self.schemas for name in _JSON_CALL.findall(text))

    def with_parallel_calls(self, message: Message) -> Message:
        """A message that has several calls, in a form that the template takes."""
        return message

    def write_turn(self, message: Message) -> tuple[str, str]:
        """What a model samples to say a message, and which of `stops` it ends with, if any."""
        functions = [call["function"] for call in message.get("tool_calls", ())]
        text = self.write(message["content"], [ParsedToolCall(each["name"], each["arguments"]) for each in functions])
        if "reasoning_content" in message:
            text = f"<think>\n{message['reasoning_content'].strip()}\n</think>\n\n{text}"
        return text, ""

    def in_turns(self, messages: list[Message]) -> list[Message]:
        """The conversation, rearranged where this format cannot hold it as it is."""
        return messages

    def opened(self, prefill: str) -> str:
        return prefill

    def after_reply(self, render: Callable[[list[Message]], str], messages: list[Message]) -> str:
        """The text between two turns, where `render` gives what the template writes after a stop token."""
        return render(messages)

    def template_arguments(self, messages: list[Message], tools: list[Tool]) -> dict[str, Any]:
        return {"conversation": messages, "tools": tools or None}

    def thinking_switch(self, thinking: bool) -> dict[str, Any]:
        """The template's variable that turns thinking on or off, with its value."""
        return {"enable_thinking": thinking}

    def as_served(self, source: str) -> str:
        """The template, changed where servers give the model other text than it does."""
        return source


class TaggedCalls(CallFormat):
    """Qwen's format: any text, and any number of `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

    def read(self, body: str) -> tuple[str, list[ParsedToolCall]]:
        content, calls, position = "", [], 0
        while (start := body.find(CALL, position)) >= 0:
            content += body[position:start]
            # The JSON is read before the end tag is sought, since an argument may hold that tag.
            call, position = _read_call(body, start + len(CALL), ("arguments",))
            end = body.find(END_CALL, position)
            if call.name and (end < 0 or body[position:end].strip()):
                call = ParsedToolCall(problem=f"{END_CALL} must follow the JSON object.")
            calls.append(call)
            position = end + len(END_CALL) if end >= 0 else len(body)
        content = (content + body[position:]).strip()
        if _UNOPENED_CALL.search(content) or (not calls and self.holds_json_call(content)):
            calls.append(ParsedToolCall(problem=f"A call must start with {CALL} and end with {END_CALL}."))
        return content, calls

    def write(self, content: str, calls: list[ParsedToolCall]) -> str:
        return lines(content, *(f"{CALL}\n{_call_json(call, 'arguments')}\n{END_CALL}" for call in calls))


class XmlCalls(CallFormat):
    """Qwen3-Coder's format, and Qwen's from 3.5 on: `<function=NAME>` and `<parameter=KEY>` inside `<tool_call>`."""

    _python_words = False  # Qwen3-Coder and 3.5 write True and None where later templates write true and null
    _trims_answers = False

    def follow(self, written: Callable[[Message], str]) -> None:
        self._python_words = "True" in written(
            Reply("", "", "", [ParsedToolCall(PROBE.name, {"text": True})]).message()
        )
        self._trims_answers = " Padded " not in written({"role": "assistant", "content": " Padded "})

    def read(self, body: str) -> tuple[str, list[ParsedToolCall]]:
        content, calls = xml_calls.read(body, self.schemas, python_words=self._python_words)
        if not calls and self.holds_json_call(content):
            calls.append(ParsedToolCall(problem=f"A call must start with {CALL} and <function=NAME>, not with JSON."))
        return content, calls

    def write(self, content: str, calls: list[ParsedToolCall]) -> str:
        written = lines(*(xml_calls.write(call, python_words=self._python_words) for call in calls))
        return "\n\n".join(filter(None, (content.strip() if calls or self._trims_answers else content, written)))


class BareCalls(CallFormat):
    """Llama 3's format: the whole message is `{"name": ..., "parameters": {...}}`, or several with ; between."""

    def read(self, body: str) -> tuple[str, list[ParsedToolCall]]:
        # Without these keys, JSON is an answer like any other.
        meant = body.startswith("{") and '"name"' in body and ('"parameters"' in body or '"arguments"' in body)
        if not meant and not body.startswith(PYTHON_TAG):
            return body, self._calls_among_text(body)
        rest = body.removeprefix(PYTHON_TAG)
        calls: list[ParsedToolCall] = []
        while not calls or rest.startswith("{"):
            call, end = _read_call(rest, 0, ("parameters", "arguments"))
            calls.append(call)
            rest = re.sub(r"^[\s;]+", "", rest[end:]) if call.name else ""
        return rest, calls + self._calls_among_text(rest)

    def _calls_among_text(self, text: str) -> list[ParsedToolCall]:
        problem = "A call must be the whole message, with no text before it."
        return [ParsedToolCall(problem=problem)] if self.holds_json_call(text) else []

    def with_parallel_calls(self, message: Message) -> Message:
        """Llama's template refuses several calls, so they become the text that the model writes for them."""
        text, _ = self.write_turn({"content": "", "tool_calls": message["tool_calls"]})
        return {"role": "assistant", "content": text}

    def write(self, content: str, calls: list[ParsedToolCall]) -> str:
        return "; ".join(_call_json(call, "parameters") for call in calls) or content.strip()


class Harmony(CallFormat):
    """gpt-oss's format, which shapes the whole turn, with or without tools."""

    answer_header, stops = harmony.FINAL, (harmony.RETURN, harmony.CALL)
    decode = staticmethod(Tokens.decode_defused)  # a control token that the model spells out is only text
    read_turn, write_turn = staticmethod(harmony.read), staticmethod(harmony.write)
    in_turns, opened = staticmethod(harmony.in_turns), staticmethod(harmony.opened)

    def as_served(self, source: str) -> str:
        return harmony.with_raw_results(source)

    def fits(self, source: str, tokens: Tokens, written: str) -> bool:
        return harmony.CHANNEL in source and set(self.stops) <= tokens.controls.keys()

    def after_reply(self, render: Callable[[list[Message]], str], messages: list[Message]) -> str:
        """One message at a time, since the template signs a result with the name of the call before it."""
        return "".join(render([message]).removesuffix(harmony.HEADER) for message in messages) + harmony.HEADER

    def template_arguments(self, messages: list[Message], tools: list[Tool]) -> dict[str, Any]:
        messages, tools = list(map(harmony.for_template, messages)), list(map(harmony.tool_for_template, tools))
        return super().template_arguments(messages, tools)

    def thinking_switch(self, thinking: bool) -> dict[str, Any]:
        return {"reasoning_effort": "medium" if thinking else "low"}  # gpt-oss cannot be told not to think


FORMATS = (Harmony, TaggedCalls, XmlCalls, BareCalls)  # a template gets the first that fits it


def _call_json(call: ParsedToolCall, key: str) -> str:
    return json.dumps({"name": call.name, key: call.arguments}, ensure_ascii=False)


def _read_call(text: str, start: int, keys: tuple[str, ...]) -> tuple[ParsedToolCall, int]:
    """The call at `start`, and where its JSON ends. `keys` are the names that its arguments may go by."""
    call, end, problem = read_json(text, start)
    if isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"]:
        arguments: Any = next((call[key] for key in keys if key in call), {} if len(call) == 1 else None)
        if isinstance(arguments, dict):
            return ParsedToolCall(call["name"], arguments), end
    return ParsedToolCall(problem=problem or f'A call must be {{"name": "...", "{keys[0]}": {{...}}}}.'), end
