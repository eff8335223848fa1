"""The host's half of the embedded sampler on a CPU, whose passes are slow enough to be planned one by one.

A pass computes new tokens and drafts of further ones (`drafts.py`), in tiles that read a shared prefix once
(`tiles.py`), and then draws from them. Episodes that write the same tokens therefore share them while decoding too.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.sampling.embedded import decoding
from mtgrpo_jax.sampling.embedded.drafts import Drafts
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache, Run
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.embedded.tiles import NewTokens, new_tokens

T = TypeVar("T")
_Shape = tuple[tuple[int, ...], ...]  # of each array in an argument; the first has a row for each token or draw

FEWEST_TOKENS = 4  # a smaller pass is no faster: it waits for the weights to be read
LONGEST_DRAFT = 15
DRAWS_PER_ROW = 8  # in a pass, when all rows are in use
_READ_BLOCK = 256
_RARE = 1 / 50  # of the work of all passes so far
_PASS_ROWS = 16  # a pass reads the weights whatever its size, which costs about as much as these rows
_COMPILE_COST = 5e10  # compiling a pass takes about as long as computing so many rows times weights
_MOST_PATIENCE = 4096  # rows; even a tiny model's have a cost, and a program from the disk costs little


class CpuPasses:
    """The `Stepper` for a CPU."""

    def __init__(self, spec: ModelSpec, index: PrefixCache, rows: int) -> None:
        self._spec = spec
        self._index = index
        self._cache = decoding.empty_cache(spec, index.size, 0)
        self._drafts = Drafts()
        self._most_tokens = max(256, _bucket(rows))
        self._most_draws = rows * DRAWS_PER_ROW
        weights = sum(math.prod(like.shape) for like in weight_shapes(spec).values())
        self._extend_buckets = BucketChooser[NewTokens](patience=min(_MOST_PATIENCE, _COMPILE_COST / weights))
        self._sample_buckets = BucketChooser[decoding.Draws]()

    def advance(self, weights: Weights, requests: list[Request]) -> int:
        if runs := self._plan(requests):
            self._extend(weights, runs)
        if ready := [request for request in requests if request.missing(self._index) <= 0]:
            self._sample(weights, ready)
        return sum(run.size for run in runs)

    def _plan(self, requests: list[Request]) -> list[Run]:
        """Chooses the tokens of a pass. Decoding comes first, and short prefills take the room that is left.

        Long ones get passes of their own, or each of their tokens would read the cache of every other episode.
        """
        index, runs, room = self._index, [], self._most_tokens
        long = [request for request in requests if request.missing(index) > room // 4]
        longest = min(LONGEST_DRAFT, self._most_draws // len(requests) - 1)
        for request in long or sorted(requests, key=lambda request: request.missing(index) > 1):
            draft = self._drafts.guess(request.ids, min(longest, request.left - 1), request.sampling.stop_ids)
            if (run := index.extend(request.key, request.ids + draft if draft else request.ids, room)).size:
                runs.append(run)
                room -= run.size
        return runs

    def _extend(self, weights: Weights, runs: list[Run]) -> None:
        """Computes the runs into the cache: in one program, or in halves if that avoids compiling a rare shape."""
        tokens = sum(run.size for run in runs)
        padded = functools.partial(new_tokens, runs, index=self._index, block=_READ_BLOCK)
        new = self._extend_buckets.choose(
            padded(_bucket(tokens)),
            lambda: (padded(size, any_width=False) for size in _buckets(tokens, self._most_tokens)),
            divisible=tokens > self._most_tokens // 8,
        )
        if new is not None:
            self._cache = decoding.extend(self._spec, weights, self._cache, new)
            return
        runs = runs if len(runs) > 1 else list(runs[0].split(tokens // 2))
        self._extend(weights, runs[: len(runs) // 2])
        self._extend(weights, runs[len(runs) // 2 :])

    def _sample(self, weights: Weights, requests: list[Request]) -> None:
        """Draws after each request's last id, and after each id of its draft."""
        rows: dict[tuple[int, float, float], int] = {}  # numbers each distinct slot, temperature and top_p
        distribution: Any = np.zeros(self._most_draws, np.int32)
        keys: Any = np.zeros(self._most_draws, np.uint64)
        spans, n = [], 0
        for request in requests:
            sampling, first = request.sampling, n
            slots = self._index.path(request.key)[len(request.ids) - 1 :].tolist()
            for position, slot in enumerate(slots, len(request.ids)):
                distribution[n] = rows.setdefault((slot, sampling.temperature, sampling.top_p), len(rows))
                keys[n] = request.key.entropy(position)
                n += 1
            spans.append(slice(first, n))

        def padded(count: int) -> decoding.Draws:
            slots, temperature, top_p = np.array([*rows, *[(0, 1, 1)] * (count - len(rows))]).T
            size = DRAWS_PER_ROW * count if n <= DRAWS_PER_ROW * count else self._most_draws
            return decoding.Draws(
                slots=slots.astype(np.int32),
                temperature=temperature.astype(np.float32),
                top_p=top_p.astype(np.float32) if top_p.min() < 1 else None,
                distribution=distribution[:size],
                keys=keys[:size].view(np.uint32).reshape(-1, 2),
            )

        fewest, half = max(8, _bucket(len(rows))), len(requests) // 2
        draws = self._sample_buckets.choose(
            padded(fewest), lambda: map(padded, _buckets(fewest, self._most_draws)), divisible=half > 0
        )
        if draws is None:
            self._sample(weights, requests[:half])
            self._sample(weights, requests[half:])
            return
        ids, logprobs = jax.device_get(decoding.sample(self._spec, weights, self._cache.hidden, draws))
        drawn = list(zip(draws.distribution.tolist(), ids.tolist(), logprobs.tolist(), strict=True))
        observed: set[tuple[int, int]] = set()  # episodes that draw the same id after the same prefix count once
        for request, span in zip(requests, spans, strict=True):
            self._accept(request, drawn[span], observed)

    def _accept(self, request: Request, drawn: list[tuple[int, int, float]], observed: set[tuple[int, int]]) -> None:
        """Takes draws up to the first that differs from the draft: those after it follow an id that was not sampled."""
        draft = self._index.tokens[self._index.path(request.key)[len(request.ids) :]].tolist()
        for (row, token, logprob), guess in zip(drawn, [*draft, None], strict=True):
            if (row, token) not in observed:
                observed.add((row, token))
                self._drafts.observe(request.ids, token)
            request.ids.append(token)
            request.logprobs.append(logprob)
            if token != guess:
                break
        self._index.release(request.key, keep=len(request.ids) - 1)


class BucketChooser(Generic[T]):
    """Avoids compiling rare shapes. They depend on when tool results arrive, so one can first come hours into a run.

    `patience` is the work, in rows, that costs as much as compiling. Until it is done, any new shape is padded.
    """

    def __init__(self, patience: float = 0) -> None:
        self._patience = patience
        self._work: collections.Counter[_Shape] = collections.Counter()
        self._compiled: set[_Shape] = set()

    def choose(self, best: T, padded: Callable[[], Iterable[T]], *, divisible: bool) -> T | None:
        """Returns `best`, unless its shape is new and rare and one of `padded` is compiled already.

        If none is compiled and the pass is `divisible`, it returns None, and the caller runs the pass in halves.
        """
        shape = _shape(best)
        other = None if shape in self._compiled else next((x for x in padded() if _shape(x) in self._compiled), None)
        # A shape counts with the work that is done in its place, so one that would be padded far is soon compiled.
        self._work[shape] += _PASS_ROWS + _shape(best if other is None else other)[0][0]
        rare = shape not in self._compiled and self._work[shape] < _RARE * self._work.total()
        if other is not None and (rare or self._work[shape] < self._patience):
            return other
        if rare and divisible:
            return None
        self._compiled.add(shape)
        return best


def _shape(argument: object) -> _Shape:
    return tuple(leaf.shape for leaf in jax.tree.leaves(argument))


def _bucket(tokens: int) -> int:
    """Powers of two, and from 48 on the sizes halfway between them."""
    size = max(FEWEST_TOKENS, 1 << (tokens - 1).bit_length())
    return size * 3 // 4 if size >= 64 and tokens <= size * 3 // 4 else size


def _buckets(tokens: int, most: int) -> Iterator[int]:
    while tokens <= most:
        yield (tokens := _bucket(tokens))
        tokens += 1
