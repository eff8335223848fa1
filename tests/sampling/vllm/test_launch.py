import argparse
import dataclasses
import json
import sys

import pytest
from published_models import MODELS
from safetensors.numpy import save_file

from mtgrpo_jax.cli import install_vllm
from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.sampling.vllm import install
from mtgrpo_jax.sampling.vllm.client import checked_url
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.launch import plan_serving, server_command

GPU = SidecarGpus(("0",), 0.9)


def command(folder, settings=(), gpus=GPU, **hf_changes):
    config = resolve({"rollout.engine": "vllm", "vllm.python": sys.executable} | dict(settings))
    source = find_model(str(folder))
    hf_config = source.hf_config | hf_changes
    source = dataclasses.replace(source, hf_config=hf_config, architecture=Architecture.from_hf(hf_config))
    return server_command(config, source, plan_serving(config, gpus, source.architecture), gpus)


@pytest.mark.parametrize(
    ("settings", "slot"),
    [
        ({"model.lora_rank": 4}, ["--max-lora-rank=8"]),
        ({"model.lora_rank": 64}, ["--max-lora-rank=64"]),
        ({"model.lora_rank": 0}, []),
        ({"model.lora_rank": 600}, []),
        ({"model.dtype": "float32"}, []),
    ],
)
def test_an_adapter_gets_the_next_slot_or_is_merged(models, settings, slot):
    assert [part for part in command(models["qwen3"], settings) if "lora-rank" in part] == slot


@pytest.mark.parametrize(
    ("family", "targets", "wanted"),
    [
        ("mxfp4", "q_proj,up_proj", "--lora-target-modules q_proj --gpu"),
        ("mxfp4", "experts", "--lora-target-modules experts --enable-expert-parallel --gpu"),
        ("qwen3_moe", "o_proj", "mtgrpo_adapters.Adapters --lora-target-modules o_proj --gpu"),
    ],
)
def test_a_mixture_on_gpus_takes_adapters_where_they_are_trained(models, family, targets, wanted):
    settings = {"model.lora_targets": targets.split(","), "vllm.tensor_parallel": 2}
    assert wanted in " ".join(command(models[family], settings))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_lora_on_experts_that_are_not_packed_is_merged(models, family):
    words = command(models[family], {"model.lora_targets": ["o_proj", "experts"]})
    assert "--enable-lora" not in words and "--worker-extension-cls=mtgrpo_worker.Mixtures" in words


@pytest.mark.parametrize("users", [["--hf-overrides", '{"a": 1}'], ['--hf_overrides={"a": 1}']])
def test_the_float32_head_an_untied_head_and_the_users_overrides_share_one_flag(models, users):
    (flag,) = [word for word in command(models["qwen2"], {"vllm.args": users}, SidecarGpus()) if "overrides" in word]
    assert json.loads(flag.partition("=")[2]) == {"head_dtype": "float32", "tie_word_embeddings": False, "a": 1}
    assert '--hf-overrides={"head_dtype": "float32"}' in command(models["qwen2"])


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    """The 35B model's config, and no weights."""
    folder = tmp_path_factory.mktemp("qwen3_5")
    config = MODELS["Qwen/Qwen3.5-35B-A3B"][0]
    config = config | {"text_config": config["text_config"] | {"max_position_embeddings": 262144}}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({}, folder / "model.safetensors")
    return folder


def test_qwen3_5_is_served_without_its_vision_tower_and_on_a_cpu_in_bfloat16(qwen3_5):
    on_gpu = " ".join(command(qwen3_5, {"model.lora_targets": ["in_proj_qkv", "o_proj"]}))
    assert "--lora-target-modules in_proj_qkv o_proj --language-model-only" in on_gpu
    assert "prefix-caching" not in on_gpu
    on_cpu = command(qwen3_5, {"rollout.max_episode_tokens": 65536}, SidecarGpus())
    assert {"--dtype=bfloat16", "--no-enable-prefix-caching"} <= set(on_cpu) and "--enable-lora" not in on_cpu
    keys_and_values, states = 65536 * 10 * 2 * 2 * 256 * 4, 40 * (32 * 128 * 128 + 4 * 8192) * 4
    assert f"--kv-cache-memory-bytes={2 * (keys_and_values + states)}" in on_cpu


def test_lora_on_the_second_half_of_a_packed_projection_alone_is_merged(qwen3_5):
    assert "--enable-lora" not in command(qwen3_5, {"model.lora_targets": ["q_proj", "in_proj_z"]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.dtype": "float32"}, "DeltaNet in bfloat16 only"),
    ],
)
def test_what_vllm_cannot_do_with_qwen3_5_is_refused(qwen3_5, settings, message):
    with pytest.raises(UserError, match=message):
        command(qwen3_5, settings)


def test_deltanet_heads_that_vllm_cannot_split_or_run_are_refused(qwen3_5):
    text = find_model(str(qwen3_5)).text_config
    with pytest.raises(UserError, match="DeltaNet's 2 key heads"):
        command(qwen3_5, {"vllm.tensor_parallel": 4}, text_config=text | {"linear_num_key_heads": 2})
    with pytest.raises(UserError, match="keys and values of one size"):
        command(qwen3_5, {}, SidecarGpus(), text_config=text | {"linear_key_head_dim": 64})


def test_further_arguments_come_last_and_so_win(models):
    arguments = ["--max-num-seqs", "7", "--dtype=float16"]
    assert command(models["qwen3"], {"vllm.args": arguments})[-3:] == arguments


@pytest.mark.parametrize(
    ("family", "settings", "changes", "message"),
    [
        ("qwen3", {"vllm.args": "--api_key=hush"}, {}, "^vllm.args may not hold --api-key. Set VLLM_API_KEY instead.$"),
        ("qwen3", {"vllm.args": ["--host", "::"]}, {}, "Set vllm.urls"),
        ("qwen3", {"vllm.args": ["--uds=/run/vllm"]}, {}, "may not hold --uds"),
        ("qwen3", {"vllm.args": ["--hf-overrides", "{a}"]}, {}, "one JSON object"),
        ("qwen3", {"vllm.args": ["--hf-overrides.a=1"]}, {}, "one JSON object"),
        ("qwen3", {"vllm.tensor_parallel": 3}, {}, "does not divide the model's 4 heads"),
        ("qwen3", {"rollout.temperature": 2.5}, {}, "rollout.temperature=2.5: vLLM takes 0.01 to 2"),
        ("qwen3", {"rollout.temperature": 0.4, "rollout.top_p": 0.9}, {}, "eval.temperature=1: .* 0.004 to 0.8"),
        ("qwen3", {}, {"attention_bias": True}, "drops the o_proj bias"),
        ("qwen3", {}, {"head_dim": 16}, "no CPU kernel for heads of 16"),
        ("qwen2", {}, {"head_dim": 64}, "ignores the head_dim"),
        ("qwen3_moe", {}, {"attention_bias": True}, "drops the o_proj bias"),
        ("qwen3_moe", {}, {"moe_intermediate_size": 48}, "multiples of 32"),
        ("gpt_oss", {}, {"swiglu_limit": 1.0}, "only with swiglu_limit=7"),
        ("gpt_oss", {}, {"rms_norm_eps": 1e-6}, "only with rms_norm_eps"),
        ("gpt_oss", {}, {"layer_types": ["sliding_attention"] * 2}, "in every other layer"),
        ("mxfp4", {"vllm.urls": "http://127.0.0.1:8000", "model.lora_rank": 0}, {}, "holds MXFP4 needs"),
    ],
)  # fmt: skip
def test_what_vllm_cannot_do_is_refused_before_it_starts(models, family, settings, changes, message):
    with pytest.raises(UserError, match=message):
        command(models[family], settings, SidecarGpus(), **changes)


def test_before_ampere_vllm_gets_float32_and_bfloat16_is_refused(models):
    turing = dataclasses.replace(GPU, capability=7.5)
    words = command(models["qwen3"], gpus=turing)
    assert "--dtype=float32" in words and "--enable-lora" not in words
    with pytest.raises(UserError, match=r"model\.dtype=bfloat16: .* capability 7\.5"):
        command(models["qwen3"], {"model.dtype": "bfloat16"}, turing)


def test_urls_are_taken_as_people_copy_them():
    for url in ("http://localhost:8000", "http://localhost:8000/", " http://localhost:8000/v1/ "):
        assert checked_url(url) == "http://localhost:8000"
    for url in ("unix:/run/a b@c/v1", "unix:///run/a b@c/v1"):
        assert checked_url(url) == "unix:/run/a b@c/v1"
    bad_sockets = ("unix:", "unix:socket", "unix:/" + "é" * 54)
    for url in (
        "localhost:8000",
        "http://",
        "http://localhost:port",
        "http://a:hush@localhost",
        "http://a?key=hush",
        *bad_sockets,
    ):
        with pytest.raises(UserError, match=r"vllm\.urls") as refusal:
            checked_url(url)
        assert "hush" not in str(refusal.value)


def test_an_install_that_fails_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(UserError, match="ended with status"):
        install_vllm.run(argparse.Namespace(cpu=True, gpu=False, python=None))
    assert (install.home() / "bin" / "python").exists()
    with pytest.raises(UserError, match="not installed"):
        install.find_python("")


@pytest.mark.slow
def test_installing_again_changes_nothing():
    before = install.find_python("").lstat()
    install_vllm.run(argparse.Namespace(cpu=False, gpu=False, python=None))
    assert install.find_python("").lstat().st_ctime_ns == before.st_ctime_ns
