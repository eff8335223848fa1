"""Reads a source once, checking every row, so that a broken one is found before the model loads."""

import gzip
import itertools
import logging
import marshal
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from mtgrpo_jax.config import DataConfig
from mtgrpo_jax.config.source_syntax import format_of, is_local, without_limit
from mtgrpo_jax.episode import Conversation, Task
from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.tasks.columns import PROMPT, BadRow, PlacedRow, Row, names_of, snake_case
from mtgrpo_jax.tasks.csv_rows import csv_rows
from mtgrpo_jax.tasks.json_rows import json_rows
from mtgrpo_jax.tasks.messages import messages_in
from mtgrpo_jax.tasks.padding import unpadded_rows
from mtgrpo_jax.tasks.row_formats import RowReader, used_columns
from mtgrpo_jax.tasks.screened_rows import SourceRow, is_screened, unscreened, with_note
from mtgrpo_jax.tasks.sft_rows import sequence_rows
from mtgrpo_jax.tasks.sources import source_files, source_names
from mtgrpo_jax.tasks.store import Store, Without

logger = logging.getLogger(__name__)

_Record = tuple[Any, ...]
_USUAL_COLUMNS = DataConfig()
MAX_DEPTH = 100  # of lists and objects in a row; a run copies and saves rows by recursion
_MOST_FAULTS = 20  # that are listed of one source, since a wrong column is a fault in every row


class Listed(NamedTuple):
    """Rows from a program: dicts in any shape that a file may have, prompts, `Task`s or `Conversation`s."""

    name: str
    items: Iterable[Any]

    def __str__(self) -> str:
        return self.name


def open_tasks(
    source: str | Listed,
    columns: DataConfig = _USUAL_COLUMNS,
    check: Callable[[Task], str | None] | None = None,
    name: str = "",
    reading: type[RowReader] = RowReader,
) -> Sequence[Task]:
    """The tasks of a file, folder, pattern or hub data set. `check` returns what is wrong with a task, or None.

    `name` is the `source` of the tasks that bring none. By default it is a file's stem.
    """
    reader = reading(columns, for_sft=False)
    numbers, listed = itertools.count(1), isinstance(source, Listed)
    name = name or ("" if listed else source_names([str(source)])[str(source)])

    def read(row: Row | Task, unit: str, line: int) -> _Record:
        number, source_name = next(numbers), name
        row = _as_row(row) if listed and not isinstance(row, Task) else row
        if not isinstance(row, Task) and is_screened(row):
            row, number, source_name, _ = unscreened(row)
        fields: _Record
        if isinstance(row, Task):
            fields = (*_task_fields(row), str(row.source or source_name))
        else:
            task_id, messages, answers, extra = reader.task(row, number)
            fields = (task_id, messages, answers, extra, source_name, used_columns(row, extra))
        _check_depth(fields)
        if check and (problem := check(Task(*fields))):
            raise BadRow(problem)
        return fields

    return Store(_records(source, columns, read, reader.notices), Task)


def open_conversations(
    source: str | Listed,
    columns: DataConfig = _USUAL_COLUMNS,
    rewrite: Callable[[Conversation], Conversation | str] | None = None,
    reading: type[RowReader] = RowReader,
) -> Sequence[Conversation]:
    """The finished conversations of a source, for SFT. Each ends with a message of the assistant.

    `rewrite` returns what to keep in a conversation's place, or the reason for leaving it out.
    """
    reader, positions = reading(columns, for_sft=True), itertools.count()

    def read(row: Row, unit: str, line: int) -> _Record | None:
        row = _as_row(row) if isinstance(source, Listed) else row
        if is_screened(row) and not isinstance(before := unscreened(row).row, Task):
            row = before
        if not (fields := reader.conversation(row)):
            return None
        _check_depth(fields)
        found = Conversation(*fields, f"{unit} {line}")
        kept = rewrite(found) if rewrite else found
        if isinstance(kept, str):
            reader.notices.append(f"left out, because {kept.removesuffix('.')}")
            return None
        reader.note_label(next(positions), row, found.messages)
        return kept.messages, kept.tools, found.place

    stored = Store(_records(source, columns, read, reader.notices, sequence_rows), Conversation)
    if not (bad := reader.labels.bad_rows()):
        return stored
    if len(bad) == len(stored):
        raise UserError(f"{source} has no rows that can be used: column label marks each as bad.")
    _log_notice(stored[bad[0]].place, len(bad), "a row that column label marks as bad is left out")
    return Without(stored, bad)


def source_rows(source: str, columns: DataConfig) -> Iterator[SourceRow]:
    """The row behind each of a source's tasks. Its `origin` is absolute, or empty for the hub."""
    own_origin = os.path.realpath(os.path.expanduser(source)) if is_local(source) else ""
    for number, (path, (unit, line, row)) in enumerate(_rows_with_files(source, columns), 1):
        try:
            if isinstance(row, BadRow):
                raise row
            found = unscreened(row) if is_screened(row) else None
        except BadRow as problem:
            raise UserError(f"{unit} {line}: {problem}") from None
        if found is None:
            yield SourceRow(row, number, origin=own_origin)
        elif found.origin and own_origin:
            yield found._replace(origin=os.path.normpath(path.resolve().parent / found.origin))
        else:
            yield found._replace(origin="")


def rows_to_screen(rows: Iterable[SourceRow]) -> Sequence[Row]:
    """A copy on disk of each row, as `with_note` gives it."""

    def record(found: SourceRow) -> bytes:
        row = with_note(found)
        try:
            return _marshalled((_as_json(row) if isinstance(found.row, Task) else row,))
        except (BadRow, RecursionError) as problem:
            raise UserError(f"Task number {found.number} cannot be written to a file: {problem}") from None

    return Store(map(record, rows), dict)


def _records(
    source: str | Listed,
    columns: DataConfig,
    read: Callable[[Any, str, int], _Record | None],
    notices: list[str],
    split: Callable[[Any], list[Any]] | None = None,
) -> Iterator[bytes]:
    """Each usable row, marshalled. The faults of all the others are raised together.

    `read` adds to `notices`, and each of those is logged once at the end. `split` gives the rows that one stands for.
    """
    counts: dict[str, tuple[str, int]] = {}  # each notice's first place and count
    is_empty = True
    rows = _rows(source, columns)
    if split:
        rows = ((unit, line, part) for unit, line, row in rows for part in split(row))
    with Problems() as faults:
        for unit, line, row in rows:
            try:
                if isinstance(row, BadRow):
                    raise row
                if (fields := read(row, unit, line)) is not None:
                    yield _marshalled(fields)
                    is_empty = False
            except BadRow as problem:
                faults.add(f"{unit} {line}: {problem}")
            except RecursionError:
                faults.add(f"{unit} {line}: the row is nested too deeply. The limit is {MAX_DEPTH} levels.")
            if len(faults.errors) == _MOST_FAULTS:
                raise UserError(f"{source} has {_MOST_FAULTS} faulty rows so far, and the rest of it was not read.")
            for notice in notices and dict.fromkeys(notices):
                place, count = counts.get(notice) or (f"{unit} {line}", 0)
                counts[notice] = place, count + 1
            notices.clear()
    for notice, (place, count) in counts.items():
        _log_notice(place, count, notice)
    if is_empty:
        raise UserError(f"{source} has no rows{' that can be used' if counts else ''}.")


def _log_notice(first_place: str, count: int, notice: str) -> None:
    logger.warning("%s%s: %s.", first_place, f" and {count - 1:,} more" if count > 1 else "", notice)


def _check_depth(fields: _Record) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH + 1):
        cells = (cell for each in level for cell in (each.values() if type(each) is dict else each))
        if not (level := [cell for cell in cells if type(cell) in (dict, list)]):
            return
    raise RecursionError


def _marshalled(fields: _Record) -> bytes:
    try:
        return marshal.dumps(fields)
    except ValueError:  # only an environment's hook can put anything else there
        raise BadRow("it may hold only text, numbers, lists, dicts and None.") from None


def _rows(source: str | Listed, columns: DataConfig) -> Iterator[tuple[str, int, Any]]:
    if isinstance(source, Listed):
        return ((f"{source}, item", number, item) for number, item in enumerate(unpadded_rows(source.items)))
    return (row for _, row in _rows_with_files(str(source), columns))


def _rows_with_files(source: str, columns: DataConfig) -> Iterator[tuple[Path, PlacedRow]]:
    prompt_names = names_of(PROMPT)
    if named := snake_case(columns.prompt_column):
        prompt_names |= {named, named.partition(".")[0]}
    whole, limit = without_limit(source)
    files = source_files(whole, held_out=source in columns.held_out)
    rows = ((path, row) for path, name in files for row in _file_rows(path, name, prompt_names))
    return itertools.islice(rows, limit)


def _file_rows(path: Path, name: str, prompt_names: Set[str]) -> Iterator[PlacedRow]:
    """Each row with its place. Messages call the file `name`."""
    kind = format_of(name) or ("json" if not PurePath(name).suffix else None)  # a pipe has no suffix
    if kind is None:
        raise UserError(
            f"{name}: this kind of file is not supported. Save it as .jsonl, .json, .parquet, .csv or .tsv."
        )
    if kind == "parquet":
        from mtgrpo_jax.tasks.parquet_rows import parquet_rows  # pyarrow is slow to import

        yield from parquet_rows(path, name)
        return
    opener = gzip.open if name.lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as text:
            if kind == "json":
                yield from json_rows(text, name, prompt_names)
            else:
                yield from csv_rows(text, name, prompt_names, tabs=kind == "tsv")
    except UnicodeDecodeError:
        with opener(path, "rt", encoding="utf-8", errors="replace") as text:
            line = next((number for number, content in enumerate(text, 1) if "\ufffd" in content), 1)
        raise UserError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _as_row(item: Any) -> Row:
    """An item of a `Listed`, as a file would have held it."""
    row = _as_json(vars(item) if isinstance(item, Conversation) else item)
    if isinstance(row, str | list):
        return {"prompt" if isinstance(row, str) else "messages": row}
    if not isinstance(row, dict):
        raise BadRow(f"it must be a dict, a prompt or a list of messages, not {item!r:.60}.")
    return row


def _task_fields(task: Task) -> tuple[Any, ...]:
    name, messages, answers, extra = _as_json([task.id, task.messages, task.answers, task.extra])
    if not (isinstance(answers, list) and all(isinstance(answer, str) for answer in answers)):
        raise BadRow(f"a Task's answers must be a list of texts, not {task.answers!r:.60}.")
    return str(name), messages_in(messages, "messages"), answers, extra


def _as_json(value: Any) -> Any:
    """NumPy's values become Python's, and NaN, which is how pandas writes a gap, becomes None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if value is not None and type(value) not in (str, int, float, bool):
        raise BadRow(f"it may hold only text, numbers, lists, dicts and None, not {value!r:.60}.")
    return None if type(value) is float and math.isnan(value) else value
