"""The text of each token id, for showing tokens and for finding the ids of a secret."""

import functools

from tokenizers import Tokenizer

_BROKEN = "\ufffd"  # what a part of a UTF-8 character decodes to
_LONGEST_JOIN = 16  # tokens
_REMEMBERED_JOINS = 2**16


class TokenText:
    """The text of token ids, from the tokenizer of the run's model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space that starts a text, so ids are decoded after these.
        self._lead = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_length = len(tokenizer.decode(self._lead, skip_special_tokens=False))
        self._piece = functools.cache(lambda token: self.text([token]) or f"⟨id {token}⟩")
        self._joined = functools.lru_cache(_REMEMBERED_JOINS)(lambda *ids: self.text(list(ids)))

    def text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(self._lead + ids, skip_special_tokens=False)[self._lead_length :]

    def pieces(self, ids: list[int]) -> list[str]:
        """A text for each id. Where ids share a character, the last has their whole text and the others none."""
        pieces = list(map(self._piece, ids))
        if _BROKEN not in "".join(pieces):
            return pieces
        joined_until = 0
        for start in [at for at, piece in enumerate(pieces) if piece.endswith(_BROKEN)]:
            if start < joined_until:
                continue
            end, text = start + 1, pieces[start]
            limit = min(len(ids), start + _LONGEST_JOIN)
            while text.endswith(_BROKEN) and end < limit and pieces[end].startswith(_BROKEN):
                end += 1
                text = self._joined(*ids[start:end])
            if text.replace(_BROKEN, "") != "".join(pieces[start:end]).replace(_BROKEN, ""):  # else they are not UTF-8
                pieces[start:end], joined_until = [""] * (end - start - 1) + [text], end
        return pieces
