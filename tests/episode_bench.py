"""The real episode loop between a scripted sampler and a real MCP server."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

from chat_families import encode, tokenizer_of

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import EnvConfig, RolloutConfig, ToolsConfig
from mtgrpo_jax.episode import Task
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.episodes import EpisodeRunner
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation
from mtgrpo_jax.tools import ToolPool

TASK = Task("t7", [{"role": "user", "content": "Say it."}], ["hello"])
KEY = EpisodeKey(seed=0, phase="grpo", step=1, group=2, number=3)
SECRET = "sk-0123456789abcdefghij"
QWEN = tokenizer_of("qwen3")


class Script:
    """A sampler that says what it is told: texts, lists of ids, or None to hang."""

    def __init__(self, *turns, tokenizer=QWEN, versions=()):
        self.turns = [encode(tokenizer, t + tokenizer.eos_token) if isinstance(t, str) else t for t in turns]
        self.versions, self.asked, self.released = versions or [0] * len(turns), [], []
        self.keys = []

    async def generate(self, key, ids, sampling):
        number = len(self.asked)
        self.keys.append(key)
        self.asked.append((list(ids), sampling))
        if self.turns[number] is None:
            await asyncio.Event().wait()
        sampled = self.turns[number][: sampling.max_tokens]
        return Generation(sampled, [-1.0 - number] * len(sampled), self.versions[number])

    def release(self, key):
        self.released.append(key)


class Bench:
    def __init__(self, loop, pool):
        self.loop, self.pool = loop, pool

    def start(self, script, environment=None, env=None, tokenizer=QWEN, task=TASK, stop_ids=(), **settings):
        self.chat = Chat(tokenizer, self.pool.schemas, thinking=settings.get("thinking", False), stop_ids=stop_ids)
        environment = environment or Environment()
        config = RolloutConfig(**{"max_prompt_tokens": 4000, "max_episode_tokens": 8000, **settings})
        scorer = Scorer(env or EnvConfig(), environment)
        runner = EpisodeRunner(
            config, chat=self.chat, sampler=script, pool=self.pool, environment=environment, scorer=scorer
        )
        return runner.run(task, KEY, 0.7)

    def run(self, script, *arguments, **settings):
        try:
            episode = self.loop.run(self.start(script, *arguments, **settings))
        finally:
            assert script.released == list(dict.fromkeys(script.keys))
        json.dumps(episode.record(), ensure_ascii=False, allow_nan=False).encode()
        for number, sequence in enumerate(episode.sequences):
            assert len(sequence.logprobs) == len(sequence.token_ids)
            assert not episode.turns or episode.sampled_in(number)[-1] == len(sequence.token_ids) - 1
        assert episode.scored == (episode.end_reason != "fault") == (not episode.fault)
        assert (episode.end_reason == "error") == bool(episode.error)
        return episode

    def total(self):
        async def ask():
            async with self.pool.session() as tools:
                return int((await tools.call("add", {"amount": 0})).text)

        return self.loop.run(ask())


@contextlib.contextmanager
def open_bench(folder, given=(), **settings):
    script = Path(__file__).parent / "rollout" / "counter_server.py"
    server = {"command": sys.executable, "args": [str(script)], "env": {"API_KEY": SECRET}}
    (folder / "servers.json").write_text(json.dumps({"mcpServers": {"counter": server}}))
    pool = ToolPool(ToolsConfig(str(folder / "servers.json"), retries=0, call_timeout=20, **settings), given=given)
    with asyncio.Runner() as loop:
        loop.run(pool.__aenter__())
        try:
            yield Bench(loop, pool)
        finally:
            loop.run(pool.__aexit__())
