"""A task's `files` column: what its episodes' folders start with."""

import base64
import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.system.sandbox.contents import Files, TooLarge, checked_files, size_of, survey
from mtgrpo_jax.system.sandbox.folders import EpisodeFolders
from mtgrpo_jax.system.sandbox.readable import is_among_keys
from mtgrpo_jax.tasks.columns import decoded, kind_of, member

_SHOWN_PROBLEMS = 10
_HIDDEN_ONE_BY_ONE = 100  # folders to copy; each one that the sandbox would show takes a mount


def files_of(task: Task, folders: EpisodeFolders) -> Files:
    """Raises `UserError` for a cell that is neither an object of paths and texts, nor the path of a folder."""
    cell = decoded(member(task.extra, "files"))
    if isinstance(cell, list) and all(map(_path_and_content, cell)):
        cell = dict(filter(None, map(_path_and_content, cell)))
    try:
        if cell is None or cell == "":
            return {}
        if isinstance(cell, Mapping):
            # Parquet gives each row the paths of all the others too, without content.
            return checked_files({path: _content(text) for path, text in cell.items() if text is not None})
        if isinstance(cell, str | os.PathLike):
            beside_tasks = folders.beside_origins.get(task.source) or folders.beside_tasks.get(task.source)
            return _folder_named(os.path.expanduser(cell), beside_tasks)
        raise UserError(f"there is {kind_of(cell)}, and not an object of paths and texts or a folder's path")
    except UserError as error:
        raise UserError(f"Task {task.id}: in its column files, {error}.") from None


def check_task_files(tasks: Iterable[Task], folders: EpisodeFolders) -> None:
    """Checks each task's files. It hides the folders that they copy, and gives `folders` its example."""
    copied: set[Path] = set()
    with Problems() as problems:
        for task in tasks:
            with problems.catching():
                files = files_of(task, folders)
                folders.example = folders.example or files
                if isinstance(files, Path):
                    if files in copied:
                        continue
                    copied.add(files)
                if problem := _problem_with(files, folders):
                    raise UserError(f"Task {task.id}: what its column files gives {problem}.")
            if len(problems.errors) >= _SHOWN_PROBLEMS:
                break
    folders.private |= copied if len(copied) <= _HIDDEN_ONE_BY_ONE else {folder.parent for folder in copied}


def _path_and_content(item: Any) -> tuple[str, Any] | None:
    """An item of a list of files. Parquet's maps come as pairs, and `datasets`, which has no maps, stores objects."""
    match item:
        case [path, content] | {"path": path, "content": content}:
            return str(path), content
    return None


def _content(given: Any) -> Any:
    match given:
        case {"base64": str(encoded)}:
            with contextlib.suppress(ValueError):
                return base64.b64decode(encoded)
    return given


def _folder_named(path: str, beside_tasks: Path | None) -> Path:
    """A relative path starts at the task file, or else in the current folder."""
    for start in filter(None, (beside_tasks, Path.cwd())):
        if os.path.isdir(start / path):
            return (start / path).resolve()
    raise UserError(f"{path!r:.200} is not a folder, neither from the task file's folder nor from the current one")


def _problem_with(files: Files, folders: EpisodeFolders) -> str:
    limit = folders.rules.mib * 2**20
    if not isinstance(files, Path):
        return f"holds more than env.episode_folder_mib={folders.rules.mib} MiB" if size_of(files) > limit else ""
    if held := next((path for path in folders.private if path.resolve().is_relative_to(files)), None):
        return f"is {files}, which holds {held}. The model must not read that"
    if is_among_keys(files) and not any(map(files.is_relative_to, folders.beside_tasks.values())):
        return f"is {files}, where your keys may be"
    try:
        found = survey(files, limit)
    except TooLarge as error:
        return str(error)
    except OSError as error:
        return f"cannot be read: {error}"
    for link in found.links:
        if link.readlink().is_absolute() or not Path(os.path.realpath(link)).is_relative_to(files):
            return f"has the link {link}, which would lead outside the episode's folder"
    return f"has {found.special[0]}, which is not a regular file" if found.special else ""
