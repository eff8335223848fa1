"""Branches, stop strings and `max_tokens` with the embedded sampler, against transformers."""

import asyncio
import dataclasses

import numpy as np
import pytest
import torch
from episode_bench import KEY, TASK
from generating import drive, make_sampler
from tiny_models import torch_logprobs, torch_model

from mtgrpo_jax import Environment, Episode
from mtgrpo_jax.agents.endpoint.calls import Call
from mtgrpo_jax.agents.endpoint.recording import RecordingModel
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import EnvConfig, RolloutConfig, ToolsConfig
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.rollout.episodes import EpisodeRunner
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.tools import ToolPool

CONFIG = RolloutConfig(max_turns=6, max_turn_tokens=100, max_episode_tokens=512, max_prompt_tokens=200)
GO_ON = {"role": "user", "content": "Go on."}


class Forgetting(Environment):
    async def reply(self, episode):
        return f"Step {len(episode.turns)}."

    async def rewrite_history(self, episode, messages):
        return [messages[0], *messages[3:]] if len(messages) > 5 else None


async def agent(transcript):
    """Goes on after `max_tokens` and after a stop string, asks two side questions at once, and forks."""

    async def after(messages, **fields):
        said = await transcript.complete(Call(messages, **fields))
        return [*messages, {"role": "assistant", "content": said.content}, GO_ON]

    first = await after(TASK.messages, max_tokens=5)
    second = await after(first, stop=tuple("abcdefghijklmnopqrstuvwxyz"))
    await asyncio.gather(after([GO_ON], max_tokens=9), after([GO_ON], max_tokens=9))
    await after(second, stop=("never said",))
    await after(first, max_tokens=9)
    transcript.write(episode := Episode(TASK))
    transcript.close()
    return episode


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3", marks=pytest.mark.soak)])
def test_every_sequence_has_the_log_probs_of_transformers(tiny_model, family):
    sampler, _ = make_sampler(tiny_model(family))
    chat, chatty = (Chat(byte_tokenizer(), [], thinking=False, stop_ids=ids) for ids in ((), range(0, 256, 4)))
    agents = [agent(RecordingModel(CONFIG, chat, sampler, KEY._replace(number=n), 1.0)) for n in range(2)]
    parts = {"environment": Forgetting(), "scorer": Scorer(EnvConfig(), Environment()), "pool": ToolPool(ToolsConfig())}
    runner = EpisodeRunner(CONFIG, chat=chatty, sampler=sampler, **parts)
    *of_agents, own = episodes = drive(sampler, [*agents, runner.run(TASK, KEY, 1.0)])

    assert [[turn.sequence for turn in each.turns] for each in of_agents] == [[0, 0, 1, 2, 0, 3]] * 2
    assert [turn.sequence for turn in own.turns] == [0, 0, 0, 1, 2, 3]
    assert any(each.turns[4].end - each.turns[4].start > 64 for each in of_agents)  # so it came in two pieces
    for episode in episodes:
        for number, sequence in enumerate(episode.sequences):
            turns = [dataclasses.replace(turn, sequence=0) for turn in episode.turns if turn.sequence == number]
            alone = Episode(TASK, token_ids=sequence.token_ids, turns=turns)
            with torch.no_grad():
                wanted = torch_logprobs(torch_model(tiny_model(family)), [alone])
            np.testing.assert_allclose(np.array(sequence.logprobs)[alone.sampled_positions], wanted, atol=1e-4)
    sampler.work()
    assert not sampler._index.holders()
