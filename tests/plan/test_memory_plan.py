"""The memory plan against arithmetic on published sizes. `test_gpu_path.py` holds it against the GPU compiler."""

import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from in_process import one_device
from published_models import GPU_RECIPES, MODELS, config_folder, documented

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.cli import main
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.recipes import find_config, load_config
from mtgrpo_jax.learn.trees import pack
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.plan.activations import largest_shape
from mtgrpo_jax.plan.machine import found_machine, named_machine
from mtgrpo_jax.plan.plan import Plan
from mtgrpo_jax.sampling.vllm.gpus import divide_gpus
from mtgrpo_jax.sampling.vllm.hardware import visible_gpus

GIB = 2**30


def planned(recipe, *settings):
    config = load_config(find_config(recipe), [f"--config.{setting}" for setting in settings])
    return Plan(config, Architecture.from_hf(MODELS[config.model.name][0]), named_machine(config))


@pytest.fixture
def printed(tmp_path, capsys):
    def plan(recipe, model, *settings, status=0):
        flags = [f"--config.{each}" for each in (f"model.name={config_folder(tmp_path, model)}", *settings)]
        assert main(["plan", "--config", recipe, *flags]) == status
        return "".join(capsys.readouterr())

    return plan


def figures(text, name):
    return [float(figure) for figure in re.findall(rf"^  {name} +([\d.]+)", text, re.MULTILINE)]


@pytest.mark.parametrize("name", MODELS)
def test_the_sizes_give_the_published_count_of_parameters(name):
    spec = planned("qwen3_0_6b", f"model.name={name}", "model.lora_rank=0").spec
    assert sum(like.size for like in weight_shapes(spec).values()) == MODELS[name][1]


def test_all_weights_on_two_gpus_cost_what_arithmetic_says(printed):
    text = printed("qwen2_5_1_5b_full", "Qwen/Qwen2.5-1.5B-Instruct")
    byte_each = MODELS["Qwen/Qwen2.5-1.5B-Instruct"][1] / GIB
    assert figures(text, "weights") == pytest.approx([4 * byte_each / 2, 2 * byte_each], abs=0.06)  # and vLLM's
    for name, size in (("gradients", 8), ("optimiser", 8), ("reference", 2)):
        assert figures(text, name) == pytest.approx([size * byte_each / 2], abs=0.06)
    assert "on 2 shared with the trainer" in text
    assert "It fits." in text


def test_a_four_bit_base_is_packed_for_the_trainer_and_whole_for_vllm(printed):
    text = printed("qwen3_14b_math", "Qwen/Qwen3-14B", "model.lora_rank=1")
    tables, count = 2 * 151936 * 5120, MODELS["Qwen/Qwen3-14B"][1]
    packed = (count - tables) * (1 / 2 + 4 / 64) + 2 * tables
    assert figures(text, "weights") == pytest.approx([packed / GIB, 2 * count / GIB], abs=0.1)
    tokens = int(re.search(r"for ([\d,]+) tokens", text)[1].replace(",", ""))
    assert figures(text, "cache") == pytest.approx([tokens * 40 * 8 * 128 * 2 * 2 / GIB], abs=0.06)


def test_qwen3_5_caches_only_its_attention_layers_and_counts_its_states(printed):
    state = 18 * (16 * 128 * 128 * 4 + 3 * 6144 * 2)  # the matrices, and the convolution's last inputs
    sizes = "rollout.max_rows=100", "rollout.cache_tokens=50000"
    embedded = planned("qwen3_5_0_8b", *sizes).embedded
    assert (embedded.cache, embedded.states) == (50000 * (6 * 2 * 2 * 256 + 1024) * 2, 150 * state)
    assert figures(printed("qwen3_5_0_8b", "Qwen/Qwen3.5-0.8B", *sizes), "states") == [round(150 * state / GIB, 1)]
    vllm = planned("qwen3_5_0_8b", "rollout.engine=vllm", "rollout.max_episode_tokens=2048").vllm
    assert vllm.cache / vllm.cache_tokens * 2048 == pytest.approx(2048 * 6 * 2 * 2 * 256 * 2 + 2 * state, rel=1e-4)


def test_what_does_not_fit_says_so_and_each_remedy_saves_what_it_claims(printed):
    model, small = "Qwen/Qwen2.5-7B-Instruct", ("plan.gpu=a100-40", "model.recompute=false")
    small += ("train.micro_batch_tokens=8192", "model.keep_attention=false")  # unset, they would take the new room
    small += ("model.offload_activations=false",)
    text = printed("qwen2_5_7b_search", model, *small)
    assert "It does not fit: the trainer lacks" in text
    remedies = re.findall(r"^ +([\d.]+) GiB  (.*)$", text, re.MULTILINE)
    gains = [float(gain) for gain, _ in remedies]
    assert gains == sorted(gains, reverse=True)
    settings = {words: float(gain) for gain, words in remedies if re.match(r"[a-z]+\.", words)}
    assert {"model.lora_rank=32", "model.recompute=true", "optim.name=adamw_8bit"} <= settings.keys()
    for words, gain in settings.items():
        after = printed("qwen2_5_7b_search", model, *small, *words.split())
        assert figures(text, "total")[0] - figures(after, "total")[0] == pytest.approx(gain, abs=0.11)


def test_a_sampler_that_does_not_fit_is_named(printed):
    text = printed("qwen3_14b_math", "Qwen/Qwen3-14B", "vllm.memory_share=0.3")
    assert "It does not fit: vLLM needs a larger vllm.memory_share" in text
    assert "It fits" not in text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("plan.gpus=2", "needs 4 GPU(s), but this host shows 2"),
        ("plan.gpu=v100", "plan.gpu must be one of"),
        ("mesh.tensor=3", "does not fit 4 device(s)"),
        ("model.name=./nowhere", "no folder ./nowhere"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(printed, setting, message):
    assert message in printed("qwen2_5_7b_search", "Qwen/Qwen2.5-7B-Instruct", setting, status=1)


def test_a_random_model_has_a_plan(capsys):
    assert main(["plan", "--config", "smoke"]) == 0
    assert "with a cache of 2,097,152 tokens" in capsys.readouterr().out  # 512 rows of 4,096
    assert main(["plan", "--config", "smoke", "--config.rollout.max_rows=64"]) == 0
    assert "with a cache of 262,144 tokens" in capsys.readouterr().out  # 64 rows of 4,096


@pytest.mark.parametrize("recipe", ["qwen3_14b_math", "qwen3_0_6b_gae", "gpt_oss_120b_conversation"])
def test_the_largest_budget_fits_and_the_next_does_not(recipe):
    budget = planned(recipe).largest_budget()
    assert planned(recipe, f"train.micro_batch_tokens={budget}").fits
    assert not planned(recipe, f"train.micro_batch_tokens={budget + 1024}").fits


@pytest.mark.parametrize(("budget", "longest"), [(1024, 256), (1024, 1024), (1024, 1100), (2048, 513)])
def test_the_planned_tree_is_the_largest_that_packing_makes(budget, longest):
    sizes = f"train.micro_batch_tokens={budget}", f"rollout.max_episode_tokens={longest}"
    plan = planned("qwen3_0_6b", "model.attention=cudnn", *sizes)
    rng, made = np.random.default_rng(0), set()
    for count in range(1, 24):
        shared = [0] * rng.integers(1, longest - 8)
        ids = [[99] * longest, *(shared + [n + 1] * rng.integers(1, longest - len(shared)) for n in range(count))]
        episodes = [Episode(Task("", []), token_ids=each, turns=[Turn(len(each) - 1, len(each))]) for each in ids]
        for batch in pack(episodes, budget=budget, trees=2, rows=True):
            made.add((batch.trees.tokens.shape[1], *batch.trees.visibility.row_nodes.shape[1:]))
    assert max(made) == largest_shape(plan.config, plan.spec)[:3]


def test_the_planned_tree_has_as_many_chunks_as_packing_makes():
    plan = planned("qwen3_5_0_8b", "train.micro_batch_tokens=1024", "rollout.max_episode_tokens=1024")
    ids = [[n] * 66 for n in range(15)]  # each begins a second chunk
    episodes = [Episode(Task("", []), token_ids=each, turns=[Turn(65, 66)]) for each in ids]
    (batch,) = pack(episodes, budget=1024, trees=1, rows=False, chunks=True)
    assert batch.trees.chunks.links.shape[1] == largest_shape(plan.config, plan.spec).chunks


@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_a_recipe_fits_and_states_its_hardware_and_its_plan(recipe):
    plan = planned(recipe)
    assert plan.fits
    count = {1: "one", 2: "two", 4: "four", 8: "eight"}[plan.config.plan.gpus]
    stated = rf"Hardware: {count} {plan.config.plan.gpu.upper()}.* Planned: {plan.total / GIB:.1f} GiB"
    assert documented(recipe)["tokens"] == largest_shape(plan.config, plan.spec).nodes
    assert re.search(stated, find_config(recipe).read_text())
    assert documented(recipe)["planned"] == round(plan.total / GIB, 1)
    assert documented(recipe)["limit"] == round(plan.jax_limit / GIB, 1)


@pytest.mark.parametrize(
    "settings", [{"plan.gpus": 1}, {"plan.gpus": 8, "vllm.replicas": 4}, {"plan.gpus": 2, "vllm.share_gpus": True}]
)
def test_a_run_divides_its_gpus_as_the_plan_does(settings, tmp_path):
    config = resolve({"rollout.engine": "vllm", "vllm.python": sys.executable} | settings)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo {n}\n" for n in range(config.plan.gpus)))
    (tmp_path / "nvidia-smi").chmod(0o755)
    expected = named_machine(config).divide(config)
    visible_gpus.cache_clear()
    with mock.patch.dict(os.environ, {"PATH": str(tmp_path)}, clear=True):
        sidecar = divide_gpus(config.vllm)
        share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75))
        assert expected[:3] == (len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")), share, sidecar.memory_share)
        card = SimpleNamespace(device_kind="GPU", memory_stats=lambda: {"bytes_limit": share * 80 * GIB})
        with mock.patch.object(jax, "local_devices", return_value=[card]):
            found = found_machine(sidecar)
    visible_gpus.cache_clear()
    assert found.divide(config) == expected
    assert found.card_bytes == pytest.approx(80 * GIB)


@pytest.mark.parametrize(
    "place", ["run.worker.load_weights", "learn.step.accumulate", "sampling.embedded.decoding.extend"]
)
@one_device()
def test_running_out_of_memory_gives_the_plan_and_remedies(place, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(f"mtgrpo_jax.{place}", lambda *_, **__: jnp.ones((2**25, 2**25)).block_until_ready())
    flags = ["--config.sft.steps=0"] if place.startswith("sampling") else []
    assert main(["train", "--config", "smoke", "--workdir", str(tmp_path), *flags]) == 1
    for text in (capsys.readouterr().err, (tmp_path / "train.log").read_text()):
        before, _, after = text.partition("The devices ran out of memory. (RESOURCE_EXHAUSTED")
        assert "Memory plan: about" in before
        assert "Memory plan: about" in after
        assert "GiB  rollout.cache_tokens=131072" in after
        assert "Traceback" not in text


def test_the_plan_counts_a_teacher_and_says_when_the_mesh_cannot_hold_it(printed, tmp_path):
    name, fixed = "Qwen/Qwen2.5-7B-Instruct", ["train.micro_batch_tokens=8192", "rollout.cache_tokens=8192"]
    fixed += ["rollout.max_rows=16", "model.keep_attention=false"]
    teacher, gib = f"teacher.name={config_folder(tmp_path / 'teacher', name)}", 2 * MODELS[name][1] / GIB

    def plan(*settings, status=0):
        return printed("smoke", "Qwen/Qwen3-1.7B", *fixed, *settings, status=status)

    without, whole = plan(), plan(teacher)
    (counted,) = figures(whole, "teacher")
    assert gib - 0.1 < counted < gib + 3 and not figures(without, "teacher")
    assert figures(whole, "total")[0] - figures(without, "total")[0] == pytest.approx(counted, abs=0.15)
    assert figures(plan(teacher, "teacher.quantise=nf4"), "teacher")[0] < counted - 0.6 * gib
    assert figures(plan(teacher, "plan.gpus=4"), "teacher")[0] < counted - 0.6 * gib
    assert "teacher.quantise=nf4" in plan(teacher, "plan.gpu=a100-40", "rollout.cache_tokens=131072")
    assert "does not divide its 4 key-value heads" in plan(teacher, "plan.gpus=8", "mesh.tensor=8", status=1)
