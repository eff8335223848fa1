"""The tasks of several sources, and the order in which a run draws on them."""

import collections
import dataclasses
import itertools
import math
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction

from mtgrpo_jax.episode import Task
from mtgrpo_jax.tasks.store import ReadOnDemand
from mtgrpo_jax.tasks.stream import TaskStream, fingerprint

MIX_PREFIX = "mix-"  # of the fingerprint of more than one source
_SEEDS = 2**32
_SAMPLE_SEED = 0


class Mix(ReadOnDemand[Task]):
    """One source's tasks after another's, so that each has a row number. `row` gives the order of a run.

    `parts` are by name, and a task that names no source gets that name. `sources` are all that the tasks then name.
    The rows in `held_out` are not to be trained on. They keep their places, so that the order of the others stays.
    """

    def __init__(
        self, parts: Mapping[str, Sequence[Task]], weights: Sequence[float] = (), sources: Collection[str] = ()
    ) -> None:
        self.parts = {name: _Named(name, tasks) for name, tasks in parts.items()}
        self.sources = tuple(sources or parts)
        self.held_out = frozenset[int]()
        self._starts = [0, *itertools.accumulate(map(len, parts.values()))]
        # Whole numbers in lowest terms, so that 1:3 and 0.25:0.75 are one mix, and no rounding decides the order.
        exact = [Fraction(str(weight)) for weight in weights or [1] * len(parts)]
        shares = [weight / sum(exact) for weight in exact]
        self._round = math.lcm(*(share.denominator for share in shares))
        self._weights = [int(share * self._round) for share in shares]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Task]:
        return itertools.chain.from_iterable(self.parts.values())

    def _at(self, position: int) -> Task:
        with_starts = zip(self.parts.values(), self._starts, strict=False)
        return next(part[position - start] for part, start in with_starts if position - start < len(part))

    def row(self, position: int, seed: int, shuffle: bool) -> int:
        """Returns the row that a run hands out at this position. Each source goes through epochs of its own."""
        part, draw = self._turn(position)
        return TaskStream(range(*self._starts[part : part + 2]), seed + part * _SEEDS, shuffle)[draw]

    def fingerprint(self) -> str:
        """That of a single source is the source's own, since so is the order."""
        prints = [fingerprint(part) for part in self.parts.values()]
        return prints[0] if len(prints) == 1 else MIX_PREFIX + fingerprint([prints, self._weights])

    def _turn(self, position: int) -> tuple[int, int]:
        """The source that this position falls to, and how many earlier ones fell to it.

        A source's draw k is due at the time (k + 1/2) / weight, and draws go by that time, as seats do under
        Sainte-Laguë. So weights of 3 and 1 give a a b a, over and over. The count starts from a time by which at most
        `position` draws are due, and fewer than twice the number of sources are left.
        """
        weights = self._weights
        time = max(position - len(weights) // 2, 0)
        draws = [(2 * time * weight + self._round - 1) // (2 * self._round) for weight in weights]
        while True:
            part = 0
            for other, weight in enumerate(weights):
                if (2 * draws[other] + 1) * weights[part] < (2 * draws[part] + 1) * weight:
                    part = other
            if sum(draws) == position:
                return part, draws[part]
            draws[part] += 1


class _Named(ReadOnDemand[Task]):
    """Names the tasks as they are read, since an environment may make its own only then."""

    def __init__(self, name: str, tasks: Sequence[Task]) -> None:
        self._name, self._tasks = name, tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def _at(self, position: int) -> Task:
        task = self._tasks[position]
        return task if task.source else dataclasses.replace(task, source=self._name)


def sample_of_each(tasks: Sequence[Task], most: int) -> list[Task]:
    """Up to `most` tasks in their order: equally many of each source as far as it has them, drawn at random.

    The seed is fixed, so that runs and models with different seeds are scored on the same tasks.
    """
    if len(tasks) <= most:
        return list(tasks)
    rows: dict[str, array[int]] = collections.defaultdict(lambda: array("q"))
    for row, task in enumerate(tasks):
        rows[task.source].append(row)
    streams = [TaskStream(own, _SAMPLE_SEED, shuffle=True) for own in rows.values()]
    drawn = (stream[draw] for draw in range(most) for stream in streams if draw < len(stream.items))
    return [tasks[row] for row in sorted(itertools.islice(drawn, most))]
