"""An episode that keeps rewriting its history lays it out again at every turn. Only what changed is tokenised."""

from collections.abc import Callable, Hashable

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.episode import Message
from mtgrpo_jax.errors import UserError

_Part = tuple[Chat, list[Message], str]  # with its prefill


class RenderedParts:
    """The latest ids of one episode's prompt, and of what follows each of its replies. Callers must not change them."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[_Part, list[int]]] = {}
        self._prompt_texts: dict[str, list[int]] = {}

    def prompt(self, chat: Chat, messages: list[Message], prefill: str) -> list[int]:
        part = (chat, messages, prefill)
        return self._ids("prompt", part, lambda: render_prompt(chat, messages, prefill, self._prompt_texts))

    def after(self, reply: Hashable, chat: Chat, messages: list[Message], prefill: str) -> list[int]:
        return self._ids(reply, (chat, messages, prefill), lambda: chat.between(messages, prefill))

    def _ids(self, place: Hashable, part: _Part, render: Callable[[], list[int]]) -> list[int]:
        if place not in self._latest or self._latest[place][0] != part:
            self._latest[place] = (part, render())
        return self._latest[place][1]


def render_prompt(
    chat: Chat, messages: list[Message], prefill: str, earlier: dict[str, list[int]] | None = None
) -> list[int]:
    """A template that needs a user's message, as Qwen3.5's does, gets an empty one if there is none."""
    try:
        return chat.prompt(messages, prefill, earlier)
    except UserError:
        if any(message["role"] == "user" for message in messages):
            raise
    at = int(messages[0]["role"] == "system")
    return chat.prompt([*messages[:at], {"role": "user", "content": ""}, *messages[at:]], prefill, earlier)
