"""The embedded sampler: continuous batching over a cache in which a shared prompt is computed once.

The event loop only queues requests. The thread that owns the devices calls `set_weights` and `work`.
This file runs the requests that `Admission` gives a place. A `Stepper` computes their tokens.
"""

import asyncio
import contextlib
import queue
import time
from typing import Protocol

from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.linear import in_compute_type
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.sampling import episode_clock
from mtgrpo_jax.sampling.embedded import decoding
from mtgrpo_jax.sampling.embedded.admission import Admission
from mtgrpo_jax.sampling.embedded.bursts import Bursts
from mtgrpo_jax.sampling.embedded.cpu_passes import CpuPasses
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.embedded.state_cache import StateCache, sequences_with_states, state_count
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling
from mtgrpo_jax.sampling.token_counts import ComputedPrefixes

CPU_CACHE_BYTES = 2**29
GPU_CACHE_SHARE = 0.25


class Stepper(Protocol):
    """Owns the cache on the devices, and computes the tokens of the running requests."""

    def advance(self, weights: Weights, requests: list[Request]) -> int:
        """Does a little work, and appends any sampled ids to the requests. Returns how many tokens it computed."""


def _make_stepper(spec: ModelSpec, index: PrefixCache, rows: int) -> Stepper:
    """Bursts are several times slower on a CPU. Recurrent states need them, as they cannot undo a rejected draft."""
    if spec.layout.on_gpu or spec.cache_kernel or spec.architecture.recurrent:
        return Bursts(spec, index, rows)
    return CpuPasses(spec, index, rows)


class EmbeddedSampler:
    def __init__(self, spec: ModelSpec, config: RolloutConfig) -> None:
        slots = cache_tokens(spec, config)
        self._spec = decoding.sampling_spec(spec)
        self._max_rows = config.rows
        states = state_count(config.rows) if spec.architecture.recurrent else None
        self._index = StateCache(slots, states) if states else PrefixCache(slots)
        self._admission = Admission(config, self._index, states and sequences_with_states(states, config.rows))
        self._stepper = _make_stepper(self._spec, self._index, config.rows)
        self._weights: Weights = {}
        self._version = 0
        self._inbox: queue.SimpleQueue[Request | EpisodeKey | None] = queue.SimpleQueue()
        self._waiting: list[Request] = []
        self._running: list[Request] = []
        self._is_idle = False  # the last `work` found nothing that it could run
        self._prefixes = ComputedPrefixes()
        self._timed_seconds = 0.0
        self._timed_tokens = 0
        self.computed_tokens = 0

    @property
    def recomputed_tokens(self) -> int:
        return self._index.recomputed_tokens

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        request = Request(key, list(ids), sampling)
        if not ids or sampling.max_tokens < 1:
            raise ValueError("a request needs a prompt, and room for at least one token")
        if request.final_length > self._index.size:
            raise ValueError(f"{request.final_length} tokens do not fit a cache of {self._index.size}")
        self._inbox.put(request)
        try:
            with episode_clock.queued():
                await asyncio.wrap_future(request.admitted)
            return await asyncio.wrap_future(request.result)
        finally:
            request.result.cancel()  # if the caller has given up

    def release(self, key: EpisodeKey) -> None:
        self._inbox.put(key)

    def wake(self) -> None:
        """Ends the wait of an idle `work`. Any thread may call it."""
        self._inbox.put(None)

    def set_weights(self, weights: Weights, version: int) -> None:
        """Takes new weights. Running requests go on under them, and compute their prefixes again."""
        if self._spec.reads_stacks:  # else each layer would cast the whole stack
            weights = {name: in_compute_type(self._spec, name, x) for name, x in weights.items()}
        self._weights = weights
        self._version = version
        for request in self._running:
            self._note_computed(request)
        self._index.clear()
        self._waiting = self._running + self._waiting
        self._running = []

    def work(self, wait: float = 0.0) -> bool:
        """Advances the running requests. Returns False if none can run, even after `wait` seconds."""
        self._read_inbox(0 if self._running or (self._waiting and not self._is_idle) else wait)
        self._admit()
        self._is_idle = not self._running
        if self._is_idle:
            return False
        self._advance()
        for request in [request for request in self._running if request.done]:
            self._running.remove(request)
            self._note_computed(request)
            self._admission.note_answer(request)
            request.answer()
        return True

    def _advance(self) -> None:
        """Also times the devices. A prefill may return before they are done, so a timing ends with sampled ids."""
        start, left = time.perf_counter(), sum(request.left for request in self._running)
        tokens = self._stepper.advance(self._weights, self._running)
        self.computed_tokens += tokens
        self._timed_tokens += tokens
        self._timed_seconds += time.perf_counter() - start
        if sum(request.left for request in self._running) < left:
            self._admission.note_rate(self._timed_tokens / self._timed_seconds)
            self._timed_tokens, self._timed_seconds = 0, 0.0

    def _note_computed(self, request: Request) -> None:
        if request.logprobs:
            self._prefixes.note(request.key, request.ids[: len(self._index.path(request.key))])

    def _read_inbox(self, wait: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                item = self._inbox.get(timeout=wait)
                wait = 0
                if isinstance(item, Request):
                    self._admission.note_request(item)
                    self._prefixes.open(item.key)
                    held = self._index.tokens[self._index.path(item.key)]
                    if held.tolist() != item.ids[: len(held)]:  # its history was rewritten
                        self._index.release(item.key)
                    self._waiting.append(item)
                elif item is not None:  # the key of a sequence that has ended
                    self._admission.note_end(item)
                    self._prefixes.release(item)
                    self._index.release(item)
                    self._waiting = [request for request in self._waiting if request.key != item]
                    self._running = [request for request in self._running if request.key != item]
        self._running = [request for request in self._running if not request.result.cancelled()]
        self._waiting = [request for request in self._waiting if not request.result.cancelled()]

    def _admit(self) -> None:
        """Starts the waiting requests that have a place. Each needs room to finish, so no running one is evicted."""

        def need(request: Request) -> int:
            return request.final_length - len(self._index.path(request.key))

        if not self._waiting or len(self._running) == self._max_rows:
            return
        running = {request.key for request in self._running}
        waiting = {request.key: request for request in self._waiting}
        places = self._admission.places(asking=running | waiting.keys())
        if isinstance(self._index, StateCache):
            self._index.protect(places)
        reserved, available = sum(map(need, self._running)), self._index.available
        for request in [waiting[key] for key in places if key in waiting][: self._max_rows - len(self._running)]:
            reserved += need(request)
            if reserved > available:
                available = self._evict(reserved, keep=running | places.keys())
            if reserved > available:  # a request that has lost its place is still running
                break
            self._waiting.remove(request)
            self._running.append(request)
            request.admit()
            self._index.note_known(request.key, self._prefixes.known(request.key, request.ids))
            if not request.logprobs:
                request.version = self._version

    def _evict(self, slots: int, keep: set[EpisodeKey]) -> int:
        """Evicts other sequences until that many slots are available, if it can. Returns how many are."""
        others = sorted(set(self._index.holders()) - keep, key=self._admission.eviction_order)
        while others and self._index.available < slots:
            self._index.release(others.pop())
        return self._index.available


def cache_tokens(spec: ModelSpec, config: RolloutConfig, limit: int = 0) -> int:
    """Returns the cache's size in tokens. `limit` is the bytes that JAX may use on a GPU that cannot be asked."""
    if config.cache_tokens is not None:
        if config.cache_tokens < config.max_episode_tokens:
            raise UserError(f"rollout.cache_tokens must hold an episode: at least {config.max_episode_tokens}.")
        return config.cache_tokens
    if spec.layout.on_gpu and not limit:
        limit = (spec.layout.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 0)
    affordable = (int(limit * GPU_CACHE_SHARE) or CPU_CACHE_BYTES) // decoding.token_bytes(spec)
    return max(config.max_episode_tokens, min(affordable, config.rows * config.max_episode_tokens))
