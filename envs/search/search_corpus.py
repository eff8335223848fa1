"""The passages of a corpus's files, read a piece at a time."""

import csv
import gzip
import json
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from mtgrpo_jax import UserError

TEXT_COLUMNS = ("text", "contents", "content", "passage", "context")
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".tsv", ".csv", ".txt", ".md")
_MAX_CELL_CHARS = 1 << 28

_Rows = Iterator[tuple[str, Any]]  # each with its place in the file


def corpus_files(paths: Iterable[Path]) -> list[Path]:
    files = []
    for path in paths:
        if path.is_dir():
            visible = (file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path).as_posix()}")
            found = sorted(file for file in visible if file.is_file() and _suffix(file) in _SUFFIXES)
        elif path.exists():
            found = [path] if _suffix(path) in _SUFFIXES else []
        else:
            raise UserError(f"There is no file or folder {path}.")
        if not found:
            raise UserError(f"{path} is not a corpus. Give files that end in {', '.join(_SUFFIXES)}, or their folder.")
        files += found
    return files


def passages(files: Iterable[Path], *, words: int, column: str = "") -> Iterator[str]:
    """Each text in equal parts of at most so many words. A part is one line, and starts with the text's title."""
    names = (column.strip().lower(),) if column else TEXT_COLUMNS
    for file in files:
        for place, row in _rows(file):
            title, text = _title_and_text(row, names, f"{file}, {place}")
            parts = math.ceil(len(text) / words)
            for part in range(parts):
                body = " ".join(text[part * len(text) // parts : (part + 1) * len(text) // parts])
                yield f"{title}: {body}" if title else body


def _title_and_text(row: Any, names: tuple[str, ...], place: str) -> tuple[str, list[str]]:
    if isinstance(row, str):
        return "", row.split()
    if not isinstance(row, dict):
        raise UserError(f'{place}: a row must be text, or an object like {{"title": ..., "text": ...}}.')
    cells = {key.strip().lower(): value for key, value in row.items()}
    name = next((name for name in names if name in cells), None)
    if name is None:
        raise UserError(
            f"{place}: no column is named {' or '.join(names)}. Give --column one of: {', '.join(row):.200}"
        )
    if not isinstance(cells[name], str | None):
        raise UserError(f"{place}: column {name} must hold text, not {cells[name]!r:.60}.")
    return " ".join(str(cells.get("title") or "").replace("_", " ").split()), (cells[name] or "").split()


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _rows(file: Path) -> _Rows:
    suffix, opener = _suffix(file), gzip.open if file.suffix.lower() == ".gz" else open
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(file)
            return
        with opener(file, "rt", encoding="utf-8-sig") as text:
            if suffix in (".txt", ".md"):
                yield from _paragraphs(text)
            elif suffix in (".csv", ".tsv"):
                yield from _table_rows(text, "\t" if suffix == ".tsv" else ",;")
            else:
                yield from _json_rows(text)
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def _paragraphs(text: TextIO) -> _Rows:
    lines: list[str] = []
    for line in text:
        lines.append(line)
        if line.isspace():
            yield "", "".join(lines)
            lines = []
    yield "", "".join(lines)


def _table_rows(text: TextIO, delimiters: str) -> _Rows:
    csv.field_size_limit(_MAX_CELL_CHARS)
    above, first = next(((number, line) for number, line in enumerate(text, 1) if line.strip()), (0, ""))
    delimiter = max(delimiters, key=first.count)
    reader = csv.reader(text, delimiter=delimiter, strict=True)
    try:
        header = next(csv.reader([first], delimiter=delimiter), [])
        for cells in reader:
            if any(cells):
                if len(cells) != len(header):
                    raise csv.Error(f"it has {len(cells)} cells, but the header has {len(header)}")
                yield f"line {above + reader.line_num}", dict(zip(header, cells, strict=True))
    except csv.Error as error:
        raise ValueError(f"line {above + reader.line_num}: {error}.") from None


def _json_rows(text: TextIO) -> _Rows:
    """A value a line, or else one value over many lines, which is read whole."""
    is_first = True
    for number, line in enumerate(text, 1):
        if line.isspace():
            continue
        if is_first and line.lstrip().startswith(("[", "{")) and not line.rstrip().endswith(("]", "}")):
            line += text.read()
        is_first = False
        try:
            value = json.loads(line.rstrip())
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number + error.lineno - 1} is not valid JSON ({error.msg}).") from None
        rows = value.get("data") if isinstance(value, dict) else value
        if isinstance(rows, list):
            yield from ((f"row {n}", part) for n, row in enumerate(rows, 1) for part in _squad_paragraphs(row))
        else:
            yield f"line {number}", value


def _squad_paragraphs(row: Any) -> list[Any]:
    """The paragraphs of an article of SQuAD or XQuAD. Any other row stays as it is."""
    try:
        return [paragraph | {"title": row.get("title")} for paragraph in row["paragraphs"]]
    except (KeyError, TypeError):
        return [row]


def _parquet_rows(file: Path) -> _Rows:
    import pyarrow.parquet  # slow to import

    with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
        rows = (row for batch in table.iter_batches(batch_size=256) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
