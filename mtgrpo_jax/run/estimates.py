"""What a model's episodes say about it, and how sure that is.

Episodes of one task succeed or fail together, so a task counts once and intervals go by the tasks' means.
"""

import collections
import math
import statistics
from collections.abc import Sequence

from mtgrpo_jax.episode import Episode
from mtgrpo_jax.report.intervals import Estimate as Estimate
from mtgrpo_jax.report.intervals import Outcomes as Outcomes
from mtgrpo_jax.report.intervals import gain as gain
from mtgrpo_jax.report.intervals import success as success


def outcomes(episodes: Sequence[Episode]) -> Outcomes:
    """By the task's place in the held-out set, since ids may repeat. An episode that stayed unscored has failed."""
    by_task = collections.defaultdict(list)
    for episode in episodes:
        if episode.success is not None:
            by_task[episode.group].append(episode.success)
    return by_task


def pass_at(k: int, tasks: Outcomes) -> float:
    """The unbiased estimate that one of k episodes succeeds. Each task has at least k."""
    return statistics.fmean(1 - math.comb(task.count(False), k) / math.comb(len(task), k) for task in tasks.values())
