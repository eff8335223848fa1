"""An episode's time limit beside the embedded sampler's queue. The event loop's clock is moved by hand."""

import asyncio

import pytest
from tiny_models import make_learner

from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.rollout.failures import EpisodeError
from mtgrpo_jax.rollout.timed_sampler import TimedSampler
from mtgrpo_jax.sampling.embedded import sampler as embedded
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling
from mtgrpo_jax.tools import ToolFault

LIMIT, NEVER = 100, 10_000


class OneTokenEachSecond:
    def advance(self, weights, requests):
        for request in requests:
            request.ids.append(1)
            request.logprobs.append(0.0)
        return len(requests)


@pytest.fixture
def play(tiny_model, monkeypatch):
    """Plays episodes, each given as its reply's tokens and its seconds in a tool, on a sampler with one row."""
    monkeypatch.setattr(embedded, "_make_stepper", lambda *_: OneTokenEachSecond())
    sampler = embedded.EmbeddedSampler(make_learner(tiny_model("qwen3"), {}).spec, RolloutConfig(max_rows=1))
    timed = TimedSampler(sampler, LIMIT)

    async def episode(number, tokens, tool_seconds):
        async with timed.deadline(key := EpisodeKey(0, "grpo", 0, 0, number)):
            await timed.generate(key, [0], Sampling(tokens, 1.0, 1.0, frozenset()))
            await asyncio.sleep(tool_seconds)

    async def play_all(episodes):
        now = 0
        asyncio.get_running_loop().time = lambda: now
        endings = asyncio.gather(*(episode(n, *each) for n, each in enumerate(episodes)), return_exceptions=True)
        while not endings.done():
            sampler.work()
            now += 1
            for _ in range(8):
                await asyncio.sleep(0)
        return [ending and type(ending) for ending in endings.result()]

    return lambda *episodes: asyncio.run(play_all(episodes))


def test_waiting_for_a_place_costs_an_episode_none_of_its_time(play):
    assert play(*[(40, 40)] * 5) == [None] * 5


def test_the_clock_goes_on_once_the_episode_has_its_place(play):
    assert play((80, 0), (40, 70), (1000, 0), (40, NEVER)) == [None, EpisodeError, ToolFault, EpisodeError]
