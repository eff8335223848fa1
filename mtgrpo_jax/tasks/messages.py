"""Chat messages and tool schemas as people store them, brought into the form of `episode.Message`."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from mtgrpo_jax.episode import Message
from mtgrpo_jax.tasks.answers import as_text
from mtgrpo_jax.tasks.columns import BadRow, decoded, kind_of, member
from mtgrpo_jax.tasks.literals import parsed
from mtgrpo_jax.tasks.padding import SCHEMA_KEYS, is_padded, unpadded

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "ipython": "tool",
}  # fmt: skip
CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "id")
_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text")
_CALL = re.compile(r"\s*<tool_call>((?:(?!<tool_call>).)*?)</tool_call>\s*", re.DOTALL)
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")  # JSON can spell one, and no tokenizer takes it
_RESPONSE = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)


def messages_in(
    cell: Any, column: str, role: str = "user", add_keys: Callable[[Any, Message], None] | None = None
) -> list[Message]:
    """A cell as messages. Plain text is one message with that `role`.

    `add_keys(raw, message)` may add to each message from the object that it was read from.
    """
    if type(cell) is str:
        chat = decoded(cell) if cell.startswith("[") else None
        if not (type(chat) is list and chat and type(chat[0]) is dict and _role_of(chat[0])):
            return [{"role": role, "content": _text(cell)}]
        cell = chat
    if type(cell) is dict and _role_of(cell):
        cell = [cell]
    if type(cell) in (int, float):
        return [{"role": role, "content": as_text(cell)}]
    if type(cell) is not list:
        raise BadRow(f"column {column} must hold text or a list of messages, not {kind_of(cell)}.")
    messages: list[Message] = []
    answered: dict[int, str] = {}
    for number, raw in enumerate(unpadded(cell) if is_padded(cell) else cell, 1):
        try:
            message = _message(raw)
            if add_keys:
                add_keys(raw, message)
                _text(message.get("reasoning_content", ""))
            _append(messages, message)
        except BadRow as problem:
            raise BadRow(f"message {number} of column {column}: {problem}") from None
        if messages and messages[-1]["role"] == "tool":
            answered[len(messages) - 1] = _answered_id(raw)
    if answered:
        _sort_results(messages, answered)
    return messages


def history_in(cell: Any, column: str) -> list[Any]:
    """Alpaca's earlier turns, `[[question, reply], ...]`, as raw messages. Empty if the cell is no list."""
    turns, messages = parsed(cell), list[Any]()
    for number, turn in enumerate(turns if type(turns) is list else (), 1):
        if type(turn) is dict and _role_of(turn):
            messages.append(turn)
        elif type(turn) is list and len(turn) == 2:
            messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
        else:
            raise BadRow(f"item {number} of column {column} must be a pair [question, reply] or a message.")
    return messages


def _role_of(raw: dict[str, Any]) -> Any:
    return member(raw, "role") or member(raw, "from")


def _message(raw: Any) -> Message:
    if type(raw) is not dict:
        raise BadRow(f"it must be an object with a role and content, not {kind_of(raw)}.")
    if len(raw) == 2 and raw.get("role") in ("system", "user") and type(raw.get("content")) is str:
        return {"role": raw["role"], "content": _text(raw["content"])}  # there is no other key to look for
    if type(raw.get("thinking")) is str and not raw.get("reasoning_content"):  # gpt-oss's name for it
        raw = raw | {"reasoning_content": raw["thinking"]}
    given = str(_role_of(raw) or "").strip().lower()
    if given not in _ROLES:
        found = f"{given[:40]!r} is not a role" if given else "it has no role"
        raise BadRow(f"{found}. Use system, user, assistant or tool.")
    content = member(raw, "content")
    if content is None:
        content = member(raw, "value")
    calls = decoded(member(raw, "tool_calls") or member(raw, "function_call"))
    if given == "function_call":  # ShareGPT
        content, calls = None, decoded(content)
    if type(content) is list and (thoughts := list(filter(_is_thinking, content))):
        thinking = "\n".join(_part(member(part, "thinking") or part) for part in thoughts)
        content, raw = [part for part in content if not _is_thinking(part)], raw | {"reasoning_content": thinking}
    if content is None and not (calls or "content" in raw or raw.get("reasoning_content") or raw.get("reasoning")):
        raise BadRow("it has no content.")
    message: Message = {"role": _ROLES[given], "content": _content(content)}
    message |= {key: _text(raw[key]) for key in _KEPT_KEYS if raw.get(key) and type(raw[key]) is str}
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if type(calls) is list else [calls])]
    elif message["role"] == "assistant" and "</tool_call>" in message["content"]:
        _lift_calls(message)
    return message


def _is_thinking(part: Any) -> bool:
    return type(part) is dict and (part.get("type") in _THINKING_PARTS or part.get("thought") is True)


def _content(content: Any) -> str:
    if type(content) is list:
        return "".join(_part(part) for part in content)
    if type(content) is dict:
        raise BadRow("its content must be text or a list of text parts, not an object.")
    return "" if content is None else _text(as_text(content))


def _part(part: Any) -> str:
    text = member(part, "text") if type(part) is dict else part
    if type(text) is not str:
        kind = member(part, "type") or "text"
        problem = "with no text" if kind == "text" else f"of type {kind}, and only text is supported"
        raise BadRow(f"it has a part {problem}.")
    return _text(text)


def _text(text: str) -> str:
    if not text.isascii() and (half := _HALF_CHARACTER.search(text)):
        raise BadRow(f"the text holds half of a Unicode character, {half[0]!a}.")
    return text


def _call(raw: Any) -> dict[str, Any]:
    function = member(raw, "function") or raw
    name, given = member(function, "name"), member(function, "arguments") or member(function, "parameters")
    if not name or type(name) is not str:
        raise BadRow("a tool call has no name.")
    arguments = decoded(given) or {}
    if type(arguments) is not dict:
        raise BadRow(f"the arguments of its call to {name} are not a JSON object.")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call | {"id": call_id} if (call_id := member(raw, "id")) else call


def _lift_calls(message: Message) -> None:
    """Calls written out as Qwen does become data, so that any model's template can write them in its own way."""
    try:
        calls = [_call(decoded(text)) for text in _CALL.findall(message["content"])]
    except BadRow:
        return  # a malformed call is part of the recording, and stays text
    if calls:
        message |= {"content": _CALL.sub("\n", message["content"]).strip(), "tool_calls": calls}


def _append(messages: list[Message], message: Message) -> None:
    """Recordings split one reply into several messages, and wrap tool results or pass them as the user's."""
    role, content = message["role"], message["content"]
    last = messages[-1] if messages else None
    if last is None or role == "system":
        messages.append(message)
    elif role == "assistant":
        if last["role"] != "assistant":
            messages.append(message)
            return
        calls = last.get("tool_calls", []) + message.get("tool_calls", [])
        if last.get("weight") != message.get("weight"):
            raise BadRow("it and the message before it are one turn of the assistant, but differ in weight.")
        for key in "content", "reasoning_content":
            if text := message.get(key):
                last[key] = f"{last[key]}\n{text}" if last.get(key) else text
        last |= {"tool_calls": calls} if calls else {}
    elif content.lstrip().startswith("<tool_response>") and not _RESPONSE.sub("", content).strip():
        messages += [message | {"role": "tool", "content": result} for result in _RESPONSE.findall(content)]
    else:
        messages.append(message | {"role": "tool"} if "tool_calls" in last else message)


def _answered_id(raw: dict[str, Any]) -> str:
    """The id of the call that a stored result answers, if it gives one."""
    return next((str(found) for key in CALL_ID_KEYS if (found := member(raw, key)) is not None), "")


def _sort_results(messages: list[Message], ids: dict[int, str]) -> None:
    """Puts the results of parallel calls in the calls' order, since most chat templates pair them by position.

    `ids` has the id that each result answers, by its position in `messages`. Without ids, the tools' names decide.
    """
    for calls, run in _parallel_calls(messages):
        by_id = _call_ids(calls), [ids.get(at, "") for at in run]
        by_name = [call["function"]["name"] for call in calls], [messages[at].get("name", "") for at in run]
        for asked, answered in by_id, by_name:
            if len(set(asked)) > 1 and sorted(asked) == sorted(answered):
                waiting = {key: [messages[at] for at in run if answered[at - run.start] == key] for key in asked}
                messages[run.start : run.stop] = [waiting[key].pop(0) for key in asked]
                break


def check_results(messages: list[Message], notices: list[str]) -> None:
    """Refuses a result that sorting could not put in its call's place."""
    for calls, run in _parallel_calls(messages):
        asked = _call_ids(calls)
        for position, at in enumerate(run):
            answered = messages[at].get("tool_call_id")
            if answered in asked and asked[position : position + 1] != [answered]:
                raise BadRow(
                    f"the result with tool_call_id {answered:.40} would be read as that of another call. "
                    f"Give each of the calls {', '.join(asked):.200} one result."
                )
            if answered and answered not in asked and any(asked):
                notices.append("a tool_call_id names none of the calls before it, so results are paired by position")


def _call_ids(calls: list[dict[str, Any]]) -> list[str]:
    return [str(call.get("id", "")) for call in calls]


def _parallel_calls(messages: list[Message]) -> Iterator[tuple[list[dict[str, Any]], range]]:
    """The calls of each message that has several, and the positions of the results after it."""
    for start, message in enumerate(messages, 1):
        if len(message.get("tool_calls", ())) > 1:
            end = start
            while end < len(messages) and messages[end]["role"] == "tool":
                end += 1
            yield message["tool_calls"], range(start, end)


def tool_schemas(cell: Any) -> list[dict[str, Any]]:
    """A row's own tools, from OpenAI's, Anthropic's or MCP's form, as chat templates take them."""
    tools = decoded(cell)
    if type(tools) is not list:
        raise BadRow(f"column tools must hold a list of tool schemas, not {kind_of(tools)}.")
    return [_schema(decoded(tool)) for tool in tools]


def _schema(tool: Any) -> dict[str, Any]:
    function = decoded(member(tool, "function") or tool)
    if type(function) is not dict or not function.get("name"):
        raise BadRow("each of its tools must be a schema with a name. Drop the column to use the run's tools.")
    function = {"parameters" if key in SCHEMA_KEYS else key: value for key, value in function.items() if key != "type"}
    if "parameters" in function:
        function["parameters"] = decoded(function["parameters"])
    return {"type": "function", "function": function}
