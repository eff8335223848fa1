"""What is asked of every task before training: by the rewards, by the environment, and of the tools that it names."""

import copy
import logging
import re
from collections.abc import Sequence

from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.rollout.environment import Environment, chosen_tools, ignore_tools_column, overrides
from mtgrpo_jax.rollout.episodes import opening_messages
from mtgrpo_jax.rollout.rewards import expected_names
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.rollout.task_tools import matching, names_in_column, offered
from mtgrpo_jax.rollout.user_calls import wrap_user_errors
from mtgrpo_jax.tasks.choices import choice_columns, unseen_choices
from mtgrpo_jax.tools.catalog import Tool

logger = logging.getLogger(__name__)

_IDENTIFIER = re.compile(r"[a-z][\w-]*[_.*][\w.*-]*", re.I)  # as get_price and shop.* are, and hammer is not


class TaskChecks:
    """Checks the tasks of one source. `problem` runs for each of up to millions of rows, so it does little."""

    def __init__(self, source: str, scorer: Scorer, environment: Environment, config: Config) -> None:
        self._source = source
        self._scorer = scorer
        self._environment = environment
        self._hook = environment.check_task
        self._by_hook = overrides(environment, "choose_tools")
        self._expected: dict[str, str] = {}  # for each name in `expected_tools`, the first task that has it
        self._chosen: dict[str, str] = {}  # for each name that chooses a task's tools, the first task
        self._choosing: set[str] = set()  # the sources of the tasks that choose their tools
        self._both: dict[tuple[Sequence[str], Sequence[str]], str] = {}  # the same, for both lists together
        self._hidden = config.data.hidden_columns
        # An agent or `start` may show the model the choices, which cannot be known before an episode runs.
        self._may_show_choices = config.env.has_agent or overrides(environment, "start")

    def problem(self, task: Task) -> str | None:
        """Returns what is wrong with the task, if anything, and notes the tools that it names."""
        chosen = chosen_tools(self._environment, task) if self._by_hook else names_in_column(task)
        if chosen is not None:
            self._choosing.add(task.source)
            for name in chosen:
                self._chosen.setdefault(name, task.id)
        if "expected_tools" in task.extra:
            for name in (expected := expected_names(task)):
                self._expected.setdefault(name, task.id)
            if chosen is not None:
                self._both.setdefault((chosen, tuple(expected)), task.id)
        try:
            problem = self._hook(task)
        except BaseException:
            with wrap_user_errors(self._hook, f"The environment's check_task() failed on task {task.id}"):
                raise
        if problem is None:
            return self._unseen_choices(task) or self._scorer.check(task)
        if not (problem and isinstance(problem, str)):
            raise UserError(f"The environment's check_task() gave {problem!r:.80} on task {task.id}, not text or None.")
        return problem

    def check_tools(self, tools: Sequence[Tool]) -> None:
        """Checks the names that `problem` has noted. A missing expected tool is an error only if a reward needs it."""
        is_unrelated = (
            not self._by_hook and bool(self._chosen) and not _column_names_our_tools(list(self._chosen), tools)
        )
        ignore_tools_column(self._environment, self._choosing, is_unrelated)
        if is_unrelated:
            logger.warning(
                "Column tools of %s names no tool of this run (task %s has %.80r), so it does not choose tools.",
                self._source, *reversed(next(iter(self._chosen.items()))),
            )  # fmt: skip
        else:
            self._check_chosen(tools)
        if finding := self._unoffered(tools) or (not is_unrelated and self._unchosen(tools)):
            if self._scorer.pays_for_tools:
                raise UserError(finding)
            logger.warning("%s", finding)

    def _unseen_choices(self, task: Task) -> str | None:
        if self._may_show_choices or not choice_columns(tuple(task.extra), self._hidden):
            return None
        shown = opening_messages(self._environment, copy.deepcopy(task))
        return unseen_choices(task.extra, shown, task.answers, self._hidden)

    def _check_chosen(self, tools: Sequence[Tool]) -> None:
        for name, task in self._chosen.items():
            if not offered([name], tools):
                place = "from the environment's choose_tools()" if self._by_hook else "in column tools"
                advice = "" if self._by_hook else " If the column means something else, rename it."
                raise UserError(
                    f"Task {task} of {self._source} has {name!r:.80} {place}, which is no tool on offer. "
                    f"{_why_not(name, tools)}{advice}"
                )

    def _unoffered(self, tools: Sequence[Tool]) -> str:
        names = {tool.name for tool in tools if not tool.withheld}
        if not (missing := [name for name in self._expected if name not in names]):
            return ""
        name, more = missing[0], f" (and {len(missing) - 1:,} more)" if missing[1:] else ""
        return (
            f"Task {self._expected[name]} of {self._source} has {name!r:.80} in expected_tools, "
            f"which the model is not offered{more}. {_why_not(name, tools)}"
        )

    def _unchosen(self, tools: Sequence[Tool]) -> str:
        for (chosen, expected), task in self._both.items():
            if missing := set(expected) - {tool.name for tool in offered(chosen, tools)}:
                return f"Task {task} of {self._source} has {min(missing)!r} in expected_tools, but not among its tools."
        return ""


def _column_names_our_tools(names: Sequence[str], tools: Sequence[Tool]) -> bool:
    """Whether a column is about this run's tools, even if misspelt. A table of trades might list hammer and saw."""
    if not tools or any(matching(name, tools) for name in names):
        return bool(tools)
    known = [name for tool in tools for name in (tool.remote_name, tool.full_name, tool.server)]
    # One in a long list of other things may resemble a tool by chance.
    return all(_IDENTIFIER.fullmatch(name) or did_you_mean(name, known) for name in names)


def _why_not(name: str, tools: Sequence[Tool]) -> str:
    meant = matching(name, tools)
    if seen := [tool.name for tool in meant if not tool.withheld]:
        return f"Name it as the model sees it: {' or '.join(seen)}."
    if meant:
        return f"{meant[0].full_name} {meant[0].withheld}."
    if not tools:
        return "tools.servers is not set."
    if any(tool.server == name for tool in tools):
        return f"That is a server, whose tools are '{name}.*'."
    return "No server has it." + (did_you_mean(name, (tool.name for tool in tools)) or " mtgrpo tools lists theirs.")
