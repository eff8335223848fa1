"""Which tools the model is offered, and under what names and schemas."""

import enum
import inspect
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import Problems, did_you_mean
from mtgrpo_jax.system.masking import name_words
from mtgrpo_jax.tools.editor_keys import ToolFilter
from mtgrpo_jax.tools.results import DONE_KEY, FAULT_KEY

logger = logging.getLogger(__name__)

_READING = {"get", "list", "search", "read", "find", "fetch", "lookup", "count", "view", "show"}
_SENDING = {"post", "send", "reply", "publish", "tweet", "retweet", "notify", "broadcast"}
_MAKING = {"add", "create", "write", "schedule", "forward", "submit"}
_MESSAGES = {"message", "comment", "reaction", "email", "mail", "sms", "dm", "issue", "review"}
_SAYS_IT_POSTS = re.compile(
    r"\W*(posts?|sends?|publish(es)?)\b[^.\n]{0,40}\b(message|e-?mail|sms|comment|notification|tweet|channel)", re.I
)

_Key = tuple[str, str]  # a server's name and a tool's

_NEEDS_TASKS = "runs only as an MCP task, which this client does not start"
_NOISE = ("title", "$schema", "$comment")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependentRequired", "$defs", "definitions")
_DATA = ("default", "const", "enum", "examples")
_EXACT = ("type", "required", "enum", "const", "default", "$ref", "format")  # a call must match their values


class Risk(enum.StrEnum):
    """Why a tool needs tools.allow, in words that follow its name."""

    DESTRUCTIVE = "is marked destructive"
    POSTS = "seems to post a message"
    UNMARKED = "is not marked read-only or destructiveHint: false"  # in MCP that hint is true unless given


@dataclass(frozen=True)
class Tool:
    server: str
    remote_name: str
    schema: dict[str, Any]
    read_only: bool
    repeatable: bool  # a second call does no harm if the first one went through unseen
    risk: Risk | None
    withheld: str  # why the model is not offered it, if it isn't
    marks_faults: bool  # its results say when they are faults, so the fault patterns don't apply
    may_end: bool = False  # it says that its results may end an episode
    cached: bool = False
    needs_allow: bool = False  # only its risk keeps it from being offered
    undecided: bool = False  # as above, and no run starts until the user has allowed it or left it out

    @property
    def name(self) -> str:
        """What the model calls it."""
        return self.schema["function"]["name"]

    @property
    def full_name(self) -> str:
        return f"{self.server}.{self.remote_name}"


def catalog(
    listed: Mapping[str, Sequence[Any]],
    config: ToolsConfig,
    mask: Callable[[str], str],
    *,
    filters: Mapping[str, Sequence[ToolFilter]] | None = None,
    users_servers: Collection[str] = (),
    mask_exact: Callable[[str], str] | None = None,
) -> list[Tool]:
    """Returns every tool that the servers listed. Each server's are sorted by name, since its own order may change.

    `filters` are the server file's. `users_servers` were not written for training, unlike functions and an
    environment's own. `mask_exact` takes the place of `mask` for the values in a schema that a call must match.
    """
    found = {(server, tool.name): tool for server in listed for tool in sorted(listed[server], key=lambda t: t.name)}
    with Problems() as problems:
        include = _chosen("include", config.include, list(found), problems)
        exclude = _chosen("exclude", config.exclude, list(found), problems)
        allow = _chosen("allow", config.allow, list(found), problems)
        read_only = _chosen("read_only", config.read_only, list(found), problems)
    unusable = {key: _NEEDS_TASKS for key, tool in found.items() if _needs_tasks(tool)}
    unusable |= _switched_off(list(found), filters or {})
    risks = {key: _risk(tool, is_users=key[0] in users_servers) for key, tool in found.items()}
    withheld: dict[_Key, str] = {}
    needs_allow: set[_Key] = set()
    for key, tool in found.items():
        full_name = ".".join(key)
        if _says_it_writes(tool, risks[key]) and not {tool.name, full_name} & set(config.read_only):
            read_only.discard(key)  # a glob does not outweigh what the tool says of itself
        if key in read_only and risks[key] is Risk.UNMARKED:
            risks[key] = None
        if key in exclude:
            withheld[key] = "is in tools.exclude"
        elif include and key not in include:
            withheld[key] = "is not in tools.include"
        elif key in unusable:
            withheld[key] = unusable[key]
            if {tool.name, full_name} & {*config.include, *config.allow}:
                logger.warning("The settings name %s, but it is withheld, as it %s.", full_name, withheld[key])
        elif risks[key] and key not in allow:
            withheld[key] = f"{risks[key]}, and is not in tools.allow"
            needs_allow.add(key)
    uses = Counter(name for server, name in found if (server, name) not in withheld)

    tools = []
    for key, tool in found.items():
        server, name = key
        function = {
            "name": f"{server}.{name}" if uses[name] > 1 else name,
            "description": mask(inspect.cleandoc(tool.description or "").strip()),
            "parameters": _lean({"type": "object", "properties": {}} | tool.input_schema, mask, mask_exact or mask),
        }
        reads = key in read_only or _hint(tool, "read_only")
        marks = tool.meta or {}
        tools.append(
            Tool(
                server=server,
                remote_name=name,
                schema={"type": "function", "function": function},
                read_only=reads,
                repeatable=reads or (_hint(tool, "idempotent") and risks[key] in (None, Risk.UNMARKED)),
                risk=risks[key],
                withheld=withheld.get(key, ""),
                marks_faults=marks.get(FAULT_KEY) is False,
                may_end=marks.get(DONE_KEY) is True,
                cached=key in read_only,
                needs_allow=key in needs_allow,
                undecided=key in needs_allow and server in users_servers and not _says_harmless(tool),
            )
        )
    return tools


def _switched_off(keys: list[_Key], filters: Mapping[str, Sequence[ToolFilter]]) -> dict[_Key, str]:
    """Returns the reason for each tool that the server file withholds. A stale name in its lists only warns."""
    reasons: dict[_Key, str] = {}
    for server, own in filters.items():
        names = [name for owner, name in keys if owner == server]
        for each in own:
            reasons |= {(server, name): why for name in names if (why := each.why_withheld(server, name))}
            used = {pattern for name in names for pattern in each.matching(server, name)}
            for pattern in each.patterns if names and not each.shared else ():
                if pattern not in used:
                    hint = did_you_mean(pattern, names)
                    logger.warning('"%s" of the server %s names %s, which it lacks.%s', each.key, server, pattern, hint)
    return reasons


def _chosen(setting: str, patterns: Sequence[str], keys: list[_Key], problems: Problems) -> set[_Key]:
    """Returns the tools that a setting's names and globs match."""
    names = {key: (key[1], ".".join(key)) for key in keys}
    chosen = set()
    for pattern in patterns:
        matches = [key for key in keys if any(name == pattern or fnmatchcase(name, pattern) for name in names[key])]
        if whole_server := [key for key in keys if pattern == f"{key[0]}.*"]:
            chosen.update(whole_server)
        elif not matches:
            hint = did_you_mean(pattern, (name for pair in names.values() for name in pair))
            problems.add(f"tools.{setting} names {pattern}, but no server has such a tool.{hint}")
        elif setting == "allow" and (len(matches) > 1 or pattern not in names[matches[0]]):
            choices = ", ".join(map(".".join, matches))
            problems.add(
                f"tools.allow takes a tool by its own name, or server.*, not {pattern}. Choose from {choices}."
            )
        else:
            chosen.update(matches)
    return chosen


def _needs_tasks(tool: Any) -> bool:
    return getattr(tool.execution, "task_support", None) == "required"


def _hint(tool: Any, name: str) -> bool:
    return bool(getattr(tool.annotations, f"{name}_hint", None))


def _is_marked(tool: Any) -> bool:
    """Whether it has annotations. A title alone counts: servers in Go leave out the hints that are false."""
    return bool(tool.annotations and tool.annotations.model_dump(exclude_none=True))


def _says_harmless(tool: Any) -> bool:
    return getattr(tool.annotations, "destructive_hint", None) is False


def _says_it_writes(tool: Any, risk: Risk | None) -> bool:
    return risk in (Risk.DESTRUCTIVE, Risk.POSTS) or getattr(tool.annotations, "read_only_hint", None) is False


def _risk(tool: Any, *, is_users: bool) -> Risk | None:
    """Returns why a tool needs tools.allow. One that was written for training may go without annotations."""
    if _hint(tool, "read_only"):
        return None
    if _hint(tool, "destructive"):
        return Risk.DESTRUCTIVE
    if _posts(tool.name, tool.description or ""):
        return Risk.POSTS
    return Risk.UNMARKED if (is_users or _is_marked(tool)) and not _says_harmless(tool) else None


def _posts(name: str, description: str) -> bool:
    """Whether a tool seems to post a message, by its name's verbs and its description. MCP has no mark for this."""
    words = name_words(name)
    verb = next((word for word in words if word in _READING | _SENDING | _MAKING), None)
    makes_message = verb in _MAKING and any(word.removesuffix("s") in _MESSAGES | _SENDING for word in words)
    sends_next = any(word in ("and", "then") and after in _SENDING for word, after in pairwise(words))
    return verb in _SENDING or makes_message or sends_next or bool(_SAYS_IT_POSTS.match(description))


def _lean(node: Any, mask: Callable[[str], str], mask_exact: Callable[[str], str], kind: str = "schema") -> Any:
    """A schema without the keywords that cost tokens and tell the model nothing. `kind` is what `node` is."""
    if isinstance(node, list):
        return [_lean(item, mask, mask_exact, kind) for item in node]
    if not isinstance(node, dict):
        return mask(node) if isinstance(node, str) else node
    if kind != "schema":
        inner = "schema" if kind == "names" else "data"
        return {key: _lean(value, mask, mask_exact, inner) for key, value in node.items()}
    lean = {}
    for key, value in node.items():
        if key not in _NOISE:
            is_exact = key in _EXACT and (key != "default" or "enum" in node)  # a free default may be the password
            inner = "names" if key in _BY_NAME else "data" if key in _DATA else "schema"
            lean[key] = _lean(value, mask_exact if is_exact else mask, mask_exact, inner)
    return lean
