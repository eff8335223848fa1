"""The rows of one file, by its format."""

import gzip
import zlib
from collections.abc import Iterator, Set
from pathlib import Path, PurePath

from mtgrpo_jax.config.source_syntax import format_of
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tasks.columns import PlacedRow
from mtgrpo_jax.tasks.csv_rows import csv_rows
from mtgrpo_jax.tasks.json_rows import json_rows


def file_rows(path: Path, name: str, prompt_names: Set[str]) -> Iterator[PlacedRow]:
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
