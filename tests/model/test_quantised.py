"""NF4 and int8 bases, against bitsandbytes and transformers, and what they cost in memory."""

import json
import re
import subprocess
import sys

import bitsandbytes.functional as bnb
import jax
import numpy as np
import peft
import pytest
import running
import torch
from tiny_models import build_model, flat, make_learner, perturb, random_groups, torch_logprobs, torch_model

from mtgrpo_jax.learn import step
from mtgrpo_jax.learn.losses import Objective, Targets
from mtgrpo_jax.learn.trees import Shape, empty_trees
from mtgrpo_jax.model.files import export
from mtgrpo_jax.model.quantised import pack, unpack

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPISODES = flat(random_groups(0, longest_turn=40))


def through_bitsandbytes(weight):
    return bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=False))


def round_trip(kind, matrix):
    return np.asarray(jax.jit(lambda x: unpack(kind, **pack(kind, x), dtype=np.float32))(matrix))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_values_are_those_of_bitsandbytes(dtype):
    weight = torch.tensor(np.random.default_rng(0).standard_t(4, (200, 576)) / 50).to(dtype).float()
    weight[3, :64] = 0
    np.testing.assert_array_equal(round_trip("nf4", weight.numpy().T).T, through_bitsandbytes(weight))


def test_int8_is_within_half_a_step_of_each_blocks_range():
    matrix = np.random.default_rng(0).standard_t(4, (128, 50)).astype(np.float32)
    matrix[:64, 0] = 0
    half_step = np.abs(matrix).reshape(2, 64, 50).max(1).repeat(64, 0) / 254
    error = np.abs(round_trip("int8", matrix) - matrix)
    assert (error <= half_step * 1.001).all()
    assert error.sum() > 0.4 * half_step.sum()


def test_an_nf4_policy_on_a_mesh_is_peft_on_the_weights_of_bitsandbytes(tmp_path):
    folder = build_model(tmp_path / "base", "qwen2", hidden_size=128, intermediate_size=256)
    settings = {"model.quantise": "nf4", "model.lora_rank": 4, "mesh.tensor": 2}
    learner, model = perturb(make_learner(folder, settings, devices=4)), torch_model(folder)
    codes = learner.frozen["layers.mlp.down_proj.codes"]
    assert codes.addressable_shards[0].data.size == codes.size / 4
    for name, parameter in model.named_parameters():
        if name.endswith("proj.weight"):
            parameter.data = through_bitsandbytes(parameter.data)
    export.write_adapter(tmp_path / "adapter", learner.spec, learner.weights, base_name="")
    with torch.no_grad():
        wanted = torch_logprobs(peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), EPISODES)
    np.testing.assert_allclose(learner.logprobs(EPISODES, 1.0), wanted, atol=1e-4)


@pytest.mark.slow
def test_smollm2_in_nf4_takes_057_bytes_a_weight_and_its_step_unpacks_a_layer_at_a_time():
    learner = make_learner(SMOL, {"model.quantise": "nf4", "model.lora_rank": 16, "model.recompute": False})
    packed = sum(x.nbytes for name, x in learner.frozen.items() if name.endswith((".codes", ".scales")))
    weights = 30 * (2 * 576 * 576 + 2 * 576 * 192 + 3 * 576 * 1536)
    assert weights > 1e8
    assert packed / weights <= 0.57

    batch = empty_trees(Shape(32), 1), Targets(np.zeros((1, Shape(32).targets), np.float32))
    trained, key = learner.state.trained, np.zeros(2, np.uint32)
    lowered = step.accumulate.lower(learner.spec, Objective("sft"), trained, trained, learner.frozen, *batch, 1.0, key)
    program = lowered.compile()
    scratch = program.memory_analysis().temp_size_in_bytes
    print(f"{packed / weights:.4f} bytes a weight; scratch {scratch / 2**20:.0f} MiB of {weights * 4 / 2**20:.0f}")
    assert scratch < weights * 4 / 2
    assert not re.search(r"f32\[30,(576,1536|1536,576|576,576)\]", program.as_text())


MEASURE_LOADING = """
import json, re, sys
from pathlib import Path
import jax
from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.files import export, load, source
from mtgrpo_jax.model import kernel_choice, sharding

def memory(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

def growth(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    return work(), memory("VmHWM") - before

config, model = resolve({"model.quantise": sys.argv[2]}), source.find_model(sys.argv[1])
layout, files = sharding.make_layout(config.mesh, model.architecture), model.weight_files()
ours = kernel_choice.make_spec(config.model, model.architecture, layout)
jax.jit(lambda x: x @ x)(jax.numpy.ones((8, 8))).block_until_ready()
weights, loading = growth(lambda: load.load_weights(ours, files, seed=0))
result, weights = sum(x.nbytes for x in weights.values()), ours.split(weights)[0]
written, merging = growth(lambda: sum(x.nbytes for _, x in export.merged_tensors(ours, files, weights)))
print(json.dumps({"result": result, "loading": loading, "written": written, "merging": merging}))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_needs_no_more_than_the_result_and_twice_the_largest_file(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 48}
    folder = build_model(tmp_path, "qwen3", shard_size="80MB", **sizes)
    largest = max(path.stat().st_size for path in folder.glob("*.safetensors"))
    for quantise in ("none", "nf4"):
        command = [sys.executable, "-c", MEASURE_LOADING, folder, quantise]
        found = json.loads(subprocess.check_output(command, env=running.environment()))
        print(quantise, {name: size >> 20 for name, size in (found | {"largest": largest}).items()})
        assert found["written"] > 4e8
        assert found["loading"] < found["result"] + 2 * largest
        assert found["merging"] < 2 * largest
