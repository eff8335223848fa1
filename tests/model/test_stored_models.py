"""Models as other tools save them: each loads as in transformers, or is refused with the cause."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file
from tiny_models import build_model, flat, make_learner, perturb, random_groups, torch_logprobs, torch_model

from mtgrpo_jax import UserError
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.files import export
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.run.earlier_releases import as_trained

EPISODES = flat(random_groups(0, sizes=(2,)))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def tied(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("qwen2"), tmp_path / "model")


def gap(folder, learner):
    with torch.no_grad():
        return np.abs(torch_logprobs(torch_model(folder), EPISODES).numpy() - learner.logprobs(EPISODES, 1.0)).max()


def store(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors), folder / "model.safetensors", metadata={"format": "pt"})


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_a_tied_config_with_another_head_trains_and_exports_the_model_of_transformers(tied, tmp_path, caplog):
    store(tied, lambda tensors: tensors | {HEAD: tensors[EMBEDDING][::-1].copy()})
    learner = make_learner(tied)
    assert gap(tied, learner) < 1e-4
    assert "It is loaded untied" in caplog.text

    source, spec, weights = find_model(str(tied)), learner.spec, perturb(learner).weights
    assert source.hf_overrides == {"tie_word_embeddings": False}
    export.write_tensors(tmp_path / "export", export.model_tensors(spec, weights))
    export.write_json(tmp_path / "export/config.json", export.model_config(spec, source.hf_config))
    assert gap(tmp_path / "export", learner) < 1e-4
    assert json.loads((tmp_path / "export/config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize("difference", [0, 1])
def test_the_head_is_compared_by_value_and_to_its_last_row(tied, difference):
    embedding = np.random.default_rng(0).normal(size=(5000, 64)).astype(ml_dtypes.bfloat16)
    head = embedding.astype(np.float32)
    head[-1, -1] += difference
    store(tied, lambda tensors: tensors | {EMBEDDING: embedding, HEAD: head})
    assert find_model(str(tied)).architecture.tied_head == (not difference)


def test_a_checkpoint_that_trained_one_token_table_stays_tied(tied, tmp_path):
    def after_training(*trained):
        (folder := tmp_path / "run/checkpoints/1/manifest").mkdir(parents=True, exist_ok=True)
        manifest = {"format": 2, "progress": {"identity": {}}, "parts": {"trained": trained}}
        (folder / "metadata").write_text(json.dumps(manifest))
        return as_trained(source, tmp_path / "run")

    store(tied, lambda tensors: tensors | {HEAD: -tensors[EMBEDDING]})
    source = find_model(str(tied))
    old = after_training("embed_tokens.weight", "norm.weight")
    assert old.architecture.tied_head and old.hf_config["tie_word_embeddings"] and not old.hf_overrides
    assert old.fingerprint() == source.fingerprint()
    for trained in (["embed_tokens.weight", "lm_head.weight"], ["layers.mlp.up_proj.lora_A"]):
        assert after_training(*trained) is source


def test_a_tied_table_that_is_stored_only_as_the_head_loads(tied):
    safetensors.torch.save_model(torch_model(tied), tied / "other", metadata={"format": "pt"})
    (tied / "other").replace(tied / "model.safetensors")
    assert EMBEDDING not in load_file(tied / "model.safetensors")
    assert gap(tied, make_learner(tied)) < 1e-4


def test_a_single_file_goes_before_the_shards_of_an_earlier_save(tied, tmp_path):
    earlier = build_model(tmp_path / "earlier", "qwen2", shard_size="100KB")
    store(tied, lambda tensors: {name: 0.5 * tensor for name, tensor in tensors.items()})
    shutil.copy(tied / "model.safetensors", earlier)
    assert gap(earlier, make_learner(earlier)) < 1e-4


def test_tensors_that_the_config_has_no_use_for_are_named(tied, caplog):
    more = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32), "v_head.weight": np.ones(64)}
    store(tied, lambda tensors: tensors | more | {HEAD: tensors[EMBEDDING].copy()})
    make_learner(tied)
    assert "no use for 1 of its tensors, such as v_head.weight" in caplog.text


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_mixture_has_no_unused_tensors(tiny_model, family, caplog):
    make_learner(tiny_model(family))
    assert "no use for" not in caplog.text


def test_an_adapter_beside_a_whole_model_is_not_ignored_in_silence(tied, caplog):
    (tied / "adapter_config.json").write_text("{}")
    find_model(str(tied))
    assert "also holds a PEFT adapter" in caplog.text


def test_yarn_with_mscale_has_the_gain_of_transformers(tied):
    rope = {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.3, "rope_theta": 500.0}
    configure(tied, rope_parameters=rope | {"original_max_position_embeddings": 1024})
    wanted = torch_model(tied).model.rotary_emb.attention_scaling
    assert find_model(str(tied)).architecture.rope_gain == pytest.approx(wanted)


def test_what_a_gpt_oss_config_leaves_out_has_the_defaults_of_transformers():
    from transformers import GptOssConfig

    whole = GptOssConfig().to_dict()
    short = {key: value for key, value in whole.items() if key not in ("head_dim", "rms_norm_eps", "rope_parameters")}
    assert Architecture.from_hf(short) == Architecture.from_hf(whole)


@pytest.mark.parametrize(
    ("file", "content", "evidence"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "FP8, says hf_quant_config.json"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4, says hf_quant_config.json"),
        ("hf_quant_config.json", {"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ, says hf_quant_config.json"),
        ("quantize_config.json", {"bits": 4, "quant_method": "gptq"}, "gptq, says quantize_config.json"),
        ("quant_config.json", {"w_bit": 4}, "says quant_config.json"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "says quantization in config.json"),
        ("config.json", {"compression_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ("model.safetensors.index.json", {"weight_map": {"lm_head.weight_scale_inv": "a"}}, "holds lm_head.weight_"),
    ],
)
def test_a_quantised_model_is_refused_without_its_weights(tied, file, content, evidence):
    (tied / "model.safetensors").unlink()
    configure(tied, **content) if file == "config.json" else (tied / file).write_text(json.dumps(content))
    with pytest.raises(UserError, match=f"is quantised .*{evidence}"):
        find_model(str(tied))


def test_plain_weights_whose_attention_cache_is_quantised_are_accepted(tied):
    declared = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tied / "hf_quant_config.json").write_text(json.dumps(declared))
    assert find_model(str(tied)).weight_files() == [tied / "model.safetensors"]


@pytest.mark.parametrize(("dtype", "called"), [(torch.float8_e4m3fn, "F8_E4M3"), (torch.int8, "I8")])
def test_quantised_weights_that_nothing_declares_are_refused(tied, dtype, called):
    tensors, name = safetensors.torch.load_file(tied / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    safetensors.torch.save_file(tensors | {name: tensors[name].to(dtype)}, tied / "other")
    (tied / "other").replace(tied / "model.safetensors")
    with pytest.raises(UserError, match=f"is quantised .{name} is {called}"):
        make_learner(tied)


def test_an_index_without_its_map_is_named(tied):
    (tied / "model.safetensors").unlink()
    (tied / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(UserError, match="lacks 'weight_map'"):
        find_model(str(tied)).weight_files()


def test_a_large_export_is_split_among_files_that_transformers_loads(tied, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 50_000)
    learner, folder = make_learner(tied), tmp_path / "split"
    export.write_tensors(folder, export.model_tensors(learner.spec, learner.weights))
    shutil.copy(tied / "config.json", folder)
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    wanted = torch_model(tied).state_dict()
    assert all(weight.equal(wanted[name]) for name, weight in torch_model(folder).state_dict().items())
