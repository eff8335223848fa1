"""Which column of a row holds what."""

import functools
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from mtgrpo_jax.errors import did_you_mean

Row = dict[str, Any]


class CsvRow(Row):
    """A row of a table, where every cell was text."""

    __slots__ = ("texts",)
    texts: dict[str, str]  # how the cells that may have been decoded were written


class BadRow(Exception):
    """Why a row cannot be used. The caller adds the row's file and line."""


# A row of a file after its place, as in `("tasks.csv, line", 3, row)`. A row that cannot be read is a `BadRow`.
PlacedRow = tuple[str, int, Row | BadRow]

# Usual names, best first. Names in one string rank equally, so a row that gives them different values is ambiguous.
PROMPT = ("prompt", "messages conversations conversation", "question problem query instruction", "input", "task")
ANSWER = (
    "reward_model.ground_truth reward_spec.ground_truth",
    "final_answer expected_answer ground_truth golden_answers",
    "answer answers",
    "target",
)
REPLY = ("completion", "generated_solution", "response output", "solution")
CHAT = ("messages conversations conversation",)
ID = ("id", "task_id", "question_id", "uid", "uuid", "extra_info.task_id", "task_metadata.task_id", "extra_info.index")


@dataclass(frozen=True, slots=True)
class Column:
    name: str  # in snake case, with dots
    key: str  # as the row spells it
    inside: tuple[str, ...]  # further keys, within the cell
    rank: int


@functools.lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    """`Question ID`, `question-id` and `questionId` are all `question_id`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def names_of(ranks: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for names in ranks for name in names.split()}


def visible_names(keys: Iterable[str], hidden: Collection[str]) -> dict[str, str]:
    """Each key's name in snake case, without the columns in `hidden`."""
    names = {key: snake_case(str(key)) for key in keys}
    return {key: name for key, name in names.items() if name not in map(snake_case, hidden)}


def candidates(keys: tuple[str, ...], ranks: Iterable[str]) -> list[Column]:
    """The columns among `keys` that have one of the usual names."""
    return [column for rank, names in enumerate(ranks) for name in names.split() for column in _named(keys, name, rank)]


def chosen(keys: tuple[str, ...], name: str, setting: str) -> list[Column]:
    """The column that a setting names. Its exact spelling settles a choice between two."""
    found = [Column(snake_case(name), name, (), 0)] if name in keys else _named(keys, snake_case(name), 0)
    if not found:
        raise BadRow(f"there is no column {name}, which {setting} names. {listing(keys)}{did_you_mean(name, keys)}")
    return found


def _named(keys: tuple[str, ...], name: str, rank: int) -> list[Column]:
    outer, *inside = name.split(".")
    flat = [Column(name, key, (), rank) for key in keys if snake_case(key) == name]
    return flat or [Column(name, key, tuple(inside), rank) for key in keys if snake_case(key) == outer]


def listing(keys: tuple[str, ...]) -> str:
    shown = ", ".join(key[:40] for key in keys[:20]) + (", ..." if len(keys) > 20 else "")
    return f"Its columns are: {shown}." if keys else "The row is empty."


def pick(row: Row, columns: list[Column], setting: str) -> tuple[Column | None, Any]:
    """The best of `columns` that this row fills, and its value."""
    best, best_value = None, None
    for column in columns:
        if best is not None and column.rank > best.rank:
            break
        value = row[column.key]
        for key in column.inside:
            value = value[key] if type(value) is dict and key in value else member(value, key)
        if value is None or value == "" or value == []:
            continue
        if best is None:
            best, best_value = column, value
        elif value != best_value and [value] != best_value and value != [best_value]:
            raise BadRow(f"columns {best.key} and {column.key} differ, and either could be meant. Set {setting}.")
    return best, best_value


def member(cell: Any, name: str) -> Any:
    """`cell[name]` in any spelling, where the cell is an object, an object as JSON text, or a list."""
    if type(cell) is not dict:
        cell = decoded(cell)
        if type(cell) is list and name.isdecimal() and int(name) < len(cell):
            return cell[int(name)]
        if type(cell) is not dict:
            return None
    if name in cell:
        return cell[name]
    for key in cell:
        if snake_case(key) == name:
            return cell[key]
    return None


def decoded(cell: Any) -> Any:
    """A list or object that was stored as JSON text, as is common in Parquet. Anything else stays as it is."""
    if type(cell) is str and cell.lstrip().startswith(("{", "[")):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            pass
    return cell


def kind_of(value: Any) -> str:
    """A JSON value's kind, for messages."""
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    return kinds.get(type(value), "a number")
