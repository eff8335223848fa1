"""What only SFT reads of a row: which messages are learnt, the marks of a bad example, and a run's own episodes."""

import collections
from array import array
from collections.abc import Collection, Sequence
from typing import Any

from mtgrpo_jax.episode import Message
from mtgrpo_jax.tasks.answers import as_text
from mtgrpo_jax.tasks.columns import BadRow, Row, kind_of, snake_case, visible_names
from mtgrpo_jax.tasks.messages import CALL_ID_KEYS

# OpenAI has weight, ms-swift loss and loss_scale, Axolotl training, slime step_loss_mask. 0 or false skips the message.
_WEIGHT_KEYS = {"weight", "loss", "loss_scale", "loss_mask", "step_loss_mask", "train", "training", "trainable"}
_SPAN_KEYS = {"train_detail", "training_detail"}  # Axolotl's ranges of characters
_READ_ELSEWHERE = {"role", "from", "content", "value", "name", "tool_calls", "function_call", "type", *CALL_ID_KEYS}
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")

_MARKS = frozenset({"label", "kto_tag", "weight", "sample_weight", "loss_weight", "success", "is_success"})
_BAD_WORDS = frozenset({"false", "bad", "undesirable", "rejected", "fail", "failed", "failure"})
_ROWS_OF_A_CLASS = 10  # with one and the same reply, before a label counts as that reply's class


def add_sft_keys(notices: list[str], raw: dict[str, Any], message: Message) -> None:
    """Completes a `message` from the `raw` one that it was read from. A key that nothing reads gets a notice."""
    given = {snake_case(key): value for key, value in raw.items() if value not in (None, "", [], {})}
    weights = _weights(given)
    if message["role"] != "assistant":
        notices += [f"only the assistant's messages are learnt, whatever {key} says" for key in weights if weights[key]]
        return
    if len(set(weights.values())) > 1:
        raise BadRow(f"its keys {' and '.join(weights)} disagree on whether it is learnt.")
    weight = next(iter(weights.values()), 1)
    parts = [part for part in given["content"] if type(part) is dict] if type(given.get("content")) is list else []
    if given.keys() & _SPAN_KEYS or any(each != weight for part in parts for each in _weights(part).values()):
        raise BadRow("it gives parts of itself their own weight, but a message is learnt whole or not at all.")
    for key in filter(given.__contains__, _THINKING_KEYS):
        if type(given[key]) is not str:
            raise BadRow(f"its {key} must be text, not {kind_of(given[key])}.")
        if message.setdefault("reasoning_content", given[key]) != given[key]:
            notices.append(f"a message has its thinking twice, and the one under {key} is not used")
    if not weight:
        message["weight"] = 0
    unread = given.keys() - _READ_ELSEWHERE - weights.keys() - set(_THINKING_KEYS)
    notices += [f"the key {key[:40]} of an assistant's message is not used" for key in sorted(unread)]


def _weights(given: dict[str, Any]) -> dict[str, bool]:
    weights = {key: value for key, value in given.items() if key in _WEIGHT_KEYS | {"masked"} and value is not None}
    for key, value in weights.items():
        if value not in (0, 1):
            raise BadRow(f"its {key} is {value!r:.40}, but only 0 or 1, false or true are supported.")
    return {key: bool(value) != (key == "masked") for key, value in weights.items()}  # torchtune's is the reverse


def mark_columns(keys: tuple[str, ...], hidden: Collection[str]) -> list[str]:
    return [key for key, name in visible_names(keys, hidden).items() if name in _MARKS]


def marks_as_bad(key: str, cell: Any) -> bool:
    """Whether the cell says so by itself. A label that is a number may be a class, so `NumberedLabels` judges it."""
    if (number := _number(cell)) is not None:
        return number <= 0 and snake_case(key) != "label"
    return as_text(cell).strip().lower() in _BAD_WORDS


class NumberedLabels:
    """Tells a source whose `label` is 1 for a good row and 0 or -1 for a bad one from a source that numbers classes."""

    def __init__(self) -> None:
        self._bad_rows = array("q")
        self._counts = collections.Counter[float]()
        self._replies: dict[float, set[str]] = collections.defaultdict(set)  # up to two for each label

    def note(self, position: int, row: Row, keys: Sequence[str], reply: str) -> None:
        """`keys` are the row's `mark_columns`."""
        for key in keys:
            if snake_case(key) == "label" and (label := _number(row[key])) is not None and len(self._counts) <= 2:
                self._counts[label] += 1
                if len(self._replies[label]) < 2:
                    self._replies[label].add(reply.strip())
                if label <= 0:
                    self._bad_rows.append(position)

    def bad_rows(self) -> Sequence[int]:
        labels = self._counts.keys()
        if not (labels <= {0, 1} or labels <= {-1, 1}):
            return ()
        return () if all(map(self._names_its_reply, labels)) else self._bad_rows

    def _names_its_reply(self, label: float) -> bool:
        first, *others = self._replies[label]
        return not others and (self._counts[label] >= _ROWS_OF_A_CLASS or _number(first) == label)


def _number(cell: Any) -> float | None:
    """Also from a table, where numbers are text."""
    try:
        return None if type(cell) is bool else float(cell)
    except (TypeError, ValueError, OverflowError):
        return None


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
