"""Tells whether two histories are the same, after a client has written one of them out again in its own way."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from mtgrpo_jax.chat.replies import THINK, split_thinking
from mtgrpo_jax.episode import Message


def essence(message: Message) -> str:
    """What counts of a message: not its thinking, the white space around it, or how its arguments are spelt."""
    text = message["content"].strip()
    if message["role"] == "assistant":  # clients split its text into parts, and join them with white space of their own
        text = "".join((split_thinking(text)[1] if text.startswith(THINK) else text).split())
    return f"{message['role']} {calls_of(message)} {text}"


def calls_of(message: Message) -> str:
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
    return _canonical(calls) if calls else ""


def digests(tools: list[dict[str, Any]], messages: Sequence[Message]) -> list[bytes]:
    """Item n stands for the tools and the first n messages."""
    start = hashlib.blake2b(json.dumps(tools, sort_keys=True).encode()).digest()
    return list(itertools.accumulate(messages, extended, initial=start))


def extended(digest: bytes, message: Message) -> bytes:
    return hashlib.blake2b(digest + essence(message).encode(errors="surrogatepass")).digest()


def _canonical(value: Any) -> str:
    """JavaScript writes 2.0 as 2."""
    return json.dumps(_READER.decode(json.dumps(value)), sort_keys=True)


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


_READER = json.JSONDecoder(parse_float=_number)
