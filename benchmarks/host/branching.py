"""Episodes that start a branch with every turn, and the memory that they take on the way to the trees."""

import asyncio

from benchmarks.host.agent import play_through_agent
from benchmarks.host.learning import to_trees
from benchmarks.host.measuring import Figures, Size
from benchmarks.host.own_loop import play_in_our_loop
from benchmarks.host.workload import Workload
from mtgrpo_jax.episode import Episode, Message
from mtgrpo_jax.rollout.environment import Environment

_REMINDER = "\nCheck your work before you answer."


def _with_moved_reminder(messages: list[Message]) -> list[Message]:
    """Only the last message has the reminder. So each branch leaves the one before it near its end."""
    *earlier, last = [message | {"content": message["content"].removesuffix(_REMINDER)} for message in messages]
    return [*earlier, last | {"content": last["content"] + _REMINDER}]


def _with_turn_count(messages: list[Message]) -> list[Message]:
    """The question says how far the episode has come. So branches share only the tools: the worst case."""
    question, *rest = messages
    return [question | {"content": f"{len(rest)} messages so far. {question['content']}"}, *rest]


class _Reminding(Environment):
    async def rewrite_history(self, episode: Episode, messages: list[Message]) -> list[Message]:
        return _with_moved_reminder(messages)


def in_our_loop(size: Size) -> Figures:
    workload = Workload(size, tools=20)
    return _trained_on(workload, *asyncio.run(play_in_our_loop(workload, _Reminding())))


def through_an_agent(size: Size) -> Figures:
    workload = Workload(size, tools=20)
    return _trained_on(workload, *asyncio.run(play_through_agent(workload, _with_turn_count)))


def _trained_on(workload: Workload, groups: list[list[Episode]], figures: Figures) -> Figures:
    sequences = sum(len(episode.sequences) for group in groups for episode in group) / workload.size.episodes
    return figures | {"sequences_per_episode": sequences} | to_trees(groups, workload.config)
