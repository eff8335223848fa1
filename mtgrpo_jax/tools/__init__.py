"""MCP servers as tools for episodes. Importing this loads neither JAX nor the MCP SDK."""

from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.tools.faults import SessionLost, ToolFault
from mtgrpo_jax.tools.pool import ToolPool
from mtgrpo_jax.tools.results import ToolResult
from mtgrpo_jax.tools.session import ToolSession

__all__ = ["RunStopped", "SessionLost", "ToolFault", "ToolPool", "ToolResult", "ToolSession"]
