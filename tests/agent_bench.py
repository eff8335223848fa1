"""The agents' runner and the real endpoint, in front of a scripted sampler."""

import asyncio
import collections
import contextlib
import json
import urllib.request

from episode_bench import KEY, QWEN, SECRET, TASK, Script

from mtgrpo_jax.agents import AgentRunner, HiddenColumns, find_agent
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import DataConfig, EnvConfig, RolloutConfig, ToolsConfig
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.tools import ToolPool


class Scripts:
    """A sampler that says the same turns in each episode."""

    def __init__(self, *turns, tokenizer=QWEN):
        self.of = collections.defaultdict(lambda: Script(*turns, tokenizer=tokenizer))

    async def generate(self, key, ids, sampling):
        return await self.of[key._replace(branch=0)].generate(key, ids, sampling)

    def release(self, key):
        self.of[key._replace(branch=0)].release(key)


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def ask(endpoint, messages, **fields):
    """The model's reply, through a blocking client."""
    body = json.dumps({"model": endpoint.model, "messages": messages, **fields}).encode()
    headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, headers)
    ) as reply:
        return json.load(reply)["choices"][0]["message"]


@contextlib.asynccontextmanager
async def open_runner(agent, sampler, *, environment=None, env=None, data=None, tokenizer=QWEN, **settings):
    """`agent` is a function, or a command line."""
    named = {"agent_command": agent} if isinstance(agent, str) else {"agent": "given"}
    env, environment = EnvConfig(**named, **(env or {})), environment or Environment()
    runner = AgentRunner(
        RolloutConfig(**{"episode_timeout": 120, **settings}),
        find_agent(env, None if isinstance(agent, str) else agent),
        HiddenColumns(DataConfig(**(data or {}))),
        chat=Chat(tokenizer, [], thinking=False),
        sampler=sampler,
        pool=ToolPool(ToolsConfig(), arguments=[f"api_key={SECRET}"]),
        environment=environment,
        scorer=Scorer(env, environment),
    )
    try:
        yield runner
    finally:
        await runner.close()


def play_all(agent, sampler, tasks, **settings):
    async def main():
        async with open_runner(agent, sampler, **settings) as runner:
            keys = (KEY._replace(number=number) for number in range(len(tasks)))
            return await asyncio.gather(*(runner.run(task, key, 0.7) for task, key in zip(tasks, keys, strict=True)))

    episodes = asyncio.run(main())
    for episode in episodes:
        json.dumps(episode.record(), ensure_ascii=False, allow_nan=False).encode()
        assert episode.scored == (episode.end_reason != "fault") == (not episode.fault)
        assert (episode.end_reason == "error") == bool(episode.error)
    return episodes


def play(agent, *turns, task=TASK, **settings):
    return play_all(agent, Scripts(*turns), [task], **settings)[0]
