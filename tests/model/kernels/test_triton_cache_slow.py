"""Requests through the planner of spans and the sampler's attention kernel, in the interpreter."""

import dataclasses

import numpy as np
import pytest
from generating import drive, make_sampler

from mtgrpo_jax.sampling.embedded import bursts
from mtgrpo_jax.sampling.embedded.sampler import EmbeddedSampler
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling


@pytest.mark.slow
def test_rows_that_share_two_levels_and_end_at_different_times_sample_the_ids_of_single_passes(tiny_model, monkeypatch):
    monkeypatch.setattr(bursts, "STEPS", 3)
    one_by_one, learner = make_sampler(tiny_model("qwen3"))
    with_kernel = EmbeddedSampler(dataclasses.replace(learner.spec, cache_kernel=True), learner.config.rollout)
    with_kernel.set_weights(learner.weights, 0)
    prompts = [[*range(140), *[task] * 40] for task in (1, 2, 1, 2, 1)] + [[5] * 9]

    def sample(sampler):
        limits = [Sampling(8 - n, 1.0, 1.0, frozenset()) for n in range(len(prompts))]
        return drive(
            sampler, [sampler.generate(EpisodeKey(0, "", 0, 0, n), p, limits[n]) for n, p in enumerate(prompts)]
        )

    for ours, wanted in zip(sample(with_kernel), sample(one_by_one), strict=True):
        assert ours.ids == wanted.ids
        np.testing.assert_allclose(ours.logprobs, wanted.logprobs, atol=1e-4)
