"""An episode's line in a file: its record as JSON, with secrets masked in its text and in its ids."""

import bisect
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any

import orjson

from mtgrpo_jax.episode import Episode, Turn
from mtgrpo_jax.monitor.episode_text import each_text
from mtgrpo_jax.monitor.extras import storable
from mtgrpo_jax.report.token_text import TokenText

Record = dict[str, Any]

_PER_TOKEN = ("token_ids", "sampled", "logprobs", "advantages")
_TEXTS = ("fault", "error", "answer", "expected_answers", "source")
_REMEMBERED_TOOL_LISTS = 16


class EpisodeMasker:
    """Makes episodes' records with secrets masked: in their text and, given a tokenizer, in their ids."""

    def __init__(self, mask: Callable[[str], str] = str, tokenizer: Any = None) -> None:
        self._mask = mask
        self._tokens = None if tokenizer is None else TokenText(tokenizer.backend_tokenizer)
        self._star = [] if tokenizer is None else tokenizer.encode("*", add_special_tokens=False)[-1:]
        # Most sequences have the same tools, whose schemas may hold thousands of texts.
        self._masked_tools = functools.lru_cache(_REMEMBERED_TOOL_LISTS)(lambda text: each_text(json.loads(text), mask))

    def user_values(self, episode: Episode) -> Record:
        """Returns copies of the record's `extra` and `notes`, which may hold objects that users' code still changes."""
        return {"extra": storable(episode.task.extra, self._mask), "notes": storable(episode.notes, self._mask)}

    def record(self, episode: Episode, user_values: Record | None = None) -> Record:
        """`user_values` are those that were taken earlier, if any were."""
        record = episode.record()
        plain = [record, *record["branches"]]
        sequences = list(map(self._with_masked_text, plain))
        # A secret in one sequence may be in the ids of all: a branch keeps the ids of thinking that its messages lack.
        if self._tokens and sequences != plain:
            for number, sequence in enumerate(sequences):
                turns = [turn for turn in episode.turns if turn.sequence == number]
                sequence["token_ids"] = self._masked_by_turn(sequence["token_ids"], turns, self._tokens)
        first, *branches = sequences
        texts = {name: each_text(record[name], self._mask) for name in _TEXTS}
        return first | texts | (user_values or self.user_values(episode)) | {"branches": branches}

    def _with_masked_text(self, sequence: Record) -> Record:
        return sequence | {
            "messages": each_text(sequence["messages"], self._mask),
            "tools": self._masked_tools(json.dumps(sequence["tools"])),
        }

    def _masked_by_turn(self, ids: list[int], turns: Sequence[Turn], tokens: TokenText) -> list[int]:
        """Masks each turn, and each stretch between two, by itself."""
        edges = [0, *(edge for turn in turns for edge in (turn.start, turn.end)), len(ids)]
        masked: list[int] = []
        for start, end in itertools.pairwise(edges):
            masked += self._masked_ids(ids[start:end], tokens)
        return masked

    def _masked_ids(self, ids: list[int], tokens: TokenText) -> list[int]:
        """Each id from the start of the first secret to the end of the last becomes a star, so no position changes."""
        pieces = tokens.pieces(ids)
        if (text := "".join(pieces)) == (masked := self._mask(text)):
            return ids
        start = len(commonprefix([text, masked]))  # noqa: RUF071
        end = len(text) - len(commonprefix([text[::-1], masked[::-1]]))  # noqa: RUF071
        offsets = [0, *itertools.accumulate(map(len, pieces))]  # the ids of one character have the same offset
        first_offset = offsets[bisect.bisect_right(offsets, min(start, end - 1)) - 1]
        first, last = bisect.bisect_left(offsets, first_offset), bisect.bisect_left(offsets, end)
        return ids[:first] + self._star * (last - first) + ids[last:]


def as_line(record: Record) -> bytes:
    return _as_json(record) + b"\n"


def _as_json(record: Record) -> bytes:
    """orjson writes the lists of numbers, which are most of a line. It writes null for one that is not finite.

    `json` writes the rest, in ASCII. orjson would refuse the huge integers and lone surrogates that it may hold.
    """

    def value_as_json(name: str, value: Any) -> bytes:
        if name in _PER_TOKEN:
            return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
        if name == "branches":
            return b"[%b]" % b", ".join(map(_as_json, value))
        return json.dumps(value).encode()

    return b"{%b}" % b", ".join(b'"%b": %b' % (name.encode(), value_as_json(name, record[name])) for name in record)
