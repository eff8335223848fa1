"""Any provider's messages, put into the order that chat templates expect."""

import copy
from typing import Any

from mtgrpo_jax.agents.endpoint.calls import OWN_CALL_ID, Refusal
from mtgrpo_jax.agents.endpoint.fields import Fields
from mtgrpo_jax.chat.replies import lines
from mtgrpo_jax.episode import Message

_BILLING_LINE = "x-anthropic-billing-header:"  # it is for the provider, and changes with each request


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
        self._texts: list[str] = []  # of that message, joined once it is complete
        self._thoughts: list[str] = []
        self._calls: dict[str, list[int]] = {}  # that message's calls by id; some clients give several the same id
        self._results: dict[int, Message] = {}
        self._users: list[Message] = []
        self._reply_id = ""

    def copy(self) -> "History":
        """Returns a history that goes on by itself. The two share the messages that can no longer change."""
        other = copy.copy(self)
        other._system, other._users = list(self._system), list(self._users)
        other._texts, other._thoughts = list(self._texts), list(self._thoughts)
        other._calls = {id: list(waiting) for id, waiting in self._calls.items()}
        other._results = {index: dict(result) for index, result in self._results.items()}
        other._messages = self._messages[:-1]
        for last in self._messages[-1:]:
            other._messages.append(
                last | {"tool_calls": list(last["tool_calls"])} if "tool_calls" in last else dict(last)
            )
        return other

    def say(self, role: str, text: str) -> None:
        """A system message in the middle becomes a user's, since many templates refuse it there."""
        if role in ("system", "developer") and text.startswith(_BILLING_LINE):
            text = text.partition("\n")[2].lstrip("\n")
            if not text:
                return
        if role == "assistant":
            self._assistant()
            self._texts.append(text)
        elif role == "user" or self._messages or self._users:
            self._users.append({"role": "user", "content": text})
        else:
            self._system.append(text)

    def think(self, text: str) -> None:
        if text:
            self._assistant()
            self._thoughts.append(text)

    def call(self, id: str, name: str, arguments: dict[str, Any]) -> None:
        """Some clients put each result right after its call, even where one reply made several calls."""
        reply_id = own[1] if (own := OWN_CALL_ID.fullmatch(id)) else ""
        is_sibling = reply_id and reply_id == self._reply_id and id not in self._calls
        calls = (self._messages[-1] if is_sibling else self._assistant()).setdefault("tool_calls", [])
        self._calls.setdefault(id, []).append(len(calls))
        self._reply_id = reply_id
        calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
        if own:
            calls[-1]["id"] = (reply_id, int(own[2]))

    def result(self, piece: Fields, id_field: str, text: str, *, is_error: bool | None = None) -> None:
        if not (waiting := self._calls.get(piece.get(id_field, str))):
            raise piece.refusal(id_field, "names no call of the assistant's last message that still lacks a result.")
        index = waiting.pop(0)
        call = self._messages[-1]["tool_calls"][index]
        self._results[index] = result = {"role": "tool", "name": call["function"]["name"], "content": text}
        if "id" in call:
            result["id"] = call["id"]
        if is_error is not None:
            result["is_error"] = is_error

    @property
    def follows_results(self) -> bool:
        """Whether the pieces since the assistant's last message are all results."""
        return bool(self._results) and not self._users

    def extend_result(self, text: str) -> None:
        """Adds a line to the result that came last, unless it ends with that line already."""
        result = next(reversed(self._results.values()))
        if not result["content"].endswith(text):
            result["content"] = lines(result["content"], text)

    def take_prefill(self) -> str:
        """Removes a last message of the assistant's, for the reply to go on from."""
        if self._results or self._users or self._calls or not self._messages:
            return ""
        self._end_turn()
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
        if self._texts:
            self._messages[-1]["content"] = self._separator.join(filter(None, self._texts))
        if self._thoughts:
            self._messages[-1]["reasoning_content"] = lines(*self._thoughts)
        self._texts, self._thoughts = [], []
        self._messages += [*(self._results[index] for index in sorted(self._results)), *self._users]
        self._calls, self._results, self._users, self._reply_id = {}, {}, [], ""
