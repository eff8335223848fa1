"""Episodes that the user's own agent plays."""

from mtgrpo_jax.agents.command import CommandAgent
from mtgrpo_jax.agents.finding import find_agent
from mtgrpo_jax.agents.hidden_columns import HiddenColumns
from mtgrpo_jax.agents.protocol import Agent, AgentEndpoint
from mtgrpo_jax.agents.runner import AgentRunner, make_runner

__all__ = ["Agent", "AgentEndpoint", "AgentRunner", "CommandAgent", "HiddenColumns", "find_agent", "make_runner"]
