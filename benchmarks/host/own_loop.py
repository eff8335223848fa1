"""Rollouts in our own loop, against an MCP server in another process, and their way to the trees of an update.

`rollout_cpu_s` counts all of this process from the first prompt to the last reward: templates, tokenising, reading
replies, the MCP client and scoring. It leaves out the server's process.
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.host.learning import to_trees
from benchmarks.host.measuring import Figures, Size, cpu_seconds
from benchmarks.host.workload import Workload
from mtgrpo_jax.agents import make_runner
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.tools import ToolPool


def with_20_tools(size: Size) -> Figures:
    workload = Workload(size, tools=20)
    groups, figures = asyncio.run(play_in_our_loop(workload, Environment()))
    return figures | to_trees(groups, workload.config)


def with_200_tools(size: Size) -> Figures:
    return asyncio.run(play_in_our_loop(Workload(size, tools=200), Environment()))[1]


async def play_in_our_loop(workload: Workload, environment: Environment) -> tuple[list[list[Episode]], Figures]:
    server = {
        "command": sys.executable,
        "args": ["-m", "benchmarks.host.server", str(len(workload.schemas))],
        "env": {"PYTHONPATH": os.environ["PYTHONPATH"]},
    }
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "servers.json")).write_text(json.dumps({"mcpServers": {"texts": server}}))
        tools = ToolsConfig(str(file), allow=("texts.*",), shared=("texts",), max_result_chars=10**6, call_timeout=600)
        async with ToolPool(tools) as pool:
            scorer = Scorer(workload.config.env, environment)
            chat = Chat(workload.tokenizer, pool.schemas, thinking=False)
            parts = {"chat": chat, "sampler": workload.sampler, "pool": pool, "environment": environment}
            with cpu_seconds(figures, "rollout_cpu_s"):
                groups = await workload.play(make_runner(workload.config, None, scorer=scorer, **parts))
    episodes = [episode for group in groups for episode in group]
    with cpu_seconds(figures, "scoring_cpu_s"):  # once more, to show its share
        for episode in episodes:
            await scorer.score(episode)
    figures["tokens_per_episode"] = sum(episode.turns[-1].end for episode in episodes) / len(episodes)
    return groups, figures
