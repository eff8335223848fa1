"""Rows of JSON text, a piece at a time: one object a line, indented objects, or a list of them."""

import json
import re
from collections.abc import Iterator, Set
from typing import Any, TextIO

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tasks.columns import BadRow, PlacedRow, Row, kind_of, snake_case

MAX_ROW_CHARS = 1 << 28
_CHUNK_CHARS = 1 << 18
_GAP = re.compile(r"[\s,\ufeff]*")  # joining two files leaves a byte-order mark between them
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes NaN for a gap
_LONGEST_TOKEN = len("-Infinity")


def json_rows(text: TextIO, name: str, prompt_names: Set[str]) -> Iterator[PlacedRow]:
    """Goes by the content, because `.json` files often hold lines and `.jsonl` files lists."""
    unit, unwrapped = f"{name}, line", 0
    for position, (line, value) in enumerate(_values(text, name)):
        if isinstance(value, BadRow):
            yield unit, line, value
        elif type(value) is not dict:
            yield unit, line, BadRow(f'a row must be an object like {{"prompt": ...}}, not {kind_of(value)}.')
        elif position == unwrapped and (rows := _wrapped_rows(value, prompt_names)):
            unwrapped += 1
            yield from ((f"{unit} {line}, row", number, row) for number, row in enumerate(rows, 1))
        else:
            yield unit, line, value


def json_line(row: Row) -> bytes:
    """A row as JSON Lines has it. Half a surrogate pair, which UTF-8 cannot hold, gets JSON's escape."""
    return (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def _values(text: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    """Each value at the top, or in a list at the top, with the line on which it starts. Broken JSON is a `BadRow`."""
    buffer, start, counted, line, in_list = "", 0, 0, 1, False
    while True:
        start = _GAP.match(buffer, start).end()  # type: ignore[union-attr]
        line += buffer.count("\n", counted, start)
        counted = start
        if start == len(buffer):
            buffer, start, counted = text.read(_CHUNK_CHARS), 0, 0
            if not buffer:
                break
        elif buffer[start] == ("]" if in_list else "["):
            start, in_list = start + 1, not in_list
        else:
            try:
                value, start = _DECODER.raw_decode(buffer, start)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN >= len(buffer)
                if ran_out and len(buffer) - start >= MAX_ROW_CHARS:
                    raise UserError(f"{name}, line {line}: a row is over {MAX_ROW_CHARS:,} characters.") from None
                if ran_out and (more := text.read(max(_CHUNK_CHARS, len(buffer) - start))):
                    buffer, start, counted = buffer[start:] + more, 0, 0
                    continue
                yield line, BadRow(_syntax_problem(error, start, line))
                while (resume := buffer.find("\n{", start)) < 0:  # the next row that starts a line
                    if not (more := text.read(len(buffer))):
                        return
                    buffer += more
                start = resume
            except (RecursionError, ValueError):
                raise UserError(f"{name}, line {line}: it is nested too deeply, or a number is too long.") from None
            else:
                yield line, value
    if in_list:
        raise UserError(f"{name}, line {line}: the file ends before its list is closed. Was it cut short?")


def _syntax_problem(error: json.JSONDecodeError, start: int, line: int) -> str:
    line += error.doc.count("\n", start, error.pos)
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    where = f"at {found!r} on line {line}" if found else f"at the end of line {line}"
    return f"this is not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')} {where}."


def _wrapped_rows(value: Row, prompt_names: Set[str]) -> list[Row]:
    """The rows of a document like `{"version": 1, "data": [...]}`; none if the object is a row itself."""
    if _has_prompt(value, prompt_names):
        return []
    lists = [
        rows
        for cell in value.values()
        if type(cell) is list and cell and all(type(item) is dict for item in cell)
        if _has_prompt((rows := _squad_rows(cell) or cell)[0], prompt_names)
    ]
    return lists[0] if len(lists) == 1 else []


def _has_prompt(row: Row, prompt_names: Set[str]) -> bool:
    return any(snake_case(key) in prompt_names for key in row)


def _squad_rows(articles: list[Row]) -> list[Row]:
    """SQuAD and XQuAD nest questions in paragraphs, and those in articles."""
    try:
        return [
            question | {"title": article.get("title"), "context": paragraph["context"]}
            for article in articles
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError):
        return []
