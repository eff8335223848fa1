"""A step's tasks, and a sampler that answers them at once. A third of a turn's tokens are sampled."""

import asyncio
import collections
import json
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from benchmarks.host import texts
from benchmarks.host.measuring import Size
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import Config, EnvConfig, RolloutConfig
from mtgrpo_jax.episode import Episode, Task
from mtgrpo_jax.rollout.runner import Runner
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling
from mtgrpo_jax.system.concurrency import gather_or_cancel

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CALL_TOKENS, _FRAME_TOKENS = 42, 32  # of a tool call, and of the template and heading round its result
_THOUGHTS = 256  # different texts that the model writes before a call


class Workload:
    """All that can be made before the clock starts."""

    def __init__(self, size: Size, tools: int) -> None:
        self.size = size
        self.tokenizer: Any = AutoTokenizer.from_pretrained(TOKENIZER)
        self.schemas = texts.tool_schemas(tools)
        rng = random.Random(1)
        self.tasks = [
            Task(f"task-{group}", [{"role": "user", "content": texts.prose(rng, 600)}], answers=["yes"])
            for group in range(size.episodes // size.group_size)
        ]
        self.config = Config(
            rollout=RolloutConfig(
                max_turns=size.turns,
                max_turn_tokens=size.tokens,
                max_prompt_tokens=200 * tools + 1000,
                max_episode_tokens=200 * tools + size.tokens * 5 // 4,
                episode_timeout=3600,
            ),
            env=EnvConfig(rewards=("exact_match", "format")),
        )
        prompt = Chat(self.tokenizer, texts.tool_schemas(20), thinking=False).prompt(self.tasks[0].messages)
        per_turn = (size.tokens - len(prompt)) / (size.turns - 2 / 3)  # the last turn gets no result
        self.sampler = InstantSampler(self._replies(sampled=round(per_turn / 3), returned=round(per_turn * 2 / 3)))

    async def play(self, runner: Runner) -> list[list[Episode]]:
        """Plays and scores all episodes at once."""

        async def play_group(number: int, task: Task) -> list[Episode]:
            keys = (EpisodeKey(0, "grpo", 0, number, index) for index in range(self.size.group_size))
            group = await gather_or_cancel(runner.run(task, key, 1.0) for key in keys)
            await runner.score_group(group)
            return group

        groups = await gather_or_cancel(play_group(number, task) for number, task in enumerate(self.tasks))
        for episode in (episode for group in groups for episode in group):
            is_whole = len(episode.turns) == self.size.turns and all(call.ok for call in episode.calls)
            assert is_whole and episode.scored, (episode.end_reason, episode.fault, episode.error, episode.calls[-1:])
        return groups

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def _replies(self, sampled: int, returned: int) -> dict[tuple[int, int], list[np.ndarray]]:
        """The ids of each turn, by the episode's group and index."""
        size, rng = self.size, random.Random(2)
        chars_per_token = [20_000 / len(self._encode(kind(rng, 20_000))) for kind in texts.KINDS]
        length = max(1, sampled - _CALL_TOKENS)
        thoughts = [self._encode("I think: " + texts.prose(rng, 8 * length))[:length] for _ in range(_THOUGHTS)]

        def reply(episode: int, turn: int) -> np.ndarray:
            seed = episode * size.turns + turn
            chars = max(1, round((returned - _FRAME_TOKENS) * chars_per_token[seed % len(texts.KINDS)]))
            call = {"name": rng.choice(self.schemas)["function"]["name"], "arguments": {"seed": seed, "chars": chars}}
            if turn < size.turns - 1:
                ids = rng.choice(thoughts) + self._encode(f"\n<tool_call>\n{json.dumps(call)}\n</tool_call>")
            else:
                ids = self._encode("yes" if episode % 2 else "no")
            return np.array([*ids, self.tokenizer.eos_token_id], np.int32)

        return {
            divmod(episode, size.group_size): [reply(episode, turn) for turn in range(size.turns)]
            for episode in range(size.episodes)
        }


class InstantSampler:
    """Gives each episode its replies in order, as new Python numbers, which a real sampler's are too."""

    def __init__(self, replies: dict[tuple[int, int], list[np.ndarray]]) -> None:
        self._replies = replies
        self._turns: collections.Counter[tuple[int, int]] = collections.Counter()

    async def generate(self, key: EpisodeKey, ids: Sequence[int], sampling: Sampling) -> Generation:
        await asyncio.sleep(0)
        episode = key.group, key.number
        reply = self._replies[episode][self._turns[episode]]
        self._turns[episode] += 1
        return Generation(reply.tolist(), (reply / -50_000).tolist(), version=0)

    def release(self, key: EpisodeKey) -> None:
        pass
