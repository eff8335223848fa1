"""The ids of a history that was rewritten, and the built-in rewriting: shortening old tool results."""

import bisect
from collections.abc import Callable

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import Message

SHORTENED = "[shortened to save room]"
_KEPT_CHARS = (200, 0)  # of an old result: at first, and if that is not enough


class HistoryIds:
    """Lays out one episode's histories. The replies at the end that are still as sampled keep their sampled ids.

    With the first result of [question, call 1, result 1, call 2, result 2] shortened, the ids are the prompt's, those
    sampled for call 1, the short result's, those sampled for call 2, and result 2's. Had call 1 been edited, the
    template would have rendered everything up to call 2.
    """

    def __init__(self, chat: Chat, prompt: Callable[[list[Message], str], list[int]]) -> None:
        self._chat, self._prompt = chat, prompt
        self._sampled: dict[str, tuple[str, list[int]]] = {}  # by message: its prefill and its ids

    def remember(self, message: Message, prefill: str, ids: list[int]) -> None:
        self._sampled[repr(message)] = (prefill, ids)

    def __call__(self, messages: list[Message]) -> list[int]:
        end, prefill, rest = len(messages), "", list[int]()
        for at in reversed(range(1, end)):
            if messages[at]["role"] != "assistant":
                continue
            if prefill or repr(messages[at]) not in self._sampled or messages[at - 1]["role"] == "assistant":
                break
            prefill, ids = self._sampled[repr(messages[at])]
            end, rest = at, ids + self._chat.between(messages[at + 1 : end]) + rest
        return self._prompt(messages[:end], prefill) + rest


def with_room(
    messages: list[Message], now: int, length: Callable[[list[Message]], int], prompt: int, config: RolloutConfig
) -> list[Message]:
    """The messages, which take `now` tokens, with tool results shortened if they leave too little room for a reply.

    The oldest go first, until half of the space between the `prompt` and that room is free, so that the next turns can
    go on in the same sequence. Results that the model has not read yet are cut last, and only as far as they must be.
    """
    limit = config.max_episode_tokens
    full = limit - max(1, min(config.max_turn_tokens, (limit - prompt) // 2))
    if now <= full:
        return messages
    last_reply = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    results = [at for at, each in enumerate(messages) if each["role"] == "tool" and type(each.get("content")) is str]
    old, unread = [at for at in results if at < last_reply], [at for at in results if at > last_reply]

    cuts = [(at, chars) for chars in _KEPT_CHARS for at in old]
    target = (prompt + full) // 2
    count = bisect.bisect(range(len(cuts)), False, key=lambda n: length(_cut(messages, dict(cuts[:n]))) <= target)
    shorter = _cut(messages, dict(cuts[:count]))
    if unread and length(shorter) > full:
        sizes = range(1, max(len(messages[at]["content"]) for at in unread))

        def cut_to(chars: int) -> list[Message]:
            return _cut(shorter, dict.fromkeys(unread, chars))

        return cut_to(bisect.bisect(sizes, False, key=lambda chars: length(cut_to(chars)) > full))
    # Where the model's own replies fill the context, a few more tokens are not worth a branch.
    after = length(shorter)
    return shorter if after <= full or limit - after > 2 * max(limit - now, 0) else messages


def _cut(messages: list[Message], kept: dict[int, int]) -> list[Message]:
    """`kept` gives the characters to keep, by a message's place."""
    return [
        message | {"content": _shortened(message["content"], kept[at])} if at in kept else message
        for at, message in enumerate(messages)
    ]


def _shortened(text: str, chars: int) -> str:
    shorter = f"{text[:chars]}\n{SHORTENED}" if chars else SHORTENED
    return shorter if len(shorter) < len(text) else text
