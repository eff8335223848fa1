"""Spreads episodes over replicas, and keeps those that share a prefix on one."""

import math
from collections.abc import Awaitable, Callable, Sequence

from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling
from mtgrpo_jax.sampling.token_counts import ComputedPrefixes

Generate = Callable[[EpisodeKey, list[int], Sampling], Awaitable[Generation]]


class VllmSampler:
    def __init__(self, replicas: Sequence[Generate], *, groups: int, group_size: int) -> None:
        self._replicas = replicas
        # How many episodes of a group share a replica: all of them, unless that would leave replicas idle.
        self._together = math.ceil(group_size / math.ceil(len(replicas) / groups)) if replicas else group_size
        self._loads = [0] * len(replicas)
        self._homes: dict[EpisodeKey, tuple[int, set[EpisodeKey]]] = {}  # a replica, and the sequences on it
        self._prefixes = ComputedPrefixes()
        self.computed_tokens = 0  # both stay 0 if the servers do not report their cached tokens
        self.recomputed_tokens = 0

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        replica, keys = self._homes.setdefault(self._routing_key(key), (self._loads.index(min(self._loads)), set()))
        if key not in keys:
            keys.add(key)
            self._loads[replica] += 1
        self._prefixes.open(key)
        new_tokens = len(ids) - self._prefixes.known(key, ids)
        generation = await self._replicas[replica](key, ids, sampling)
        decoded = generation.ids[:-1]  # the last id is computed with the next prompt
        self._prefixes.note(key, ids + decoded)
        if generation.prefilled is not None:
            self.computed_tokens += generation.prefilled + len(decoded)
            self.recomputed_tokens += max(0, generation.prefilled - new_tokens)
        return generation

    def release(self, key: EpisodeKey) -> None:
        self._prefixes.release(key)
        replica, keys = self._homes.get(self._routing_key(key), (0, set()))
        if key in keys:
            keys.remove(key)
            self._loads[replica] -= 1
        if not keys:
            self._homes.pop(self._routing_key(key), None)

    def _routing_key(self, key: EpisodeKey) -> EpisodeKey:
        return key._replace(number=key.number // self._together, branch=0)
