"""The columns that mark an SFT row as an example of what not to do."""

import collections
from array import array
from collections.abc import Collection, Sequence
from typing import Any

from mtgrpo_jax.tasks.answers import as_text
from mtgrpo_jax.tasks.columns import Row, snake_case

MARKS = frozenset({"label", "kto_tag", "weight", "sample_weight", "loss_weight", "success", "is_success"})
_BAD_WORDS = frozenset({"false", "bad", "undesirable", "rejected", "fail", "failed", "failure"})
_ROWS_OF_A_CLASS = 10  # with one and the same reply, before a label counts as that reply's class


def mark_columns(keys: tuple[str, ...], hidden: Collection[str]) -> list[str]:
    return [key for key in keys if snake_case(key) in MARKS.difference(map(snake_case, hidden))]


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
