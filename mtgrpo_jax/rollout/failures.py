"""What becomes of episodes that go wrong.

An error is something that the model may have brought about, such as an agent's crash or a time-out. Its episode is
scored, and ranks last. A fault is something that it cannot have caused, and leaves the episode unscored.
"""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from mtgrpo_jax.episode import Episode
from mtgrpo_jax.errors import EpisodeError, RunStopped

_NEARLY_ALL = 0.9  # of episodes
MIN_FAILED_BATCHES, MIN_FAILED_GROUPS = 3, 8  # that fail before a run stops, since a few tasks may fail by themselves


class NoRoom(EpisodeError):
    """The first prompt is too long for the episode to begin."""


def rank_errors_last(episodes: Sequence[Episode]) -> None:
    """Gives each episode that had an error the lowest rewards of its source's episodes, and at most 0.

    A fixed 0 would pay for crashing wherever rewards are negative. Other sources may have other scales.
    """
    finished = [episode for episode in episodes if episode.scored and not episode.error]
    for source in {episode.task.source for episode in episodes if episode.error}:
        finished_peers = [episode for episode in finished if episode.task.source == source]
        names = dict.fromkeys(name for episode in finished_peers for name in episode.rewards)
        lowest = {name: min(0.0, *(each.rewards.get(name, 0.0) for each in finished_peers)) for name in names}
        # It must be the lowest both with and without turn rewards.
        reward = min([0.0, *(min(each.reward or 0.0, each.total_reward) for each in finished_peers or finished)])
        for episode in episodes:
            if episode.error and episode.task.source == source:
                episode.reward, episode.rewards = reward, dict(lowest)


class Commonest(NamedTuple):
    text: str
    times: int


def commonest(problems: Sequence[str]) -> Commonest:
    """The first example of the commonest kind of error or fault."""
    kinds = list(map(_kind, problems))
    ((kind, times),) = collections.Counter(kinds).most_common(1)
    return Commonest(problems[kinds.index(kind)], times)


def _kind(problem: str) -> str:
    """What problems of one kind share: the first sentence without its numbers, and the exception that is named last.

    An exception's message and an agent's output are left out, since they may quote the model.
    """
    sentence = re.split(r"(?<=Error): |(?<=Exception): |\.\s| \(", problem, maxsplit=1)[0].removesuffix(".")
    exceptions = re.findall(r"\b\w*(?:Error|Exception)\b", problem)
    return " ".join([re.sub(r"\b\w*\d\w*", "0", sentence), *exceptions[-1:]])


def stop_if_nearly_all_failed(errors: Sequence[str], episodes: str, consequence: str) -> None:
    """Raises `RunStopped` if nearly all errors are of one kind. `errors` has "" for each episode that had none."""
    if not any(errors):
        return
    error = commonest(list(filter(None, errors)))
    if error.times >= _NEARLY_ALL * len(errors):
        raise RunStopped(
            f"{error.times} of {episodes} ended with the same error, so {consequence}. If the model's replies cause "
            f"it, handle them in your code, or teach their form with sft.data. The error: {error.text}"
        )


class ErrorWatch:
    """Stops a run in which nearly every episode ends with the same error, since such steps teach nothing.

    At the start of a run it does not wait for `MIN_FAILED_BATCHES`, and a shorter run is judged by all its groups.
    """

    def __init__(self) -> None:
        self._batches: collections.deque[list[list[str]]] = collections.deque()  # each episode's error, by group
        self._is_at_start = True

    def check(self, groups: Sequence[Sequence[Episode]], *, is_last: bool) -> None:
        batches = self._batches
        batches.append([[episode.error for episode in group] for group in groups])
        while len(batches) > MIN_FAILED_BATCHES and sum(map(len, batches)) - len(batches[0]) >= MIN_FAILED_GROUPS:
            batches.popleft()
            self._is_at_start = False
        has_enough = sum(map(len, batches)) >= MIN_FAILED_GROUPS or (is_last and self._is_at_start)
        endings = [error for batch in batches for group in batch for error in group]
        if has_enough:
            stop_if_nearly_all_failed(endings, f"the last {len(endings)} episodes", "there is little to learn")
