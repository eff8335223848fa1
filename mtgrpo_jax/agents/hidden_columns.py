"""The columns of a task that an agent must not see, since it might show them to the model."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from mtgrpo_jax.config import DataConfig
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.tasks.columns import ANSWER, REPLY, decoded, names_of, snake_case

_ANSWER_WORDS = ("answer", "answers", "solution", "solutions", "ground_truth", "ground_truths", "groundtruth")
_ABOUT_THE_FORM = ("_format", "_type", "_language", "_unit")  # answer_format tells the agent how to answer
_FOR_REWARDS = ("reward_model", "reward_spec", "expected_tools", "hidden_tests")
_USUAL_ANSWERS = names_of(ANSWER + REPLY)  # such as target and output, which may mean something else


class HiddenColumns:
    """Answers and solutions at any depth, and the columns that the settings name, such as `tests` or `info.tests`."""

    def __init__(self, config: DataConfig) -> None:
        self._named = tuple(map(snake_case, config.hidden_columns))
        chosen = {snake_case(config.answer_column)} if config.answer_column else set()
        self._paths = {*self._named, *_FOR_REWARDS, *chosen}
        self._answer_columns = _USUAL_ANSWERS | chosen

    def shown(self, task: Task) -> dict[str, Any]:
        """A copy of `task.extra` for the agent. Objects other than dicts and lists, such as a sandbox, are shared."""
        return _without(task.extra, self._hidden_paths(task), "")

    def with_notes(self, task: Task, notes: dict[str, Any]) -> dict[str, Any]:
        """What the agent has made of its copy, with all that was hidden from it back in place."""
        return _restored(task.extra, notes, self._hidden_paths(task), "")

    def check(self, tasks: Iterable[Task], *, have_all_columns: bool) -> None:
        """Refuses a misspelt name, which would leave its column in view.

        Without `have_all_columns`, as where a hook may add some, only a name that resembles a column is refused.
        """
        missing = {name for name in self._named if not (_names_an_answer(name) or name in self._answer_columns)}
        columns = set[str]()
        for task in tasks if missing else ():
            columns.update(path for path, _ in _cells(task.extra, ""))
            if missing <= columns:
                return
        for name in sorted(missing - columns):
            if (advice := did_you_mean(name, columns)) or have_all_columns:
                raise UserError(f"data.hidden_columns names {name}, which no task has.{advice}")

    def _hidden_paths(self, task: Task) -> set[str]:
        return self._paths | _USUAL_ANSWERS if task.answers else self._paths


def _path(parent: str, key: Any) -> str:
    return f"{parent}.{snake_case(str(key))}".removeprefix(".")


def _names_an_answer(path: str) -> bool:
    name = path.rpartition(".")[2]
    return any(f"_{word}_" in f"_{name}_" for word in _ANSWER_WORDS) and not name.endswith(_ABOUT_THE_FORM)


def _is_hidden(path: str, value: Any, paths: set[str]) -> bool:
    # A table may flatten `reward_model.style` into one column, so the outer names count too.
    outer_paths = itertools.accumulate(path.split("."), lambda outer, inner: f"{outer}.{inner}")
    if any(outer in paths for outer in outer_paths) or _is_recorded_solution(path, value):
        return True
    is_empty = isinstance(value, str | list | dict | None) and not value  # such as a place for the agent's own answer
    return _names_an_answer(path) and not is_empty


def _is_recorded_solution(path: str, value: Any) -> bool:
    """Beside `prompt`, many data sets have the same conversation with its reply."""
    if path not in ("messages", "conversation", "conversations"):
        return False
    messages = decoded(value)
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, dict) and last.get("role", last.get("from")) in ("assistant", "gpt", "model")


def _without(value: Any, paths: set[str], parent: str) -> Any:
    if type(value) is dict:
        items = ((key, item, _path(parent, key)) for key, item in value.items())
        return {key: _without(item, paths, path) for key, item, path in items if not _is_hidden(path, item, paths)}
    if type(value) in (list, tuple):
        return type(value)([_without(item, paths, parent) for item in value])
    if (inner := decoded(value)) is not value and _holds_hidden(inner, paths, parent):  # an object stored as JSON text
        return json.dumps(_without(inner, paths, parent), ensure_ascii=False)
    return value


def _holds_hidden(value: Any, paths: set[str], parent: str) -> bool:
    return any(_is_hidden(path, item, paths) for path, item in _cells(value, parent))


def _cells(value: Any, parent: str) -> Iterable[tuple[str, Any]]:
    """The path and value of every member of every object inside `value`."""
    value = decoded(value)
    if type(value) is dict:
        for key, item in value.items():
            yield _path(parent, key), item
            yield from _cells(item, _path(parent, key))
    elif type(value) in (list, tuple):
        for item in value:
            yield from _cells(item, parent)


def _restored(original: dict[str, Any], notes: dict[str, Any], paths: set[str], parent: str) -> dict[str, Any]:
    restored = dict(notes)
    for key, value in original.items():
        path = _path(parent, key)
        if _is_hidden(path, value, paths):
            restored[key] = value
        elif _holds_hidden(value, paths, path):
            are_objects = type(value) is dict and type(notes.get(key)) is dict
            restored[key] = _restored(value, notes[key], paths, path) if are_objects else value
    return restored
