"""What an assistant's turn says, and the reading of thinking and JSON that all call formats share."""

import json
from dataclasses import dataclass, field
from typing import Any

from mtgrpo_jax.episode import Message
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.nesting import deeper_than

THINK, END_THINK, CALL, END_CALL, PYTHON_TAG = "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"
INLINE_TAGS = (THINK, END_THINK, CALL, END_CALL, PYTHON_TAG)  # an assistant message may hold these in its text
HARMONY_TAGS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
REPLY_TAGS = (*INLINE_TAGS, *HARMONY_TAGS)  # none is left in the content of a well-formed reply
MAX_NESTING = 64  # of a call's JSON; MCP servers in Python refuse a message at about 200


@dataclass(frozen=True)
class ParsedToolCall:
    """A call as the model wrote it. A malformed one has no name, and `problem` is what to tell the model."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    addressee: str = ""  # the tool that a malformed call was meant for, where the format says so apart from the JSON


@dataclass(frozen=True)
class Reply:
    """`body` is all that follows the thinking, and `content` is that without the calls."""

    thinking: str
    body: str
    content: str
    calls: list[ParsedToolCall]

    def message(self) -> Message:
        """Calls are structured only if all are well formed, so that results always line up with them."""
        message: Message = {"role": "assistant", "content": self.body}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        if self.calls and all(call.name for call in self.calls):
            message["content"] = self.content
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message


def merged(run: list[Message], *, thinks: bool) -> Message:
    """Neighbouring assistant messages as one. For a model that `thinks`, thinking in their text is taken out of it."""
    thinking = lines(*(message.get("reasoning_content") or message.get("thinking") for message in run))
    content = lines(*(message.get("content") for message in run))
    if END_THINK in content and (content.lstrip().startswith(THINK) if thinking else thinks):
        inline, content = split_thinking(content)
        thinking = thinking if inline in thinking else lines(thinking, inline)  # some files hold it in both places
    calls = [call for message in run for call in message.get("tool_calls") or ()]
    parts = {"reasoning_content": thinking, "tool_calls": calls}
    message = {"role": "assistant", "content": content} | {key: part for key, part in parts.items() if part}
    return message if is_learnt(run) else message | {"weight": 0}


def is_learnt(run: list[Message]) -> bool:
    """Whether SFT trains on the turn that these assistant messages make up."""
    weights = [1 if message.get("weight") is None else message["weight"] for message in run]
    if any(weight not in (0, 1) or weight != weights[0] for weight in weights):
        raise UserError(f"A turn of the assistant needs one weight, 0 or 1, not {' and '.join(map(repr, weights))}.")
    return bool(weights[0])


def reply_positions(messages: list[Message], turns: int) -> list[int]:
    """Where the messages of a sequence's turns stand. Its prompt may hold replies too, so they are the last ones."""
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    return replies[max(len(replies) - turns, 0) :]


def lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))


def split_thinking(text: str) -> tuple[str, str]:
    """The thinking and the rest. Thinking that is never closed takes all, so a call inside it is never run."""
    before, closed, after = text.partition(END_THINK)
    lead, opened, thinking = before.partition(THINK)
    if not (opened or closed) or CALL in lead or lead.lstrip().startswith(("{", PYTHON_TAG)):
        return "", text.strip()  # any tag is inside a call's arguments
    return (thinking.strip(), (lead + after).strip()) if opened else (lead.strip(), after.strip())


def read_json(text: str, start: int) -> tuple[Any, int, str]:
    """The value at `start`, where it ends, and what to tell the model if it cannot be sent to a tool."""
    too_deep = f"The JSON is nested more than {MAX_NESTING} levels deep."
    try:
        value, end = json.JSONDecoder().raw_decode(text, len(text) - len(text[start:].lstrip()))
    except RecursionError:
        return None, start, too_deep
    except ValueError as error:
        return None, start, f"Invalid JSON: {getattr(error, 'msg', 'a number is too long')}."
    if deeper_than(MAX_NESTING, value):
        return None, end, too_deep
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:  # Python reads these, but they can be neither sent nor logged
        return None, end, "Invalid JSON: it holds NaN, an infinite number or half a surrogate pair."
    return value, end, ""
