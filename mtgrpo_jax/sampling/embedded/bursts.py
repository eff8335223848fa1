"""The host's half of the embedded sampler on a GPU: it plans a prefill or a burst of decoding, and reads the ids.

A pass takes a GPU a few milliseconds, so the host may not step in between tokens. It gives each row its slots and
random keys for a whole burst. Every size of an argument is compiled, so there are few.
A row that stops idles until the burst ends, and rows that sample the same tokens each keep their own copy of them.
A model with recurrent layers takes this route on a CPU too, since its states cannot take back a rejected draft.
"""

import numpy as np

from mtgrpo_jax.sampling.embedded.burst_programs import Burst, Prefill
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache, Run
from mtgrpo_jax.sampling.embedded.recurrence import Moves
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.embedded.state_cache import NONE, Move, StateCache

STEPS = 16  # in a burst; a row that stops idles for the rest of it
PREFILL_TOKENS = 2048
_FEWEST_RUNS, _PREFILL_RUNS = 8, 64
_FEWEST_TOKENS, _FEWEST_ROWS, _FEWEST_STOPS, _NARROWEST = 256, 16, 16, 4096


def plan_prefill(requests: list[Request], index: PrefixCache) -> Prefill | None:
    """Gives slots to tokens of the requests that have none, as many as one pass takes. None if all have them."""
    moves = None
    if isinstance(index, StateCache):
        runs, pairs = index.next_runs(requests, PREFILL_TOKENS, _PREFILL_RUNS)
        moves = _moves(pairs, _bucket(len(runs), _FEWEST_RUNS, 8), index)
    else:
        runs = _next_runs(requests, index)
    if not runs:
        return None
    new = np.concatenate([run.path[run.start :] for run in runs])
    positions = np.concatenate([np.arange(run.start, len(run.path)) for run in runs])
    size = _bucket(len(new), _FEWEST_TOKENS, 2)
    tokens = _padded(index.tokens[new], size, 0), _padded(positions, size, 0), _padded(new, size, index.size)
    paths = _paths([run.path for run in runs], _PREFILL_RUNS, max(len(run.path) for run in runs))
    return Prefill._make([*tokens, paths, _padded([run.size for run in runs], _PREFILL_RUNS, 0), moves])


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
    table = np.full((size, 2), NONE, np.int32)
    table[: len(pairs)] = np.reshape(pairs, (-1, 2))
    return Moves._make(np.where(table == NONE, index.states, table).astype(np.int32).T)


def plan_burst(requests: list[Request], index: PrefixCache, most_rows: int) -> Burst:
    """Takes slots for the new tokens, which `read_burst` hands on."""
    rows = min(_bucket(len(requests), _FEWEST_ROWS, 4), most_rows)
    lengths = _padded([len(request.ids) for request in requests], rows, 1)
    most = _padded([min(STEPS, request.left) for request in requests], rows, 0)
    paths = _paths([index.path(request.key) for request in requests], rows, int((lengths + most).max()))
    row, step = np.nonzero(np.arange(STEPS) < most[:, None])
    paths[row, lengths[row] + step] = index.take(len(row))
    moves = _moves(index.decoding_moves(requests), rows, index) if isinstance(index, StateCache) else None

    kinds: dict[frozenset[int], int] = {}
    kind = _padded([kinds.setdefault(request.sampling.stop_ids, len(kinds)) for request in requests], rows, 0)
    stops = _bucket(max(map(len, kinds)), _FEWEST_STOPS, 4)
    stop_ids = np.stack([_padded(list(ids), stops, -1) for ids in kinds])[kind]
    temperature = _padded([request.sampling.temperature for request in requests], rows, 1, np.float32)
    top_p = _padded([request.sampling.top_p for request in requests], rows, 1, np.float32)
    digests = b"".join(request.key.digests(range(len(request.ids), len(request.ids) + STEPS)) for request in requests)
    entropy = _padded(np.frombuffer(digests, ">u8") >> 1, rows * STEPS, 0, np.uint64)
    keys = entropy.view(np.uint32).reshape(rows, STEPS, 2).swapaxes(0, 1)
    return Burst._make([paths, lengths, most, stop_ids, temperature, top_p if top_p.min() < 1 else None, keys, moves])


def read_burst(requests: list[Request], index: PrefixCache, burst: Burst, ids: np.ndarray, logprobs: np.ndarray) -> int:
    """Adds what was sampled to the requests and the index, and gives the number of tokens."""
    paths, lengths, most = map(np.asarray, burst[:3])
    step, row = np.nonzero(ids >= 0)
    index.fill(paths[row, lengths[row] + step], paths[row, lengths[row] + step - 1], ids[step, row])
    step, row = np.nonzero((ids < 0) & (np.arange(len(ids))[:, None] < most))
    index.give_back(paths[row, lengths[row] + step])
    counts = np.count_nonzero(ids >= 0, axis=0).tolist()
    for number, request in enumerate(requests):
        request.ids += ids[: counts[number], number].tolist()
        request.logprobs += logprobs[: counts[number], number].tolist()
        index.lengthen(request.key, paths[number, : len(request.ids)].copy())
    if isinstance(index, StateCache) and burst.moves:
        index.place(burst.moves.targets[: len(requests)].tolist(), (index.path(each.key)[-1] for each in requests))
    return sum(counts)


def _paths(paths: list[np.ndarray], rows: int, longest: int) -> np.ndarray:
    table = np.zeros((rows, _bucket(longest, _NARROWEST, 4)), np.int32)
    for row, path in enumerate(paths):
        table[row, : len(path)] = path
    return table


def _padded(values: list | np.ndarray, size: int, fill: int, dtype: type = np.int32) -> np.ndarray:
    array: np.ndarray = np.full(size, fill, dtype)
    array[: len(values)] = values
    return array


def _bucket(needed: int, size: int, growth: int) -> int:
    while size < needed:
        size *= growth
    return size
