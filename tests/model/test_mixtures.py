"""Mixtures of experts: routing, MXFP4 and export. Their gradients are in tests/learn, beside the dense models'."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file
from tiny_models import build_model, flat, make_learner, perturb, random_groups, torch_logprobs, torch_model
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mtgrpo_jax import UserError
from mtgrpo_jax.model import experts
from mtgrpo_jax.model.files import export
from mtgrpo_jax.model.files.load import load_adapter
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.model.kernels.blockwise import Window, tree_attention
from mtgrpo_jax.run.exports import write_model

EPISODES = flat(random_groups(0, longest_turn=40))
ON_EXPERTS = {"model.lora_rank": 4, "model.lora_targets": ("q_proj", "experts")}


def torch_gap(model, ours):
    with torch.no_grad():
        return np.abs(torch_logprobs(model, EPISODES).numpy() - ours).max()


def merged_export(folder, learner):
    source, spec, trained = find_model(learner.config.model.name), learner.spec, learner.state.trained
    write_model(folder, spec, source, trained, export.merged_tensors(spec, source.weight_files(), trained), [0])
    return folder


@pytest.fixture(scope="module")
def mxfp4(tiny_model, tmp_path_factory):
    """A checkpoint with random packed experts, and one with what transformers unpacks them to."""
    packed, plain = (shutil.copytree(tiny_model("gpt_oss"), tmp_path_factory.mktemp("oss") / "model") for _ in "ab")
    rng, tensors, unpacked = np.random.default_rng(0), load_file(plain / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = rng.integers(0, 256, (count, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(119, 124, blocks.shape[:-1], np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(*map(torch.tensor, (blocks, scales)), dtype=torch.float32).numpy()
    save_file(tensors, packed / "model.safetensors", metadata={"format": "pt"})
    save_file(load_file(plain / "model.safetensors") | unpacked, plain / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((packed / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain


def test_mxfp4_stays_packed_and_gives_the_logprobs_of_transformers(mxfp4, tmp_path):
    packed, plain = mxfp4
    learner = make_learner(packed, {"model.lora_rank": 4, "mesh.tensor": 2}, devices=4)
    assert learner.spec.lora_targets == ("q_proj", "k_proj", "v_proj", "o_proj")
    held = {name: x for name, x in learner.frozen.items() if "experts" in name and "bias" not in name}
    assert sum(x.addressable_shards[0].data.nbytes for x in held.values()) == 2 * 8 * 3 * 64 * 64 * 17 / 32 / 4
    assert torch_gap(torch_model(plain), learner.logprobs(EPISODES, 1.0)) < 1e-4

    before, after = (load_file(f / "model.safetensors") for f in (packed, merged_export(tmp_path, perturb(learner))))
    assert before.keys() == after.keys()
    changed = {name.split(".")[-2] for name in before if not np.array_equal(before[name], after[name])}
    assert changed == set(learner.spec.lora_targets)
    assert find_model(str(tmp_path)).architecture.mxfp4


def test_mxfp4_unpacks_to_exactly_the_values_of_transformers_when_it_is_trained(mxfp4):
    packed, plain = mxfp4
    learner = make_learner(packed)
    ours, theirs = dict(export.model_tensors(learner.spec, learner.weights)), load_file(plain / "model.safetensors")
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_experts_exports_for_peft_and_merges_for_transformers(tiny_model, mxfp4, tmp_path, family):
    base, plain = mxfp4 if family == "gpt_oss" else [tiny_model(family)] * 2
    learner = perturb(make_learner(base, ON_EXPERTS))
    ours, folder = learner.logprobs(EPISODES, 1.0), merged_export(tmp_path, learner)
    assert not learner.spec.merges_cheaply
    assert torch_gap(torch_model(plain), ours) > 1e-2
    assert torch_gap(torch_model(folder), ours) < 1e-4
    assert torch_gap(peft.PeftModel.from_pretrained(torch_model(plain), folder / "adapter"), ours) < 1e-4
    np.testing.assert_equal(*jax.device_get((load_adapter(learner.spec, folder / "adapter"), learner.state.trained)))


def test_a_mixture_exports_the_tensors_that_it_loaded(tiny_model):
    learner = make_learner(tiny_model("qwen3_moe"), devices=4)
    saved = load_file(tiny_model("qwen3_moe") / "model.safetensors")
    np.testing.assert_equal(dict(export.model_tensors(learner.spec, learner.weights)), saved)


def test_work_follows_the_active_experts_and_none_is_dropped_when_all_choose_the_same(tmp_path, monkeypatch):
    folder = build_model(tmp_path, "gpt_oss", num_local_experts=32, num_experts_per_tok=2)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.router.bias"][[5, 31]] += 30
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    rows, plain = [], experts._expert

    def counted(spec, frozen, trained, x, gates):
        jax.debug.callback(lambda gates: rows.append(len(gates)), gates)
        return plain(spec, frozen, trained, x, gates)

    monkeypatch.setattr(experts, "_expert", counted)
    learner = make_learner(folder)
    assert torch_gap(torch_model(folder), learner.logprobs(EPISODES, 1.0)) < 1e-4
    jax.effects_barrier()
    pairs = 2 * 2 * sum(batch.trees.tokens.size for batch in learner.passes.pack(EPISODES))  # layers x active x nodes
    assert pairs <= sum(rows) < 1.25 * pairs


def test_windows_count_in_depth_across_skipped_blocks():
    rng, trunk, branch, size = np.random.default_rng(0), 24, 20, 5
    depths = np.r_[np.arange(trunk + branch), trunk + np.arange(branch)]
    ends = np.repeat([64, 44, 64], [trunk, branch, branch])
    q, k, v = rng.normal(size=(3, 64, 4)).astype(np.float32)
    node = np.arange(64)
    seen = (node <= node[:, None]) & (node[:, None] < ends) & (depths[:, None] - depths < size)
    weights = np.exp(q @ k.T / 2) * seen
    wanted = weights @ v / (weights.sum(1, keepdims=True) + np.exp(0.5))
    heads, window = (jax.numpy.array(x[None, :, None]) for x in (q, k, v)), Window(size, jax.numpy.array(depths[None]))
    got = tree_attention(*heads, jax.numpy.array(ends[None]), block=8, sinks=jax.numpy.array([0.5]), window=window)
    np.testing.assert_allclose(got[0, :, 0], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_moe", {"model.lora_targets": ("up_proj",)}, "Its MLP is a mixture: name experts"),
        ("qwen3", {"model.lora_targets": ("experts",)}, "no mixture"),
        ("gpt_oss", {"model.attention": "cudnn"}, "no attention sinks"),
        ("qwen3", {"model.quantise": "nf4", "model.lora_rank": 0}, "needs model.lora_rank"),
    ],
)
def test_settings_that_the_model_has_no_use_for_are_refused(tiny_model, family, settings, message):
    with pytest.raises(UserError, match=message):
        make_learner(tiny_model(family), {"model.lora_rank": 4} | settings)
