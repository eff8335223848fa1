"""The embedded sampler with recurrent layers, whose states it keeps at forks and across tool calls."""

import numpy as np
import pytest
import torch
from generating import RESULT, drive, make_sampler, three_turns, twelve_episodes
from tiny_models import perturb, torch_logprobs, torch_model

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.sampling.embedded import admission, bursts
from mtgrpo_jax.sampling.embedded import sampler as embedded
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling

pytestmark = pytest.mark.usefixtures("few_shapes")


def logprobs(episodes):
    return [p for episode in episodes for p in episode.logprobs]


@pytest.fixture(scope="module")
def played(tiny_model, few_shapes):
    sampler, learner = make_sampler(tiny_model("qwen3_5"))
    return sampler, learner, twelve_episodes(sampler)


def test_it_agrees_with_transformers_and_the_trainer_and_computes_a_shared_prompt_once(tiny_model, played):
    sampler, learner, episodes = played
    with torch.no_grad():
        wanted = torch_logprobs(torch_model(tiny_model("qwen3_5")), episodes, 0.7)
    np.testing.assert_allclose(logprobs(episodes), wanted, atol=1e-4)
    np.testing.assert_allclose(learner.logprobs(episodes, 0.7), wanted, atol=1e-4)
    assert sampler.computed_tokens == 300 + 3 + sum(len(episode.token_ids) - 301 for episode in episodes)

    before, (late,) = sampler.computed_tokens, drive(sampler, [three_turns(sampler, 7, 0)])
    assert sampler.computed_tokens - before == len(late.token_ids) - 300  # the state at the fork is still there
    assert sampler.recomputed_tokens == 0
    np.testing.assert_allclose(late.logprobs, learner.logprobs([late], 0.7), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "devices"),
    [
        ({"rollout.cache_tokens": 512, "rollout.max_rows": 3}, 1),
        pytest.param({"mesh.data": 2, "mesh.tensor": 2}, 8, marks=pytest.mark.soak),
    ],
    ids=["evicting slots and states", "2x2x2"],
)
def test_it_samples_the_same_wherever_it_runs(tiny_model, played, monkeypatch, settings, devices):
    *_, wanted = played
    monkeypatch.setattr(embedded, "state_count", lambda rows: rows + 1)
    sampler, _ = make_sampler(tiny_model("qwen3_5"), settings, devices)
    monkeypatch.setattr(admission, "LONGEST_PATIENCE", 0)  # as if all tools were slow
    episodes = twelve_episodes(sampler, order=-1)
    assert [episode.token_ids for episode in episodes] == [episode.token_ids for episode in wanted]
    np.testing.assert_allclose(logprobs(episodes), logprobs(wanted), atol=1e-4)
    if devices == 1:
        assert sampler.computed_tokens > 303 + sum(len(episode.token_ids) - 301 for episode in episodes)
        assert sampler.recomputed_tokens > 0


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_new_weights_start_from_new_states(tiny_model, family):
    sampler, learner = make_sampler(tiny_model(family))

    def swap_after_one_burst():
        if sampler.computed_tokens == len(RESULT) + bursts.STEPS:
            sampler.set_weights(perturb(learner, 0.05).weights, 1)

    request = sampler.generate(EpisodeKey(0, "grpo", 1, 0, 0), RESULT, Sampling(24, 1.0, 1.0, frozenset()))
    (generation,) = drive(sampler, [request], swap_after_one_burst)
    episode = Episode(Task("", []), token_ids=RESULT + generation.ids, turns=[Turn(45, 69)])
    gaps = np.abs(learner.logprobs([episode], 1.0) - generation.logprobs)
    assert gaps[:16].mean() > 0.05
    assert gaps[16:].max() < 1e-4
