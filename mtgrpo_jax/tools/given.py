"""A run's servers: those of its server file, and those that a program gives."""

import itertools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtgrpo_jax.errors import Report, UserError, reporting
from mtgrpo_jax.tools.server_file import ServerSpec, read_server_dict, read_server_file

FUNCTIONS = "functions"  # the server that settings such as tools.budgets name them by


def gather_servers(
    file: str, given: Sequence[Any], report: Report, *, environment_file: str, environment_tools: Sequence[Any]
) -> tuple[list[ServerSpec], set[str]]:
    """Returns the servers and their secrets. `file` takes the place of `environment_file`."""
    specs, secrets = list[ServerSpec](), set[str]()

    def add(items: Sequence[Any], **origin: Any) -> None:
        for item in itertools.filterfalse(callable, items):
            with reporting(report):
                found, its_secrets = _read(item, report)
                specs.extend(replace(spec, **origin) for spec in found)
                secrets.update(its_secrets)

    if file or environment_file:
        add([file or environment_file], is_users=bool(file))
    add(given, is_users=True, is_given=True)
    add(environment_tools)
    if functions := list(filter(callable, [*given, *environment_tools])):
        from mtgrpo_jax.tools.functions import function_server  # the SDK takes seconds to import

        with reporting(report):
            specs.append(ServerSpec(FUNCTIONS, "python", instance=function_server(FUNCTIONS, functions)))
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            report(f"Two servers are named {name}. Rename one.")
    return specs, secrets


def _read(item: Any, report: Report) -> tuple[list[ServerSpec], set[str]]:
    if isinstance(item, str | os.PathLike):
        return read_server_file(str(item), report)
    if isinstance(item, Mapping):
        return read_server_dict(item)
    if any(kind.__module__.startswith("mcp.") for kind in type(item).__mro__):
        return [ServerSpec(item.name, "python", instance=item)], set()
    kind = type(item).__name__  # not its repr, which may hold a secret
    raise UserError(f"A tool is a function, an MCPServer, a server file's path or its content, not {kind}.")
