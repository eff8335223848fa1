"""Rollouts through an agent, which sends its whole history and all its tools over HTTP with each call.

`rollout_cpu_s` counts all of this process from the first prompt to the last reward, but for the agents' own thread:
the HTTP server, reading requests, templates, tokenising, checking calls, writing replies and scoring.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable

import aiohttp
import orjson

from benchmarks.host import texts
from benchmarks.host.measuring import Figures, Size, cpu_seconds
from benchmarks.host.workload import Workload
from mtgrpo_jax.agents import AgentEndpoint, AgentRunner, find_agent, make_runner
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.episode import Episode, Message, Task
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.tools import ToolPool

Rewrite = Callable[[list[Message]], list[Message]]


def with_20_tools(size: Size) -> Figures:
    return asyncio.run(play_through_agent(Workload(size, tools=20)))[1]


def with_200_tools(size: Size) -> Figures:
    return asyncio.run(play_through_agent(Workload(size, tools=200)))[1]


class _ToolLoop:
    """An agent that runs its tools itself. `rewrite` gives the messages that it sends for a history."""

    def __init__(self, workload: Workload, rewrite: Rewrite) -> None:
        self._tools = orjson.Fragment(orjson.dumps(workload.schemas))
        self._rewrite = rewrite
        self.thread_times: list[float] = []  # all agents share one thread

    async def play(self, task: Task, endpoint: AgentEndpoint) -> None:
        self.thread_times.append(time.thread_time())
        headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
        messages = list(task.messages)
        async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as client:
            while True:
                body = {"messages": self._rewrite(messages), "model": endpoint.model, "tools": self._tools}
                async with client.post(f"{endpoint.base_url}/chat/completions", data=orjson.dumps(body)) as response:
                    reply = orjson.loads(await response.read())["choices"][0]["message"]
                if "tool_calls" not in reply:
                    break
                messages.append(reply)
                for call in reply["tool_calls"]:
                    result = texts.result(**orjson.loads(call["function"]["arguments"]))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        self.thread_times.append(time.thread_time())


async def play_through_agent(workload: Workload, rewrite: Rewrite = list) -> tuple[list[list[Episode]], Figures]:
    agent, environment = _ToolLoop(workload, rewrite), Environment()
    env = dataclasses.replace(workload.config.env, agent="given", max_agents=workload.size.episodes)
    runner = make_runner(
        dataclasses.replace(workload.config, env=env),
        find_agent(env, agent.play),
        chat=Chat(workload.tokenizer, [], thinking=False),
        sampler=workload.sampler,
        pool=ToolPool(ToolsConfig()),
        environment=environment,
        scorer=Scorer(env, environment),
    )
    assert isinstance(runner, AgentRunner)
    figures: Figures = {}
    try:
        with cpu_seconds(figures, "rollout_cpu_s"):
            groups = await workload.play(runner)
    finally:
        await runner.close()
    figures["agents_own_cpu_s"] = agent.thread_times[-1] - agent.thread_times[0]
    figures["rollout_cpu_s"] -= figures["agents_own_cpu_s"]
    return groups, figures
