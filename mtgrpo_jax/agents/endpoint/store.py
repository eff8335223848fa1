"""The responses that `previous_response_id` and item references may name."""

import hashlib
import itertools
import json
from collections import OrderedDict
from typing import Any

from mtgrpo_jax.agents.endpoint.repeats import repeated_count

MAX_STORED_BYTES = 256 * 2**20
_ENTRY_BYTES = 300  # what Python needs for an entry beside its text

Item = dict[str, Any]


class ResponseStore:
    """Conversations as chains of items, each named by a hash of itself and all before it.

    An agent that sends its whole history with every call thus adds only what is new. When the store is full, what was
    used longest ago goes.
    """

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._entries: OrderedDict[str, tuple[str, str]] = OrderedDict()  # name -> the name before it, and its JSON
        self._max_bytes = max_bytes
        self.bytes = 0
        self._last_id = ""  # of the newest response, whose conversation the next one most likely starts with
        self._last_items: list[Item] = []
        self._last_names: list[str] = []

    def add(self, response_id: str, conversation: list[Item], output: list[Item]) -> None:
        items = [*conversation, *output]
        repeated = self._last_names[: repeated_count(items, self._last_items)]
        names = list(itertools.takewhile(self._entries.__contains__, repeated))
        for name in names:
            self._entries.move_to_end(name)
        last = names[-1] if names else ""
        for item in items[len(names) :]:
            text = json.dumps(item)
            before, last = last, hashlib.blake2b((last + text).encode(), digest_size=16).hexdigest()
            self._put(last, before, text)
            names.append(last)
        self._last_id, self._last_items, self._last_names = response_id, items, names
        self._put(f"response {response_id}", last, "")
        for item in output:
            self._put(f"item {item['id']}", "", json.dumps(item))
        while self.bytes > self._max_bytes:
            self.bytes -= len(self._entries.popitem(last=False)[1][1]) + _ENTRY_BYTES

    def conversation(self, response_id: str) -> str | None:
        """The JSON of all items up to and with that response's output."""
        name, texts = f"response {response_id}", []
        while name:
            if name not in self._entries:
                return None
            name, text = self._entries[name]
            texts.append(text)
        return f"[{','.join(texts[:0:-1])}]"

    def items_if_last(self, response_id: str) -> list[Item] | None:
        """The same items as objects, if that response is the newest."""
        return self._last_items if response_id == self._last_id else None

    def item(self, item_id: str) -> str | None:
        """The JSON of one item of a response's output."""
        if (name := f"item {item_id}") not in self._entries:
            return None
        self._entries.move_to_end(name)
        return self._entries[name][1]

    def _put(self, name: str, before: str, text: str) -> None:
        if name in self._entries:
            self._entries.move_to_end(name)
        else:
            self._entries[name] = (before, text)
            self.bytes += len(text) + _ENTRY_BYTES
