"""Rows as earlier releases understood them, only to recognise their data by the fingerprint in an old checkpoint."""

import re
from typing import Any

from mtgrpo_jax.episode import Message
from mtgrpo_jax.tasks.columns import Column, CsvRow, Row
from mtgrpo_jax.tasks.row_formats import Layout, RowReader

_FLOAT = re.compile(r"-?\d+(\.0|(\.\d+)?e[+-]\d+)")


class _DecodingReader(RowReader):
    """Decodes lists in a table's answers, ignores marks and `functions`, and learns the replies in a prompt."""

    def layout(self, keys: tuple[str, ...]) -> Layout:
        layout = super().layout(keys)
        layout.marks, layout.has_choices = [], False
        layout.tools = [column for column in layout.tools if column.name == "tools"]
        return layout

    def _complete(self, prompt: list[Message], row: Row, layout: Layout, unused: Row) -> None:
        if prompt[-1]["role"] != "assistant":
            prompt += self._target(row, layout, unused)

    def _as_written(self, row: Row, columns: list[Column]) -> Row:
        return row


class _RoundingReader(_DecodingReader):
    """Also reads a table's answer 12.0 as 12."""

    def _answer_cell(self, row: Row, column: Column, cell: Any) -> Any:
        is_float = type(cell) is str and _FLOAT.fullmatch(cell) and repr(float(cell)) == cell
        if is_float and type(row) is CsvRow and not column.inside:
            return float(cell)
        return super()._answer_cell(row, column, cell)


EARLIER_READINGS = (_RoundingReader, _DecodingReader)  # newest first
