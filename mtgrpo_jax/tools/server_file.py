"""Reads the JSON server files of editors and agents. docs/tools.md names those whose files work."""

import json
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from io import StringIO
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dotenv import dotenv_values

from mtgrpo_jax.errors import Problems, UserError, did_you_mean, refuse_url
from mtgrpo_jax.system.masking import is_word, secrets_in, secrets_in_arguments
from mtgrpo_jax.system.sandbox.folder import EpisodeFolder
from mtgrpo_jax.system.sandbox.programs import EPISODE_FOLDER, VARIABLES, Confinement
from mtgrpo_jax.tools.editor_keys import TEXT, ToolFilter, is_enabled, names_in, read_entry
from mtgrpo_jax.tools.validation import check_json

logger = logging.getLogger(__name__)

_MAX_BYTES = 16 * 2**20
_EDITOR_FOLDERS = (".vscode", ".cursor", ".gemini", ".roo")
# Keys of the whole file. "a.b" is the key b of the object a, or a key with a dot, as in VS Code's settings.json.
_SERVER_TABLES = ("mcpServers", "servers", "mcp.servers", "mcp.mcpServers")
_ONLY_THESE_SERVERS = ("mcp.allowed", "allowMCPServers")
_NOT_THESE_SERVERS = ("mcp.excluded", "excludeMCPServers", "disabledServers", "disabledMcpServers")
_NOT_THESE_TOOLS = ("tools.exclude", "excludeTools", "disabledTools")
# What is left open matches too, and is left to the parser: searching on from inside it would take quadratic time.
_STRING = r'("(?:[^"\\\n]|\\.)*+"?|/\*(?!.*?\*/).*)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?\*/", re.S)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[\]}])", re.S)
_VARIABLE = re.compile(r"\$\{((?:[^{}]|\$\{[^{}]*\})*)\}")
_BARE_VARIABLE = re.compile(r"((?:Bearer|Basic|Token) )?\$([A-Z][A-Z\d_]+)")


@dataclass(frozen=True, repr=False)  # a repr would show secrets
class ServerSpec:
    """How to reach one server, with its variables filled in."""

    name: str
    transport: str  # stdio, http, sse, or python for `instance`
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    cwd: Path = Path()
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    instance: Any = None  # a server of the SDK, in this process
    filters: tuple[ToolFilter, ...] = ()
    is_users: bool = False  # the user chose it: it is neither an environment's own, nor that of the function tools
    is_given: bool = False  # by a program, and not by tools.servers
    episode_tools: frozenset[str] = frozenset()  # the function tools that take the episode
    confinement: Confinement | None = None  # of a program that works in episodes' folders
    folder: EpisodeFolder | None = None  # once that has been filled in

    @property
    def uses_folder(self) -> bool:
        """Whether it names ${episodeFolder}, which only `in_folder` fills in."""
        texts = (*self.command, *self.env.values(), str(self.cwd), self.url, *self.headers.values())
        return any(EPISODE_FOLDER in text for text in texts)

    def in_folder(self, folder: EpisodeFolder) -> "ServerSpec":
        def filled(text: str) -> str:
            return text.replace(EPISODE_FOLDER, str(folder.path))

        return replace(
            self,
            command=list(map(filled, self.command)),
            env=VARIABLES | {name: filled(value) for name, value in self.env.items()},
            cwd=Path(filled(str(self.cwd))),
            url=filled(self.url),
            headers={name: filled(value) for name, value in self.headers.items()},
            folder=folder,
        )


def read_server_file(path: str | Path) -> tuple[list[ServerSpec], set[str]]:
    """Returns the enabled servers, and the secrets that the file and its .env files hold or refer to."""
    refuse_url(path, 'The server file, in which a server\'s address goes under "url",')
    path = Path(os.path.abspath(os.path.expanduser(path)))
    return _servers(_parse(path), str(path), path)


def read_server_dict(document: Mapping[str, Any]) -> tuple[list[ServerSpec], set[str]]:
    """Reads the content of a server file, as if that file lay in the current folder."""
    as_read = json.loads(json.dumps(dict(document), default=str), parse_float=str, parse_int=str)
    return _servers(as_read, "The dict in tools", Path.cwd() / "servers")


def _servers(document: dict[str, Any], what: str, path: Path) -> tuple[list[ServerSpec], set[str]]:
    """`what` names the document in messages."""
    entries = _entries(document, what)
    allowed = _name_lists(document, _ONLY_THESE_SERVERS, what).values()
    excluded = _name_lists(document, _NOT_THESE_SERVERS, what).values()
    hidden_tools = _name_lists(document, _NOT_THESE_TOOLS, what)
    shared_filters = [ToolFilter(key, names, keeps=False, shared=True) for key, names in hidden_tools.items()]
    inputs = next(iter(_present(document, ("mcp.inputs", "inputs")).values()), None)
    variables = _Variables(path, inputs)

    specs = []
    with Problems() as problems:
        for name, entry in entries.items():
            if any(names and name not in names for names in allowed) or any(name in names for names in excluded):
                continue
            try:
                if not is_enabled(entry):
                    continue
                entry, filters, unused = read_entry(entry)
                specs.append(_spec(name, entry, variables, (*filters, *shared_filters)))
            except UserError as error:
                problems.add(f"{what}, server {name}: {error}")
                continue
            if unused:
                hint = " tools.call_timeout sets the time for a call." if "timeout" in str(unused).lower() else ""
                logger.warning("%s, server %s: these keys have no effect: %s.%s", what, name, ", ".join(unused), hint)
    if not specs:
        raise UserError(f"{what} has no server that is enabled.")
    return specs, variables.secrets


def _name_lists(document: dict[str, Any], keys: tuple[str, ...], what: str) -> dict[str, tuple[str, ...]]:
    try:
        return {key: names_in(key, value) for key, value in _present(document, keys).items()}
    except UserError as error:
        raise UserError(f"{what}: {error}") from None


def _entries(document: dict[str, Any], what: str) -> dict[str, Any]:
    tables = _present(document, _SERVER_TABLES)
    if not tables or not all(isinstance(table, dict) for table in tables.values()):
        raise UserError(f'{what} must have one "mcpServers" (or "servers") object, from names to servers.')
    entries: dict[str, Any] = {}
    for table in tables.values():
        for name, entry in table.items():
            if entries.setdefault(name, entry) != entry:
                raise UserError(f"{what} has two servers named {name}, under {' and '.join(tables)}. Keep one.")
    return entries


def _present(document: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Returns the value of each of these keys that the document has."""
    values = {}
    for key in keys:
        outer, _, inner = key.partition(".")
        section = document.get(outer)
        values[key] = document.get(key, section.get(inner) if inner and isinstance(section, dict) else None)
    return {key: value for key, value in values.items() if value is not None}


def _parse(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1 and key != "//":  # a common stand-in for a comment
                raise UserError(f'{path} has "{key}" twice in one object.')
        return {key: value for key, value in pairs if key != "//"}

    text = _read(path)
    for pattern in (_COMMENT, _TRAILING_COMMA):  # blanked out, so that lines and columns stay true
        text = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    try:
        document = json.loads(text, object_pairs_hook=unique, parse_float=str, parse_int=str)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a server file.") from None
    return document if isinstance(document, dict) else {}


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is larger than the limit of {_MAX_BYTES // 2**20} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


class _Variables:
    """Fills in ${...}, and notes the secrets that pass through."""

    def __init__(self, path: Path, inputs: Any) -> None:
        self.workspace = path.parent.parent if path.parent.name in _EDITOR_FOLDERS else path.parent
        self.secrets: set[str] = set()
        self._fixed = {
            "python": sys.executable,
            "configFolder": str(path.parent),
            "workspaceFolder": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "episodeFolder": EPISODE_FOLDER,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        entries = inputs if isinstance(inputs, list) else []
        self._inputs = {str(entry.get("id")): entry for entry in entries if isinstance(entry, dict)}
        self._values: dict[str, str] = {}
        for folder in (Path.cwd(), self.workspace, path.parent):
            if (folder / ".env").is_file():
                self._values |= self.env_file(folder / ".env")
        self._values |= os.environ

    def env_file(self, path: Path, *, passed_on: bool = False) -> dict[str, str]:
        """Reads a .env file and notes its secrets.

        A plain word counts as a secret only if the file is `passed_on` to a server. Otherwise the file may be another
        program's, with POSTGRES_PASSWORD=postgres.
        """
        values = {name: value for name, value in dotenv_values(stream=StringIO(_read(path))).items() if value}
        found = (secret for name, value in values.items() for secret in secrets_in(name, value))
        self.secrets.update(secret for secret in found if passed_on or not is_word(secret))
        return values

    def note_secrets(self, values: dict[str, str]) -> None:
        self.secrets.update(secret for name, value in values.items() for secret in secrets_in(name, value))

    def with_braces(self, value: Any, extra: dict[str, str]) -> Any:
        """Turns Gemini's $NAME into ${env:NAME}, but only if NAME is set, since a password may look the same."""
        bare = isinstance(value, str) and _BARE_VARIABLE.fullmatch(value)
        return f"{bare[1] or ''}${{env:{bare[2]}}}" if bare and bare[2] in self._values | extra else value

    def fill(self, value: Any, key_path: str, extra: dict[str, str], own: dict[str, Any]) -> str:
        """Fills in variables from `own`, which is the entry's "env", then from the environment, then from `extra`."""
        if isinstance(value, bool):
            return json.dumps(value)
        text = _VARIABLE.sub(lambda match: self._value(match[1], key_path, extra, own), value)
        if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
            raise UserError(f"{key_path} holds a character that no program can be given.")
        return text

    def _value(self, reference: str, key_path: str, extra: dict[str, str], own: dict[str, Any]) -> str:
        name, has_default, default = reference.partition(":-")
        if name in self._fixed:
            return self._fixed[name]
        is_own = own.get(name) not in (None, "")
        entry: dict[str, Any] = {}
        if name.startswith("input:"):  # nobody is there to ask, so the answer comes from a variable
            entry = self._inputs.get(name.removeprefix("input:"), {})
            name = re.sub(r"\W", "_", name).upper()  # with INPUT_ in front, or ${input:path} would be PATH
            if "default" in entry:
                has_default, default = ":-", entry["default"]
        name = name.removeprefix("env:")
        if not re.fullmatch(r"\w+", name):
            raise UserError(f"{key_path} has ${{{reference}}}, which is no known kind of variable.")
        value = self._values.get(name, extra.get(name))
        if is_own:
            value = self.fill(self.with_braces(own[name], extra), f"env.{name}", extra, {})
        if has_default and not value:
            check_json(f"the default for {key_path}", default, TEXT)
            value = self.fill(default, key_path, extra, own)
        if value is None:
            hint = did_you_mean(name, self._fixed)
            raise UserError(f"{key_path} needs the variable {name}. Set it in the environment or in a .env file.{hint}")
        self.note_secrets({"password" if entry.get("password") else name: value})
        return value


def _spec(name: str, entry: dict[str, Any], variables: _Variables, filters: tuple[ToolFilter, ...]) -> ServerSpec:
    from_file: dict[str, str] = {}
    own = entry.get("env", {})

    def text(value: Any, key_path: str) -> str:
        # The values of "env" see only the outside, as in "PATH": "/opt/bin:${PATH}".
        return variables.fill(value, key_path, from_file, {} if key_path.startswith("env") else own)

    def table(key: str) -> dict[str, str]:
        values = {
            item: text(variables.with_braces(value, from_file), f"{key}.{item}")
            for item, value in entry.get(key, {}).items()
            if value is not None
        }
        for item in (item for item, value in values.items() if _BARE_VARIABLE.fullmatch(value)):
            logger.warning("Server %s: %s.%s looks like $NAME, but that variable is not set.", name, key, item)
        variables.note_secrets(values)
        return values

    if "envFile" in entry:
        file = variables.workspace / os.path.expanduser(text(entry["envFile"], "envFile"))
        from_file |= variables.env_file(file, passed_on=True)
    if "url" in entry:
        url = text(entry["url"], "url").strip()
        variables.note_secrets({"url": url})
        transport = entry.get("type", "sse" if _url_path(url).rstrip("/").endswith("/sse") else "http")
        headers = {key: value.strip() for key, value in table("headers").items()}
        if bad := [key for key, value in headers.items() if not (value.isascii() and value.isprintable())]:
            raise UserError(f"headers.{bad[0]} must be one line of ASCII text.")
        return ServerSpec(name, transport, url=url, headers=headers, filters=filters)

    command = [os.path.expanduser(text(entry["command"], "command").strip())]
    command += [text(argument, f"args[{index}]") for index, argument in enumerate(entry.get("args", []))]
    variables.secrets.update(secrets_in_arguments(command[1:]))
    cwd = Path(os.path.expanduser(text(entry.get("cwd", "."), "cwd")))
    if not str(cwd).startswith(EPISODE_FOLDER) and not os.path.isdir(cwd := variables.workspace / cwd):
        raise UserError(f"cwd {cwd} is not a folder.")
    return ServerSpec(name, "stdio", command, from_file | table("env"), cwd, filters=filters)


def _url_path(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.path
    except ValueError:
        pass
    raise UserError('"url" must look like https://host/path or http://host:port/path.')
