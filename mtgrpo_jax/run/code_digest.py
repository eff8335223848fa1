"""A digest of a user's function, which changes when its code or a constant that it uses is edited."""

import dis
import functools
import hashlib
import inspect
import numbers
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from mtgrpo_jax.system.user_code import bundled

_OURS = (f"{Path(__file__).resolve().parents[1]}/", f"{bundled('envs')}/")
_LIBRARIES = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_MOST_ITEMS = 10_000  # of one list, dict or set
_MOST_DEPTH = 40

# A run may append to a list or fill a cache, and that is no edit. So each counts as it was when this process first saw
# it. The entry holds the object, or another could get its id.
_first_seen: dict[int, tuple[Any, str]] = {}


def code_digest(subject: Any) -> str:
    """Returns a digest of a function, class or object, and of the user's other code and constants that it names.

    Comments, docstrings and line numbers play no part, and nor does the code of this package or of a library.
    """
    owner = getattr(subject, "__module__", None) or type(subject).__module__
    return _digest(_Describer(owner.partition(".")[0]).describe(subject, 0))


def _digest(description: Any) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:16]


class _Describer:
    """Turns values into nested plain data.

    `package` counts as the user's own even if it is installed among the libraries.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._visited: set[int] = set()

    def describe(self, value: Any, depth: int) -> Any:
        if isinstance(value, str | bytes | int | float | re.Pattern | None):
            return (value.pattern, value.flags) if isinstance(value, re.Pattern) else value
        if isinstance(value, numbers.Number):  # such as a Decimal
            return str(value)
        if depth > _MOST_DEPTH:
            return type(value).__name__
        if isinstance(value, tuple | frozenset):
            return self._items(value, depth + 1)
        if isinstance(value, list | dict | set | np.ndarray | SimpleNamespace):
            return self._container(value, depth + 1)
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__), depth)
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, tuple(value.keywords.items())), depth)
        if isinstance(value, property | staticmethod | classmethod):
            return self.describe(value.fget if isinstance(value, property) else value.__func__, depth)
        if id(value) in self._visited:
            return None
        self._visited.add(id(value))
        if isinstance(value, FunctionType) and self._is_users(value.__module__, value.__code__.co_filename):
            return self._function(value, depth + 1)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # as by functools.cache
            return self.describe(wrapped, depth + 1)
        if isinstance(value, FunctionType | ModuleType):
            return value.__name__
        return self._class(value, depth + 1) if isinstance(value, type) else self._instance(value, depth + 1)

    def _items(self, items: Any, depth: int) -> list[Any]:
        if isinstance(items, np.ndarray):
            items = items.flat[:_MOST_ITEMS].tolist()
        if isinstance(items, SimpleNamespace):
            items = vars(items)
        if isinstance(items, set | frozenset):
            return sorted(ascii(self.describe(item, depth)) for item in items)
        listed = list(items.items() if isinstance(items, dict) else items)
        return [len(listed), *(self.describe(item, depth) for item in listed[:_MOST_ITEMS])]

    def _container(self, container: Any, depth: int) -> str:
        if id(container) not in _first_seen:
            _first_seen[id(container)] = container, ""  # it may hold itself
            _first_seen[id(container)] = container, _digest(_Describer(self._package)._items(container, depth))
        return _first_seen[id(container)][1]

    def _function(self, function: FunctionType, depth: int) -> Any:
        steps = list(_instructions(function.__code__))
        names = [name for _, name in steps if isinstance(name, str)]
        reassigned = {name for operation, name in steps if operation in ("STORE_GLOBAL", "STORE_DEREF")}
        used = {name: function.__globals__.get(name) for operation, name in steps if operation == "LOAD_GLOBAL"}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            used[name] = _content_of(cell)
        values = []
        for name, value in used.items():
            if isinstance(value, ModuleType) and self._is_users(value.__name__):
                values += [vars(value)[member] for member in dict.fromkeys(names) if member in vars(value)]
            elif name not in reassigned:  # a counter, say
                values.append(value)
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        code = [(operation, self.describe(argument, depth)) for operation, argument in steps]
        return code, self.describe((*values, defaults), depth)

    def _class(self, kind: type, depth: int) -> Any:
        if not self._is_users(kind.__module__):
            return kind.__name__
        members = (
            (name, member) for name, member in vars(kind).items() if callable(member) or not name.startswith("__")
        )
        return self.describe((*kind.__bases__, *members), depth)

    def _instance(self, instance: Any, depth: int) -> Any:
        """Describes its class, and the attributes named after its constructor's arguments. The others may be state."""
        kind, constructor = type(instance), type(instance).__init__
        taken = inspect.signature(constructor).parameters if isinstance(constructor, FunctionType) else ()
        attributes = getattr(instance, "__dict__", {}) if self._is_users(kind.__module__) else {}
        given = ((name, value) for name, value in attributes.items() if name.lstrip("_") in taken)
        return self.describe((kind, *given), depth)

    def _is_users(self, module: str | None, file: str = "") -> bool:
        """Whether code is the user's own. That in a notebook is, and has no file."""
        package = (module or "").partition(".")[0]
        file = file or getattr(sys.modules.get(module or ""), "__file__", None) or ""
        if file.startswith(_OURS) or package in sys.stdlib_module_names:
            return False
        return package == self._package or not file.startswith(_LIBRARIES)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yields the code's instructions, with those of the functions and comprehensions inside it."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            yield step.opname, step.argval


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
