"""Goes through rounds in which the model tries some read-only tools, and then writes a few tasks."""

import logging
import math
import random
from collections.abc import Sequence
from typing import TypeVar

from mtgrpo_jax.episode import ToolCall
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.rollout.chat_client import ChatClient
from mtgrpo_jax.rollout.matching import mentions
from mtgrpo_jax.rollout.task_tools import matching
from mtgrpo_jax.run.drafting import conversation
from mtgrpo_jax.run.drafting.conversation import Material, ProposedCall, WrittenTask
from mtgrpo_jax.run.drafting.duplicates import DistinctPrompts
from mtgrpo_jax.system.concurrency import gather_or_cancel
from mtgrpo_jax.tools import ToolFault, ToolSession
from mtgrpo_jax.tools.catalog import Risk, Tool

logger = logging.getLogger(__name__)

T = TypeVar("T")

ROUNDS_AT_ONCE = 8
_TASKS_PER_ROUND, _TOOLS_PER_ROUND, _CALLS_PER_ROUND = 5, 3, 3
_SHOWN_CALLS, _SHOWN_TASKS = 6, 10
_MOST_FRUITLESS_ROUNDS = 5  # in a row
_MOST_FAULTS_AT_THE_START = 2
_KINDS = (
    "Each should be short, and need one call.",
    "Each should need two or more calls, where a result gives an argument of the next call.",
    "Each should need a comparison, a count or a calculation over what the tools return.",
    "Each should tell of the user's situation first, and have a detail that does not matter.",
    "Each should ask for one particular detail of a result, in a stated form.",
    "Each should ask for two things at once, in casual words.",
)


def tools_for_tasks(tools: Sequence[Tool]) -> list[Tool]:
    """Those that a run offers, and those whose only risk is that their server has not marked them."""
    return [tool for tool in tools if not tool.withheld or (tool.needs_allow and tool.risk is Risk.UNMARKED)]


def may_call(tool: Tool) -> bool:
    """A tool that writes is never called, even if tools.allow names it."""
    return tool.read_only and tool.risk is None and not tool.withheld


class TaskWriter:
    """`tasks` grows as `write` goes on, so it holds what there is if that stops."""

    def __init__(self, client: ChatClient, session: ToolSession, tools: Sequence[Tool], about: str, seed: int) -> None:
        self._client = client
        self._session = session
        self._about = about
        self._random = random.Random(seed)
        self._tools = self._random.sample(tools, len(tools))
        self._readers = {tool.name: tool for tool in self._tools if may_call(tool)}
        self._distinct = DistinctPrompts()
        self._tried: list[ProposedCall] = []
        self._rounds = 0
        self._fruitless = 0  # rounds since the last new task
        self._faults: list[str] = []  # of the rounds since the model last wrote tasks
        self.calls: list[ToolCall] = []
        self.tasks: list[WrittenTask] = []
        self.duplicates = 0

    async def write(self, count: int) -> None:
        """Writes `count` tasks, or fewer if the model has no new ones. Raises `RunStopped` if it only fails."""
        await self._look_around()
        while (missing := count - len(self.tasks)) and self._fruitless < _MOST_FRUITLESS_ROUNDS:
            rounds = min(math.ceil(missing / _TASKS_PER_ROUND), ROUNDS_AT_ONCE)
            await gather_or_cancel(self._round(count) for _ in range(rounds))
            most_faults = _MOST_FRUITLESS_ROUNDS if self.tasks else _MOST_FAULTS_AT_THE_START
            if len(self._faults) >= most_faults and len(self.tasks) < count:
                raise RunStopped(self._faults[-1])
            logger.info("%d of %d tasks are written.", len(self.tasks), count)

    async def criteria(self) -> str:
        """The model's points for the rubric, or "" if it gives none."""
        prompts = self._some([task.prompt for task in self.tasks], _SHOWN_TASKS)
        request = conversation.ask_for_rubric(self._material(self._tools[:_TOOLS_PER_ROUND]), prompts)
        try:
            return await self._client.ask(request, conversation.read_criteria)
        except ToolFault as fault:
            logger.warning("The rubric has only the general scale. %s", fault)
            return ""

    async def _look_around(self) -> None:
        """Tools without arguments often list what there is, such as tables, which the other calls need."""
        plain = [
            name for name, tool in self._readers.items() if not tool.schema["function"]["parameters"].get("required")
        ]
        for name in plain[:_SHOWN_CALLS]:
            await self._call(ProposedCall(name, {}))

    async def _round(self, count: int) -> None:
        """Adds some tasks, until there are `count`."""
        try:
            written = await self._ask_for_tasks(min(count - len(self.tasks), _TASKS_PER_ROUND))
        except ToolFault as fault:
            self._faults.append(str(fault))
            self._fruitless += 1
            return
        self._faults.clear()
        before = len(self.tasks)
        for task in written:
            if len(self.tasks) == count:
                break
            if self._distinct.add(task.prompt):
                self.tasks.append(task)
            else:
                self.duplicates += 1
        self._fruitless = 0 if len(self.tasks) > before else self._fruitless + 1

    async def _ask_for_tasks(self, count: int) -> list[WrittenTask]:
        """Each round starts from the next tool, so that all get their turn, and asks for another kind of task."""
        number = self._rounds
        self._rounds += 1
        first = self._tools[number % len(self._tools)]
        focus = [first, *self._some([tool for tool in self._tools if tool is not first], _TOOLS_PER_ROUND - 1)]
        kind = _KINDS[(number + number // math.lcm(len(_KINDS), len(self._tools))) % len(_KINDS)]
        await self._explore(focus)
        material, earlier = self._material(focus), self._some([task.prompt for task in self.tasks], _SHOWN_TASKS)
        request = conversation.ask_for_tasks(material, kind, earlier, count)
        written = await self._client.ask(request, conversation.read_tasks, insist=True)
        return [self._checked(task, material) for task in written]

    async def _explore(self, focus: Sequence[Tool]) -> None:
        """Makes the calls that the model proposes. For tools that write, it looks at what other tools read."""
        readers = [tool for tool in focus if may_call(tool)] or self._some([*self._readers.values()], _TOOLS_PER_ROUND)
        if not readers:
            return
        request = conversation.ask_for_calls(self._material(readers), readers, _CALLS_PER_ROUND)
        proposed = await self._client.ask(request, conversation.read_calls, insist=True)
        new = [call for call in proposed if call.name in self._readers and call not in self._tried]
        for call in new[:_CALLS_PER_ROUND]:
            await self._call(call)

    async def _call(self, call: ProposedCall) -> None:
        self._tried.append(call)
        try:
            result = await self._session.call(self._readers[call.name].name, call.arguments)
        except ToolFault as fault:
            logger.warning("A call to %s failed: %s", call.name, fault)
        else:
            self.calls.append(ToolCall(call.name, call.arguments, result.text, result.ok))

    def _material(self, focus: Sequence[Tool]) -> Material:
        """Shows the newest calls to these tools, whose errors may say what they need, and some results of any."""
        names = {tool.name for tool in focus}
        own = [call for call in self.calls if call.name in names][-_CALLS_PER_ROUND:]
        earlier = self._some([call for call in self.calls if call.ok and call not in own], _SHOWN_CALLS - len(own))
        others = [tool for tool in self._tools if tool.name not in names]
        return Material(self._about, focus, others, [*earlier, *own])

    def _checked(self, task: WrittenTask, material: Material) -> WrittenTask:
        """Keeps only the names of real tools, and an answer that a real result holds."""
        tools = dict.fromkeys(tool.name for name in task.tools for tool in matching(name, self._tools)[:1])
        is_found = task.answer and any(call.ok and mentions(call.result, [task.answer]) for call in material.calls)
        return WrittenTask(task.prompt, list(tools), task.answer if is_found else "")

    def _some(self, items: Sequence[T], most: int) -> list[T]:
        return self._random.sample(items, min(most, len(items)))
