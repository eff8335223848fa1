"""A run's servers: those of its server file, and those that a program gives."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.tools.server_file import ServerSpec, read_server_dict, read_server_file

FUNCTIONS = "functions"  # the server that settings such as tools.budgets name them by


def gather_servers(
    file: str, given: Sequence[Any], *, environment_file: str, environment_tools: Sequence[Any]
) -> tuple[list[ServerSpec], set[str]]:
    """Returns the servers and their secrets. `file` takes the place of `environment_file`."""
    # Each item comes with the fields of `ServerSpec` that say who chose it.
    items: list[tuple[Any, dict[str, Any]]] = []
    if file or environment_file:
        items.append((file or environment_file, {"is_users": bool(file)}))
    items += [(item, {"is_users": True, "is_given": True}) for item in given if not callable(item)]
    items += [(item, {}) for item in environment_tools if not callable(item)]
    functions = [item for item in (*given, *environment_tools) if callable(item)]

    specs: list[ServerSpec] = []
    secrets: set[str] = set()
    with Problems() as problems:
        for item, origin in items:
            with problems.catching():
                its_specs, its_secrets = _read(item)
                specs += [replace(spec, **origin) for spec in its_specs]
                secrets |= its_secrets
        if functions:
            from mtgrpo_jax.tools.functions import function_server, take_the_episode  # the SDK takes seconds to import

            with problems.catching():
                server = function_server(FUNCTIONS, functions)
                specs.append(
                    ServerSpec(FUNCTIONS, "python", instance=server, episode_tools=take_the_episode(functions))
                )
        for name, count in Counter(spec.name for spec in specs).items():
            if count > 1:
                problems.add(f"Two servers are named {name}. Rename one.")
    return specs, secrets


def is_server_object(item: Any) -> bool:
    """Whether it is a server of the MCP SDK. Asking does not import the SDK."""
    return any(kind.__module__.startswith("mcp.") for kind in type(item).__mro__)


def _read(item: Any) -> tuple[list[ServerSpec], set[str]]:
    if isinstance(item, str | os.PathLike):
        return read_server_file(str(item))
    if isinstance(item, Mapping):
        return read_server_dict(item)
    if is_server_object(item):
        return [ServerSpec(item.name, "python", instance=item)], set()
    kind = type(item).__name__  # not its repr, which may hold a secret
    raise UserError(f"A tool is a function, an MCPServer, a server file's path or its content, not {kind}.")
