"""Messages that do not fit the context: recognising them without tokenising them whole, and shortening results."""

import bisect
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.replies import END_THINK
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import Message

SHORTENED = "[shortened to save room]"
_KEPT_CHARS = (200, 0)  # of an old result: at first, and if that is not enough
_PIECE = 16_384  # characters that are tokenised at once
_USUAL_CHARS_PER_TOKEN = 8  # at most; a shorter text is not worth tokenising twice
_MOST_CHARS_PER_TOKEN = 16  # no real context averages more, although a run of spaces does
_LEAST_REFUSED_CHARS = 2**20  # leaves room for thinking that the template drops


def is_short(chars: int, limit: int) -> bool:
    """Whether a text may be tokenised whole, without measuring it against `limit` tokens first."""
    return chars <= max(_PIECE, _USUAL_CHARS_PER_TOKEN * limit)


def excessive_size(request: Any, limit: int) -> int | None:
    """A guess at the tokens of a request's JSON if it is far too large for `limit` tokens. Nothing is tokenised.

    It counts all that a template might show: names, tools, thinking, and what stands round each message.
    """
    chars = len(json.dumps(request, ensure_ascii=False))
    return chars // 4 if chars > max(_LEAST_REFUSED_CHARS, _MOST_CHARS_PER_TOKEN * limit) else None


def excessive_length(chat: Chat, messages: Sequence[Message], limit: int, *, thinking: bool = False) -> int | None:
    """An estimate of the messages' tokens if they are certainly more than `limit`, and otherwise None.

    It tokenises piece by piece and stops at twice the limit, a margin far above what the cuts between pieces add.
    Tokenising a text whole takes 400 bytes of memory for each character.
    `thinking` says that the template keeps the assistant's thinking.
    """
    texts = [text for message in messages for text in _shown(message, thinking)]
    if is_short(chars := sum(map(len, texts)), limit):
        return None

    def length(piece: str) -> int:
        return len(chat.between([{"role": "user", "content": f".{piece}."}]))  # a template may trim spaces

    whole, frame, tokens = "".join(texts), length(""), 0
    for start in range(0, chars, _PIECE):
        tokens += length(whole[start : start + _PIECE]) - frame
        if tokens > 2 * limit:
            return tokens * chars // min(start + _PIECE, chars)
    return None


def excessive_sft_length(chat: Chat, messages: Sequence[Message], limit: int, *, thinking: bool) -> int | None:
    """The same for an SFT conversation, which ends with the assistant's last message."""
    end = max((n + 1 for n, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    return excessive_length(chat, messages[:end], limit, thinking=thinking)


def _shown(message: Message, thinking: bool) -> Iterator[str]:
    """The texts that every template shows. Some leave out thinking, and text beside a call."""
    content, calls = message.get("content"), message.get("tool_calls")
    if calls:
        yield json.dumps(calls, ensure_ascii=False, default=str)
    elif isinstance(content, str):
        may_drop_thinking = message["role"] == "assistant" and not thinking
        yield (content.rpartition(END_THINK)[2] if may_drop_thinking else content).strip()
    if thinking:
        yield str(message.get("reasoning_content") or "").strip()


def with_shorter_results(
    messages: list[Message], now: int, length: Callable[[list[Message]], int], prompt: int, config: RolloutConfig
) -> list[Message]:
    """The messages, which take `now` tokens, with tool results shortened if they leave too little room for a reply.

    `length` counts the tokens of any messages, and `prompt` is the count of the episode's first prompt.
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
    """Shortens some of the messages. `kept` gives the characters to keep, by a message's index."""
    return [
        message | {"content": _shortened(message["content"], kept[at])} if at in kept else message
        for at, message in enumerate(messages)
    ]


def _shortened(text: str, chars: int) -> str:
    shorter = f"{text[:chars]}\n{SHORTENED}" if chars else SHORTENED
    return shorter if len(shorter) < len(text) else text
