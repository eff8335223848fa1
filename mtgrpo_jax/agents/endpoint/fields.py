"""A request's JSON, read field by field, so that a wrong value is a refusal that names its place."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mtgrpo_jax.agents.endpoint.calls import Refusal
from mtgrpo_jax.chat.tokens import without_surrogates
from mtgrpo_jax.system.nesting import deeper_than

MAX_NESTING = 100  # leaves room for the deepest arguments that a model may write
MAX_ENTRIES = 2**17  # of a list of messages, parts or tools

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_REQUIRED: Any = object()
_adapter = functools.cache(TypeAdapter)


class Fields:
    """One JSON object at `place` in a request. A field that is null counts as absent."""

    def __init__(self, values: Any, place: str = "") -> None:
        self.values: dict[str, Any] = values if type(values) is dict else _validated(values, dict, place)
        self.place = place
        self.asked: set[str] = set()

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The field's value, which must fit the annotation `kind`."""
        self.asked.add(name)
        if (value := self.values.get(name)) is not None:
            return value if type(value) is kind else _validated(value, kind, self._place_of(name))
        if default is _REQUIRED:
            raise self.refusal(name, "is required.")
        return default

    def object(self, name: str, default: Any = _REQUIRED) -> "Fields":
        return Fields(self.get(name, dict, default), self._place_of(name))

    def objects(self, name: str, default: Any = _REQUIRED, start: int = 0) -> Iterator["Fields"]:
        place, entries = self._place_of(name), self.get(name, list, default)
        if len(entries) > MAX_ENTRIES:
            raise self.refusal(name, f"may hold at most {MAX_ENTRIES} entries.")
        return (Fields(each, f"{place}[{index}]") for index, each in enumerate(entries[start:], start))

    def refusal(self, name: str, problem: str) -> Refusal:
        return Refusal(f"{self._place_of(name)} {problem}", self._place_of(name))

    def _place_of(self, name: str) -> str:
        return f"{self.place}.{name}" if self.place else name


def _validated(value: Any, kind: Any, place: str) -> Any:
    try:
        return _adapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        # A union has one error for each of its members.
        wanted = ". Or: ".join(dict.fromkeys(each["msg"] for each in error.errors()))
        raise Refusal(f"{place or 'The request'}: {wanted}.", place or None) from None


def parse_json(text: str, place: str, depth: int = 0) -> tuple[Any, bool]:
    """The value, and whether it held half a surrogate pair. No tokenizer takes those, so they become U+FFFD.

    `depth` counts the levels round the value.
    """
    too_deep, levels = f"{place} is nested more than {MAX_NESTING} levels deep.", MAX_NESTING - depth
    try:
        value = json.loads(text)
    except RecursionError:
        raise Refusal(too_deep) from None
    except ValueError as error:
        raise Refusal(f"{place} is not valid JSON: {getattr(error, 'msg', 'a number is too long')}.") from None
    if text.count("{") + text.count("[") > levels and deeper_than(levels, value):
        raise Refusal(too_deep)
    if _SURROGATE.search(text):
        text = json.dumps(value, ensure_ascii=False)
        if (mended := without_surrogates(text)) != text:
            return json.loads(mended), True
    return value, False
