"""What only the user can decide about their servers: which tools may write, and whether episodes may share them."""

import logging
import re
import shlex
from collections.abc import Mapping, Sequence

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tools.catalog import Tool
from mtgrpo_jax.tools.server_file import ServerSpec

logger = logging.getLogger(__name__)

_PLAIN_NAME = re.compile(r"[\w.*/:@-]+")


def check_offer(tools: Sequence[Tool], specs: Sequence[ServerSpec], config: ToolsConfig) -> None:
    """Raises `UserError` if the user must still decide something, or if the servers leave no tool to offer."""
    if question := open_question(tools, specs, config):
        raise UserError(question)
    names = [tool.full_name for tool in tools if tool.needs_allow]
    advice = f"To offer them: {_as_flags(_with_earlier(config, allow=names))}" if names else ""
    if specs and all(tool.withheld for tool in tools):
        reasons = [f"  {tool.full_name} {tool.withheld}." for tool in tools[:20]]
        problem = f"The servers of {config.servers or 'this run'} leave no tool to offer."
        raise UserError("\n".join([problem, *reasons, advice]).rstrip())
    if names:
        listed = ", ".join(names)
        logger.warning("Withheld until named in tools.allow, as they may destroy or post: %s. %s", listed, advice)


def open_question(tools: Sequence[Tool], specs: Sequence[ServerSpec], config: ToolsConfig) -> str:
    """Returns what a run must ask before it starts, ending with the line that answers it, or "" if all is decided."""
    undecided = [tool for tool in tools if tool.undecided]
    writers = [tool for tool in tools if not tool.read_only and (tool.undecided or not tool.withheld)]
    unisolated = [
        spec
        for spec in specs
        if spec.is_users
        and spec.name not in (*config.stateful, *config.shared)
        and any(tool.server == spec.name for tool in writers)
    ]
    lines = []
    if undecided:
        lines.append("Training calls tools thousands of times with whatever the model writes, and these may do harm:")
        lines += [f"  {tool.full_name} {tool.risk}." for tool in undecided]
        lines.append("Name each in tools.allow, or leave it out with tools.exclude.")
    if unisolated:
        lines.append("These servers have tools that write, so one episode could change what another sees:")
        for spec in unisolated:
            lines.append(
                f"  {spec.name}: {', '.join(tool.remote_name for tool in writers if tool.server == spec.name)}"
            )
        lines.append(
            "Name each in tools.stateful, which gives every episode its own process or HTTP session, or in "
            "tools.shared if episodes cannot disturb each other there. Files, a database and whatever else lives "
            "outside that process or session stay shared either way."
        )
    if not lines:
        return ""
    answer = _with_earlier(
        config,
        allow=[tool.full_name for tool in undecided],
        stateful=[spec.name for spec in unisolated if not spec.instance],
        shared=[spec.name for spec in unisolated if spec.instance],  # there is only one such object
    )
    lines.append("To go on with all of these tools, add:")
    if any(spec.is_given for spec in specs):
        lines += [f"  settings={answer!r}", "or, on a command line:"]
    return "\n".join([*lines, f"  {_as_flags(answer)}"])


def _with_earlier(config: ToolsConfig, **additions: list[str]) -> dict[str, list[str]]:
    """Returns each setting that gains names, with its earlier ones in front, since a flag replaces the whole list."""
    return {f"tools.{setting}": [*getattr(config, setting), *names] for setting, names in additions.items() if names}


def _as_flags(settings: Mapping[str, list[str]]) -> str:
    flags = []
    for setting, names in settings.items():
        value = ",".join(names) if all(map(_PLAIN_NAME.fullmatch, names)) else repr(tuple(names))
        flags.append(f"--config.{setting}={shlex.quote(value)}")
    return " ".join(flags)
