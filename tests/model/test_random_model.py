"""`random:FAMILY` writes a folder that transformers reads as the same model."""

import numpy as np
import pytest
import torch
from tiny_models import flat, make_learner, random_groups, torch_logprobs, torch_model

from mtgrpo_jax.model.files.random_model import write_random_model


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_a_random_qwen3_5_gives_the_logprobs_of_transformers(tmp_path, family):
    write_random_model(tmp_path, family, seed=0)
    episodes = flat(random_groups(0))
    with torch.no_grad():
        wanted = torch_logprobs(torch_model(tmp_path), episodes)
    np.testing.assert_allclose(make_learner(tmp_path, {}).logprobs(episodes, 1.0), wanted, atol=1e-4)
