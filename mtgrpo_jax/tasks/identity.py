"""When two tasks are the same, whatever their ids and files."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from mtgrpo_jax.episode import Task
from mtgrpo_jax.tasks.answers import as_text
from mtgrpo_jax.tasks.columns import ID, snake_case

_ID_COLUMNS = frozenset(ID)


def task_digest(task: Task) -> str:
    """Equal for tasks with the same messages and answers. Without answers, their other columns must be the same too."""
    content = [task.messages, sorted(set(task.answers)) or _comparable(task.extra)]
    text = json.dumps(content, sort_keys=True, default=_comparable)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def rows_among(tasks: Iterable[Task], others: Iterable[Task]) -> frozenset[int]:
    """The positions in `tasks` of those that are also among `others`."""
    prompts, digests = set(), set()
    for task in others:
        prompts.add(_prompt_hash(task))
        digests.add(task_digest(task))
    if not digests:
        return frozenset()
    # There may be millions of tasks, and the prompt's hash rules out most of them far more quickly than the digest.
    return frozenset(
        row for row, task in enumerate(tasks) if _prompt_hash(task) in prompts and task_digest(task) in digests
    )


def _prompt_hash(task: Task) -> int:
    return hash(str(task.messages[-1].get("content"))) if task.messages else 0


def _comparable(value: Any, path: str = "") -> Any:
    """Leaves out ids and empty cells, and makes numbers text, so that a CSV file's row equals its copy in JSON."""
    if isinstance(value, dict):
        names = {key: f"{path}.{snake_case(str(key))}".removeprefix(".") for key in value}
        kept = (key for key in value if value[key] is not None and names[key] not in _ID_COLUMNS)
        return {str(key): _comparable(value[key], names[key]) for key in kept}
    if isinstance(value, list | tuple):
        return [_comparable(item, path) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "tolist"):
        return _comparable(value.tolist(), path)
    if type(value).__repr__ is object.__repr__:  # an environment's own object, whose text is only its address
        return [type(value).__name__, _comparable(_plain_attributes(value), path)]
    return as_text(value)


def _plain_attributes(value: Any) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", {})
    return {name: each for name, each in attributes.items() if isinstance(each, str | int | float | tuple)}
