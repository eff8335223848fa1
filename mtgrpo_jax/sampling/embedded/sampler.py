"""The embedded sampler: continuous batching over a cache in which a shared prompt is computed once.

The event loop only queues requests. The thread that owns the devices calls `set_weights` and `work`.
A GPU decodes in bursts (`bursts.py`), and a CPU in single passes (`cpu_passes.py`).
"""

import asyncio
import contextlib
import itertools
import queue

import jax

from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.linear import in_compute_type
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.sampling.embedded import burst_programs, bursts, decoding
from mtgrpo_jax.sampling.embedded.cpu_passes import CpuPasses
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.embedded.state_cache import StateCache, state_count
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling

CPU_CACHE_BYTES = 2**29
GPU_CACHE_SHARE = 0.25


class EmbeddedSampler:
    def __init__(self, spec: ModelSpec, config: RolloutConfig) -> None:
        slots, states = cache_tokens(spec, config), state_count(config.rows) if spec.architecture.recurrent else 0
        self._spec, self._in_bursts = (
            decoding.sampling_spec(spec),
            spec.layout.on_gpu or spec.cache_kernel or states > 0,
        )
        self._max_rows, self._index = config.rows, StateCache(slots, states) if states else PrefixCache(slots)
        self._passes = CpuPasses(self._spec, self._index, config.rows)
        self._cache = decoding.empty_cache(self._spec, slots, states)
        self._weights: Weights = {}
        self._version = 0
        self._inbox: queue.SimpleQueue[Request | EpisodeKey | None] = queue.SimpleQueue()
        self._ages: dict[EpisodeKey, int] = {}
        self._clock = itertools.count()
        self._waiting: list[Request] = []
        self._running: list[Request] = []
        self.computed_tokens = 0

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        request = Request(key, list(ids), sampling)
        if not ids or sampling.max_tokens < 1:
            raise ValueError("a request needs a prompt, and room for at least one token")
        if request.final_length > self._index.size:
            raise ValueError(f"{request.final_length} tokens do not fit a cache of {self._index.size}")
        self._inbox.put(request)
        return await asyncio.wrap_future(request.result)

    def release(self, key: EpisodeKey) -> None:
        self._inbox.put(key)

    def wake(self) -> None:
        """Ends the wait of an idle `work`. Any thread may call it."""
        self._inbox.put(None)

    def set_weights(self, weights: Weights, version: int) -> None:
        """Running requests go on under the new weights, and compute their prefixes again."""
        if self._spec.reads_stacks:  # else each layer would cast the whole stack
            weights = {name: in_compute_type(self._spec, name, x) for name, x in weights.items()}
        self._weights, self._version = weights, version
        self._index.clear()
        self._waiting, self._running = self._running + self._waiting, []

    def work(self, wait: float = 0.0) -> bool:
        """Runs a pass or a burst for the running requests. With none, it waits for one and returns False."""
        self._read_inbox(0 if self._running or self._waiting else wait)
        self._admit()
        if not self._running:
            return False
        if self._in_bursts:
            self._prefill_or_burst()
        else:
            self._cache, computed = self._passes.run(self._weights, self._cache, self._running)
            self.computed_tokens += computed
        for request in [request for request in self._running if request.done]:
            self._running.remove(request)
            request.answer()
        return True

    def _read_inbox(self, wait: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                item, wait = self._inbox.get(timeout=wait), 0
                if isinstance(item, Request):
                    self._ages.setdefault(item.key, next(self._clock))
                    held = self._index.tokens[self._index.path(item.key)]
                    if held.tolist() != item.ids[: len(held)]:
                        self._index.release(item.key)
                    self._waiting.append(item)
                elif item is not None:
                    self._ages.pop(item, None)
                    self._index.release(item)
                    self._waiting = [request for request in self._waiting if request.key != item]
                    self._running = [request for request in self._running if request.key != item]
        self._running = [request for request in self._running if not request.result.cancelled()]
        self._waiting = [request for request in self._waiting if not request.result.cancelled()]

    def _admit(self) -> None:
        """Oldest episodes first. A request runs only with room to finish, so a running one is never evicted."""

        def need(request: Request) -> int:
            return request.final_length - len(self._index.path(request.key))

        if not self._waiting or len(self._running) == self._max_rows:
            return
        self._waiting.sort(key=lambda request: self._ages[request.key])
        room = self._index.available - sum(map(need, self._running))
        while self._waiting and len(self._running) < self._max_rows:
            request = self._waiting[0]
            if need(request) <= room:
                self._running.append(self._waiting.pop(0))
                request.version = request.version if request.logprobs else self._version
                room -= need(request)
            elif self._running:
                break
            else:
                others = (key for key in self._index.holders() if key != request.key)
                self._index.release(max(others, key=self._ages.__getitem__))
                room = self._index.available

    def _prefill_or_burst(self) -> None:
        """Prefills come first, and nothing waits for them. A burst then has as many rows as there can be."""
        requests, index = self._running, self._index
        if new := bursts.plan_prefill(requests, index):
            self._cache = burst_programs.prefill(self._spec, self._weights, self._cache, new)
            self.computed_tokens += int(new.counts.sum())
            return
        before = len(requests)
        self._admit()  # requests that found their whole prompt in the cache have left room for others
        if len(requests) > before:
            return
        burst = bursts.plan_burst(requests, index, self._max_rows)
        self._cache, *drawn = burst_programs.decode(self._spec, self._weights, self._cache, burst)
        self.computed_tokens += bursts.read_burst(requests, index, burst, *jax.device_get(drawn))


def cache_tokens(spec: ModelSpec, config: RolloutConfig, limit: int = 0) -> int:
    """`limit` is the bytes that JAX may use on a GPU, where the device cannot be asked."""
    if config.cache_tokens is not None:
        if config.cache_tokens < config.max_episode_tokens:
            raise UserError(f"rollout.cache_tokens must hold an episode: at least {config.max_episode_tokens}.")
        return config.cache_tokens
    if spec.layout.on_gpu and not limit:
        limit = (spec.layout.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 0)
    affordable = (int(limit * GPU_CACHE_SHARE) or CPU_CACHE_BYTES) // decoding.token_bytes(spec)
    return max(config.max_episode_tokens, min(affordable, config.rows * config.max_episode_tokens))
