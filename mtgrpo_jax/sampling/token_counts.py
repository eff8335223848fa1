"""Counts the tokens that a sampler computes, and those among them that it had computed before."""

import dataclasses
import itertools

from mtgrpo_jax.episode import Metrics
from mtgrpo_jax.packed import common_length
from mtgrpo_jax.sampling.protocol import EpisodeKey

_COMPARED = 64  # of a group's sequences, the newest ones


@dataclasses.dataclass
class _Group:
    ids: dict[EpisodeKey, list[int]] = dataclasses.field(default_factory=dict)  # of ended sequences too
    open: set[EpisodeKey] = dataclasses.field(default_factory=set)


class ComputedPrefixes:
    """The ids that a sampler has computed for each sequence, whether or not its cache still holds them.

    A group is remembered until its last sequence ends.
    """

    def __init__(self) -> None:
        self._groups: dict[EpisodeKey, _Group] = {}

    def open(self, key: EpisodeKey) -> None:
        self._groups.setdefault(key.group_key, _Group()).open.add(key)

    def known(self, key: EpisodeKey, ids: list[int]) -> int:
        """Returns the length of the longest prefix of `ids` that was computed for this sequence or its group."""
        group = self._groups[key.group_key]
        own = group.ids.get(key, [])
        if own and ids[: len(own)] == own:
            return len(own)
        longest = common_length(ids, own)
        for other in itertools.islice(reversed(group.ids.values()), _COMPARED):
            if (longest := max(longest, common_length(ids, other))) == len(ids):
                break
        return longest

    def note(self, key: EpisodeKey, ids: list[int]) -> None:
        if group := self._groups.get(key.group_key):
            group.ids[key] = ids

    def release(self, key: EpisodeKey) -> None:
        if group := self._groups.get(key.group_key):
            group.open.discard(key)
            if not group.open:
                del self._groups[key.group_key]


class TokenMeter:
    """Turns a sampler's running totals into the metrics of the time since the last reading."""

    def __init__(self) -> None:
        self._computed = 0
        self._recomputed = 0

    def read(self, *, computed: int, recomputed: int) -> Metrics:
        metrics: Metrics = {
            "sampler/computed_tokens": computed - self._computed,
            "sampler/recomputed_tokens": recomputed - self._recomputed,
        }
        self._computed = computed
        self._recomputed = recomputed
        return metrics
