"""The files that `mtgrpo screen` writes."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.run.screen_log import FILE_NAME, TaskScore
from mtgrpo_jax.system.files import whole_file
from mtgrpo_jax.tasks import Mix
from mtgrpo_jax.tasks.columns import Row
from mtgrpo_jax.tasks.json_rows import json_line
from mtgrpo_jax.tasks.loading import rows_to_screen, source_rows
from mtgrpo_jax.tasks.screened_rows import SourceRow, with_scores
from mtgrpo_jax.tasks.sources import is_pipe


def screening_folder(output: Path, config: Config) -> Path:
    """The folder beside `output` for all else that a screening writes. An output that would lose data is refused."""
    if output.suffix.lower() != ".jsonl":
        raise UserError(f"--output must name a .jsonl file, not {output}.")
    folder = output.with_suffix(".screening")
    for source in [*config.data.weights, *config.data.held_out]:
        path = Path(os.path.realpath(os.path.expanduser(source)))
        if path == output.resolve() or path.is_relative_to(folder.resolve()):
            raise UserError(f"--output {output} would replace the tasks in {source}. Choose another.")
        if output.resolve().is_relative_to(path):
            raise UserError(f"--output {output} would become a part of the tasks in {source}. Choose another.")
    if output.exists() and not (folder / FILE_NAME).is_file():
        raise UserError(
            f"{output} exists, and no screening is under way for it. Remove it, or choose another --output."
        )
    return folder


def copy_source_rows(config: Config) -> Sequence[Row] | None:
    """The rows of the training tasks, in their order. None where the environment makes the tasks."""
    if pipe := next(filter(is_pipe, config.data.weights), None):
        raise UserError(f"mtgrpo screen reads its tasks twice, and {pipe} is a pipe. Save them in a file.")
    rows = (row for source in config.data.weights for row in source_rows(source, config.data))
    return rows_to_screen(rows) if config.data.weights else None


class ScreenedFiles:
    """Writes the rows of scored tasks. `rows` is what `copy_source_rows` gave before the tasks were read."""

    def __init__(self, tasks: Mix, rows: Sequence[Row] | None, samples: int) -> None:
        if rows is None:
            rows = rows_to_screen(SourceRow(task, number) for number, task in enumerate(tasks, 1))
        if len(rows) != len(tasks):
            raise UserError("The training tasks changed while they were being read. Run the command again.")
        self._tasks = tasks
        self._rows = rows
        self._samples = samples

    def write(self, path: Path, scores: Iterable[TaskScore]) -> None:
        with whole_file(path, private=True) as file:
            for score in scores:
                row = with_scores(
                    self._rows[score.row],
                    pass_rate=score.mean_reward if score.successes is None else score.successes / self._samples,
                    mean_reward=score.mean_reward,
                    source=self._tasks[score.row].source,
                    folder=path.parent,
                )
                file.write(json_line(row))

    def write_by_source(self, folder: Path, scores: Sequence[TaskScore], weights: Mapping[str, float]) -> list[str]:
        """Writes a file for each source of a mix that has any of these tasks, and returns the `data.mix` of them."""
        entries, start = [], 0
        for number, ((name, part), weight) in enumerate(zip(self._tasks.parts.items(), weights.values(), strict=True)):
            rows = range(start, start + len(part))
            start = rows.stop
            path = folder / "{}_{:.80}.jsonl".format(number + 1, re.sub(r"[^\w-]+", "_", name))
            if own := [score for score in scores if score.row in rows]:
                self.write(path, own)
                entries.append(f"{path}={str(weight).removesuffix('.0')}")
            else:
                path.unlink(missing_ok=True)
        return entries
