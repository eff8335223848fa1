"""Checks JSON against a schema, with messages that never quote the value, which may be a secret."""

from collections.abc import Mapping
from typing import Any

from jsonschema import Draft202012Validator

from mtgrpo_jax.errors import UserError


def check_json(name: str, value: Any, schema: Mapping[str, Any]) -> None:
    """Raises `UserError` for the first part of `value` that does not fit. `name` is what to call the whole value.

    The `description` in each part of the schema completes the sentence "... must be", as in `args[0] must be text.`
    """
    for error in Draft202012Validator(schema).iter_errors(value):
        part = error.json_path.removeprefix("$").removeprefix(".")
        if len(error.absolute_path) == 1:
            part = f'"{part}"'
        raise UserError(f"{part or name} must be {error.schema['description']}.")
