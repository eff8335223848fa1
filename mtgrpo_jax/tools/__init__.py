"""MCP servers as tools for episodes. Importing this loads neither JAX nor the MCP SDK."""

from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.tools.faults import SessionLost, ToolFault
from mtgrpo_jax.tools.pool import ToolPool, ToolSession
from mtgrpo_jax.tools.results import ToolResult

__all__ = ["RunStopped", "SessionLost", "ToolFault", "ToolPool", "ToolResult", "ToolSession"]
