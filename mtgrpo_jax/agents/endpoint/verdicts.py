"""Whether an agent's tool call worked, as far as its schema and its result tell."""

import functools
import json
import re
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry

_KEPT_VALIDATORS = 4096

_EXIT_STATUS = re.compile(  # mini-swe-agent's two forms of a result
    r'(?:<exception>.*?</exception>\s*)?<returncode>(-?\d+)<|\{\s*"returncode": (-?\d+),', re.DOTALL
)
_ERROR_START = re.compile(
    r"Error(:| executing| invoking| calling)"  # LangGraph, smolagents and MCP servers
    r"|Call id: \S+\nError:"  # smolagents
    r"|An error occurred while"  # the Agents SDK
    r'|\{\s*"error":\s*["{\[]'  # Pydantic AI
    r"|Traceback \(most recent call last\)"
)
_ERROR_END = "Fix the errors and try again."  # Pydantic AI


def worked(result: str, error_pattern: str, *, has_known_errors: bool) -> bool | None:
    """Whether a result that came with no mark for errors is a success. None if that cannot be told.

    `has_known_errors` says that the client writes every error in one of the forms above. `error_pattern` is the
    user's, and finds all other errors.
    """
    if error_pattern and re.search(error_pattern, result):
        return False
    if status := _EXIT_STATUS.match(result):
        return (status[1] or status[2]) == "0"
    if _ERROR_START.match(result) or result.endswith(_ERROR_END):
        return False
    return True if has_known_errors or error_pattern else None


def fits_schema(arguments: dict[str, Any], schema: dict[str, Any]) -> bool:
    """A schema that jsonschema cannot apply is no mistake of the model's, so any arguments fit it."""
    try:
        return all(map(_is_harmless, _validator(json.dumps(schema)).iter_errors(arguments)))
    except Exception:  # a wrong keyword, a pattern in JavaScript's dialect and a broken $ref each raise their own kind
        return True


@functools.lru_cache(_KEPT_VALIDATORS)
def _validator(text: str) -> Validator:
    schema = json.loads(text)
    # With the default registry, a $ref to a URL would be fetched.
    return validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())


def _is_harmless(error: ValidationError) -> bool:
    """smolagents writes OpenAPI's `nullable`, and strict schemas require even the arguments that have a default."""
    schema: Any = error.schema
    if error.validator == "required":
        missing = (name for name in schema["required"] if name not in error.instance)
        return all("default" in schema.get("properties", {}).get(name, {}) for name in missing)
    return error.validator in ("type", "enum") and error.instance is None and schema.get("nullable") is True
