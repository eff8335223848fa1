"""Which sequences have a place in the embedded sampler's cache, when there is no room for all.

If all took turns, each would be evicted while it waits for a tool, and computed again for every turn. So the oldest
get places with room to grow in, and keep them across tool calls. The others wait until a place is free.
"""

import bisect
import collections
import dataclasses
import statistics
import time
from collections.abc import Container

import numpy as np

from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.protocol import EpisodeKey

SHORTEST_PATIENCE = 1.0  # seconds for which a sequence keeps its place between two turns
LONGEST_PATIENCE = 10.0
# A branch starts from the state where it leaves the sequence before it. The next branch needs that state, the one
# after this branch's prompt, or the one after its reply.
_STATES_OF_A_NEW_BRANCH = 3
# Of the growth that a sequence has ahead. All of it would leave half of the cache empty, and the bursts small.
_RESERVED_GROWTH = 0.5
_REMEMBERED_GROWTHS = 256
_REMEMBERED_GROUPS = 4096


@dataclasses.dataclass
class _Sequence:
    rank: tuple[int, int, int]  # lower ones are served first
    first_length: int  # a branch that is longer than the one before it takes over that one's
    earlier_turns: int = 0  # of those before it
    length: int = 0
    requested_length: int = 0  # that its last request could reach
    turns: int = 0
    seen_at: float = 0.0
    has_successor: bool = False  # such a branch goes on from it
    is_superseded: bool = False  # its episode went on in another branch, and has never continued this one


class Admission:
    """`states` is the number of recurrent states that sequences may keep, or None for a model without them."""

    def __init__(self, config: RolloutConfig, index: PrefixCache, states: int | None) -> None:
        self._config = config
        self._index = index
        self._states = states
        self._sequences: dict[EpisodeKey, _Sequence] = {}
        self._active: dict[EpisodeKey, _Sequence] = {}  # those that ask, or are expected to ask again soon
        self._latest: dict[EpisodeKey, EpisodeKey] = {}  # for each episode, the branch that asked last
        self._group_ages: dict[EpisodeKey, int] = {}
        self._groups_seen = 0
        self._growths: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_GROWTHS)  # of ended sequences
        self._best_rate = 0.0  # computed tokens a second

    def note_request(self, request: Request) -> None:
        key, episode = request.key, request.key._replace(branch=0)
        previous = self._sequences.get(self._latest.get(episode, key))
        self._latest[episode] = key
        sequence = self._sequences.get(key)
        if not sequence or len(request.ids) < sequence.length:
            sequence = _Sequence(rank=(self._group_age(key), key.number, key.branch), first_length=len(request.ids))
            if previous and key not in self._sequences and len(request.ids) > previous.first_length:
                sequence.first_length = previous.first_length
                sequence.earlier_turns = previous.earlier_turns + previous.turns
                previous.has_successor = True
        if previous:
            previous.is_superseded = previous.turns == 1
        self._sequences[key] = self._active[key] = sequence
        sequence.is_superseded = False
        sequence.turns += 1
        sequence.length = len(request.ids)
        sequence.requested_length = request.final_length
        sequence.seen_at = time.monotonic()

    def note_answer(self, request: Request) -> None:
        sequence = self._sequences[request.key]
        sequence.length = len(request.ids)
        sequence.seen_at = time.monotonic()

    def note_end(self, key: EpisodeKey) -> None:
        self._active.pop(key, None)
        if (sequence := self._sequences.pop(key, None)) and not sequence.has_successor:
            self._growths.append(sequence.length - sequence.first_length)
        if self._latest.get(episode := key._replace(branch=0)) == key:
            del self._latest[episode]

    def note_rate(self, tokens_per_second: float) -> None:
        self._best_rate = max(self._best_rate, tokens_per_second)

    def places(self, asking: Container[EpisodeKey]) -> dict[EpisodeKey, int]:
        """Returns the sequences that have a place, oldest first, each with the number of states that it may keep.

        `asking` are those with a request. All the requests of those that have a place fit the cache together.
        """
        self._drop_absent(asking)
        usual_growth = round(statistics.fmean(self._growths)) if self._growths else None
        is_counted = np.zeros(self._index.size, bool)
        places: dict[EpisodeKey, int] = {}
        slots = states = 0
        for key, sequence in sorted(self._active.items(), key=lambda item: item[1].rank):
            path = self._index.path(key)
            shared = bisect.bisect(path, False, key=lambda slot: not is_counted[slot])
            is_counted[path[shared:]] = True
            own_states = _STATES_OF_A_NEW_BRANCH if key.branch and sequence.turns == 1 else 1
            slots += self._reserved_length(sequence, usual_growth) - shared
            states += own_states
            if places and (slots > self._index.size or (self._states is not None and states > self._states)):
                break
            places[key] = own_states
        return places

    def eviction_order(self, key: EpisodeKey) -> tuple:
        """The highest goes first: superseded branches, then sequences that are overdue, then the youngest."""
        sequence = self._sequences[key]
        return sequence.is_superseded, key not in self._active, sequence.rank

    def _drop_absent(self, asking: Container[EpisodeKey]) -> None:
        """A slow tool, or an agent that never returns, must not leave the devices idle while others wait.

        The patience is the time in which the whole cache could be computed again. So evicting those that stay away
        for longer costs no more than waiting for them would.
        """
        held = self._index.size - self._index.available
        patience = min(max(held / (self._best_rate or 1), SHORTEST_PATIENCE), LONGEST_PATIENCE)
        overdue = time.monotonic() - patience
        self._active = {
            key: sequence
            for key, sequence in self._active.items()
            if key in asking or (sequence.seen_at > overdue and not sequence.is_superseded)
        }

    def _reserved_length(self, sequence: _Sequence, usual_growth: int | None) -> int:
        """A sequence is taken to grow as much as those that have ended. Until one has, it keeps its own pace."""
        if usual_growth is None:
            turns = sequence.earlier_turns + sequence.turns
            turns_left = max(self._config.max_turns - turns, turns)
            expected = sequence.length + (sequence.length - sequence.first_length) * turns_left // turns
        else:
            expected = sequence.first_length + usual_growth
        ahead = min(expected, self._config.max_episode_tokens) - sequence.length
        return max(sequence.requested_length, sequence.length + int(_RESERVED_GROWTH * ahead))

    def _group_age(self, key: EpisodeKey) -> int:
        """A group's episodes share their prompt, so they run together. It outlasts an episode's change of branch."""
        if key.group_key not in self._group_ages:
            self._groups_seen += 1
            self._group_ages[key.group_key] = self._groups_seen
            if len(self._group_ages) > _REMEMBERED_GROUPS:
                del self._group_ages[next(iter(self._group_ages))]
        return self._group_ages[key.group_key]
