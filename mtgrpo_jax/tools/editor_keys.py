"""The keys that editors give a server's entry, under one spelling each, and their lists of tools."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from jsonschema import Draft202012Validator

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tools.validation import check_json

_PROGRAM_KEYS = ("command", "args", "cwd")
_URL_KEYS = ("url", "headers")
_KEYS = ("type", "env", "envFile", *_PROGRAM_KEYS, *_URL_KEYS)
_ALIASES = {"serverUrl": "url", "httpUrl": "url", "transport": "type", "transportType": "type"}
_SWITCHES = {"disabled": False, "enabled": True, "isActive": True}  # with the value that leaves a server on
_TRANSPORTS = {"stdio": "stdio", "local": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}

# The rest are compared without case, "_" and "-".
_ONLY_THESE = ("enabledtools", "includetools", "includedtools", "allowedtools", "tools")
_NOT_THESE = ("disabledtools", "excludetools", "excludedtools", "blockedtools", "deniedtools", "disallowedtools")
# Labels, and whether an editor asks before a call, mean nothing to a run.
_IRRELEVANT = ("alwaysallow", "autoapprove", "trust", "name", "description", "comment", "version", "gallery", "source")
_NEAR_MISSES = {"arg": "args", "arguments": "args", "environment": "env", "envs": "env", "header": "headers"}
_OTHER_URL_KEYS = ("baseurl", "uri", "endpoint")

TEXT = {"description": "text", "type": ["string", "boolean"]}  # numbers are parsed as text
_SWITCH = {"description": "true or false, without quotes", "enum": [True, False, None, ""]}
_NAMES = {"description": "a list of names", "anyOf": [{"const": "*"}, {"type": "array", "items": {"type": "string"}}]}
_TABLE = {
    "description": "an object, from names to text",
    "type": "object",
    "propertyNames": {
        "description": 'an object whose names have only letters, digits, "_", "." and "-"',
        "not": {"pattern": "^$|[^A-Za-z0-9_.-]"},
    },
    "additionalProperties": TEXT | {"type": ["string", "boolean", "null"]},
}
_ANY_ENTRY = {
    "description": 'an object with a "command" or a "url"',
    "type": "object",
    "properties": dict.fromkeys(_SWITCHES, _SWITCH),
}
_ENABLED_ENTRY = {  # once its keys have their usual spelling
    "properties": {
        **dict.fromkeys(("command", "cwd", "envFile", "url"), TEXT),
        **dict.fromkeys(("env", "headers"), _TABLE),
        "args": {"description": "a list, with one item for each argument", "type": "array", "items": TEXT},
    }
}


@dataclass(frozen=True)
class ToolFilter:
    """A server file's list of tool names or globs: the only tools to offer if `keeps`, else those not to offer."""

    key: str
    patterns: tuple[str, ...]
    keeps: bool
    shared: bool = False  # it is for all servers, and may name an editor's own tools too

    def matching(self, server: str, tool: str) -> list[str]:
        names = (tool, f"{server}__{tool}")  # the second is Gemini's
        return [each for each in self.patterns if any(name == each or fnmatchcase(name, each) for name in names)]

    def why_withheld(self, server: str, tool: str) -> str:
        if bool(self.matching(server, tool)) == self.keeps:
            return ""
        return f'is {"not " * self.keeps}in "{self.key}" of the server file'


def is_enabled(entry: Any) -> bool:
    check_json("it", entry, _ANY_ENTRY)
    return all(entry.get(key) in (leaves_on, None, "") for key, leaves_on in _SWITCHES.items())


def names_in(key: str, value: Any) -> tuple[str, ...]:
    check_json(f'"{key}"', value, _NAMES)
    return ("*",) if value == "*" else tuple(name.strip() for name in value)


def read_entry(entry: dict[str, Any]) -> tuple[dict[str, Any], list[ToolFilter], list[str]]:
    """Returns the checked entry with the usual spelling of each key, its filters, and the keys that have no effect."""
    usual: dict[str, Any] = {}
    given_as: dict[str, str] = {}
    filters, unused = [], []
    for key, value in entry.items():
        if value in (None, "") or key in _SWITCHES or (key in ("env", "headers") and not value):
            continue
        if (meant := _ALIASES.get(key, key)) in _KEYS:
            value = _transport(key, value) if meant == "type" else value
            if usual.setdefault(meant, value) != value:
                raise UserError(f'"{given_as[meant]}" and "{key}" disagree. Keep one.')
            given_as[meant] = key
        elif key == "tools" and not Draft202012Validator(_NAMES).is_valid(value):  # it may describe the tools
            unused.append(key)
        elif (plain := _plain(key)) in _ONLY_THESE + _NOT_THESE:
            filters.append(ToolFilter(key, names_in(key, value), keeps=plain in _ONLY_THESE))
        elif near := ({_plain(known): known for known in (*_KEYS, *_ALIASES, *_SWITCHES)} | _NEAR_MISSES).get(plain):
            raise UserError(f'"{key}" is not a known key. Did you mean "{near}"?')
        elif plain not in _IRRELEVANT and value not in ([], {}):
            unused.append(key)
    if ("command" in usual) == ("url" in usual):
        hint = "".join(f' Rename "{key}" to "url".' for key in unused if _plain(key) in _OTHER_URL_KEYS)
        raise UserError(f'it must have either a "command" or a "url".{hint}')
    if entry.get("httpUrl"):
        usual.setdefault("type", "http")
    if "type" in usual and (usual["type"] == "stdio") != ("command" in usual):
        raise UserError(f'type {usual["type"]} needs a "{"url" if "command" in usual else "command"}".')
    unused += [key for key in (_PROGRAM_KEYS if "url" in usual else _URL_KEYS) if usual.pop(key, None)]
    check_json("it", usual, _ENABLED_ENTRY)
    return usual, filters, unused


def _transport(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UserError(f'"{key}" must be stdio, http or sse, with the "command" or "url" beside it.')
    if _plain(value) not in _TRANSPORTS:
        raise UserError(f'"{key}" must be stdio, http or sse, not {value!r}.')
    return _TRANSPORTS[_plain(value)]


def _plain(word: str) -> str:
    return re.sub(r"[\s_$-]", "", word).lower()
