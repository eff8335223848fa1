"""A request's JSON, read field by field, so that a wrong type is a refusal that names its place."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mtgrpo_jax.agents.endpoint.calls import Refusal
from mtgrpo_jax.tools.pool import deeper_than

MAX_NESTING = 100  # leaves room for the deepest arguments that a model may write

_TYPES = {str: "a string", int: "an integer", float: "a number", bool: "a boolean", list: "a list", dict: "an object"}
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_REQUIRED: Any = object()


class Fields:
    """One JSON object at `place` in a request. A field that is null counts as absent."""

    def __init__(self, values: Any, place: str = "") -> None:
        if type(values) is not dict:
            raise Refusal(f"{place or 'The request'} must be an object, not {_described(values)}.", place or None)
        self.values: dict[str, Any] = values
        self.place = place
        self.asked: set[str] = set()

    def get(self, name: str, *types: type, default: Any = _REQUIRED) -> Any:
        self.asked.add(name)
        value = self.values.get(name)
        if type(value) in types or (type(value) is int and float in types):
            return value
        if value is not None:
            raise self.refusal(name, f"must be {' or '.join(_TYPES[each] for each in types)}, not {_described(value)}.")
        if default is _REQUIRED:
            raise self.refusal(name, "is required.")
        return default

    def number(self, name: str, kind: type, low: float, high: float = 1e18) -> Any:
        value = self.get(name, kind, default=None)
        if value is not None and not low <= value <= high:
            raise self.refusal(name, f"must be at least {low}." if value < low else f"must be at most {high:g}.")
        return value

    def object(self, name: str, default: Any = _REQUIRED) -> "Fields":
        return Fields(self.get(name, dict, default=default), self._place_of(name))

    def objects(self, name: str, default: Any = _REQUIRED) -> Iterator["Fields"]:
        place = self._place_of(name)
        return (Fields(each, f"{place}[{index}]") for index, each in enumerate(self.get(name, list, default=default)))

    def refusal(self, name: str, problem: str) -> Refusal:
        return Refusal(f"{self._place_of(name)} {problem}", self._place_of(name))

    def _place_of(self, name: str) -> str:
        return f"{self.place}.{name}" if self.place else name


def parse_json(text: str, place: str) -> tuple[Any, bool]:
    """The value, and whether it held half a surrogate pair. No tokenizer takes those, so they become U+FFFD."""
    too_deep = Refusal(f"{place} is nested more than {MAX_NESTING} levels deep.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(f"{place} is not valid JSON: {getattr(error, 'msg', 'a number is too long')}.") from None
    if text.count("{") + text.count("[") > MAX_NESTING and deeper_than(MAX_NESTING, value):
        raise too_deep
    if _SURROGATE.search(text):
        text, halves = re.subn("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False))
        if halves:
            return json.loads(text), True
    return value, False


def _described(value: Any) -> str:
    return _TYPES.get(type(value), "null")
