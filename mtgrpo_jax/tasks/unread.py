"""Notices about columns that look as if they were meant for the model or for training, but are not read."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from mtgrpo_jax.episode import Message
from mtgrpo_jax.tasks.answers import as_text
from mtgrpo_jax.tasks.columns import Row, decoded, member, snake_case, visible_names

_FOR_THE_MODEL = re.compile(r"contexts?|passages?|(chat_|conversation_)?history")
_FOR_TRAINING = re.compile(r"(sample_|loss_)?weights?|loss(_mask|_scale)?|reasoning(_content)?|thinking")


def suspect_columns(keys: tuple[str, ...], hidden: Collection[str], *, for_sft: bool) -> list[str]:
    return [
        key
        for key, name in visible_names(keys, hidden).items()
        if _FOR_THE_MODEL.fullmatch(name) or (for_sft and _FOR_TRAINING.fullmatch(name))
    ]


def unread_notices(row: Row, keys: list[str], messages: list[Message]) -> Iterator[str]:
    """For those of `keys` that the row fills, unless the messages already hold their text."""
    shown = "\n".join(message["content"] + message.get("reasoning_content", "") for message in messages)
    for key in keys:
        cell = decoded(row.get(key))
        if _FOR_TRAINING.fullmatch(snake_case(key)):
            if cell not in (None, "", 1, "1", "1.0") and not (type(cell) is str and len(cell) > 20 and cell in shown):
                yield f"column {key} is not used: SFT learns each row alike, and reads thinking only from messages"
        elif not all(text in shown for text in _texts(cell)):
            yield f"the model does not see column {key}. If it should, add that text to the prompt"


def _texts(cell: Any) -> list[str]:
    if type(cell) is dict:
        cell = member(cell, "text") or list(cell.values())
    if type(cell) is list:
        return [text for item in cell for text in _texts(item)]
    return [] if cell is None else [as_text(cell).strip()]
