"""Reads numbers as replies and data sets write them, in plain text or LaTeX."""

import re
import unicodedata
from fractions import Fraction

DIGITS = r"(?:\d{1,3}(?:(?:,\d\d){1,8},\d{3}|(?:,\d{3})+)(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
MINUS = r"(?<![\w)])-"  # not the hyphen of 3-4 or B-52

_NUMBER = re.compile(
    rf"(?P<minus>{MINUS})?[$€£]?(?:(?P<whole>\d{{1,3}}(?:,\d{{3}})+|\d+) +(?=\d+ ?/ ?\d))?"
    rf"(?P<top>(?:{DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?)(?: ?/ ?(?P<bottom>-?(?:{DIGITS})))?"
)
_ARGUMENT = r"(?:\{ ?(-?) ?([\d,]*\.?\d+) ?\}|(\d))"
_REWRITES = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"[\u2212\u2013]", "-"),
        (r"\u2044", "/"),
        (r"\\!|\\(?:text)?color\{\w+\}|\\(?=[$%])", ""),
        (r"\{([,.])\}", r"\1"),
        (r"(?<=\d),(?:\\,|[\u2009\u202f])(?=\d)", ","),
        (r"(?:\\[,;: ]|[ ~\t\u00a0\u2009\u202f])+", " "),
        (r"\\(?:text|math)[a-z]{0,6}\{([-\d., ]{0,99})\}", r"\1"),
        (r"(?<=\d) ?(?:\\times|\\cdot|[\u00d7\u00b7x*]) ?10\^(?:[{(]([-+]?\d+)[})]|([-+]?\d+))", r"e\1\2"),
    )
]
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,/^_])[1-9]\d{0,2}(?:[ _'\u2019]\d{3}(?![\d/]))+")
_LATEX_FRACTION = re.compile(rf"(?:({MINUS}) ?)?\\[cdt]?frac ?{_ARGUMENT} ?{_ARGUMENT}")
VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_WORDS = re.compile(r"\\(?:text[a-z]{0,2}|mathrm|mbox)\{(?=[^{}]*[A-Za-z])[^{}]*\}")
# The 2 of m^2 and the 1 of x_1 are not numbers of their own.
_UNIT_POWER = re.compile(r"((?:(?<![\\A-Za-z])(?:[A-Za-z]{2,12}|[ms]))[ }]?)\^(?:\{-?\d\}|-?\d)")
_SUBSCRIPT = re.compile(r"(?<=[^\W_])_(?:\{\d+\}|\d+)")
# What stands beside or around a number that is only a piece of something else, such as 2^10, 3\pi or 10:30.
_PIECE_BEFORE = re.compile(r"(?:(?:[\^√]|\\sqrt|\\pi ?/|[\d})]/|\*\*(?<=\d\*\*)) ?\(?|\d[.,:])\Z")
_PIECE_AFTER = re.compile(r" ?(?:\^(?! ?\{?\\circ)|[⁰¹²³⁴-⁹⁻√π]|\\(?:pi|sqrt|[cdt]?frac)(?![a-z]))|\.?\d*\\overline")
_TAKES_ARGUMENT = re.compile(r"(?:(?:frac|sqrt|binom|overline|\^) ?|[}\]])\Z")
_OPERATOR_BEFORE = re.compile(r"(?:[\w)}] ?[-+*/\u00d7]|\\times|\\cdot|\\pm|\\log|\\ln) ?\(?\Z")
_CONTEXT = 16  # characters


def as_number(text: str) -> Fraction | None:
    """The value of a text that is one number, such as -1,200.5, $3, 4e-2, 50% (which is 50), 3/4 or 4 3/4."""
    found = _NUMBER.fullmatch(_plain(text).strip().strip("$").removesuffix(".").removesuffix("%").strip())
    return _value(found) if found else None


def final_number(text: str) -> Fraction | None:
    r"""The last number of a reply, or of its last \boxed{} if it has one. A piece of an expression is no number."""
    if (box := _last_box(text)) is not None:
        without_words = _WORDS.sub(" unit ", box)
        text = without_words if any(map(str.isdigit, without_words)) else box
    text = _SUBSCRIPT.sub("", _UNIT_POWER.sub(r"\1", _plain(text)))
    if box is not None:  # elsewhere a dash before a space may start an item of a list
        text = re.sub(r"(^|=) ?- ", r"\1-", text)
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    start, end = numbers[-1].span()
    is_piece = (
        _ends_with(_PIECE_BEFORE, text, start)
        or _PIECE_AFTER.match(text, end)
        or (box is not None and _ends_with(_OPERATOR_BEFORE, text, start))
        or any(
            left < start < right and _ends_with(_TAKES_ARGUMENT, text, left) for left, right in _braces(text).items()
        )
    )
    return None if is_piece else _value(numbers[-1])


def _ends_with(pattern: re.Pattern[str], text: str, end: int) -> bool:
    return bool(pattern.search(text[max(end - _CONTEXT, 0) : end]))


def _braces(text: str) -> dict[int, int]:
    """For each opening brace that is closed, the position of the closing one."""
    pairs, opened = {}, []
    for found in re.finditer(r"\\.|[{}]", text):
        if found[0] == "{":
            opened.append(found.start())
        elif found[0] == "}" and opened:
            pairs[opened.pop()] = found.start()
    return pairs


def _last_box(text: str) -> str | None:
    closing = _braces(text)
    starts = [found.end() for found in _BOX.finditer(text) if found.end() - 1 in closing]
    return text[starts[-1] : closing[starts[-1] - 1]] if starts else None


def _plain(text: str) -> str:
    r"""Rewrites each way of writing a number as `_NUMBER` reads it: 12,\!500 as 12,500 and 3\frac{1}{2} as 3 1/2."""
    for pattern, plain in _REWRITES:
        text = pattern.sub(plain, text)
    text = _SPACED_THOUSANDS.sub(lambda found: re.sub(r"\D", ",", found[0]), text)
    text = VULGAR_FRACTION.sub(lambda found: _as_latex(found[0]), text)
    return _LATEX_FRACTION.sub(_plain_fraction, text)


def _as_latex(vulgar_fraction: str) -> str:
    top, bottom = unicodedata.normalize("NFKC", vulgar_fraction).split("\u2044")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _plain_fraction(found: re.Match[str]) -> str:
    minus, top_minus, top, top_digit, bottom_minus, bottom, bottom_digit = found.groups("")
    sign = "-" * (len(minus + top_minus + bottom_minus) % 2)
    return f" {sign}{top or top_digit}/{bottom or bottom_digit} "


def _value(found: re.Match[str]) -> Fraction | None:
    try:
        whole, top, bottom = (Fraction((found[part] or "1").replace(",", "")) for part in ("whole", "top", "bottom"))
        value = top / bottom
    except (ValueError, ZeroDivisionError):  # ValueError: more digits than Python converts
        return None
    if found["whole"]:
        if value >= 1:  # 2 3/2 is no mixed number
            return None
        value += whole
    return -value if found["minus"] else value
