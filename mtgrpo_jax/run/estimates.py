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
    by_task = collections.defaultdict(list)
    for episode in episodes:
        if episode.scored:  # another tokenizer may skip other prompts as too long, so a task's place is no key
            by_task[episode.task.source, episode.task.id, repr(episode.task.messages)].append(episode.success)
    return by_task


def pass_at(k: int, tasks: Outcomes) -> float | None:
    """The unbiased estimate that one of k episodes succeeds, over the tasks that have k scored ones."""
    enough = [task for task in tasks.values() if len(task) >= k]
    chances = [1 - math.comb(task.count(False), k) / math.comb(len(task), k) for task in enough]
    return statistics.fmean(chances) if chances else None
