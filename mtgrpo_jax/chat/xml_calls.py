"""The XML calls of Qwen3-Coder and of Qwen3.5 and later. Their values are bare text, which the tool's schema types.

    <tool_call>
    <function=get>
    <parameter=code>
    007
    </parameter>
    </function>
    </tool_call>

Here `code` is "007" if the schema says string, and 7 if it says integer. Types are tried in the order of vLLM's
`qwen3_coder` parser, so that a call means the same when the model is served.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from mtgrpo_jax.chat.replies import CALL, END_CALL, ParsedToolCall, read_json
from mtgrpo_jax.errors import UserError

Schema = dict[str, Any]

_START = re.compile(rf"{CALL}|^(?=<function=)|(?=<function=[^<>\s]+>\s*(?:<parameter=|</function>))", re.MULTILINE)
_FUNCTION = re.compile(r"\s*<function=([^<>\s]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?")
# Nothing is escaped in a value, so the end tag counts only where another of the format's tags follows it.
_END_PARAMETER = re.compile(rf"\n?</parameter>(?=\s*(?:<parameter=|</function>|{END_CALL}))")
_END_FUNCTION = re.compile(rf"\s*</function>\s*{END_CALL}")
_NEXT_OPENING = re.compile(rf"^(?:<parameter=([^<>\n]+)>|{CALL}\s*<function=)", re.MULTILINE)
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_UNTYPED = ["string", "object", "array"]
_TEXT_KEYWORDS = {"pattern", "format", "minLength", "maxLength", "contentMediaType"}
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    dict: "object",
    list: "array",
    str: "string",
}


class _Malformed(Exception):
    """The message is for the model."""


def read(body: str, schemas: Mapping[str, Any], *, python_words: bool) -> tuple[str, list[ParsedToolCall]]:
    """The content and the calls. `schemas` holds each tool's parameters by its name."""
    content, calls, position = "", [], 0
    while start := _START.search(body, position):
        content += body[position : start.start()]
        try:
            if not start[0]:
                raise _Malformed(f"A call must start with {CALL}.")
            name, texts, position = _read_call(body, start.end(), schemas)
        except _Malformed as error:
            calls.append(ParsedToolCall(problem=str(error)))
            end = body.find(END_CALL, start.end())
            position = end + len(END_CALL) if end >= 0 else len(body)
        else:
            calls.append(_typed_call(name, texts, _mapping(schemas.get(name)), python_words))
    return (content + body[position:]).strip(), calls


def write(call: ParsedToolCall, *, python_words: bool) -> str:
    """With `python_words`, values are written as True, False and None, and not as in JSON."""
    if not isinstance(call.arguments, dict):
        raise UserError(f"The arguments of a call of {call.name} must be a dict, not {call.arguments!r:.60}.")
    parameters = "".join(
        f"<parameter={key}>\n{_spelt(value, python_words)}\n</parameter>\n" for key, value in call.arguments.items()
    )
    return f"{CALL}\n<function={call.name}>\n{parameters}</function>\n{END_CALL}"


def _spelt(value: Any, python_words: bool) -> str:
    is_bare = isinstance(value, str) or (python_words and not isinstance(value, dict | list | tuple))
    return str(value) if is_bare else json.dumps(value, ensure_ascii=False)


def _read_call(body: str, position: int, schemas: Mapping[str, Any]) -> tuple[str, dict[str, str], int]:
    """The tool's name, the text of each value, and where the call ends."""
    if not (function := _FUNCTION.match(body, position)):
        raise _Malformed(f"<function=NAME> must follow {CALL}.")
    name, position = function[1], function.end()
    declared = _mapping(_mapping(schemas.get(name)).get("properties"))
    texts: dict[str, str] = {}
    while parameter := _PARAMETER.match(body, position):
        key, end = parameter[1], _END_PARAMETER.search(body, parameter.end())
        text = body[parameter.end() : end.start()] if end else ""
        # A value that was left open would otherwise swallow the next parameter or call.
        if not end or any(not found[1] or found[1] in declared for found in _NEXT_OPENING.finditer(text)):
            raise _Malformed(f"The value of {key} must end with </parameter>, then a parameter or </function>.")
        if key in texts:
            raise _Malformed(f"The parameter {key} is given twice.")
        texts[key], position = text, end.end()
    if not (end := _END_FUNCTION.match(body, position)):
        raise _Malformed(f"A call holds only <parameter=NAME> blocks, and ends with </function> and {END_CALL}.")
    return name, texts, end.end()


def _typed_call(name: str, texts: dict[str, str], root: Schema, python_words: bool) -> ParsedToolCall:
    declared, arguments = _mapping(root.get("properties")), {}
    for key, text in texts.items():
        options = list(_options(declared.get(key, root.get("additionalProperties")), root))
        try:
            arguments[key] = _typed(text, options, python_words)
        except _Malformed as error:
            return ParsedToolCall(problem=f"The value of {key} {error}", addressee=name)
    return ParsedToolCall(name, arguments)


def _options(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schemas that a value may match, with unions and references opened."""
    pending, seen = [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:  # references may form a cycle
            continue
        seen.add(id(schema))
        inner = [each for key in ("anyOf", "oneOf", "allOf") for each in _items(schema.get(key))]
        if isinstance(reference := schema.get("$ref"), str):
            inner.append(_referred(reference, root))
        pending += inner
        if not inner or schema.keys() & {"type", "enum", "const"}:
            yield schema


def _referred(reference: str, root: Schema) -> Any:
    found: Any = root if reference.startswith("#") else None
    for step in unquote(reference).split("/")[1:]:
        children = {str(n): item for n, item in enumerate(found)} if isinstance(found, list) else _mapping(found)
        found = children.get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _typed(text: str, options: list[Schema], python_words: bool) -> Any:
    """The text as the first type that it fits. Where the schema names none, only a JSON object or list is not text."""
    if any(text in _choices(option) for option in options):
        return text
    types = {name for option in options for name in _type_names(option)} or set(_UNTYPED)
    word = text.strip().lower()
    if "null" in types and (word == "null" or (text == "None" and (python_words or "string" not in types))):
        return None
    if types & {"integer", "number"}:
        with contextlib.suppress(ValueError):
            return int(text)
    if "number" in types:
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(text)):
                return int(number) if number.is_integer() else number
    if "boolean" in types and word in _BOOLEANS:
        return _BOOLEANS[word]

    value, end, problem = read_json(text, 0)
    is_json = not problem and not text[end:].strip()
    if "string" in types:
        return value if is_json and _TYPES[type(value)] in types & {"object", "array"} else text
    if not is_json:
        detail = problem if types & {"object", "array"} else ""
        raise _Malformed(f"must be of type {' or '.join(sorted(types))}. {detail}".rstrip())
    return value  # the tool judges JSON of another type, as it does in the other formats


def _type_names(schema: Schema) -> list[str]:
    named = [name for name in _items(schema.get("type")) if name in _TYPES.values()]
    named += [_TYPES.get(type(choice), "string") for choice in _choices(schema)]
    is_text = schema.get("type") == "str" or bool(schema.keys() & _TEXT_KEYWORDS)
    return named or (["string"] if is_text else _UNTYPED)


def _choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _items(schema.get("enum"))


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}
