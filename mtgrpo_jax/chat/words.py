"""Tokenises text word by word and remembers each word's ids, which is several times faster than the tokenizer alone.

A byte-level tokenizer first splits its text by a pattern, and no token spans two of the parts. All the patterns below
split in these places, whatever stands further left or right:

- after an ASCII letter, before an ASCII character that is neither a letter nor an apostrophe;
- after an ASCII digit, before an ASCII character that is no digit;
- before a space that follows anything but white space.

So a text that is cut only there gets the same ids, piece by piece, as it gets whole. The tokenizer makes each piece's.
"""

import functools
import json
import operator
import re
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

_WORD = re.compile(
    r"[\x00-/:-@\[-`{-\x7f]{0,64}+(?:[A-Za-z]++|[0-9]++)(?![^\x00-&(-\x7f])"  # ASCII signs, then letters or digits
    r"|(?:\s*+\S++)+?(?= |\Z)"  # or else all up to the next such space
    r"|.+",
    re.DOTALL,
)
_KEPT_WORDS = 2**18  # about 50 MB
_LONGEST_KEPT = 40  # characters
_LONG_TEXT = 2048  # characters

# In a byte-level vocabulary, a printable byte stands for itself, and the others for the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
PATTERNS = {
    "Qwen": "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES]),
    "Qwen3.5": "|".join([_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]),
    "Llama 3": "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES]),
    "gpt-oss": "|".join(
        [
            f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
            f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
            *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES),
        ]
    ),
}


class Words(dict[str, tuple[int, ...]]):
    """The ids of the words seen so far. `plain` is a tokenizer without added tokens. Any thread may use it."""

    def __init__(self, plain: Tokenizer) -> None:
        self._plain = plain

    def encode(self, text: str) -> list[int]:
        extend: Callable[[list[int], tuple[int, ...]], list[int]] = operator.iadd
        return functools.reduce(extend, map(self.__getitem__, _WORD.findall(text)), [])

    def __missing__(self, word: str) -> tuple[int, ...]:
        if len(word) > _LONG_TEXT:
            return tuple(encode_whole(self._plain, word))
        ids = tuple(self._plain.encode(word).ids)
        if len(word) <= _LONGEST_KEPT:
            if len(self) >= _KEPT_WORDS:
                self.clear()
            self[word] = ids
        return ids


class TokenBytes(dict[int, bytes]):
    """The bytes of the ids seen so far. Joining them is several times faster than a byte-level tokenizer's `decode`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.__getitem__, ids)).decode(errors="replace")

    def __missing__(self, number: int) -> bytes:
        token = self._tokenizer.id_to_token(number) or ""
        is_spelt_in_bytes = all(char in _BYTES for char in token)  # an added token need not be
        self[number] = bytes(map(_BYTES.__getitem__, token)) if is_spelt_in_bytes else token.encode()
        return self[number]


def encode_whole(tokenizer: Tokenizer, text: str) -> list[int]:
    """Unlike the tokenizer's `encode`, this computes no offsets, and lets other threads run meanwhile."""
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def splits_into_words(tokenizer: Tokenizer) -> bool:
    """Whether it is known to split where `Words` cuts."""
    if getattr(tokenizer.model, "dropout", None) or any(step["type"] != "NFC" for step in _steps(tokenizer.normalizer)):
        return False
    match _steps(tokenizer.pre_tokenizer):
        case [{"type": "Split", "pattern": {"Regex": pattern}} as split, last] if pattern in PATTERNS.values():
            keeps_matches = (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True))
            return keeps_matches and _is_byte_level(last, use_regex=False)
        case [{"type": "Digits"}, last] | [last]:  # with GPT-2's pattern, as in SmolLM2
            return _is_byte_level(last, use_regex=True)
    return False


def _is_byte_level(step: dict[str, Any], *, use_regex: bool) -> bool:
    return step["type"] == "ByteLevel" and not step["add_prefix_space"] and step["use_regex"] == use_regex


def _steps(part: Any) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, as tokenizer.json has them."""
    if part is None:
        return []
    state = json.loads(part.__getstate__())
    return state.get("normalizers", state.get("pretokenizers", [state]))
