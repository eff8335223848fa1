"""Any provider's messages, put into the order that chat templates expect."""

import re
from typing import Any

from mtgrpo_jax.agents.endpoint.calls import Refusal
from mtgrpo_jax.agents.endpoint.fields import Fields
from mtgrpo_jax.chat.replies import lines
from mtgrpo_jax.episode import Message

_OWN_CALL_ID = re.compile(r"[a-z]+_([0-9a-f]{24})_\d+")


def call_id(prefix: str, reply_id: str, index: int) -> str:
    """Holds the id of its reply, by which `History` knows the calls that were sampled together."""
    return f"{prefix}_{reply_id}_{index}"


class History:
    """Takes the pieces of a conversation in the client's order.

        system, user, call a, call b, result b, system, result a
     -> system, user, assistant with calls a and b, result a, result b, user

    Neighbouring pieces of the assistant make one message, and `separator` goes between their texts.
    """

    def __init__(self, separator: str = "\n") -> None:
        self._separator = separator
        self._system: list[str] = []
        self._messages: list[Message] = []  # up to the assistant's last
        self._calls: dict[str, list[int]] = {}  # that message's calls by id; some clients give several the same id
        self._results: dict[int, Message] = {}
        self._users: list[Message] = []
        self._reply_id = ""

    def say(self, role: str, text: str) -> None:
        """A system message in the middle becomes a user's, since many templates refuse it there."""
        if role == "assistant":
            message = self._assistant()
            message["content"] = self._separator.join(filter(None, (message["content"], text)))
        elif role == "user" or self._messages or self._users:
            self._users.append({"role": "user", "content": text})
        else:
            self._system.append(text)

    def think(self, text: str) -> None:
        if text:
            message = self._assistant()
            message["reasoning_content"] = lines(message.get("reasoning_content"), text)

    def call(self, id: str, name: str, arguments: dict[str, Any]) -> None:
        """Some clients put each result right after its call, even where one reply made several calls."""
        reply_id = own[1] if (own := _OWN_CALL_ID.fullmatch(id)) else ""
        is_sibling = reply_id and reply_id == self._reply_id and id not in self._calls
        calls = (self._messages[-1] if is_sibling else self._assistant()).setdefault("tool_calls", [])
        self._calls.setdefault(id, []).append(len(calls))
        self._reply_id = reply_id
        calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})

    def result(self, piece: Fields, id_field: str, text: str, *, is_error: bool = False) -> None:
        if not (waiting := self._calls.get(piece.get(id_field, str))):
            raise piece.refusal(id_field, "names no call of the assistant's last message that still lacks a result.")
        index = waiting.pop(0)
        name = self._messages[-1]["tool_calls"][index]["function"]["name"]
        self._results[index] = {"role": "tool", "name": name, "content": text}
        if is_error:
            self._results[index]["is_error"] = True

    def take_prefill(self) -> str:
        """Removes a last message of the assistant's, for the reply to go on from."""
        if self._results or self._users or self._calls or not self._messages:
            return ""
        return self._messages.pop()["content"]

    def messages(self) -> list[Message]:
        self._end_turn()
        system = "\n\n".join(filter(None, self._system))
        if not (system or self._messages):
            raise Refusal("The request has no message to reply to.")
        return [{"role": "system", "content": system}, *self._messages] if system else self._messages

    def _assistant(self) -> Message:
        if self._results or self._users or not self._messages:
            self._end_turn()
            self._messages.append({"role": "assistant", "content": ""})
        return self._messages[-1]

    def _end_turn(self) -> None:
        self._messages += [*(self._results[index] for index in sorted(self._results)), *self._users]
        self._calls, self._results, self._users, self._reply_id = {}, {}, [], ""
