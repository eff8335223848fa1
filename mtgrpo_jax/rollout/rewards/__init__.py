"""The built-in outcome rewards. Each lies between 0 and 1."""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

from mtgrpo_jax.chat.replies import REPLY_TAGS
from mtgrpo_jax.episode import Episode, Task, ToolCall
from mtgrpo_jax.rollout.matching import matches, mentions, normalise
from mtgrpo_jax.rollout.numbers import as_number, final_number

logger = logging.getLogger(__name__)

__all__ = [
    "BUILT_IN",
    "as_number",
    "contains",
    "exact_match",
    "expected_tools",
    "final_number",
    "matches",
    "mentions",
    "normalise",
    "numeric",
    "tool_coverage",
    "well_formed",
]


def exact_match(episode: Episode) -> float:
    """1 if the final reply is one of the task's answers."""
    return float(matches(episode.answer, episode.task.answers))


def contains(episode: Episode) -> float:
    """1 if the final reply holds one of the task's answers as whole words."""
    return float(mentions(episode.answer, episode.task.answers))


def numeric(episode: Episode) -> float:
    """1 if the reply's last number is an answer: exactly for a whole number, else to one part in a million."""
    given = final_number(episode.answer)
    truths = [truth for truth in map(as_number, episode.task.answers) if truth is not None]
    return float(
        given is not None
        and any(given == truth or (truth % 1 and abs(given - truth) * 10**6 <= abs(truth)) for truth in truths)
    )


def tool_coverage(episode: Episode) -> float:
    """The share of the task's `expected_tools` whose call is known to have worked; 0 if it names none."""
    expected = set(expected_names(episode.task))
    calls = [call for call in episode.calls if call.name in expected]
    if any(not call.confirmed for call in calls):
        _warn_of_unconfirmed_calls()
    return len({call.name for call in calls if _worked(call)}) / max(len(expected), 1)


def _worked(call: ToolCall) -> bool:
    return call.ok and call.confirmed


@functools.cache
def _warn_of_unconfirmed_calls() -> None:
    logger.warning(
        "expected_tools does not pay for a call of your agent that may have failed. OpenAI's APIs do not mark a tool's "
        "error: say how one looks, as in --config.env.agent_tool_error='^Error', and all other results count as having "
        "worked. A call that ends the agent has no result, so leave its tool out of the tasks' expected_tools."
    )


def expected_tools(episode: Episode) -> float:
    """0.3 for the tools; once the episode has finished, 0.5 for the answer, 0.1 for recovery and 0.1 for economy."""
    coverage, calls = tool_coverage(episode), episode.calls
    if not _finished(episode):
        return 0.3 * coverage
    if episode.end_reason == "answer" and (last := episode.turns[-1:]) and not last[0].ran_calls:
        calls = calls[: len(calls) - len(last[0].calls)]  # an agent's call such as final_answer is only its reply
    # Only a reply's last number can earn the half, so listing guesses gains nothing.
    answer = max(exact_match(episode), numeric(episode) / 2) if episode.task.answers else coverage
    # An episode without errors counts as recovered, or failing on purpose would pay.
    recovered = bool(calls) and _worked(calls[-1])
    economy = coverage * len(set(expected_names(episode.task))) / max(len(calls), 1)
    return 0.3 * coverage + 0.5 * answer + 0.1 * coverage * (recovered + economy)


def well_formed(episode: Episode) -> float:
    """1 if a reply or a call finished the episode, all its calls could be read, and no tag is left lying about."""
    stray = any(tag in turn.content for turn in episode.turns for tag in REPLY_TAGS)
    return float(_finished(episode) and not stray and all(call.name for call in episode.calls))


def _finished(episode: Episode) -> bool:
    if episode.end_reason == "done" and episode.turns[-1].calls:  # a call ended it, so no reply could follow
        return True
    if episode.end_reason == "answer" and any(call.ok for turn in episode.turns[-1:] for call in turn.calls):
        return True  # an agent finished with that call
    return episode.end_reason in ("answer", "done") and bool(episode.answer)


def expected_names(task: Task) -> list[str]:
    """The task's `expected_tools`, if that is a list of names."""
    names = task.extra.get("expected_tools")
    return list(names) if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names) else []


def _lacks_answer(task: Task) -> str | None:
    for answer in task.answers:  # quicker than any(), and this runs for every row
        if answer.strip():
            return None
    return "needs an answer, and the task has none (data.answer_column names the column)"


def _lacks_number(task: Task) -> str | None:
    for answer in task.answers:
        if (answer.isdecimal() and len(answer) < 100) or as_number(answer) is not None:  # the first is far quicker
            return None
    return _lacks_answer(task) or f"needs a number, and the task's answer is {task.answers[0][:60]!r}"


def _lacks_tools(task: Task) -> str | None:
    return None if expected_names(task) else "needs a list of tool names under expected_tools, and the task has none"


class BuiltIn(NamedTuple):
    reward: Callable[[Episode], float]
    objection: Callable[[Task], str | None]  # why it cannot score a task


BUILT_IN = {
    "exact_match": BuiltIn(exact_match, _lacks_answer),
    "contains": BuiltIn(contains, _lacks_answer),
    "numeric": BuiltIn(numeric, _lacks_number),
    "expected_tools": BuiltIn(expected_tools, _lacks_tools),
    "format": BuiltIn(well_formed, lambda task: None),
}
