"""Rows of a Parquet file, a batch at a time, with values that JSON can hold."""

import base64
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tasks.columns import PlacedRow, snake_case

_BATCH_ROWS = 512


def parquet_rows(path: Path, name: str) -> Iterator[PlacedRow]:
    unit, number = f"{name}, row", 0
    try:
        # Without these two settings a whole row group is in memory at once, and that may be the whole file.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                keys = batch.schema.names
                for cells in zip(*map(_cells, batch.columns, keys), strict=True):
                    number += 1
                    yield unit, number, dict(zip(keys, cells, strict=True))
    except (pa.ArrowException, OSError, ValueError) as error:
        place = f"{unit} {number + 1}" if number else name
        raise UserError(f"{place}: this cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _cells(column: pa.Array, name: str) -> list[Any]:
    if pa.types.is_float32(column.type):  # widened directly, 0.1 would become 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    cells = column.to_pylist(maps_as_pydicts="lossy") if "map<" in str(column.type) else column.to_pylist()
    are_files = snake_case(name) == "files"
    return cells if _is_json_already(column) else [_json_value(cell, are_files) for cell in cells]


def _is_json_already(column: pa.Array) -> bool:
    """Without this check, a million of verl's nested rows take about 20 s to open."""
    kind = column.type
    if pa.types.is_struct(kind):
        return all(not field.null_count and _is_json_already(field) for field in column.flatten())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _is_json_already(column.flatten())
    return pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string(), pa.bool_())


def _json_value(value: Any, are_files: bool) -> Any:
    """Bytes become base64. Those of a task's files are marked as that, since a folder must get the bytes back."""
    if isinstance(value, dict):
        # Parquet gives every object the keys of all the others, as nulls.
        return {str(key): _json_value(item, are_files) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_json_value(item, are_files) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        try:
            return value.decode()  # some writers do not mark their strings as text
        except UnicodeDecodeError:
            encoded = base64.b64encode(value).decode()
            return {"base64": encoded} if are_files else encoded
    return value if value is None or isinstance(value, str | int) else str(value)
