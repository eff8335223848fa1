"""Multi-turn GRPO in JAX for language models that use MCP tools. Importing this loads no JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from mtgrpo_jax.config import default_config
from mtgrpo_jax.episode import Branch, CommandResult, Conversation, Episode, Task, ToolCall, Turn
from mtgrpo_jax.errors import EpisodeError, UserError

if TYPE_CHECKING:
    from mtgrpo_jax.api import TrainedModel, Trainer
    from mtgrpo_jax.rollout.chat_client import ChatClient
    from mtgrpo_jax.rollout.environment import Environment
    from mtgrpo_jax.system.sandbox.bubblewrap import SandboxError
    from mtgrpo_jax.system.sandbox.python_runner import PythonRunner
    from mtgrpo_jax.tools import ToolFault

__all__ = [
    "Branch",
    "ChatClient",
    "CommandResult",
    "Conversation",
    "Environment",
    "Episode",
    "EpisodeError",
    "PythonRunner",
    "SandboxError",
    "Task",
    "ToolCall",
    "ToolFault",
    "TrainedModel",
    "Trainer",
    "Turn",
    "UserError",
    "default_config",
]

_ON_FIRST_USE = {
    "ChatClient": "rollout.chat_client",
    "Environment": "rollout.environment",
    "PythonRunner": "system.sandbox.python_runner",
    "SandboxError": "system.sandbox.bubblewrap",
    "ToolFault": "tools",
    "TrainedModel": "api",
    "Trainer": "api",
}


def __getattr__(name: str) -> Any:
    """Imports the heavy names on first use, so that an environment's MCP server starts quickly."""
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(f"mtgrpo_jax.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
