"""The rows that `mtgrpo screen` writes, and how each is read back as the very task that it was in its source.

A screened row has its source's columns, its scores, and under `NOTE` what JSON Lines would otherwise lose:

    source    the task's `source`
    row       its number there, which gives an id to a row without one
    shape     "table" if the cells are a table's texts, "task" if an environment made it, else "json"
    origin    the source as a setting would name it from the screened file's folder, if it is on this machine
    replaced  the source's own cells in the columns that we have filled
"""

import os
from pathlib import Path
from typing import NamedTuple

from mtgrpo_jax.episode import Task
from mtgrpo_jax.tasks.columns import BadRow, CsvRow, Row, decoded
from mtgrpo_jax.tasks.csv_rows import table_row

FORMAT = 1
NOTE = "mtgrpo_screen"
_SCORES = ("pass_rate", "mean_reward")
_TASK_FIELDS = ("id", "messages", "answers")


class SourceRow(NamedTuple):
    """A row as its source gave it, and where it stood there."""

    row: Row | Task
    number: int
    source: str = ""  # known only of a row that was screened
    origin: str = ""


def is_screened(row: Row) -> bool:
    return row.get(NOTE) is not None


def with_note(found: SourceRow) -> Row:
    """A row that only `with_scores` must still complete. `found.origin` is absolute."""
    row = found.row
    added: Row = dict.fromkeys(_SCORES)
    if isinstance(row, Task):
        shape, cells = "task", row.extra
        added = {name: getattr(row, name) for name in _TASK_FIELDS} | added
    elif isinstance(row, CsvRow):
        shape, cells = "table", row | row.texts
    else:
        shape, cells = "json", row
    note: Row = {"format": FORMAT, "row": found.number, "shape": shape}
    if found.origin:
        note["origin"] = found.origin
    if replaced := {name: cells[name] for name in added if name in cells}:
        note["replaced"] = replaced
    return cells | added | {NOTE: note}


def with_scores(row: Row, *, pass_rate: float, mean_reward: float, source: str, folder: Path) -> Row:
    """What to write into a file in `folder`."""
    note = row[NOTE] | {"source": source}
    if "origin" in note:
        note["origin"] = os.path.relpath(note["origin"], folder.resolve())
    return row | {"pass_rate": pass_rate, "mean_reward": mean_reward, NOTE: note}


def unscreened(row: Row) -> SourceRow:
    """Undoes `with_note` and `with_scores`, but leaves `origin` as it is written."""
    note = decoded(row[NOTE])
    defaults: Row = {"origin": "", "replaced": {}}
    match defaults | note if isinstance(note, dict) else None:
        case {"format": int(version)} if version > FORMAT:
            raise BadRow("a later version of mtgrpo_jax has screened it. Upgrade to that version.")
        case {"row": int(number), "source": str(source), "origin": str(origin), "replaced": dict(replaced)}:
            return SourceRow(_as_it_was(row, note.get("shape"), replaced), number, source, origin)
    raise BadRow(f"column {NOTE} is not as mtgrpo screen wrote it. Restore it, or remove the column.")


def _as_it_was(row: Row, shape: str, replaced: Row) -> Row | Task:
    ours = {NOTE, *_SCORES, *(_TASK_FIELDS if shape == "task" else ())} - replaced.keys()
    cells = {name: cell for name, cell in (row | replaced).items() if name not in ours}
    if shape == "task":
        return Task(row.get("id", ""), row.get("messages") or [], row.get("answers") or [], cells)
    if shape == "table":
        return table_row(cells, [(name, cell) for name, cell in cells.items() if type(cell) is str])
    return cells
