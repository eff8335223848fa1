"""Opens a run's tasks from its files, the program's lists or the environment, and names and checks each source."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import Report, UserError, reporting
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.scoring import Scorer
from mtgrpo_jax.rollout.task_checks import TaskChecks
from mtgrpo_jax.rollout.user_calls import blaming
from mtgrpo_jax.tasks import Listed, Mix, open_tasks
from mtgrpo_jax.tasks.mix import first_of_each
from mtgrpo_jax.tasks.source_names import by_name, source_names

T = TypeVar("T")


class TaskSources:
    def __init__(
        self,
        config: Config,
        rows: Mapping[str, Iterable[Any]],
        environment: Environment,
        scorer: Scorer,
        report: Report,
    ) -> None:
        self._config, self._rows, self._report = config, rows, report
        self._environment, self._scorer = environment, scorer
        # One for each opened source, for what can be checked only once the tools are known.
        self.checks: list[TaskChecks] = []

    def given_or(self, setting: str, named: str) -> str | Listed:
        """The rows that the program gave for a setting, or else the source that it names."""
        rows = self._rows.get(setting)
        return named if rows is None else Listed(f"The list for {setting}", rows)

    def training(self) -> Mix:
        return self._tasks("train", self._config.data.weights)

    def held_out(self) -> list[Task]:
        mix, most = self._tasks("eval", dict.fromkeys(self._config.data.held_out, 1.0)), self._config.eval.max_tasks
        enough = most if len(mix.sources) <= len(mix.parts) else None  # else a part has several, in any order
        return first_of_each((task for part in mix.parts.values() for task in itertools.islice(part, enough)), most)

    def _tasks(self, split: str, weights: Mapping[str, float]) -> Mix:
        """Those that the program gave, or else those of the sources in `weights`, or else the environment's."""
        names, listed = self._source_names(), self.given_or(f"data.{split}", "")
        if listed and split == "train" and self._config.data.mix:
            raise UserError("data.mix takes the place of a list of tasks, and both are given. Keep one of them.")
        sources: Mapping[str, str | Listed] = by_name("data.mix" if split == "train" else "data.eval", weights, names)
        if listed or not sources:
            sources, weights = {split if listed else names[self._environment_name]: listed}, {}
        parts, found = dict[str, Sequence[Task]](), dict[str, None]()
        for name, source in sources.items():
            with reporting(self._report):
                parts[name] = self._checked_tasks(split, name, source, found)
        return Mix(parts, list(weights.values()) if len(parts) == len(weights) else (), found)

    def _checked_tasks(self, split: str, name: str, source: str | Listed, found: dict[str, None]) -> Sequence[Task]:
        """Adds each task's `source` to `found`."""
        own = f"the environment {self._config.env.name}"
        self.checks.append(checks := TaskChecks(str(source) or own, self._scorer, self._environment))

        def check(task: Task) -> str | None:
            found[task.source] = None
            return checks.problem(task)

        if source:
            return open_tasks(source, self._config.data, check, self._report, name)
        tasks = own_items(Task, self._environment.tasks, split)
        if not tasks and split == "train":
            raise UserError("There are no training tasks. Set data.train, or train.steps=0 to skip GRPO.")
        for task in Mix({name: tasks}):
            if problem := check(task):
                raise UserError(f"Task {task.id} of {own}: {problem}")
        return tasks

    def _source_names(self) -> dict[str, str]:
        """From all that the config names, read or not, so that each command gives a source the same name."""
        data = self._config.data
        is_own = not (data.weights and data.held_out) and type(self._environment).tasks is not Environment.tasks
        own = {self._environment_name: self._environment_name}
        return own | source_names([*data.weights, *data.held_out, *(own if is_own else ())])

    @property
    def _environment_name(self) -> str:
        return self._config.env.name.rpartition(":")[2] or type(self._environment).__name__


def own_items(kind: type[T], hook: Callable[..., Any], *arguments: str) -> Sequence[T]:
    """What an environment's `tasks` or `demonstrations` gives."""
    what = f"The environment's {'tasks' if kind is Task else 'demonstrations'}()"
    with blaming(hook, f"{what} failed"):
        items = hook(*arguments) or []
    if not (hasattr(items, "__getitem__") and isinstance(next(iter(items), None), kind | None)):
        raise UserError(f"{what} gave {items!r:.80}, not a list of {kind.__name__}s.")
    return items
