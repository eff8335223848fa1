"""A task's `extra` and an episode's `notes` as they are stored: JSON of a bounded size, with no secrets."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mtgrpo_jax.system.masking import MASK, secrets_in_environment

LARGEST_VALUE, LARGEST_EXTRA = 4_000, 16_000  # characters
_DEEPEST = 32


class _TooLarge(Exception):
    pass


def storable(extra: Mapping[Any, Any], mask: Callable[[str], str]) -> dict[str, Any]:
    """Returns a masked JSON copy. A long text is cut and any other large value is left out, each with a note."""
    stored, room, left_out = dict[str, Any](), LARGEST_EXTRA, 0
    for name, value in extra.items():
        value = _bounded(str(name), value, mask)
        if (size := _size([str(name), value])) <= room:  # else a smaller one may still fit, such as a hook's last note
            stored[mask(str(name))], room = value, room - size
        else:
            left_out += 1
    return stored | ({"[left out]": f"{left_out} more values"} if left_out else {})


def _bounded(name: str, value: Any, mask: Callable[[str], str]) -> Any:
    with contextlib.suppress(_TooLarge):
        copy = _Copier(mask).copy(name, value)
        if isinstance(copy, str) or _size(copy) <= LARGEST_VALUE:
            return copy
    return "[too large to store]"


def _size(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False))


class _Copier:
    """Copies a value as JSON. Hooks may keep anything in `extra`: sets, arrays, connections, or circular data."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask, self._room = mask, LARGEST_VALUE

    def copy(self, name: str, value: Any, depth: int = 0) -> Any:
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.size <= LARGEST_VALUE):
            value = value.tolist()
        if isinstance(value, str):
            value = self._masked(name, value)
            if not depth and len(value) > LARGEST_VALUE:
                return f"{value[:LARGEST_VALUE]} [{len(value) - LARGEST_VALUE} more characters]"
        self._room -= len(value) if isinstance(value, str) else 1  # at least; this only ends a long walk early
        if self._room < 0 or depth > _DEEPEST or (isinstance(value, int) and value.bit_length() > LARGEST_VALUE):
            raise _TooLarge
        if isinstance(value, Mapping):
            return {self._mask(str(key)): self.copy(str(key), item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            items = value if isinstance(value, list | tuple) else sorted(value, key=repr)
            return [self.copy(name, item, depth + 1) for item in items]
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        return value if isinstance(value, str | int | float | None) else f"[{type(value).__name__}]"

    def _masked(self, name: str, text: str) -> str:
        """Also hides what only its name or its URL shows to be a secret, such as a column `api_key`."""
        for secret in secrets_in_environment({name: text[: 2 * LARGEST_VALUE]}):
            text = text.replace(secret, MASK)
        return self._mask(text)
