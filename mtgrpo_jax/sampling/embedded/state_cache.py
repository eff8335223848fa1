"""Which recurrent states the embedded sampler keeps, and which tokens it computes next, for a model that has them.

A state is thousands of times the size of a token's keys, so only a few slots have one: forks, and the last token of
each episode. Tokens count as computed only up to a slot with a state, and a run of new tokens always starts at one.
So the tokens of an evicted state are computed again from the state before it.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache, Run
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.protocol import EpisodeKey

NONE = -1

Move = tuple[int, int]  # the state that a run or a row reads, or NONE, and the one that it writes


def state_count(rows: int) -> int:
    """One for each row that decodes, and some more for forks and for episodes that wait for their tools."""
    return rows + max(8, rows // 2)


def sequences_with_states(states: int, rows: int) -> int:
    """How many sequences can keep a state across their tool calls. The other states are left for forks."""
    return max(rows, states - max(4, rows // 8))


class StateCache(PrefixCache):
    def __init__(self, size: int, states: int) -> None:
        self.states, self._clock = states, itertools.count(1)
        super().__init__(size)

    def clear(self) -> None:
        super().clear()
        self._state_of = np.full(self.size, NONE, np.int32)  # by slot
        self._is_fork = np.zeros(self.size, bool)
        self._is_new = np.zeros(self.size, bool)  # its token has a slot, and has not been computed in it yet
        self._slot_of = np.full(self.states, NONE, np.int32)  # by state
        self._last_use = np.zeros(self.states, np.int64)
        self._protected: Mapping[EpisodeKey, int] = {}

    def protect(self, counts: Mapping[EpisodeKey, int]) -> None:
        """Keeps that many of each sequence's last states, for as long as any other state can be evicted."""
        self._protected = counts

    def take(self, count: int) -> np.ndarray:
        slots = super().take(count)
        self._is_fork[slots] = self._is_new[slots] = False
        for state in self._state_of[slots][self._state_of[slots] != NONE]:
            self._forget(state)
        return slots

    def next_runs(self, requests: Sequence[Request], room: int, most: int) -> tuple[list[Run], list[Move]]:
        """Each request's tokens from its last state to its next fork or its end. What several share is run once."""
        for request in requests:
            if request.missing(self):
                held, run = len(self.path(request.key)), self.extend(request.key, request.ids, len(request.ids))
                self._is_new[run.path[run.start :]] = True
                if run.start > held:  # it has followed another episode up to there
                    self._is_fork[run.path[run.start - 1]] = True
                if not held:  # the rest of its group may come later
                    self._is_fork[run.path[-1]] = True
        paths = [self.path(request.key) for request in requests]
        starts = [self._computed(path) for path in paths]
        sources = [
            int(self._state_of[path[start - 1]]) if start else NONE for path, start in zip(paths, starts, strict=True)
        ]
        stops = self._is_fork.copy()
        stops[[path[-1] for path in paths]] = True
        unprotected, protected = self._spare(sources)
        spare, begun = iter(unprotected or protected[:1]), set()
        runs, moves = list[Run](), list[Move]()
        for path, start, source in zip(paths, starts, sources, strict=True):
            if start == len(path) or path[start] in begun or not room or len(runs) == most:
                continue
            target = source if start and not stops[path[start - 1]] else next(spare, NONE)
            if target != NONE:
                size = min(room, int(stops[path[start:]].argmax()) + 1)
                begun.add(path[start])
                runs.append(Run(path[: start + size], start))
                moves.append((source, target))
                room -= size
                self.recomputed_tokens += size - int(np.count_nonzero(self._is_new[path[start : start + size]]))
                self._is_new[path[start : start + size]] = False
        self.assign((target for _, target in moves), (run.path[-1] for run in runs))
        return runs, moves

    def decoding_moves(self, requests: Sequence[Request]) -> list[Move]:
        """Returns the state that each row reads and the one that it writes.

        A row overwrites its state, unless other rows read it too or it belongs to a fork. A fork's state is given up
        only if no spare one is left.
        """
        ends = [self.path(request.key)[-1] for request in requests]
        sources = self._state_of[ends].tolist()
        last_reader = {source: row for row, source in enumerate(sources)}
        spare, protected = map(iter, self._spare(sources))
        any_state = itertools.chain(spare, protected)
        targets = [source if last_reader[source] == row else next(any_state) for row, source in enumerate(sources)]
        for source, row in last_reader.items():
            if self._is_fork[ends[row]]:
                targets[row] = next(spare, source)
        return list(zip(sources, targets, strict=True))

    def assign(self, states: Iterable[int], slots: Iterable[int]) -> None:
        """Notes that each of these states is now the one after that slot's token."""
        now = next(self._clock)
        for state, slot in zip(states, slots, strict=True):
            self._forget(state)
            self._slot_of[state], self._state_of[slot], self._last_use[state] = slot, state, now

    def _computed(self, path: np.ndarray) -> int:
        with_state = np.flatnonzero(self._state_of[path] != NONE)
        return int(with_state[-1]) + 1 if len(with_state) else 0

    def _spare(self, in_use: list[int]) -> tuple[list[int], list[int]]:
        """Returns the other states, the unprotected and the protected ones.

        Each list is in eviction order: empty states, those of ended episodes, the least recently used.
        """
        self._last_use[[state for state in in_use if state != NONE]] = next(self._clock)
        slots = self._slot_of
        worth = np.where(slots == NONE, 0, np.where((self._holders[slots] > 0) | self._is_fork[slots], 2, 1))
        order = np.lexsort((self._last_use, worth))
        order = order[~np.isin(order, in_use)]
        kept = [state for key, count in self._protected.items() for state in self._last_states(self.path(key), count)]
        is_protected = np.isin(order, kept)
        return order[~is_protected].tolist(), order[is_protected].tolist()

    def _last_states(self, path: np.ndarray, count: int) -> list[int]:
        if count == 1 and len(path) and (state := self._state_of.item(path[-1])) != NONE:  # saves reading the path
            return [state]
        states = self._state_of[path]
        return states[states != NONE][-count:].tolist()

    def _forget(self, state: int) -> None:
        if (slot := self._slot_of[state]) != NONE:
            self._state_of[slot] = self._slot_of[state] = NONE
