"""Finds JSON that is nested too deeply for code that walks it recursively."""

from typing import Any


def deeper_than(depth: int, value: Any) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(deeper_than(depth - 1, item) for item in items)
