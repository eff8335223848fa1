"""How sure a rate of success is, and a model's gain over another. `eval` and the report share these intervals.

Episodes of one task succeed or fail together, so a task counts once and intervals go by the tasks' means.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_Z = statistics.NormalDist().inv_cdf(0.975)

Outcomes = Mapping[Any, Sequence[bool]]  # whether each episode of each task succeeded
Rewards = Mapping[Any, Sequence[float]]  # of each episode of each task


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


def success(tasks: Outcomes) -> Estimate:
    """Wilson's interval, for the number of independent trials that would vary as these tasks' means do."""
    means = list(map(statistics.fmean, tasks.values()))
    rate, trials = statistics.fmean(means), float(len(means))
    if spread := statistics.pvariance(means):
        trials = min(trials * rate * (1 - rate) / spread, sum(map(len, tasks.values())))
    centre = (rate + _Z**2 / (2 * trials)) / (1 + _Z**2 / trials)
    reach = _Z * math.sqrt(rate * (1 - rate) / trials + (_Z / (2 * trials)) ** 2) / (1 + _Z**2 / trials)
    return Estimate(rate, max(0.0, centre - reach), min(1.0, centre + reach))


def gain(before: Outcomes, after: Outcomes) -> Estimate | None:
    """On the tasks that both have. Newcombe's paired interval, which joins the two by their correlation."""
    if not (shared := before.keys() & after.keys()):
        return None
    sides = [{task: side[task] for task in shared} for side in (before, after)]
    old, new = map(success, sides)
    means = [list(map(statistics.fmean, side.values())) for side in sides]
    correlation = statistics.correlation(*means) if all(len(set(side)) > 1 for side in means) else 0.0
    correlation -= min(max(correlation, 0), 2 / len(shared))  # a few tasks that all agree prove no equality

    def reach(first: float, second: float) -> float:
        return math.sqrt(first**2 + second**2 - 2 * correlation * first * second)

    value = new.value - old.value
    down, up = reach(new.value - new.low, old.high - old.value), reach(new.high - new.value, old.value - old.low)
    return Estimate(value, value - down, value + up)


def reward_gain(before: Rewards, after: Rewards) -> Estimate | None:
    """The gain in mean reward on the tasks that both have, with Student's paired interval. That takes two tasks."""
    from scipy.special import stdtrit  # slow to import

    gains = [statistics.fmean(after[task]) - statistics.fmean(before[task]) for task in before if task in after]
    if len(gains) < 2:
        return None
    value = statistics.fmean(gains)
    reach = float(stdtrit(len(gains) - 1, 0.975)) * statistics.stdev(gains) / math.sqrt(len(gains))
    return Estimate(value, value - reach, value + reach)
