"""Turns `env.options` into the arguments of an environment's constructor."""

import ast
import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from mtgrpo_jax.errors import UserError

# Annotations are read as text, which is alike for int, "int", int | None and Optional[int].
_COLLECTION = re.compile(
    r"\b(list|tuple|set|frozenset|sequence|collection|iterable|dict|mapping)\b(\[(?:[^][]|\[[^][]*\])*\])?", re.I
)
_TEXT_LITERAL = re.compile(r"""Literal\[['"][^]]*\]""")  # the words in Literal["list", "grid"] name no types
_CONTAINERS: dict[str, Callable[..., Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_READERS: tuple[tuple[str, str, Callable[[str], Any]], ...] = (
    ("float", "a number", float),
    ("int", "a whole number", int),
    ("bool", "true or false", lambda text: bool(["false", "true"].index(text.strip().lower()))),
)
_QUOTING = """On the command line, a value with a comma is written "('name=a,b', 'other=c')"."""


def constructor_arguments(kind: type, options: Sequence[str]) -> dict[str, Any]:
    """Each option is `name=value`, or `name.key=value` for one entry of a dict."""
    parameters = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    values: dict[str, Any] = {}
    for option in options:
        name, equals, text = option.partition("=")
        name = name.strip()
        if not equals:
            raise UserError(f"env.options holds {option!r}, which is not name=value. {_QUOTING}")
        outer, dot, key = name.partition(".")
        if dot and outer in parameters and _is_dict(_hint(parameters[outer])):
            values[outer] = values.get(outer, {}) | {key: _literal(text, otherwise=text)}
            continue
        if name not in parameters and not takes_any:
            known = f"Its options are {', '.join(parameters)}." if parameters else "It takes none."
            raise UserError(f"env.options: {kind.__name__} has no option {name}. {known}")
        values[name] = _converted(name, text, _hint(parameters[name])) if name in parameters else text
    try:
        inspect.signature(kind).bind(**values)
    except TypeError as error:
        raise UserError(f"env.options: {kind.__name__} is {error}.") from error
    return values


def _hint(parameter: inspect.Parameter) -> str:
    """The parameter's annotation, or else the type of its default, such as `tuple[int]` for (1, 2)."""
    if parameter.annotation is not parameter.empty:
        return _TEXT_LITERAL.sub("", str(parameter.annotation))
    default = parameter.default
    if isinstance(default, list | tuple | set | frozenset):
        return f"{type(default).__name__}[{' | '.join(type(item).__name__ for item in default)}]"
    return type(default).__name__


def _is_dict(hint: str) -> bool:
    collection = _COLLECTION.search(hint)
    return collection is not None and collection[1].lower() in ("dict", "mapping")


def _converted(name: str, text: str, hint: str) -> Any:
    """The text as the type that `hint` asks for. Where that allows text, it stays text."""
    collection = _COLLECTION.search(hint)
    names = set(re.findall(r"\w+", _COLLECTION.sub("", hint)))
    if "str" in names:
        return text
    if collection:
        return _collection(name, text, collection[1].lower(), collection[2] or "")
    for type_name, wanted, read in _READERS:
        if type_name in names:
            try:
                return read(text)
            except ValueError:
                raise UserError(f"env.options: {name} must be {wanted}, not {text!r}.") from None
    return text


def _collection(name: str, text: str, kind: str, item_hint: str) -> Any:
    """From JSON or Python's notation. A list may also be its items with spaces or commas between them."""
    text = text.strip()
    if _is_dict(kind):
        if not isinstance(value := _literal(text), dict):
            raise UserError(f'env.options: {name} must be an object such as {{"a": 1}}, not {text!r}. {_QUOTING}')
        return value
    is_literal = text.startswith(("[", "(", "{"))
    items = _literal(text) if is_literal else re.findall(r"[^\s,]+", text)
    if not isinstance(items, list | tuple | set):
        raise UserError(f"env.options: {name} must be a list such as 1 2 or [1, 2], not {text!r}. {_QUOTING}")
    item_types = set(re.findall(r"\b(?:str|int|float|bool)\b", item_hint))
    if len(item_types) == 1:
        items = [_converted(f"each item of {name}", str(item), item_hint[1:-1]) for item in items]
    elif item_types and not is_literal:  # as in tuple[str, int], where each item's spelling tells its type
        items = [_literal(item, otherwise=item) for item in items]
    return _CONTAINERS.get(kind, list)(items)


def _literal(text: str, otherwise: Any = None) -> Any:
    """The value that the text spells in JSON or in Python."""
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return otherwise
