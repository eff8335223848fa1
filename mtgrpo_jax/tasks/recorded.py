"""A run's own episodes as rows for SFT."""

from typing import Any

from mtgrpo_jax.tasks.columns import Row


def sequence_rows(row: Any) -> list[Any]:
    """An episode with branches gives a row for each sequence that holds a turn. Any other row stays as it is."""
    if not (isinstance(row, dict) and "token_ids" in row and "branches" in row):
        return [row]
    rest = {key: cell for key, cell in row.items() if key not in ("answer", "branches")}  # an answer is no reply
    if not (_is_objects(row["branches"]) and _is_objects(row.get("turns"))):
        return [rest]
    sampled_in = [turn.get("sequence") for turn in row["turns"]]
    return [
        rest | {"messages": _own_replies(sequence.get("messages"), count), "tools": sequence.get("tools")}
        for number, sequence in enumerate([row, *row["branches"]])
        if (count := sampled_in.count(number))
    ] or [rest]


def _own_replies(messages: Any, count: int) -> list[Row]:
    """A sequence sampled its last `count` replies. Earlier ones came with its first request, so they are context."""
    if not _is_objects(messages):
        return messages
    context = [at for at, message in enumerate(messages) if message.get("role") == "assistant"][:-count]
    return [message | {"weight": 0} if at in context else message for at, message in enumerate(messages)]


def _is_objects(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(each, dict) for each in cell)
