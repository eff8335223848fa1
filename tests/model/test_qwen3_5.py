"""Qwen3.5 in each form that its checkpoints have: loading, exports and adapters, against transformers and PEFT."""

import json
import shutil

import jax
import ml_dtypes
import numpy as np
import peft
import pytest
import torch
import transformers
from running import train
from safetensors.numpy import load_file, save_file
from tiny_models import build_model, flat, make_learner, perturb, random_groups, torch_logprobs, torch_model

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import DELTA_NET_PROJECTIONS, PROJECTIONS, resolve
from mtgrpo_jax.episode import Conversation
from mtgrpo_jax.model.files import export
from mtgrpo_jax.model.files.load import load_adapter
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.run.exports import export_checkpoint, write_model
from mtgrpo_jax.run.init_from import find_start, start_weights

EPISODES = flat(random_groups(0, sizes=(2,)))
LORA = {"model.lora_rank": 4, "model.lora_alpha": 8}
ON_EXPERTS = LORA | {"model.lora_targets": ("in_proj_qkv", "gate_proj", "down_proj", "experts")}
WEIGHTS = "model.safetensors"
slow, soak = pytest.mark.slow, pytest.mark.soak


def fuse_experts(tensors):
    """As Qwen stores them. transformers saves each expert's matrices apart."""
    for first in [name for name in tensors if name.endswith(".experts.0.up_proj.weight")]:
        experts = first.removesuffix(".0.up_proj.weight")
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{n}.{part}_proj.weight") for n in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{experts}.down_proj": down}
    return tensors


def build(folder, form):
    """`published` is Qwen's own form. `decoder` is what AutoModelForCausalLM saves of it."""
    size, kind, *head = form.split("-")
    family = {"dense": "qwen3_5", "mixture": "qwen3_5_moe"}[size]
    options = {"tie_word_embeddings": head == ["tied"]} if head else {}
    build_model(folder, family, multimodal=kind != "text", **options)
    if kind == "decoder":
        torch_model(shutil.copytree(folder, folder.with_name(f"{folder.name}_whole"))).save_pretrained(folder)
    if kind == "published":
        rng = np.random.default_rng(0)
        draft = {
            "mtp.fc.weight": rng.normal(size=(64, 128)).astype(ml_dtypes.bfloat16),
            "mtp.layers.0.mlp.experts.0.down_proj.weight": rng.normal(size=(64, 64)).astype(np.float32),
        }
        save_file(fuse_experts(load_file(folder / WEIGHTS)) | draft, folder / WEIGHTS, metadata={"format": "pt"})
        (folder / "generation_config.json").unlink()
        for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
            (folder / name).write_text(json.dumps({"patch_size": 16}))
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folders = {}
    return lambda form: folders.get(form) or folders.setdefault(form, build(tmp_path_factory.mktemp(form), form))


def own_class(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, found = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    return model


def with_adapter(model, folder, **options):
    model = peft.PeftModel.from_pretrained(model, folder, **options)
    held, saved = peft.get_peft_model_state_dict(model), load_file(folder / "adapter_model.safetensors")
    assert len(held) == len(saved) and all(tensor.any() for tensor in held.values()), "none is missing or left over"
    return model


@torch.no_grad()
def gap(model, ours):
    return np.abs(torch_logprobs(model, EPISODES).numpy() - ours).max()


def exported(folder, learner, *, from_files=False):
    """As a run writes it, or as `mtgrpo export` does."""
    source, spec, trained = find_model(learner.config.model.name), learner.spec, learner.state.trained
    whole = export.model_tensors(spec, learner.weights)
    if from_files:
        whole = export.merged_tensors(spec, source.weight_files(), trained)
    write_model(folder, spec, source, trained, whole, [0])
    return folder


def assert_same_form(base, folder):
    before, after = load_file(base / WEIGHTS), load_file(folder / WEIGHTS)
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    for name in [name for name in before if name.startswith(("mtp.", "model.visual."))]:
        assert (after[name].dtype, after[name].tobytes()) == (before[name].dtype, before[name].tobytes())
    for path in base.glob("*preprocessor_config.json"):
        assert json.loads((folder / path.name).read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize(
    "form", ["dense-published", "dense-decoder", "mixture-published", "mixture-saved", "mixture-text"]
)
def test_an_untrained_export_is_the_checkpoint(checkpoint, tmp_path, caplog, form):
    base = checkpoint(form)
    folder = exported(tmp_path, make_learner(base))
    assert "no use for" not in caplog.text
    np.testing.assert_equal(load_file(folder / WEIGHTS), load_file(base / WEIGHTS))
    assert_same_form(base, folder)
    assert find_model(str(folder)).architecture == find_model(str(base)).architecture


@pytest.mark.parametrize(
    "form",
    [
        "dense-published-tied",
        pytest.param("mixture-published", marks=slow),
        *(
            pytest.param(form, marks=soak)
            for form in (
                *("dense-published-untied", "dense-text-tied", "dense-text-untied", "dense-decoder"),
                *("mixture-published-tied", "mixture-saved", "mixture-text-tied", "mixture-text-untied"),
            )
        ),
    ],
)
def test_all_weights_load_and_export_with_the_logprobs_of_transformers(checkpoint, tmp_path, form):
    base = checkpoint(form)
    learner = make_learner(base)
    assert gap(own_class(base), learner.logprobs(EPISODES, 1.0)) < 1e-4
    ours, folder = perturb(learner).logprobs(EPISODES, 1.0), exported(tmp_path, learner)
    assert gap(own_class(base), ours) > 1e-2
    assert gap(own_class(folder), ours) < 1e-4
    assert gap(torch_model(folder), ours) < 1e-4
    assert_same_form(base, folder)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        pytest.param("dense-published", LORA, marks=slow),
        pytest.param("mixture-published", ON_EXPERTS, marks=slow),
        pytest.param("mixture-published", LORA, marks=soak),
        pytest.param("dense-text", LORA, marks=soak),
        pytest.param("mixture-text", LORA, marks=soak),
        pytest.param("mixture-text", ON_EXPERTS, marks=soak),
    ],
)
def test_adapters_go_to_peft_and_come_from_it(checkpoint, tmp_path, form, settings):
    base = checkpoint(form)
    learner = perturb(make_learner(base, settings))
    ours, folder = learner.logprobs(EPISODES, 1.0), exported(tmp_path / "export", learner, from_files=True)
    assert gap(own_class(base), ours) > 1e-2
    assert gap(own_class(folder), ours) < 1e-4
    assert_same_form(base, folder)
    np.testing.assert_equal(*jax.device_get((load_adapter(learner.spec, folder / "adapter"), learner.state.trained)))

    assert gap(with_adapter(own_class(base), folder / "adapter"), ours) < 1e-4
    assert gap(peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter"), ours) < 1e-4
    renamed = {"model.language_model": "model"}  # AutoModelForCausalLM leaves the vision tower out
    assert gap(with_adapter(torch_model(base), folder / "adapter", key_mapping=renamed), ours) < 1e-4

    targets = [name for name in learner.spec.lora_targets if name != "experts"]
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if settings is ON_EXPERTS else None
    for load in (own_class, torch_model):
        lora = {"r": 4, "lora_alpha": 8, "target_modules": targets, "target_parameters": experts}
        theirs = peft.get_peft_model(load(base), peft.LoraConfig(**lora, init_lora_weights=False))
        theirs.save_pretrained(made := tmp_path / load.__name__)
        config = resolve(settings | {"model.name": str(base), "model.init_from": str(made)})
        start = find_start(config, learner.spec.lora_targets)
        learner.state = learner.state._replace(trained=start_weights(start, learner.spec))
        assert gap(theirs, learner.logprobs(EPISODES, 1.0)) < 1e-4


@pytest.mark.parametrize(
    ("form", "quantise"),
    [
        pytest.param("mixture-published", "nf4", marks=soak),
        pytest.param("dense-published", "int8", marks=soak),
        pytest.param("dense-text", "nf4", marks=soak),
        pytest.param("mixture-text", "int8", marks=soak),
    ],
)
def test_a_quantised_policy_is_its_merged_export(checkpoint, tmp_path, form, quantise):
    base = checkpoint(form)
    learner = make_learner(base, LORA | {"model.quantise": quantise})
    packed = {name.split(".")[-2] for name in learner.frozen if name.endswith(".codes")}
    assert packed >= {*PROJECTIONS, *DELTA_NET_PROJECTIONS}
    assert 1e-3 < gap(own_class(base), learner.logprobs(EPISODES, 1.0)) < {"nf4": 2.0, "int8": 0.5}[quantise]
    ours, folder = perturb(learner).logprobs(EPISODES, 1.0), exported(tmp_path, learner, from_files=True)
    assert gap(own_class(folder), ours) < 1e-4
    assert_same_form(base, folder)


@slow
def test_bfloat16_with_a_value_head_exports_the_policy_alone_and_rounds_no_other_tensor(checkpoint, tmp_path):
    base = checkpoint("dense-published")
    learner = perturb(make_learner(base, LORA | {"model.dtype": "bfloat16", "algo.advantage": "gae"}))
    assert "value_head.weight" in learner.state.trained
    folder = exported(tmp_path, learner)
    assert_same_form(base, folder)
    types = {name: x.dtype.name for name, x in load_file(folder / WEIGHTS).items() if "language" in name}
    wide = ("A_log", "linear_attn.norm.weight")
    assert types == {name: "float32" if name.endswith(wide) else "bfloat16" for name in types}
    with torch.no_grad():
        theirs = torch_logprobs(own_class(folder), EPISODES).numpy()
    assert np.abs(theirs - learner.logprobs(EPISODES, 1.0)).mean() < 0.05


@soak
@pytest.mark.parametrize(
    ("form", "settings"),
    [("dense-published", {"model.lora_rank": 0, "algo.advantage": "gae"}), ("mixture-published", LORA)],
)
def test_a_run_and_the_export_command_write_the_same_model(checkpoint, tmp_path, form, settings):
    base, workdir = checkpoint(form), tmp_path / "run"
    train(workdir, settings | {"model.name": base, "sft.steps": 1, "train.steps": 1, "eval.enabled": False})
    again = export_checkpoint(workdir, output=tmp_path / "again")
    for folder in (workdir / "export", again):
        assert_same_form(base, folder)
    first, second, before = (load_file(folder / WEIGHTS) for folder in (workdir / "export", again, base))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a.astype(float), b.astype(float), atol=1e-6), first, second)
    assert not np.array_equal(
        *(x["model.language_model.layers.0.linear_attn.out_proj.weight"] for x in (first, before))
    )
    assert gap(own_class(again), make_learner(again).logprobs(EPISODES, 1.0)) < 1e-4


@pytest.mark.parametrize("resaved", [False, True], ids=["no generation config", "one made from the config"])
@pytest.mark.parametrize("eos", ["<|im_end|>", "<|endoftext|>"], ids=["chat", "base"])
def test_the_tokenizer_tells_which_token_ends_a_reply(checkpoint, tmp_path, eos, resaved):
    folder = shutil.copytree(checkpoint("dense-published"), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token=eos)
    tokenizer.save_pretrained(folder)
    end_of_text, end_of_turn = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["eos_token_id"] = end_of_text
    (folder / "config.json").write_text(json.dumps(config))
    if resaved:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_of_text}))

    chat = Chat(tokenizer, [], thinking=False, stop_ids=find_model(str(folder)).stop_ids)
    assert chat.stop_ids == {end_of_text, end_of_turn}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert chat.demonstration(Conversation(messages)).token_ids[-1] == tokenizer.eos_token_id
