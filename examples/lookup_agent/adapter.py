"""Points the agent at the model that is being trained."""

from typing import Any

from agent import agent
from agents import OpenAIProvider, RunConfig, Runner

from mtgrpo_jax import Task


async def play(task: Task, endpoint: Any) -> str:
    provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key, use_responses=False)
    config = RunConfig(model=endpoint.model, model_provider=provider, tracing_disabled=True)
    result = await Runner.run(agent, task.messages[-1]["content"], run_config=config)
    return result.final_output
