"""Rows of CSV and TSV files, as spreadsheets and pandas save them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple, TextIO

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tasks import columns
from mtgrpo_jax.tasks.columns import BadRow, CsvRow, PlacedRow, decoded, snake_case
from mtgrpo_jax.tasks.json_rows import MAX_ROW_CHARS
from mtgrpo_jax.tasks.literals import parsed

logger = logging.getLogger(__name__)

_HEADER_WITHIN_LINES = 50
_OTHER_NAMES = columns.names_of(columns.ANSWER + columns.REPLY + columns.ID)
_MARKUP = re.compile(r"```\w*|sep=.?")  # a chat's fence, and Excel's line that names the delimiter
_MARKDOWN_RULE = re.compile(r"(:?-{2,}:?|:-:?|-:)?")


class _Record(NamedTuple):
    start: int  # the number of lines before it
    end: int
    delimiter: str
    cells: list[str]


def csv_rows(text: TextIO, name: str, prompt_names: Set[str], *, tabs: bool) -> Iterator[PlacedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = (line.removeprefix("\ufeff") for line in text)  # each of several joined files has a byte-order mark
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return
    unit = f"{name}, line"
    try:
        start, end, delimiter, header = _find_header(head, name, prompt_names, "\t,;|" if tabs else ",;\t|")
    except csv.Error as error:
        longest = max(range(len(head)), key=lambda at: len(head[at]))
        raise UserError(f"{unit} {longest + 1}: {_cause(error)}") from None
    keys = [cell or f"column_{number}" for number, cell in enumerate(header, 1)]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"{unit} {start + 1}: two columns are named {repeated[0]}. Rename one.")
    titles = [record.cells for record in _records(head[:start], delimiter) if any(record.cells)]
    if not all(_MARKUP.fullmatch("".join(cells)) for cells in titles):
        logger.warning("%s %d is the header, so what stands above it is not read.", unit, start + 1)
    no_rows = [*titles, ["```"]]  # joined files repeat their titles
    names = _names(header)
    known = {*names, *prompt_names, *_OTHER_NAMES} - {""}
    header_signs = {*prompt_names, *(cell.lower() for cell in header if snake_case(cell) in prompt_names)}
    empty_row = {key: None for key, cell in zip(keys, header, strict=True) if cell}

    def is_row(cells: list[str]) -> bool:
        if not any(cells) or cells in no_rows or (delimiter == "|" and all(map(_MARKDOWN_RULE.fullmatch, cells))):
            return False
        if not header_signs.isdisjoint(map(str.lower, cells)) and _is_header_again(cells, names, known):
            return False
        if len(cells) > len(keys) and any(cells[len(keys) :]):
            raise BadRow(
                f"it has {len(cells)} cells, but the header has {len(keys)}. "
                f"Put quotes round a cell that holds {delimiter!r}."
            )
        return True

    reader = csv.reader(itertools.chain(head[end:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = end + 1
    try:
        for cells in reader:
            try:
                if is_row(cells := list(map(str.strip, cells))):
                    yield unit, line, table_row(empty_row, zip(keys, cells, strict=False))
            except BadRow as problem:
                yield unit, line, problem
            line = end + 1 + reader.line_num
    except csv.Error as error:
        raise UserError(f"{unit} {line}: {_cause(error)}") from None


def _cause(error: csv.Error) -> str:
    if "field limit" in str(error):  # the csv module has one class for all its errors
        return f"a cell is over {csv.field_size_limit():,} characters. Is a closing quote missing?"
    return f'its quotes do not pair up ({error}). Inside a quoted cell, write " as "".'


def _records(lines: list[str], delimiter: str) -> Iterator[_Record]:
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    for cells in reader:
        yield _Record(start, reader.line_num, delimiter, [cell.strip() for cell in cells])
        start = reader.line_num


def _find_header(head: list[str], name: str, prompt_names: Set[str], delimiters: str) -> _Record:
    """The first line that names a prompt column and another known one, else the first that names a prompt column."""

    def known(record: _Record) -> int:
        names = set(_names(record.cells))
        return min(2, len(names & {*_OTHER_NAMES, *prompt_names})) if names & prompt_names else 0

    records = sorted((record for each in delimiters for record in _records(head, each)), key=lambda each: each.start)
    quoted = {line for record in records for line in range(record.start + 1, record.end)}
    header = max((record for record in records if record.start not in quoted), key=known)
    if not known(header):
        line_number, first = next((number, line.strip()) for number, line in enumerate(head, 1) if line.strip())
        raise UserError(
            f"{name}, line {line_number}: no header names the prompt's column; the file starts with {first[:120]!r}. "
            "Name that column prompt or question, or set data.prompt_column to its name."
        )
    return header


def _names(cells: list[str]) -> list[str]:
    """The cells as names of columns, without the empty ones at the end."""
    names = [snake_case(cell[:1000]) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _is_header_again(cells: list[str], header: list[str], known: Set[str]) -> bool:
    """Joined files repeat their header. One with other columns is refused, because its rows would be misread."""
    names = _names(cells)
    given = set(names) - {""}
    shared = len(given & set(header))
    if names != header and (shared > 1 or (shared and len(given) > 1 and given <= known)):
        raise BadRow("it is a second header, with other columns than the first. Keep the two tables in two files.")
    return names == header


def table_row(start: Mapping[str, Any], texts: Iterable[tuple[str, str]]) -> CsvRow:
    """A copy of `start` with these cells filled in, each from its column's name and its text."""
    row = CsvRow(start)
    row.texts = {}
    for key, cell in texts:
        if cell and cell[0] in "[{":
            row[key], row.texts[key] = _structure(cell), cell
        elif cell:
            row[key] = cell
    return row


def _structure(cell: str) -> Any:
    """An object, or a list of texts or objects. Any other list stays text, because `[1, 2]` may be an interval."""
    value = parsed(cell) if "'" in cell or "array(" in cell or cell.startswith('["') else decoded(cell)
    if type(value) is dict or (type(value) is list and all(type(item) in (str, dict) for item in value)):
        return value
    return cell
