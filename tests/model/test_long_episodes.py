"""`model.yarn_factor` against transformers, and offloading and the MLP in pieces against the plain gradient."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from generating import make_sampler, twelve_episodes
from published_models import MODELS
from tiny_models import (
    build_model,
    flat,
    make_learner,
    perturb,
    random_groups,
    relative_error,
    torch_logprobs,
    torch_model,
)

from mtgrpo_jax import UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.learn import step
from mtgrpo_jax.learn.losses import Objective, Targets
from mtgrpo_jax.learn.trees import pack
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.model.files.teacher_source import find_teacher

EPISODES = flat(random_groups(0, longest_turn=40))
STRETCHED = {"model.yarn_factor": 4}


def by_transformers(folder, episodes, temperature=1.0):
    with torch.no_grad():
        return torch_logprobs(torch_model(folder), episodes, temperature).numpy()


def with_config(folder, copy, config):
    shutil.copytree(folder, copy)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def published(tmp_path, name, **changes):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name][0] | changes))
    return find_model(str(tmp_path))


def test_the_trainer_and_the_sampler_match_transformers_with_yarn_written_by_hand(tiny_model, tmp_path):
    config = json.loads((tiny_model("qwen3") / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    by_hand = with_config(tiny_model("qwen3"), tmp_path / "model", config)
    sampler, learner = make_sampler(tiny_model("qwen3"), STRETCHED)
    episodes = twelve_episodes(sampler)[:2]
    wanted = by_transformers(by_hand, episodes, 0.7)
    assert np.abs(wanted - by_transformers(tiny_model("qwen3"), episodes, 0.7)).max() > 0.05
    assert np.abs(learner.logprobs(episodes, 0.7) - wanted).max() < 1e-4
    assert np.abs(np.concatenate([episode.logprobs for episode in episodes]) - wanted).max() < 1e-4


@pytest.mark.parametrize("form", ["older", "qwen3_5", "multimodal", "gpt_oss"])
def test_transformers_reads_the_stretched_config_and_the_overrides_as_we_do(tiny_model, tmp_path, form):
    if form == "multimodal":
        folder = build_model(tmp_path / "base", "qwen3_5", multimodal=True)
    elif form == "older":
        config = json.loads((tiny_model("qwen2") / "config.json").read_text())
        del config["rope_parameters"]
        older = config | {"rope_theta": 500.0, "rope_scaling": None}
        folder = with_config(tiny_model("qwen2"), tmp_path / "base", older)
    else:
        folder = tiny_model(form)
    source = find_model(str(folder)).stretched(64)
    assert source.positions == 64 * 4096
    assert ("rope_scaling" in source.text_config) == (form == "older")
    written = with_config(folder, tmp_path / "written", source.hf_config)
    assert find_model(str(written)).stretched(64).architecture == source.architecture
    for place, overrides in ((written, {}), (folder, source.hf_overrides)):
        config = transformers.AutoConfig.from_pretrained(place, **overrides).get_text_config()
        frequencies, gain = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)
        np.testing.assert_allclose(source.architecture.rope_frequencies, frequencies, rtol=1e-5)
        assert source.architecture.rope_gain == pytest.approx(gain)


def test_qwen3_gets_the_settings_that_its_makers_give_and_the_message_names_the_factor(tmp_path):
    source = published(tmp_path, "Qwen/Qwen3-8B", max_position_embeddings=40960)
    source.check_positions(40960)
    with pytest.raises(UserError, match=r"40960 positions.* model.yarn_factor=4\."):
        source.check_positions(131072)
    assert source.stretched(4).rope_config["original_max_position_embeddings"] == 32768
    source.stretched(4).check_positions(131072)
    with pytest.raises(UserError, match=r"131072 positions.* model.yarn_factor=5\."):
        source.stretched(4).check_positions(131073)


def test_what_yarn_cannot_stretch_is_refused(tiny_model, tmp_path):
    with pytest.raises(UserError, match="has the rope scaling llama3"):
        find_model(str(tiny_model("llama"))).stretched(2)
    with pytest.raises(UserError, match=r"Set it to 4096 or less\.$"):
        find_model(str(tiny_model("llama"))).check_positions(5000)
    with pytest.raises(UserError, match="would shrink this model, which has YaRN with a factor of 32"):
        published(tmp_path, "openai/gpt-oss-20b").stretched(2)
    with pytest.raises(UserError, match="needs max_position_embeddings"):
        published(tmp_path, "Qwen/Qwen3-8B").stretched(2)


@pytest.mark.parametrize(("tokens", "positions"), [(4096, 4096), (4097, 16384)])
def test_a_teacher_is_stretched_only_if_the_episodes_need_it(tiny_model, tmp_path, tokens, positions):
    config = resolve(STRETCHED | {"teacher.name": str(tiny_model("qwen2")), "rollout.max_episode_tokens": tokens})
    assert find_teacher(config, tmp_path).base.positions == positions


def lowered_and_gradient(folder, settings, devices):
    learner = perturb(make_learner(folder, {"model.lora_rank": 4} | settings, devices=devices))
    spec, trained = learner.spec, learner.state.trained
    chunks = bool(spec.architecture.recurrent)
    (batch,) = pack(EPISODES[:4], budget=512, trees=spec.layout.trees, rows=False, chunks=chunks)
    trees, targets = spec.layout.put((batch.trees, Targets(weight=np.float32(batch.places >= 0))), "trees")
    arguments = step.zero_gradient(spec), trained, learner.frozen, trees, targets, 1.0, np.zeros(2, np.uint32)
    traced = step.accumulate.trace(spec, Objective("sft"), *arguments)
    gradient, _ = traced.lower().compile()(*arguments)
    return str(traced.jaxpr), jax.device_get(gradient)


@pytest.mark.parametrize(
    ("family", "settings", "devices"),
    [
        ("qwen3", {"model.dtype": "bfloat16"}, 1),
        pytest.param("qwen3_5", {"model.recompute": False, "mesh.tensor": 2}, 4, marks=pytest.mark.soak),
    ],
)
def test_offloading_changes_no_gradient(tiny_model, family, settings, devices):
    plain_program, plain = lowered_and_gradient(tiny_model(family), settings, devices)
    offloading = settings | {"model.offload_activations": True}
    program, offloaded = lowered_and_gradient(tiny_model(family), offloading, devices)
    assert "<host>" in program and "<host>" not in plain_program
    assert relative_error(offloaded, plain) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(("family", "rank", "devices"), [("qwen3", 0, 2), ("qwen3_moe", 4, 1)])
def test_the_mlp_in_pieces_changes_no_gradient(tiny_model, monkeypatch, family, rank, devices):
    whole_program, whole = lowered_and_gradient(tiny_model(family), {"model.lora_rank": rank}, devices)
    monkeypatch.setattr("mtgrpo_jax.model.decoder.MOST_MLP_NODES", 48)
    another_spec = {"model.lora_rank": rank, "model.offload_activations": True}  # or JAX would reuse the program
    program, in_pieces = lowered_and_gradient(tiny_model(family), another_spec, devices)
    assert program.count("scan[") > whole_program.count("scan[")
    assert relative_error(in_pieces, whole) < 1e-5
