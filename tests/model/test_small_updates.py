"""In bfloat16, an adapter that changes the weights by far less than their precision keeps its effect."""

import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest
import transformers
from generating import as_if_on_gpu, drive
from safetensors.numpy import load_file
from tiny_models import VOCAB, make_learner

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.files import export
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.sampling.embedded.sampler import EmbeddedSampler
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling

LORA = {"model.lora_rank": 4, "model.dtype": "bfloat16", "train.micro_batch_tokens": 4096}
IDS = np.random.default_rng(0).integers(0, VOCAB, (256, 32)).tolist()
EPISODES = [Episode(Task("", []), token_ids=ids, turns=[Turn(1, len(ids))]) for ids in IDS]
SMALL = 3e-4  # LoRA's term is then under 0.1% of the product


def with_adapter(learner, size=SMALL):
    rng = np.random.default_rng(0)
    sides = sorted(name for name in learner.weights if name.endswith("lora_B"))
    return learner.weights | {
        name: learner.weights[name] + rng.normal(0, size, learner.weights[name].shape).astype(np.float32)
        for name in sides
    }


def effect(learner, episodes=EPISODES):
    return learner.logprobs(episodes, 1.0, with_adapter(learner)) - learner.logprobs(episodes, 1.0)


def kept_share(rounded, exact):
    """Rounding is noise, so the slope of one effect on the other is 1 if nothing is lost."""
    usual = (np.abs(exact) < 10 * np.median(np.abs(exact))) & (np.abs(rounded) < 0.1)  # else it has changed experts
    return np.sum(rounded * exact, where=usual) / np.sum(exact**2, where=usual)


@pytest.mark.parametrize(
    ("family", "settings", "devices", "gpu_forms"),
    [
        ("qwen3", {}, 1, False),
        ("qwen3", {"model.quantise": "nf4"}, 1, True),
        ("qwen3", {"mesh.tensor": 2, "model.lora_targets": ("o_proj", "down_proj")}, 2, True),
        ("qwen3_moe", {"model.lora_targets": ("experts",)}, 1, False),
    ],
)
def test_the_trainer_keeps_it(tiny_model, family, settings, devices, gpu_forms):
    narrow = make_learner(tiny_model(family), LORA | settings, devices=devices)
    if gpu_forms:
        narrow = Learner(narrow.config, as_if_on_gpu(narrow.spec), narrow.weights, trains=False)
    wide = make_learner(tiny_model(family), LORA | settings | {"model.dtype": "float32"}, devices=devices)
    assert kept_share(effect(narrow), effect(wide)) == pytest.approx(1, abs=0.2)


@pytest.fixture(scope="module")
def base(tiny_model, tmp_path_factory):
    """Stored in bfloat16, as published models are."""
    return in_bfloat16(tiny_model("qwen3"), tmp_path_factory.mktemp("bfloat16"))


def in_bfloat16(folder, copy, keep=()):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data if name.endswith(keep) else parameter.data.bfloat16()
    model.save_pretrained(copy)
    return copy


@pytest.mark.parametrize("bursts", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_sampler_keeps_it(base, bursts):
    learner = make_learner(base, LORA | {"rollout.max_episode_tokens": 64, "rollout.max_rows": 256})
    sampler = EmbeddedSampler(as_if_on_gpu(learner.spec) if bursts else learner.spec, learner.config.rollout)

    def sampled(weights):
        sampler.set_weights(weights, 0)
        keys, sampling = (EpisodeKey(0, "", 0, 0, n) for n in range(len(IDS))), Sampling(16, 1.0, 1.0, frozenset())
        return drive(sampler, [sampler.generate(key, ids[:4], sampling) for key, ids in zip(keys, IDS, strict=True)])

    pairs = zip(IDS, sampled(learner.weights), sampled(with_adapter(learner)), strict=True)
    alike = [(ids[:4], before, after) for ids, before, after in pairs if before.ids == after.ids]
    episodes = [Episode(Task("", []), token_ids=ids + each.ids, turns=[Turn(4, 20)]) for ids, each, _ in alike]
    rounded = np.concatenate([np.subtract(after.logprobs, before.logprobs) for _, before, after in alike])
    exact = effect(make_learner(base, LORA | {"model.dtype": "float32"}), episodes)
    assert kept_share(rounded, exact) == pytest.approx(1, abs=0.2)


def test_a_merge_keeps_it_repeats_itself_and_leaves_the_other_weights_bit_for_bit(base):
    learner = make_learner(base, LORA | {"model.lora_targets": ("q_proj", "down_proj")})
    weights, stored = with_adapter(learner), load_file(base / "model.safetensors")
    weights["layers.mlp.down_proj.lora_B"] = weights["layers.mlp.down_proj.lora_B"].at[0].set(0)
    merged = dict(export.model_tensors(learner.spec, weights))
    exact = dict(export.model_tensors(dataclasses.replace(learner.spec, dtype=np.dtype("float32")), weights))
    changed = [name for name in stored if stored[name].tobytes() != merged[name].tobytes()]
    assert sorted(name.removeprefix("model.layers.") for name in changed) == [
        "0.self_attn.q_proj.weight",
        "1.mlp.down_proj.weight",
        "1.self_attn.q_proj.weight",
    ]

    def change(tensors):
        return np.concatenate([(tensors[name].astype(np.float32) - stored[name]).ravel() for name in changed])

    nearest = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in exact.items()}
    assert kept_share(change(nearest), change(exact)) < 0.5
    assert kept_share(change(merged), change(exact)) == pytest.approx(1, abs=0.1)

    split = make_learner(base, LORA | {"model.lora_targets": ("q_proj", "down_proj"), "mesh.tensor": 2}, devices=4)
    adapters = {name: jax.device_put(weights[name], like.sharding) for name, like in split.state.trained.items()}
    from_files = export.merged_tensors(split.spec, find_model(str(base)).weight_files(), adapters)
    assert {name: x.tobytes() for name, x in from_files} == {name: x.tobytes() for name, x in merged.items()}


def test_training_all_weights_starts_from_the_base_and_keeps_a_small_update(base):
    learner, stored = make_learner(base, LORA | {"model.lora_rank": 0}), load_file(base / "model.safetensors")
    start = dict(export.model_tensors(learner.spec, learner.weights))
    assert {name: x.tobytes() for name, x in start.items()} == {name: x.tobytes() for name, x in stored.items()}

    step = 2e-5  # a bfloat16 near 0.1 has a spacing of 5e-4
    moved = export.model_tensors(learner.spec, {name: weight + step for name, weight in learner.weights.items()})
    changes = [(x.astype(np.float32) - stored[name]).ravel() for name, x in moved if x.ndim == 2]
    assert np.concatenate(changes).mean() == pytest.approx(step, rel=0.1)


@pytest.mark.parametrize("rank", [0, 4])
def test_qwen3_5_keeps_its_float32_tensors(tiny_model, tmp_path, rank):
    wide = ("A_log", "linear_attn.norm.weight")
    folder = in_bfloat16(tiny_model("qwen3_5"), tmp_path, keep=wide)
    learner, stored = make_learner(folder, LORA | {"model.lora_rank": rank}), load_file(folder / "model.safetensors")
    tensors = export.model_tensors(learner.spec, learner.weights)
    exported = dict(export.like_base(learner.spec, [folder / "model.safetensors"], tensors))
    assert sum(tensor.dtype == np.float32 for tensor in stored.values()) == 8
    assert {name: x.tobytes() for name, x in exported.items()} == {name: x.tobytes() for name, x in stored.items()}
    assert {x.dtype for name, x in learner.weights.items() if name.endswith(wide)} == {np.dtype("float32")}
