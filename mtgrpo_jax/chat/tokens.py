"""Text to ids and back, such that only a template can write control tokens."""

import itertools
import re
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer, decoders

from mtgrpo_jax.chat.words import TokenBytes, Words, encode_whole, splits_into_words
from mtgrpo_jax.errors import UserError

# Put inside a control token to break it. `defuse` replaces all surrogates first, so no outside text holds this one.
_BREAK = "\ud800"
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKUP = re.compile(r"<.+>|\[.+\]")  # added tokens such as <tool_call>, as opposed to added words or runs of spaces


def without_surrogates(text: str) -> str:
    """JSON can spell a lone surrogate, but no tokenizer or UTF-8 file takes one."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def undefused(text: str) -> str:
    return text.replace(_BREAK, "")


class Tokens:
    """Outside text goes through `defuse`, then through a template, and then through `encode`."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"The tokenizer of {tokenizer.name_or_path} has no tokenizer.json form, which is needed.")
        self.controls: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or _MARKUP.fullmatch(token.content)
        }
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._backend = backend = tokenizer.backend_tokenizer
        backend.no_truncation()  # some tokenizer.json files have these two switched on
        backend.no_padding()
        self._plain = Tokenizer(backend.model)  # shares the vocabulary, but knows no added token
        self._plain.normalizer, self._plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self._control_ids = frozenset(self.controls.values())
        is_cut_at_controls = all(
            token.content in self.controls
            and not (token.lstrip or token.rstrip or token.single_word or (token.normalized and backend.normalizer))
            for token in backend.get_added_tokens_decoder().values()
        )
        self._words = Words(self._plain) if is_cut_at_controls and splits_into_words(backend) else None
        self._bytes = TokenBytes(backend) if isinstance(backend.decoder, decoders.ByteLevel) else None

    def defuse(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A copy of JSON-like data in which no control token is whole, apart from those in `keep`."""
        if isinstance(value, str):
            return self._control.sub(
                lambda found: found[0] if found[0] in keep else _BREAK.join(found[0]), without_surrogates(value)
            )
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item, keep) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.defuse(item, keep) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        """What the tokenizer gives, except that a defused token is spelt out like any other text."""
        if self._words is None and _BREAK not in text:
            return encode_whole(self._backend, text)
        ids: list[int] = []
        for piece in self._control.split(text):
            ids += self._encode_piece(piece)
        return ids

    def encode_again(self, text: str, earlier: dict[str, list[int]]) -> list[int]:
        """`encode`, for a text much like the last. `earlier` has the ids of that one's pieces, and gets this one's."""
        if self._words is None:
            return self.encode(text)
        pieces = self._control.split(text)
        known = {piece: earlier.get(piece) or self._encode_piece(piece) for piece in pieces}
        earlier.clear()
        earlier.update(known)
        return list(itertools.chain.from_iterable(map(known.__getitem__, pieces)))

    def _encode_piece(self, piece: str) -> list[int]:
        """The ids of a control token, or of the text between two."""
        if piece in self.controls:
            return [self.controls[piece]]
        if self._words is not None:
            return self._words.encode(undefused(piece))
        return encode_whole(self._plain if _BREAK in piece else self._backend, undefused(piece))

    def encode_after(self, control: str, text: str) -> list[int]:
        """The ids of `text` where it follows a control token. Some tokenizers treat the start of a text specially."""
        return self.encode(control + text)[1:]

    def decode(self, ids: list[int]) -> str:
        """Ids beyond the tokenizer, which a model with a padded vocabulary can sample, read as nothing."""
        return self._backend.decode(ids, skip_special_tokens=False) if self._bytes is None else self._bytes.decode(ids)

    def decode_defused(self, ids: list[int]) -> str:
        """The text in which a control token is whole only where its own id stands, and not where it is spelt out."""
        runs = itertools.groupby(ids, self._control_ids.__contains__)
        texts = ((is_control, self.decode(list(run))) for is_control, run in runs)
        return "".join(text if is_control else self.defuse(text) for is_control, text in texts)
