"""Qwen3.5 on real vLLM. Its DeltaNet runs in bfloat16 only, so each gap is set against that of older weights."""

import numpy as np
import pytest
from tiny_models import VOCAB, build_model, make_learner, perturb

from mtgrpo_jax.model.files.export import model_tensors
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.run.exports import write_model
from mtgrpo_jax.sampling.vllm import engine

PROMPT = np.random.default_rng(0).integers(VOCAB, size=150).tolist()  # several chunks of the recurrence
SIZES = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_hidden_layers": 2}
SIZES["layer_types"] = ["linear_attention", "full_attention"]
ALL_WEIGHTS, LORA = {"model.lora_rank": 0}, {"model.lora_rank": 4}
NF4, NUCLEUS = {"model.quantise": "nf4"}, {"rollout.top_p": 0.9}  # the temperature is folded into the weights
EXPERTS = LORA | {"model.lora_targets": ("in_proj_qkv", "up_proj", "experts")}

# vLLM's Qwen3.5 imports torchvision for images. PyPI has no build of it for torch's CPU build, and text never calls it.
TORCHVISION = """
import sys
from unittest.mock import MagicMock

for name in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
    sys.modules[f"torchvision{name}"] = MagicMock(__spec__=__spec__, __version__="0.28.0")
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The multimodal ones are exports. The dense ones have a tied head."""
    folders = {}
    for family in ("qwen3_5", "qwen3_5_moe"):
        folders[f"{family}_text"] = build_model(tmp_path_factory.mktemp("text"), family, **SIZES)
        base = build_model(tmp_path_factory.mktemp("base"), family, multimodal=True, **SIZES)
        learner, source, folders[family] = make_learner(base), find_model(str(base)), tmp_path_factory.mktemp(family)
        weights = perturb(learner).weights
        write_model(folders[family], learner.spec, source, weights, model_tensors(learner.spec, weights), [0])
    return folders


@pytest.fixture
def python_path(tmp_path, monkeypatch):
    """For every server of the test."""
    usual = engine.server_environment
    (tmp_path / "torchvision.py").write_text(TORCHVISION)

    def environment(*arguments):
        variables = usual(*arguments)
        return variables | {"PYTHONPATH": f"{variables['PYTHONPATH']}:{tmp_path}"}

    monkeypatch.setattr(engine, "server_environment", environment)
    return tmp_path


def follows(rig, name):
    """The same prompt after each sync, so that a state which was kept from older weights would show."""
    rig.sync(0)
    for version in (1, 2):
        old = rig.learner.weights
        perturb(rig.learner, 0.05, seed=version)
        rig.sync(version)
        running = [rig.begin(PROMPT, number=number, tokens=16) for number in range(4)]
        generations = [future.result(120) for future in running]
        episodes, sampled = [rig.episode(PROMPT, one) for one in generations], [one.logprobs for one in generations]
        gap, to_old = (
            np.abs(rig.learner.logprobs(episodes, 0.8, weights) - np.ravel(sampled)).mean()
            for weights in (rig.learner.weights, old)
        )
        print(f"{name}: the gap is {gap:.3f}, and {to_old:.3f} to the weights before")
        assert gap < min(0.05, to_old / 5)


@pytest.mark.slow
def test_a_server_on_an_export_follows_adapters_and_whole_weights(rig, start_servers, python_path):
    url = {"vllm.urls": start_servers(["qwen3_5"], NUCLEUS, python_path)["qwen3_5"]}
    for name, route in {"an adapter": LORA, "all weights": ALL_WEIGHTS}.items():
        served = rig("qwen3_5", route | NUCLEUS | url)
        follows(served, name)
        served.engine.close()


@pytest.mark.soak
def test_a_text_only_server_follows_each_part_of_a_packed_projection(rig, start_servers, python_path):
    url = {"vllm.urls": start_servers(["qwen3_5_text"], (), python_path)["qwen3_5_text"]}
    for targets in ("in_proj_qkv,in_proj_a", "in_proj_b,out_proj", "in_proj_z"):
        served = rig("qwen3_5_text", LORA | NF4 | url | {"model.lora_targets": targets.split(",")})
        follows(served, f"{targets} in NF4")
        served.engine.close()


@pytest.mark.soak
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_5_moe_text"])
def test_a_mixture_follows_whole_weights(rig, python_path, family):
    served = rig(family, ALL_WEIGHTS)
    follows(served, f"{family}, all weights")
    served.begin_another_run(EXPERTS | NF4)
    follows(served, f"{family}, experts in NF4")


@pytest.mark.soak
def test_a_mixture_follows_adapters_on_all_but_its_routed_experts(rig, start_servers, python_path, adapters_on_a_cpu):
    url = start_servers(["qwen3_5_moe"], NUCLEUS | adapters_on_a_cpu, python_path)["qwen3_5_moe"]
    follows(rig("qwen3_5_moe", LORA | NUCLEUS | {"vllm.urls": url}), "qwen3_5_moe, an adapter")


@pytest.mark.soak
def test_yarn_reaches_the_decoder_beside_a_vision_tower(rig, models, python_path):
    stretched = rig("qwen3_5", ALL_WEIGHTS | {"model.yarn_factor": 16})
    stretched.sync(0)
    generation = stretched.generate(PROMPT, tokens=32)
    episodes = [stretched.episode(PROMPT, generation)]
    gap, to_unstretched = (
        np.abs(learner.logprobs(episodes, 0.8) - generation.logprobs).mean()
        for learner in (stretched.learner, make_learner(models["qwen3_5"]))
    )
    assert gap < min(0.05, to_unstretched / 2)
