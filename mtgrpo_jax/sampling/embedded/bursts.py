"""The host's half of the embedded sampler on a GPU: it plans a prefill or a burst of decoding, and reads the ids.

A pass takes a GPU a few milliseconds, so the host may not step in between tokens. It gives each row its slots and
random keys for a whole burst. Every size of an argument is compiled, so there are few.
A row that stops idles until the burst ends, and rows that sample the same tokens each keep their own copy of them.
"""

import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from mtgrpo_jax.model.delta_states import Moves
from mtgrpo_jax.model.spans import SHORTEST_SHARED, Spans, decoding_spans, prefill_spans, prefix_order
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.sampling.embedded import burst_programs, decoding
from mtgrpo_jax.sampling.embedded.burst_programs import Burst, Prefill
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache, Run
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.embedded.state_cache import NONE, Move, StateCache

STEPS = 16  # in a burst; a row that stops idles for the rest of it
PREFILL_TOKENS = 2048
_PREFILL_RUNS = 64
# The smallest size of each axis that is compiled.
_FEWEST_RUNS = 8
_FEWEST_TOKENS = 256
_FEWEST_ROWS = 16
_FEWEST_STOPS = 16
_NARROWEST = 4096


class BurstPlan(NamedTuple):
    burst: Burst
    requests: list[Request]  # in the order of the burst's rows
    paths: list[np.ndarray]  # of each, with the slots for its new tokens


class GrowingPaths:
    """Keeps each request's path in an array with room for all that it may sample, so that no burst copies a path."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakKeyDictionary[Request, np.ndarray] = weakref.WeakKeyDictionary()

    def appended(self, request: Request, path: np.ndarray, slots: np.ndarray) -> np.ndarray:
        array = self._arrays.get(request)
        if array is None or path.base is not array:  # the request is new, or its tokens were computed again
            array = self._arrays[request] = np.empty(request.final_length, np.int32)
            array[: len(path)] = path
        array[len(path) : len(path) + len(slots)] = slots
        return array[: len(path) + len(slots)]


class Bursts:
    """The `Stepper` for a GPU. All prefills come first, so that a burst has as many rows as there can be."""

    def __init__(self, spec: ModelSpec, index: PrefixCache, rows: int) -> None:
        self._spec = spec
        self._index = index
        self._rows = rows
        self._paths = GrowingPaths()
        self._cache = decoding.empty_cache(spec, index.size, index.states if isinstance(index, StateCache) else 0)

    def advance(self, weights: Weights, requests: list[Request]) -> int:
        has_new_prompts = any(request.missing(self._index) for request in requests)
        if new := plan_prefill(self._spec, requests, self._index):
            self._cache = burst_programs.prefill(self._spec, weights, self._cache, new)
            return int(new.counts.sum())
        if has_new_prompts:  # they were all in the cache, which leaves room to admit more requests before the burst
            return 0
        plan = plan_burst(self._spec, requests, self._index, self._paths, self._rows)
        self._cache, *drawn = burst_programs.decode(self._spec, weights, self._cache, plan.burst)
        return read_burst(plan, self._index, *jax.device_get(drawn))


def plan_prefill(spec: ModelSpec, requests: list[Request], index: PrefixCache) -> Prefill | None:
    """Gives slots to as many uncomputed tokens as one pass takes. Returns None if no request has such tokens."""
    moves = None
    if isinstance(index, StateCache):
        runs, pairs = index.next_runs(requests, PREFILL_TOKENS, _PREFILL_RUNS)
        moves = _moves(pairs, _bucket(len(runs), _FEWEST_RUNS, 8), index)
    else:
        runs = _next_runs(requests, index)
    if not runs:
        return None
    slots = np.concatenate([run.path[run.start :] for run in runs])
    positions = np.concatenate([np.arange(run.start, len(run.path)) for run in runs])
    size = _bucket(len(slots), _FEWEST_TOKENS, 2)
    paths, counts = [run.path for run in runs], [run.size for run in runs]
    if spec.cache_kernel:
        reads = _with_room(prefill_spans(spec, paths, counts, size), _PREFILL_RUNS * _NARROWEST)
    else:
        reads = _path_table(paths, _PREFILL_RUNS)
    return Prefill(
        tokens=_padded(index.tokens[slots], size, 0),
        positions=_padded(positions, size, 0),
        slots=_padded(slots, size, index.size),
        paths=reads,
        counts=_padded(counts, _PREFILL_RUNS, 0),
        moves=moves,
    )


def _next_runs(requests: list[Request], index: PrefixCache) -> list[Run]:
    runs, room = [], PREFILL_TOKENS
    for request in requests:
        if request.missing(index) and (run := index.extend(request.key, request.ids, room)).size:
            runs.append(run)
            room -= run.size
            if not room or len(runs) == _PREFILL_RUNS:
                break
    return runs


def _moves(pairs: list[Move], size: int, index: StateCache) -> Moves:
    table: Any = np.full((size, 2), NONE, np.int32)
    table[: len(pairs)] = np.reshape(pairs, (-1, 2))
    table[table == NONE] = index.states  # out of range
    return Moves(sources=table[:, 0], targets=table[:, 1])


def plan_burst(
    spec: ModelSpec, requests: list[Request], index: PrefixCache, growing: GrowingPaths, most_rows: int
) -> BurstPlan:
    """Plans the next `STEPS` tokens of each request and takes slots for them. `read_burst` returns unused ones."""
    rows = min(_bucket(len(requests), _FEWEST_ROWS, 4), most_rows)
    requests = sorted(requests, key=lambda request: prefix_order(index.path(request.key)))
    known = [index.path(request.key) for request in requests]
    lengths = list(map(len, known))
    most = _padded([min(STEPS, request.left) for request in requests], rows, 0)
    slots: Any = np.zeros((1 + STEPS, rows), np.int32)
    slots[0, : len(known)] = [path[-1] for path in known]
    row, step = np.nonzero(np.arange(STEPS) < most[:, None])
    slots[1 + step, row] = index.take(len(row))
    paths = [growing.appended(request, known[n], slots[1 : 1 + most[n], n]) for n, request in enumerate(requests)]
    if spec.cache_kernel:
        # The spans list each slot once, but for short prefixes, which the branches below them repeat.
        reads = _with_room(decoding_spans(spec, paths, lengths, rows), index.size + 2 * rows * SHORTEST_SHARED)
    else:
        reads = _path_table(paths, rows)
    moves = _moves(index.decoding_moves(requests), rows, index) if isinstance(index, StateCache) else None
    top_p = _padded([request.sampling.top_p for request in requests], rows, 1, np.float32)
    burst = Burst(
        paths=reads,
        slots=slots,
        lengths=_padded(lengths, rows, 1),
        most=most,
        stop_ids=_stop_ids(requests, rows),
        temperature=_padded([request.sampling.temperature for request in requests], rows, 1, np.float32),
        top_p=top_p if top_p.min() < 1 else None,
        keys=_random_keys(requests, rows),
        moves=moves,
    )
    return BurstPlan(burst=burst, requests=requests, paths=paths)


def _stop_ids(requests: list[Request], rows: int) -> Any:
    """Returns [rows, stops]. Most requests have the same stop ids, so each distinct set is padded only once."""
    distinct: dict[frozenset[int], int] = {}
    of_row = _padded([distinct.setdefault(request.sampling.stop_ids, len(distinct)) for request in requests], rows, 0)
    width = _bucket(max(map(len, distinct)), _FEWEST_STOPS, 4)
    return np.stack([_padded(list(ids), width, -1) for ids in distinct])[of_row]


def _random_keys(requests: list[Request], rows: int) -> Any:
    """Returns [steps, rows, 2]: `EpisodeKey.entropy` of each new position, as a JAX key's two words."""
    digests = b"".join(request.key.digests(range(len(request.ids), len(request.ids) + STEPS)) for request in requests)
    entropy = _padded(np.frombuffer(digests, ">u8") >> 1, rows * STEPS, 0, np.uint64)
    return entropy.view(np.uint32).reshape(rows, STEPS, 2).swapaxes(0, 1)


def read_burst(plan: BurstPlan, index: PrefixCache, ids: np.ndarray, logprobs: np.ndarray) -> int:
    """Adds what was sampled to the requests and the index, and returns the number of tokens."""
    burst, requests, paths = plan
    slots, most = np.asarray(burst.slots), np.asarray(burst.most)
    step, row = np.nonzero(ids >= 0)
    index.fill(slots[1 + step, row], slots[step, row], ids[step, row])
    step, row = np.nonzero((ids < 0) & (np.arange(len(ids))[:, None] < most))
    index.give_back(slots[1 + step, row])
    counts = np.count_nonzero(ids >= 0, axis=0).tolist()
    for number, request in enumerate(requests):
        request.ids += ids[: counts[number], number].tolist()
        request.logprobs += logprobs[: counts[number], number].tolist()
        index.lengthen(request.key, paths[number][: len(request.ids)])
    if isinstance(index, StateCache) and burst.moves:
        index.assign(burst.moves.targets[: len(requests)].tolist(), (index.path(each.key)[-1] for each in requests))
    return sum(counts)


def _with_room(spans: Spans, fewest_slots: int) -> Any:
    return spans._replace(slots=_padded(np.asarray(spans.slots), _bucket(len(spans.slots), fewest_slots, 4), 0))


def _path_table(paths: list[np.ndarray], rows: int) -> Any:
    table = np.zeros((rows, _bucket(max(map(len, paths)), _NARROWEST, 4)), np.int32)
    for row, path in enumerate(paths):
        table[row, : len(path)] = path
    return table


def _padded(values: list | np.ndarray, size: int, fill: int, dtype: type = np.int32) -> Any:
    array: np.ndarray = np.full(size, fill, dtype)
    array[: len(values)] = values
    return array


def _bucket(needed: int, size: int, growth: int) -> int:
    while size < needed:
        size *= growth
    return size
