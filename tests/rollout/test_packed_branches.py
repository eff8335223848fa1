"""Branches take little memory and little tokenising, and read as plain lists all the same."""

import asyncio
import copy
import json
import pickle
import random

import pytest
from episode_bench import KEY, QWEN, TASK, Script

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.words import Words
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.packed import Packed, common_length
from mtgrpo_jax.rollout.transcript import Transcript

TURNS = 12


def at_the_end(messages):
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + " Go on."}]


def at_the_start(messages):
    return [messages[0] | {"content": f"{len(messages)} so far."}, *messages[1:]]


def in_each_reply(messages):
    return [each | {"content": "Said."} if each["role"] == "assistant" else each for each in messages]


def played(rewrite):
    """Returns the episode, the sampler's record of what it was asked, and the whole history."""
    script, chat = Script(*(f"Reply {turn}." for turn in range(TURNS))), Chat(QWEN, [], thinking=False)
    transcript = Transcript(RolloutConfig(max_turns=TURNS, max_episode_tokens=50_000), script, KEY, 1.0)
    messages = list(TASK.messages)
    for turn in range(TURNS):
        _, reply = asyncio.run(transcript.sample(transcript.context(chat, None, rewrite(messages))))
        messages += [reply.message(), {"role": "user", "content": f"Result {turn}. " * 50}]
    transcript.write(episode := Episode(TASK))
    return episode, script, messages


@pytest.mark.parametrize("rewrite", [at_the_end, at_the_start, in_each_reply])
def test_a_branch_reads_as_lists_of_what_the_sampler_saw_and_each_text_is_tokenised_about_once(rewrite, monkeypatch):
    lengths, encode = [], Words.encode
    monkeypatch.setattr(Words, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    episode, script, messages = played(rewrite)
    assert len(episode.sequences) == TURNS
    for number, sequence in enumerate(episode.sequences):
        asked, sampled = script.asked[number][0], script.turns[number]
        assert json.loads(json.dumps(sequence.token_ids)) == sequence.token_ids == asked + sampled
        assert sequence.logprobs == [0.0] * len(asked) + [-1.0 - number] * len(sampled)
        assert QWEN.decode(asked).count("Result") == 50 * number
    assert episode == copy.deepcopy(episode) == pickle.loads(pickle.dumps(episode))
    assert 0 < sum(lengths) < 2.5 * sum(len(message["content"]) for message in messages)


def test_branches_hold_the_ids_that_they_start_with_only_once():
    episode = played(at_the_end)[0]
    arrays = {id(ids): ids for branch in episode.branches for ids, _ in branch.stored("token_ids").pieces}
    assert sum(map(len, arrays.values())) < 1.1 * episode.lengths[-1] < sum(episode.lengths) / 4


def test_packed_rows_behave_as_lists_do():
    rng, rows = random.Random(0), [(Packed("i"), [])]
    for _ in range(300):
        packed, plain = rng.choice(rows)
        values, count = rng.choices(range(2), k=rng.randrange(700)), rng.randrange(len(plain) + 1)
        longer = (packed.extended(values), plain + values)
        padded = (packed.padded(len(plain) + count), plain + [0] * count)
        rows.append(rng.choice([longer, longer, padded, (packed.prefix(count), plain[:count])]))
        assert common_length(plain, [*plain[:count], 2, *plain[count + 1 :]]) == count
    assert all(
        packed.tolist() == list(packed.joined()) == plain and len(packed) == len(plain) for packed, plain in rows
    )
