"""A call to the model and its result, in a form that belongs to no provider."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from mtgrpo_jax.chat.replies import ParsedToolCall
from mtgrpo_jax.episode import Message

Finish = Literal["stop", "tool_calls", "length", "stop_string"]

OWN_CALL_ID = re.compile(r"\b[a-z]+_([0-9a-f]{24})_(\d{1,6})\b")


def call_id(prefix: str, reply_id: str, index: int) -> str:
    """The id of a tool call. It holds the id of its reply and its place there, which `OWN_CALL_ID` reads again."""
    return f"{prefix}_{reply_id}_{index}"


@dataclass(frozen=True)
class Call:
    """`messages` are as transformers' templates take them: each `content` is text, and a call's arguments are a dict.

    Only the first may be a system message, and no two neighbours are the assistant's. A tool's result has the tool's
    `name`, follows its call in the order of the calls, and has `is_error` if the client says so.
    A tool call whose id has our form, and its result, have `id`: the reply's id and the call's place in that reply.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # each {"type": "function", "function": {...}}
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    prefill: str = ""  # text that the reply starts with; the client has it already, so the result leaves it out
    temperature: float | None = None
    top_p: float | None = None
    parallel_calls: bool = True  # if not, the client gets only the first call of a reply
    requires_call: bool = False  # sampling is free all the same, and a reply without a tool call is a mistake
    marks_errors: bool = True  # whether the API has a mark for a tool's error, so that a result without it worked
    client: str = ""  # the User-Agent
    size: int | None = field(default=None, repr=False)  # of the request in bytes, with the stored items that it names


@dataclass(frozen=True)
class Completion:
    thinking: str
    content: str  # with the text of the calls, if any of them is malformed
    calls: list[ParsedToolCall]  # all well formed
    finish: Finish
    prompt_tokens: int
    completion_tokens: int
    stop_string: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class Refusal(Exception):
    """A call that gets an error in its provider's form. The message names the cause."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextTooLong(Refusal):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"A call had {tokens} tokens, which fills rollout.max_episode_tokens={limit}.")
        self.tokens, self.limit = tokens, limit


class Model(Protocol):
    """What stands behind one key of the endpoint. Both methods may raise `Refusal`."""

    async def complete(self, call: Call) -> Completion: ...

    async def count_tokens(self, call: Call) -> int: ...
