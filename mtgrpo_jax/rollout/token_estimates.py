"""How many tokens a text has for a model whose tokenizer we do not have."""

import math
import re
import string

_LOWER = string.ascii_lowercase.encode()
_ASCII = bytes(range(128))
# Tokenizers split a text into about these pieces before they look for tokens, so each takes at least one.
_PIECE = re.compile(r"[^\W\d_]+|\d{1,3}|[^\w\s]{2,}")
_CHARACTERS_PER_TOKEN = 4.5  # of English prose, which has the longest tokens of ordinary text


def most_tokens(text: str) -> int:
    """An estimate that errs on the high side. A digit, a capital or a mark may well be a token of its own."""
    data = text.encode(errors="replace")
    lower_case = len(data) - len(data.translate(None, _LOWER))
    beyond_ascii = len(data.translate(None, _ASCII))
    spaces = data.count(b" ")
    others = len(data) - lower_case - beyond_ascii - spaces
    return math.ceil(lower_case / 3.5 + beyond_ascii / 2.5 + spaces / 8 + others)


def fewest_tokens(text: str) -> int:
    """An estimate that errs on the low side."""
    pieces = sum(1 for _ in _PIECE.finditer(text))
    return int(min(0.9 * pieces, len(text) / _CHARACTERS_PER_TOKEN))
