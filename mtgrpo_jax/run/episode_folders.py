"""Tells a run's episode folders where the tasks are, and what the sandbox must not show."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from mtgrpo_jax.config import Config
from mtgrpo_jax.config.source_syntax import is_local, without_limit
from mtgrpo_jax.rollout.task_files import check_task_files
from mtgrpo_jax.run.data import Data
from mtgrpo_jax.system.sandbox.folders import EpisodeFolders
from mtgrpo_jax.tasks.loading import source_rows
from mtgrpo_jax.tasks.sources import is_pipe, source_files, source_names


def introduce_tasks(folders: EpisodeFolders, config: Config, data: Data) -> None:
    held_out = config.data.held_out
    for source, name in source_names([*config.data.weights, *held_out]).items():
        if files := _local_files(source, held_out=source in held_out):
            folders.beside_tasks[name] = files[0].parent
            folders.private.update(files)
    for name, origin in _origins(config):
        if files := _local_files(origin, held_out=False):
            folders.beside_origins[name] = files[0].parent
            folders.private.update(files)
    folders.private.update(_local_files(config.sft.data, held_out=False))
    check_task_files(itertools.chain(data.tasks, data.eval_tasks), folders)


def _origins(config: Config) -> Iterator[tuple[str, str]]:
    """The name and the place of each source that screened tasks came from.

    If that source is gone, as on another machine, the screened file stands in for it.
    """
    for source in [*config.data.weights, *config.data.held_out]:
        if is_local(source) and not is_pipe(source):
            rows = itertools.takewhile(lambda found: found.source, source_rows(source, config.data))
            for name, origin in {found.source: found.origin for found in rows}.items():
                yield name, origin if origin and is_local(origin) else source


def _local_files(source: str, *, held_out: bool) -> list[Path]:
    """The hub's cache is among what the sandbox never shows."""
    if not (source and is_local(source)):
        return []
    return [path.absolute() for path, _ in source_files(without_limit(source)[0], held_out=held_out)]
