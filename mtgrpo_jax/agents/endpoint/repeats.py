"""An agent sends its tools and its whole history with every call. What it has sent before is not read again.

A part counts as repeated only if its bytes are the same. It then gives the very same object as before, so that later
steps can tell at a glance too. Nobody may change such an object.
"""

import dataclasses
import itertools
import json
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from mtgrpo_jax.agents.endpoint.calls import Refusal
from mtgrpo_jax.agents.endpoint.history import History

_LARGEST_REQUEST = 2 * 2**20  # bytes; a larger one is read whole, and nothing of it is kept
_MOST_PARTS = 8192  # likewise, for its fields and messages together
_KEPT_TOOL_LISTS, _KEPT_TOOL_BYTES = 256, 16 * 2**20
_HISTORIES = ("messages", "input")
_SIGN = re.compile(r"[ \t\n\r]*([\[\]{},:]|\Z)[ \t\n\r]*")
_scan = json.JSONDecoder().raw_decode

Parse = Callable[[str, int], Any]  # takes a value's JSON, and how deep it stands in the request


class _Item(NamedTuple):
    text: str
    value: Any


@dataclasses.dataclass
class ToolList:
    text: str
    value: Any
    read: dict[type, Any] = dataclasses.field(default_factory=dict)  # what each provider's form has made of it


class Checkpoint(NamedTuple):
    """A history that has taken these items. `setting` is all else that it depends on."""

    setting: Hashable
    items: Sequence[Any]
    history: History


class Repeats:
    """What one key has sent last. All keys of an endpoint share `tool_lists`, whose first was used last."""

    def __init__(self, tool_lists: list[ToolList] | None = None) -> None:
        self._tool_lists = [] if tool_lists is None else tool_lists
        self._items: list[_Item] = []
        self.checkpoint: Checkpoint | None = None

    def read(self, raw: bytes, parse: Parse) -> dict[str, Any] | None:
        """Returns the request's JSON object, or None if it is faulty or too large, and must be parsed whole."""
        try:
            return self._members(_Reader(raw, parse)) if len(raw) <= _LARGEST_REQUEST else None
        except (ValueError, RecursionError, Refusal):
            return None

    def made_of(self, tools: Any) -> dict[type, Any]:
        """Returns the place for what is made of the tools that `read` has just given."""
        return self._tool_lists[0].read if self._tool_lists and self._tool_lists[0].value is tools else {}

    def _members(self, reader: "_Reader") -> dict[str, Any]:
        members = {}
        sign = reader.sign("{")
        while sign != "}":
            if not isinstance(name := reader.item(depth=1).value, str):
                raise ValueError("a name must be a string")
            reader.sign(":")
            if name == "tools":
                members[name] = self._tools(reader)
            elif name in _HISTORIES and reader.is_at("["):
                members[name] = self._history(reader)
            else:
                members[name] = reader.item(depth=1).value
            sign = reader.sign(",", "}")
        reader.sign("")
        return members

    def _tools(self, reader: "_Reader") -> Any:
        kept = self._tool_lists
        for at, tools in enumerate(kept):
            if reader.skips(tools.text):
                kept.insert(0, kept.pop(at))
                return tools.value
        kept.insert(0, ToolList(*reader.item(depth=1)))
        while len(kept) > _KEPT_TOOL_LISTS or sum(len(tools.text) for tools in kept) > _KEPT_TOOL_BYTES:
            kept.pop()
        return kept[0].value

    def _history(self, reader: "_Reader") -> list[Any]:
        items, earlier = [], iter(self._items)
        sign = reader.sign("[")
        while sign != "]":
            known = next(earlier, None)
            items.append(known if known and reader.skips(known.text) else reader.item(depth=2))
            sign = reader.sign(",", "]")
        self._items = items
        return [item.value for item in items]


class _Reader:
    """Walks along a request's outer levels, and raises `ValueError` for anything unexpected.

    It takes each byte for a character, which is quick, and finds the same ends of values as UTF-8 would.
    """

    def __init__(self, raw: bytes, parse: Parse) -> None:
        self._raw, self._text = raw, raw.decode("latin-1")
        self._parse = parse
        self._at = self._parts = 0

    def is_at(self, text: str) -> bool:
        return self._text.startswith(text, self._at)

    def skips(self, text: str) -> bool:
        """Moves past that text if it comes next, and returns whether it did."""
        is_next = self._text.startswith(text, self._at)
        self._at += len(text) * is_next
        return is_next

    def sign(self, *expected: str) -> str:
        found = _SIGN.match(self._text, self._at)
        self._parts += 1
        if not (found and found[1] in expected) or self._parts > _MOST_PARTS:
            raise ValueError(f"expected one of {expected}")
        self._at = found.end()
        return found[1]

    def item(self, depth: int) -> _Item:
        start, self._at = self._at, _scan(self._text, self._at)[1]
        return _Item(self._text[start : self._at], self._parse(self._raw[start : self._at].decode(), depth))


def repeated_count(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns how many leading items of the two are the very same objects."""
    differing = itertools.compress(itertools.count(), map(operator.is_not, first, second))
    return next(differing, min(len(first), len(second)))
