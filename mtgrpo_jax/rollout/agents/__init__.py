"""Episodes that the user's own agent plays."""

from mtgrpo_jax.rollout.agents.finding import find_agent
from mtgrpo_jax.rollout.agents.hidden_columns import HiddenColumns
from mtgrpo_jax.rollout.agents.protocol import Agent, AgentEndpoint
from mtgrpo_jax.rollout.agents.runner import AgentRunner

__all__ = ["Agent", "AgentEndpoint", "AgentRunner", "HiddenColumns", "find_agent"]
