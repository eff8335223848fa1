"""Finds the choices of a multiple-choice row that its prompt lacks. Such a row could only be guessed."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

from mtgrpo_jax.episode import Message
from mtgrpo_jax.tasks.answers import as_text
from mtgrpo_jax.tasks.columns import Row, member, snake_case, visible_names
from mtgrpo_jax.tasks.literals import parsed

_ALL_CHOICES = re.compile(r"(answer_|candidate_)?(choices|options)|endings|mc[12]_targets|multiple_choice_targets")
_ONE_CHOICE = re.compile(r"(choice|option|ending)_?[a-j0-9]|op[a-d]")
_LABEL = re.compile(r"(?:^|(?<=[\s,;]))\(?(?:[A-Ja-j]|\d(?=\s?\)|[.:]\s)) ?[).:]")  # `B.`, `(b)` and `2)`
_SEPARATOR = re.compile(r"\s*(?:[|;\n]|, )\s*")


def unseen_choices(
    row: Row, messages: Sequence[Message], answers: Sequence[str], hidden: Collection[str]
) -> str | None:
    """What to tell the user if the row has choices that `messages` lack. Columns in `hidden` are meant to be unseen."""
    for keys in choice_columns(tuple(row), tuple(hidden)):
        choices = [text for key in keys for text in _choices_in(row[key])]
        if len(choices) == 1:  # a table's cell, such as `Oslo | Lima`
            choices = _SEPARATOR.split(choices[0])
        if len(choices) < 2 or (
            snake_case(keys[0]) == "options" and not _is_picked_from(choices, row[keys[0]], answers)
        ):
            continue
        shown = _words("\n".join(str(message.get("content")) for message in messages))
        if missing := [choice for choice in choices if not _is_shown(choice, shown)]:
            return (
                f"the model never sees the choices in column {', '.join(keys)}, such as {missing[0]!r:.60}, so it "
                "could only guess. Write them into the prompt. If it is not meant to see them, add "
                f"--config.data.hidden_columns={','.join([*hidden, *keys])}"
            )
    return None


@functools.lru_cache(maxsize=256)
def choice_columns(keys: tuple[str, ...], hidden: tuple[str, ...]) -> list[list[str]]:
    """Each column that holds all the choices, and then together the columns that hold one each."""
    names = visible_names(keys, hidden)
    letters = {*"abcde"} if {*"ABC"} <= {*keys} else set()
    one_each = [key for key, name in names.items() if name in letters or _ONE_CHOICE.fullmatch(name)]
    return [[key] for key, name in names.items() if _ALL_CHOICES.fullmatch(name)] + [one_each] * bool(one_each)


def _choices_in(cell: Any) -> list[str]:
    """Without their labels. ARC has {"text": [...], "label": [...]}, and MedQA {"A": ..., "B": ...}."""
    cell = parsed(cell) if type(cell) is str else cell
    if type(cell) is dict:
        cell = member(cell, "text") or member(cell, "choices") or member(cell, "value") or list(cell.values())
    if type(cell) is list:
        return [text for item in cell for text in _choices_in(item)]
    parts = [] if cell is None else _LABEL.split(as_text(cell))
    return [part.strip() for part in parts if part.strip()]


def _is_picked_from(choices: list[str], cell: Any, answers: Sequence[str]) -> bool:
    """A column called options may instead hold settings of the environment."""
    if not answers:
        return type(parsed(cell)) is list
    return any(answer in choices or re.fullmatch(r"\(?[A-Ja-j\d][).]?", answer) for answer in answers)


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def _is_shown(choice: str, shown: str) -> bool:
    words = _words(choice)
    return f" {words} " in f" {shown} " if words and words.isascii() else words in shown
