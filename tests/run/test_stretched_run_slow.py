"""A whole run with `model.yarn_factor`: what it exports, and what may follow it."""

import json

import pytest
from in_process import train

from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.run.exports import export_checkpoint
from mtgrpo_jax.run.model_names import with_model

SFT_ALONE = {"train.steps": 0, "eval.enabled": False, "sft.steps": 1, "sft.batch_size": 1}
STRETCHED = SFT_ALONE | {"model.yarn_factor": 2, "model.offload_activations": True}


@pytest.mark.slow
def test_the_factor_reaches_the_export_and_all_that_start_from_the_run(tmp_path):
    run = tmp_path / "run"
    assert "model.yarn_factor=2." in train(run, SFT_ALONE | {"rollout.max_episode_tokens": 40000}, status=1)
    train(run, STRETCHED)
    wanted = find_model(str(run / "random_model")).stretched(2)
    for export in (run / "export", export_checkpoint(run, output=tmp_path / "again")):
        assert find_model(str(export)).architecture == wanted.architecture
        assert json.loads((export / "adapter" / "hf_overrides.json").read_text()) == wanted.hf_overrides
    for name in (str(run), str(run / "export" / "adapter")):
        assert with_model(resolve(), name).model.yarn_factor == 2
        assert with_model(resolve({"model.yarn_factor": 4}), name).model.yarn_factor == 4
        said = train(tmp_path / "next", SFT_ALONE | {"model.init_from": name}, status=1)
        assert "was trained with model.yarn_factor=2" in said
    assert "model.yarn_factor (was 2.0, now 1.0)" in train(run, SFT_ALONE | {"sft.steps": 2}, status=1)
