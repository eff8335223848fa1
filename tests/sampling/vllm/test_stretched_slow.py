"""Real vLLM with `model.yarn_factor`, which reaches it as overrides of the model's config."""

import numpy as np
import pytest
from tiny_models import VOCAB, make_learner


@pytest.mark.soak
def test_a_server_samples_beyond_the_models_own_positions_as_the_trainer_scores(rig, models):
    stretched = rig("qwen3", {"model.yarn_factor": 2, "rollout.max_episode_tokens": 4200})
    stretched.sync(0)
    prompt = np.random.default_rng(0).integers(VOCAB, size=4150).tolist()
    generation = stretched.generate(prompt)
    episodes = [stretched.episode(prompt, generation)]
    assert np.abs(stretched.learner.logprobs(episodes, 0.8) - generation.logprobs).max() < 1e-3
    assert np.abs(make_learner(models["qwen3"]).logprobs(episodes, 0.8) - generation.logprobs).max() > 0.02
