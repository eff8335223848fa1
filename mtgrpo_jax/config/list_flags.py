"""Reads the value of a flag whose setting is a list: a Python tuple or list, or items between commas."""

import ast
import logging
import re
import warnings
from typing import Any

from mtgrpo_jax.errors import UserError

logger = logging.getLogger(__name__)

_PATTERNS = "tools.fault_patterns"  # its items are regular expressions, which have brackets of their own
_OPENING = {")": "(", "]": "[", "}": "{"}
_QUOTED = re.compile(r"""[(\[]\s*r?["']""")


def read_literal(name: str, text: str) -> Any:
    """The value of a Python tuple or list, or None if the text is not written as one."""
    if not text.startswith(("(", "[")) or (name == _PATTERNS and not _QUOTED.match(text)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of '\d', and keeps it
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as error:
        is_pattern = name == _PATTERNS and _brackets(text).get(0, len(text)) < len(text) - 1  # such as ["']ok
        if isinstance(error, ValueError | SyntaxError) and (is_pattern or not _QUOTED.match(text)):
            return None
        raise UserError(f"{name} is not a list that can be read. Write it as a,b or as \"('a', 'b')\".") from None
    if name == _PATTERNS and "\b" in "".join(map(str, value)):
        raise UserError(rf"{name}: between Python's quotes \b is a backspace. Put r before them, as in r'\bbusy'.")
    return value


def split_items(name: str, text: str) -> list[str]:
    r"""Splits at the commas that are outside brackets, so \d{3,4} and {"a": 1, "b": 2} each stay one item."""
    if _is_bracketed_list(name, text):
        text = text[1:-1]
    closing, items, start, position = _brackets(text), [], 0, 0
    while position < len(text):
        if text[position] == ",":
            items.append(text[start:position])
            start = position + 1
        is_escape = name == _PATTERNS and text[position] == "\\"
        position = closing.get(position, position + is_escape) + 1
    items.append(text[start:])
    if name == _PATTERNS and any(item.startswith(" ") for item in items[1:]):
        logger.warning(r"%s is read as %d patterns. For a comma inside one, write \, instead.", name, len(items))
    return [item.strip() for item in items if item.strip()]


def _is_bracketed_list(name: str, text: str) -> bool:
    """Whether it is (a,b) or [a,b], which is what a shell leaves of ('a','b')."""
    if not text.startswith(("(", "[")) or _brackets(text).get(0) != len(text) - 1:
        return False
    is_character_class = text[0] == "[" and text != "[]" and not re.search(r"\w{3}|\w,", text)
    return name != _PATTERNS or not (text.startswith(("(?", "[^")) or is_character_class)


def _brackets(text: str) -> dict[int, int]:
    """For each opening bracket that is closed, the position of the closing one. JSON's strings hold none."""
    closing, opened = {}, list[int]()
    for found in re.finditer(r'\\.|(?<=[:,{\[]) ?"(?:\\.|[^"\\])*"(?= ?[:,}\]])|[()\[\]{}]', text):
        if found[0] in _OPENING.values():
            opened.append(found.start())
        elif matching := [start for start in opened if text[start] == _OPENING.get(found[0])]:
            closing[matching[-1]] = found.start()
            del opened[opened.index(matching[-1]) :]
    return closing
