"""Compares a reply with an answer: as text without the punctuation of prose, and as a number by its value."""

import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction

from mtgrpo_jax.rollout.numbers import as_number
from mtgrpo_jax.rollout.words import SIGN, without_markup, words_of

_ARTICLES = frozenset({"a", "an", "the"})
# "a" is an article before a word, unless no article could stand there. It is a letter in "A is right" or "vitamin A".
_NEVER_AFTER_AN_ARTICLE = "is|was|has|and|or|but|because|since|as|seems|fits|would|should"
_ARTICLE_A = re.compile(
    r"(?<![\w.'\u2019])(?<!\w[+*/^])(?!(?:A [B-J]|a [b-j])(?![-.]?\w))[aA]"
    rf"(?=(?: +[(*_`\"'\u201c\u2018$€£]*|-(?=[^\W\d]{{2}}))(?!(?i:{_NEVER_AFTER_AN_ARTICLE})(?![-\w]))\w)"
    r"(?<!A(?= +\())[ -]"
)
_CAPITAL_A_IN_A_SENTENCE = re.compile(r"[a-z,] A [a-z]")

_LONGEST_NUMBER = 200  # characters
_LEADING_ZERO = re.compile(r"^[^\d.]*0\d|/ ?0\d")  # 007 and 01/02 are codes, not numbers
_IN_BRACKETS = re.compile(r"\\?[(\[{].*[)\]}]\.?")
# A number or a single letter beside one of these is a piece of something else, as in 2^3 and C#.
_JOINS_NEXT = frozenset({"+", "*", "/", "^", "\u221a", "sqrt", "frac", "dfrac"})
_JOINS_PREVIOUS = frozenset({"+", "*", "/", "^", "#", "\u266d", "'", SIGN})


def normalise(text: str) -> str:
    """Lower-case words without articles or the punctuation of prose. Signs, operators and brackets stay."""
    kept = [word for word in words_of(_ARTICLE_A.sub(" ", text)) if word not in ("an", "the")]
    return " ".join(kept or words_of(text) or text.casefold().split())  # an answer may be "the", or "?"


def matches(text: str, answers: Iterable[str]) -> bool:
    """Whether the text is one of the answers once both are normalised, or is a number of the same value."""
    words, value = normalise(_with_items_apart(text)).split(), _value(text)
    for answer in answers if words else ():
        wanted = normalise(_with_items_apart(answer)).split()
        is_same = _without_units(words) == _without_units(wanted) or (value is not None and value == _value(answer))
        if is_same and _units_agree(words, wanted):
            return True
    return False


def mentions(text: str, answers: Iterable[str]) -> bool:
    """Whether the text holds one of the answers as whole words, and not as a piece of an expression."""
    answers = list(answers)
    words, normalised = words_of(text), normalise(text).split()
    # Whether an "a" is kept depends on what follows it, which differs between "vitamin A" and "vitamin A tablets".
    with_each_a = [word for word in words if word not in ("an", "the")]
    with_no_a = [word for word in words if word not in _ARTICLES]
    for answer in answers:
        wanted = normalise(answer).split()
        if wanted == ["a"] and _CAPITAL_A_IN_A_SENTENCE.search(text):
            return True
        readings = [normalised] if wanted == ["a"] else [normalised, with_each_a, with_no_a]
        if wanted and any(_holds(reading, wanted, _value(answer)) for reading in readings):
            return True
    return matches(text, answers)


def _with_items_apart(text: str) -> str:
    """In a text that is a point, list or interval, such as [0,100], a comma separates items and not thousands."""
    return text.replace(",", ", ") if _IN_BRACKETS.fullmatch(without_markup(text).strip()) else text


def _holds(words: list[str], wanted: list[str], value: Fraction | None) -> bool:
    """`value` is that of `wanted`, if it is a number."""
    bare, places = _without_units(wanted), [at for at, word in enumerate(words) if not _is_unit(word)]
    for number, start in enumerate(places):
        if words[start] == bare[0] and [words[at] for at in places[number : number + len(bare)]] == bare:
            end = places[number + len(bare) - 1] + 1
        elif value is not None and "." in words[start] + "".join(bare) and _value(words[start]) == value:
            end = start + 1
        else:
            continue
        if _units_agree(words[max(start - 1, 0) : end + 1], wanted) and not _is_piece(words, start, end):
            return True
    return False


def _is_piece(words: list[str], start: int, end: int) -> bool:
    previous, following = words[max(start - 1, 0) : start], words[end : end + 1]
    is_denominator = words[max(start - 2, 0) : start][:1] in (["frac"], ["dfrac"])
    return (
        previous == [SIGN]
        or (_is_operand(words[start]) and (is_denominator or not _JOINS_NEXT.isdisjoint(previous)))
        or (_is_operand(words[end - 1]) and not _JOINS_PREVIOUS.isdisjoint(following))
    )


def _is_operand(word: str) -> bool:
    return word[-1].isdigit() or (len(word) == 1 and word.isascii() and word.isalpha())


def _value(text: str) -> Fraction | None:
    if len(text) > _LONGEST_NUMBER or _LEADING_ZERO.search(text):
        return None
    return as_number(without_markup(text).strip().removeprefix("+"))


def _is_unit(word: str) -> bool:
    return word in ("%", "\u00b0") or (len(word) == 1 and unicodedata.category(word) == "Sc")


def _without_units(words: list[str]) -> list[str]:
    return [word for word in words if not _is_unit(word)] or words


def _units_agree(first: list[str], second: list[str]) -> bool:
    """A currency, % or ° may be left out, but not swapped for another."""
    ours, theirs = (set(filter(_is_unit, words)) for words in (first, second))
    return ours <= theirs or theirs <= ours
