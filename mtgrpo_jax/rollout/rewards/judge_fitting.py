"""Fits a group of episodes into the judge's context. Each step is taken only if the one before it is not enough.

1. The longest texts lose their middles, but for the final replies.
2. The group is split into requests that all hold its first episode, so that their scores can be aligned.
3. Each episode gets a request of its own.
4. Such an episode loses its middle messages.
5. Its final reply, which is by now too long for the context, loses its middle.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mtgrpo_jax.rollout.rewards.judge_prompt import Dialogue, Line, cut, group_text
from mtgrpo_jax.rollout.token_estimates import most_tokens

_SHORTEST_CUT = 200  # characters that a shortened text keeps, unless even that is too much for one episode
_TOKENS_PER_VERDICT = 80  # of its line in the form, and of the judge's reply
_MOST_CHARACTERS_PER_TOKEN = 8  # by `most_tokens`


class GroupPart(NamedTuple):
    """What one request shows."""

    members: list[int]  # the episodes' places in the group
    text: str


class FittedGroup(NamedTuple):
    parts: list[GroupPart]
    change: str  # what was done to make it fit, if anything


class GroupFitter:
    """`room` is the number of tokens for the episodes and their verdicts. `answers` are the task's."""

    def __init__(self, room: int, answers: Sequence[str]) -> None:
        self._room = room
        self._answers = answers

    def fit(self, dialogues: Sequence[Dialogue]) -> FittedGroup:
        if splits := self._split(dialogues):
            groups = [[dialogues[member] for member in members] for members in splits]
            limit = self._longest_cut(groups)  # one for all, so that each episode is shown in the same detail
            texts = [group_text(group, self._answers, limit) for group in groups]
            parts = list(map(GroupPart, splits, texts))
            if len(parts) > 1:
                return FittedGroup(parts, "it is split, and its longest messages lose their middles")
            is_shortened = any(line.shown(limit) != line.text for dialogue in dialogues for line in dialogue)
            return FittedGroup(parts, "its longest messages lose their middles" if is_shortened else "")
        parts = [GroupPart([member], self._alone(dialogue)) for member, dialogue in enumerate(dialogues)]
        return FittedGroup(parts, "each episode is judged alone, and may lose its middle messages")

    def _fits(self, group: Sequence[Dialogue], limit: int) -> bool:
        return most_tokens(group_text(group, self._answers, limit)) + _TOKENS_PER_VERDICT * len(group) <= self._room

    def _split(self, dialogues: Sequence[Dialogue]) -> list[list[int]]:
        """The members of the fewest requests of about equal size that fit. Empty if not even pairs do."""
        others = range(1, len(dialogues))
        for count in range(1, max(len(others), 1) + 1):
            splits = [[0, *others[start::count]] for start in range(count)]
            if all(self._fits([dialogues[member] for member in members], _SHORTEST_CUT) for members in splits):
                return splits
        return []

    def _longest_cut(self, groups: Sequence[Sequence[Dialogue]]) -> int:
        """The most characters that each text can keep."""

        def all_fit(limit: int) -> bool:
            return all(self._fits(group, limit) for group in groups)

        most = self._room * _MOST_CHARACTERS_PER_TOKEN
        return most if all_fit(most) else _largest(range(min(_SHORTEST_CUT, most), most), all_fit)

    def _alone(self, dialogue: Dialogue) -> str:
        if self._fits([dialogue], _SHORTEST_CUT):
            return group_text([dialogue], self._answers, self._longest_cut([[dialogue]]))

        bare = _without_middle(dialogue, 0)
        if self._fits([bare], _SHORTEST_CUT):
            kept = _largest(range(len(dialogue)), lambda n: self._fits([_without_middle(dialogue, n)], _SHORTEST_CUT))
            return group_text([_without_middle(dialogue, kept)], self._answers, _SHORTEST_CUT)

        # The task and the final reply alone are too long. The reply stays whole if the task can make room for it.
        least = _SHORTEST_CUT // 10
        if self._fits([bare], least):
            limit = _largest(range(least, _SHORTEST_CUT), lambda limit: self._fits([bare], limit))
            return group_text([bare], self._answers, limit)

        # Each of these is cut as one text, since it may consist of any number of lines.
        opening = [line for line in dialogue if line.kind == "opening"]
        references = [Line("reference", answer) for answer in self._answers]
        final = [line for line in dialogue if line.kind == "final"]
        texts = {"the task": opening, "right answers, which the assistant did not see": references, "assistant": final}
        joined = {speaker: "\n".join(line.text for line in lines) for speaker, lines in texts.items() if lines}

        def text_of(limit: int) -> str:
            lines = tuple(Line(speaker, cut(text, limit), "final") for speaker, text in joined.items())
            return group_text([lines], (), limit)

        limits = range(self._room * _MOST_CHARACTERS_PER_TOKEN)
        return text_of(_largest(limits, lambda limit: most_tokens(text_of(limit)) + _TOKENS_PER_VERDICT <= self._room))


def _largest(numbers: range, fits: Callable[[int], bool]) -> int:
    """The largest of the numbers that fits, or else the first."""
    return numbers[max(bisect.bisect_left(numbers, True, key=lambda number: not fits(number)) - 1, 0)]


def _without_middle(dialogue: Dialogue, kept: int) -> Dialogue:
    """The task, the final reply, and `kept` of the other lines: the first third and the last two thirds."""
    middle = [at for at, line in enumerate(dialogue) if line.kind == "middle"]
    dropped = middle[kept // 3 :][: max(len(middle) - kept, 0)]
    if not dropped:
        return dialogue
    note, gone = Line("note", f"{len(dropped):,} messages are left out here."), set(dropped[1:])
    return tuple(note if at == dropped[0] else line for at, line in enumerate(dialogue) if at not in gone)
