"""Episodes of several sequences: with a summary, with a sub-agent whose turns interleave, and with a fork."""

import numpy as np
from tiny_models import VOCAB, awkward_groups

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.agents.endpoint.calls import Call
from mtgrpo_jax.agents.endpoint.recording import RecordingModel
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import Branch
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation


def branched_groups(seed):
    """`awkward_groups`, in which episodes take turns at the three kinds and at staying one sequence."""
    rng, groups = np.random.default_rng(seed), awkward_groups(seed)

    def tokens(most):
        return rng.integers(0, VOCAB, rng.integers(2, most + 1)).tolist()

    def branch(episode, context):
        episode.branches.append(Branch(token_ids=list(context)))
        return len(episode.branches)

    def reply(episode, number):
        sequence = episode.sequences[number]
        sequence.token_ids += tokens(4)
        start = len(sequence.token_ids)
        sequence.token_ids += tokens(6)
        sequence.logprobs += rng.normal(-6, 0.7, len(sequence.token_ids) - len(sequence.logprobs)).tolist()
        reward = float(rng.integers(2)) * (episode.reward != 0.1)  # the group of equal rewards stays one
        episode.turns.append(Turn(start, len(sequence.token_ids), reward=reward, sequence=number))

    def summary(episode):
        shorter = branch(episode, episode.token_ids[:5])
        return [shorter, shorter]

    def sub_agent(episode):
        branch(episode, tokens(6))  # a request that got no reply
        helper = branch(episode, [7, 8, 9, 10])
        return [helper, 0, helper, 0]

    def fork(episode):
        return [branch(episode, episode.token_ids[: episode.turns[0].end]), 0]

    for group in groups:
        for episode in group:
            for number in (summary, sub_agent, fork, lambda _: [])[(episode.group + episode.index) % 4](episode):
                reply(episode, number)
    return groups


def in_turn_order(episode, per_sequence):
    """From a list over the ids of each sequence, the values at the sampled ids."""
    return [value for turn in episode.turns for value in per_sequence[turn.sequence][turn.start : turn.end]]


class _RandomLetters:
    def __init__(self, end_of_turn):
        self._end_of_turn = end_of_turn

    async def generate(self, key, ids, sampling):
        rng = np.random.default_rng(key.entropy(len(ids)))
        return Generation([*rng.integers(64, 90, 4).tolist(), self._end_of_turn], rng.normal(-6, 0.7, 5).tolist(), 0)


async def agents_episode(group, index):
    """As the endpoint records an agent that asks a sub-agent, goes on, forks, and starts again from a summary."""
    chat = Chat(byte_tokenizer(), [], thinking=False, stop_ids=[])
    key, config = EpisodeKey(0, "grpo", 1, group, index), RolloutConfig(max_turns=5)
    transcript = RecordingModel(config, chat, _RandomLetters(chat.end_of_turn), key, 1.0)

    async def ask(history, text):
        messages = [*history, {"role": "user", "content": text}]
        return [*messages, {"role": "assistant", "content": (await transcript.complete(Call(messages))).content}]

    first = await ask([], "go")
    helped = await ask([], "help")
    second = await ask(first, helped[-1]["content"])
    await ask(first, "or")
    await ask([], f"so {second[-1]['content']}")
    transcript.write(episode := Episode(Task(str(group), []), group, index, reward=float(index)))
    return episode
