"""Removes Arrow's padding: it gives every object of a column the keys of all the others, as nulls."""

from collections.abc import Iterable
from typing import Any

from mtgrpo_jax.tasks.columns import Row

SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")
_MAY_HOLD_NULL = ("default", "const", "enum", "examples", "example")  # the keywords of JSON Schema that hold values


def unpadded_rows(rows: Iterable[Any]) -> Iterable[Any]:
    """The rows of a `datasets.Dataset` as a Parquet file of them gives them. Other rows stay as they are."""
    return map(unpadded_row, rows) if hasattr(rows, "features") else rows


def unpadded_row(row: Row) -> Row:
    return {key: unpadded(cell) for key, cell in row.items()}


def unpadded(value: Any) -> Any:
    if isinstance(value, list):
        return [unpadded(item) for item in value]
    if isinstance(value, dict):
        kept = "content" if value.get("role") in ("assistant", "tool") else None  # a message's content may be null
        return {key: unpadded(item) for key, item in value.items() if item is not None or key == kept}
    return value


def is_padded(cell: Any) -> bool:
    """Whether messages or tool schemas have a null where only Arrow puts one.

    This finds the padding in `list(dataset)` and in the files of `Dataset.to_json`.
    """
    if type(cell) is not list or not cell or type(first := cell[0]) is not dict:
        return False
    if "role" in first:
        return first["role"] != "assistant" and first.get("tool_calls", ()) is None
    functions = [tool.get("function") or tool for tool in cell if type(tool) is dict]
    schemas = [function.get(key) for function in functions if type(function) is dict for key in SCHEMA_KEYS]
    return any(_has_stray_null(schema) for schema in schemas if schema)


def _has_stray_null(schema: Any) -> bool:
    if type(schema) is dict:
        return any(_has_stray_null(item) for key, item in schema.items() if key not in _MAY_HOLD_NULL)
    return any(map(_has_stray_null, schema)) if type(schema) is list else schema is None
