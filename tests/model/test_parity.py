"""The decoder against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from tiny_models import FAMILIES, build_model, flat, make_learner, random_groups, torch_logprobs, torch_model

from mtgrpo_jax import Episode, Task, Turn, UserError
from mtgrpo_jax.model.files.source import find_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPISODES = flat(random_groups(0, longest_turn=40))


def gap(folder, episodes=EPISODES, temperature=0.7, settings=()):
    with torch.no_grad():
        wanted = torch_logprobs(torch_model(folder), episodes, temperature).numpy()
    return np.abs(make_learner(folder, settings).logprobs(episodes, temperature) - wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers(tiny_model, family):
    assert gap(tiny_model(family)).max() < 1e-4


def test_smollm2_logprobs_match_transformers():
    text = "<|im_start|>user\nName three rivers.<|im_end|>\n<|im_start|>assistant\nThe Nile, the Rhine and the Po."
    ids = find_model(SMOL).tokenizer().encode(text)
    assert (
        gap(SMOL, [Episode(Task("", []), token_ids=ids, turns=[Turn(1, len(ids))])], 1.0, {"model.lora_rank": 4}).max()
        < 1e-3
    )


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling_matches_transformers_in_the_older_config_form(tmp_path, rope):
    folder = build_model(tmp_path, "qwen2", rope_parameters=rope | {"rope_theta": 500.0}, shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 500.0, "rope_scaling": rope}))
    assert gap(folder).max() < 1e-4


def test_bfloat16_stays_near_float32_and_trains_float32_weights(tiny_model):
    settings = {"model.dtype": "bfloat16", "model.lora_rank": 4}
    assert 1e-4 < gap(tiny_model("qwen3"), settings=settings).mean() < 0.05
    learner = make_learner(tiny_model("qwen3"), settings)
    assert {str(x.dtype) for x in learner.state.trained.values()} == {"float32"}
    assert {str(x.dtype) for x in learner.frozen.values()} == {"bfloat16"}


def test_a_tied_checkpoint_loads_with_a_head_tensor_too(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    assert "lm_head.weight" not in tensors
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    assert gap(folder).max() < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM .* not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\)"),
        ({"intermediate_size": 128}, r"has the shape \(64, 96\)"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
)
def test_a_model_that_we_cannot_run_is_refused_by_name(tiny_model, tmp_path, change, message):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        make_learner(folder)


def test_a_cut_off_download_is_named(tiny_model, tmp_path):
    weights = shutil.copytree(tiny_model("qwen2"), tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        make_learner(weights.parent)


@pytest.mark.parametrize("mesh", [{"mesh.tensor": 4}, {"mesh.data": 3}, {"mesh.fsdp": 2}, {"mesh.fsdp": 0}])
def test_a_mesh_that_does_not_fit_is_refused_with_those_that_do(tiny_model, mesh):
    with pytest.raises(UserError, match=r"tensor=1 with data x fsdp = 8; tensor=2 with data x fsdp = 4\.$"):
        make_learner(tiny_model("qwen2"), mesh, devices=8)


def test_sizes_that_the_mesh_does_not_divide_stay_whole(tmp_path):
    folder = build_model(tmp_path, "qwen2", vocab_size=321)
    with torch.no_grad():
        wanted = torch_logprobs(torch_model(folder), EPISODES).numpy()
    learner = make_learner(folder, {"mesh.tensor": 2}, devices=6)
    np.testing.assert_allclose(learner.logprobs(EPISODES, 1.0), wanted, atol=1e-4)
