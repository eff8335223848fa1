"""Tells a new task from one that only rewords an earlier task."""

import re

from mtgrpo_jax.rollout.matching import normalise

_MOST_SHARED = 0.8  # of the words in either of two prompts
_UNSPACED = "\u0e00-\u0eff\u2e80-\u9fff"  # Thai, Lao, Chinese and Japanese, where each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


class DistinctPrompts:
    def __init__(self) -> None:
        self._kept: list[frozenset[str]] = []

    def add(self, prompt: str) -> bool:
        """Keeps the prompt unless it is a near-duplicate of a kept one, and returns whether it did."""
        words = frozenset(_WORD.findall(normalise(prompt)))
        if not words or any(_are_near(words, earlier) for earlier in self._kept):
            return False
        self._kept.append(words)
        return True


def _are_near(first: frozenset[str], second: frozenset[str]) -> bool:
    """Prompts that ask about different numbers have different answers, however alike they read."""
    shared = len(first & second)
    if shared < _MOST_SHARED * (len(first) + len(second) - shared):
        return False
    return not (_has_number(first - second) and _has_number(second - first))


def _has_number(words: frozenset[str]) -> bool:
    return any(character.isdigit() for word in words for character in word)
