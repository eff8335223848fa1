"""When a message that a client sends back counts as the one that it was given."""

import json

from mtgrpo_jax.chat.replies import THINK, split_thinking
from mtgrpo_jax.episode import Message


def essence(message: Message) -> str:
    """What stays of a message when a client writes it out again: not its thinking, white space or spelling of JSON."""
    text = message["content"].strip()
    if message["role"] == "assistant":  # clients split its text into parts, and join them with white space of their own
        text = "".join((split_thinking(text)[1] if text.startswith(THINK) else text).split())
    return f"{message['role']} {calls_of(message)} {text}"


def calls_of(message: Message) -> str:
    """A message's tool calls as text, in which the order of keys does not show, and 2.0 is 2 as in JavaScript."""
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
    return json.dumps(_READER.decode(json.dumps(calls)), sort_keys=True) if calls else ""


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


_READER = json.JSONDecoder(parse_float=_number)
