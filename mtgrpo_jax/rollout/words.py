"""Splits text into words, numbers and the symbols that change its meaning, and drops the punctuation of prose."""

import re
import unicodedata

from mtgrpo_jax.rollout.numbers import DIGITS, VULGAR_FRACTION

SIGN = "\u2212"  # the minus of -x and B-. That of x-1 stays a hyphen

_LETTER = r"[^\W\d_]"
_MARKUP = [
    (re.compile(pattern, re.MULTILINE), plain)
    for pattern, plain in (
        (r"^ {0,8}(?:[*\u2022]|#{1,6}) +(?=\S)", ""),  # a bullet or a heading
        (r"(?<![A-Za-z\d*)])\*\*(?=\S)(.{1,500}?)(?<=\S)\*\*(?![A-Za-z\d*])", r"\1"),
        (r"(?<![\w*)])([*_])(?=[^\s*_])([^*_\n]{1,500})(?<=\S)\1(?![\w*])", r"\2"),
        (r"(?<![\w)])(['\"])([^'\"\n]{1,500})\1(?!\w)", r"\2"),
        (r"\u2018([^\u2018\u2019\n]{1,500})\u2019(?!\w)", r"\1"),
        (r"(?<![\w\\])\$([^$\n]{1,500})\$(?!\d)", r"\1"),
        (r"\\(?:left|right)(?![a-z])|\\[][()]|[`\u2122\u00ae\u00a9]", ""),
    )
]
_SUPERSCRIPT = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207a\u207b\u207f]+")
_SAME_SYMBOL = str.maketrans("\u2212\u2013\u2010\u2044\u00f7\u00d7\u22c5\u2019\u2032\u266f", "---//**''#")

_PROSE = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"(?<=\w)--+(?=\w)|(?<= )--+(?= )", " "),  # a dash
        (r"(?<=\b[A-Z])-(?=\d)", " "),  # B-52
        (r"(?<=[\w^}])\{(-?[\w.]{1,40})\}", r" \1 "),  # x^{2} is x^2
        (r"(?<=[^\W_])_(?=[^\W_]|[{ ])", " "),
        (r"-\\?([$€£¥₹])", r"\1-"),
    )
]
_AMBIGUOUS = re.compile(r"[-:!'\"]")
_ENDS_IN_OPERAND = re.compile(rf"(?:[\d)\]}}']|(?<!{_LETTER})[A-Za-z\u03b1-\u03c9]) ?\Z")
_STARTS_WITH_OPERAND = re.compile(rf" ?(?:[-\d(\[\\\u221a]|[A-Za-z\u03b1-\u03c9](?!{_LETTER}))")
_BEFORE_A_SIGN = "([{,;:=<>+-*/^$€£¥₹"
_LATEX_BACKSLASH = re.compile(rf"\\(?={_LETTER}{{2}}|[{{}}$%,;! ])")

# These stay in one piece: a number, a version such as 1.2.3, and a name such as .NET.
_WHOLE = re.compile(rf"({SIGN}?(?:{DIGITS})(?:\.\d+)*|(?<!\S)\.{_LETTER}+)")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")  # Thai, kana and Han put no space between words
_KEPT_PUNCTUATION = "()[]{}*/\\#%&@_-:!'\",\u00b7\u2030"
_OPERATOR = rf"[-+*/^!'\u221a{SIGN}]"
# A word can match in only one way. Otherwise an unclosed bracket would take time exponential in the words after it.
_WORD = r"[^\s(),\w]*+\w[^\s(),]*+"
_ASIDE = re.compile(rf"(?<!{_OPERATOR} )\( ((?:{_WORD} ){{1,40}})\)(?! {_OPERATOR})")


class _Spacing(dict[int, str]):
    """A table for `str.translate` that works out each character when it first meets it."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if character == ".":
            self[code] = ""
        elif category[0] == "S" or character in _KEPT_PUNCTUATION or _UNSPACED.match(character):
            self[code] = f" {character} "
        else:
            self[code] = character if category[0] in "LMN" else " "
        return self[code]


_SPACING = _Spacing()


def without_markup(text: str) -> str:
    """Removes Markdown's emphasis, LaTeX's delimiters and pairs of quotes."""
    for pattern, plain in _MARKUP:
        text = pattern.sub(plain, text)
    return text


def _in_plain_characters(text: str) -> str:
    """Unicode's NFKC form, except that 10² becomes 10^2 and not 102, and 3½ becomes 3 1/2."""
    text = VULGAR_FRACTION.sub(r" \g<0>", _SUPERSCRIPT.sub(r"^\g<0>", text))
    return unicodedata.normalize("NFKC", text).translate(_SAME_SYMBOL)


def words_of(text: str) -> list[str]:
    """The lower-case words, numbers and symbols of a text.

    `Jean-Paul (the elder)!` gives jean, paul, the and elder. `(x-1)!` gives (, x, -, 1, ) and !.
    """
    text = _in_plain_characters(without_markup(text))
    for pattern, plain in _PROSE:
        text = pattern.sub(plain, text)
    text = _LATEX_BACKSLASH.sub(" ", _AMBIGUOUS.sub(_by_context, text))
    words: list[str] = []
    for index, part in enumerate(_WHOLE.split(text.casefold())):
        words += [part.replace(",", "").replace(SIGN, "-")] if index % 2 else part.translate(_SPACING).split()
    words = _ASIDE.sub(r"\1", " ".join(words)).split()
    dropped = {","} if "(" in words or "[" in words else {",", ")"}  # a lone ) follows a label, as in `A) Paris`
    return [word for word in words if word not in dropped]


def _by_context(found: re.Match[str]) -> str:
    """Keeps a mark where it is an operator, beside a number or a single letter, and drops it where it is prose."""
    mark, text = found[0], found.string
    before, after = text[max(found.start() - 3, 0) : found.start()], text[found.end() : found.end() + 3]
    if mark == "-":
        return _hyphen(before, after)
    if mark == ":":  # 3:4
        return mark if _ENDS_IN_OPERAND.search(before) and _STARTS_WITH_OPERAND.match(after) else " "
    is_attached = bool(before[-1:].strip())
    if is_attached and _ENDS_IN_OPERAND.search(before) and not after[:1].isalpha():  # 5!, f'(x) and 5"
        return mark
    if mark == "!" and (after[:1] == "=" or (after[:1].isalpha() and not is_attached)):  # x != 1 and !done
        return mark
    return "" if mark == "'" else " "


def _hyphen(before: str, after: str) -> str:
    may_be_sign = not before[-1:].strip() or before[-1] in _BEFORE_A_SIGN
    if may_be_sign and after[:1].strip():
        return SIGN
    if before[-1:].isalpha() and (not after or after[0] in ".,;)"):  # the grade B-
        return SIGN
    is_spaced = before.endswith(" ") and after.startswith(" ")
    if is_spaced and (_ENDS_IN_OPERAND.search(before) or _STARTS_WITH_OPERAND.match(after.replace("A", "_"))):
        return "-"  # sin x - cos x and xy - 1, but not Star Wars - A New Hope
    is_between_operands = (may_be_sign and not before.strip()) or _ENDS_IN_OPERAND.search(before)
    return "-" if is_between_operands and _STARTS_WITH_OPERAND.match(after) else " "
