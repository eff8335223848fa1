"""Which of a run's tools a task is offered: those that its `tools` column names, or that the environment chooses."""

import functools
import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from mtgrpo_jax.episode import Task
from mtgrpo_jax.tasks.columns import BadRow, decoded, member
from mtgrpo_jax.tasks.literals import parsed
from mtgrpo_jax.tools.catalog import Tool

_SPELLINGS = ("tools", "Tools", "TOOLS")


def names_in_column(task: Task) -> Sequence[str] | None:
    """None where the task has no such column, or the cell is empty."""
    for key in _SPELLINGS:
        if key in task.extra:
            return names_in(task.extra[key])
    return None


def names_in(cell: Any) -> Sequence[str] | None:
    """From a list of names or of schemas, or from the text of one. Any other value is a name that no tool has."""
    if isinstance(cell, str):
        return _names_in_text(cell.strip())
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    return tuple(map(_name_of, cell if isinstance(cell, list | tuple | set | frozenset) else [cell]))


def matching(name: str, tools: Sequence[Tool]) -> list[Tool]:
    """Those that `tool`, `server.tool` or a glob of either stands for, withheld or not."""
    return [
        tool
        for tool in tools
        if any(own == name or fnmatchcase(own, name) for own in (tool.remote_name, tool.full_name))
    ]


def offered(names: Sequence[str], tools: Sequence[Tool]) -> list[Tool]:
    """In the run's order, so that tasks with the same tools share their prompt."""
    chosen = {tool.full_name for name in names for tool in matching(name, tools)}
    return [tool for tool in tools if tool.full_name in chosen and not tool.withheld]


@functools.lru_cache(1024)  # a file's rows mostly repeat a few cells
def _names_in_text(text: str) -> Sequence[str] | None:
    if text in ("", "null"):
        return None
    try:
        value = parsed(text)
    except BadRow:
        return (text,)
    if not isinstance(value, str):
        return names_in(value)
    return tuple(filter(None, map(str.strip, re.split(r"[,;|\n]", text))))


def _name_of(item: Any) -> str:
    if isinstance(item := decoded(item), dict):
        item = member(member(item, "function") or item, "name") or item
    return item.strip() if isinstance(item, str) else f"{item!r:.80}"
