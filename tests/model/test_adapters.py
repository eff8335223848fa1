"""Adapters that PEFT has saved: `model.init_from` gives PEFT's model, or refuses with the cause."""

import dataclasses
import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import save_file
from tiny_models import build_model, flat, make_learner, random_groups, torch_logprobs, torch_model

from mtgrpo_jax import UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.files.adapter_files import read_adapter
from mtgrpo_jax.model.files.load import load_adapter
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.run.init_from import find_start, start_weights
from mtgrpo_jax.run.model_names import with_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice about the options that are tried here

EPISODES = flat(random_groups(0, sizes=(2,)))
TARGETS = ("q_proj", "up_proj")
LORA = {"model.lora_rank": 4, "model.lora_alpha": 8, "model.lora_targets": TARGETS}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def trained_adapter(base, folder, config=None, saving=(), **options):
    config = config or peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": list(TARGETS)} | options)
    model = peft.get_peft_model(torch_model(base), config)
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **{"save_embedding_layers": False} | dict(saving))
    return folder


def start(base, adapter):
    config = resolve(LORA | {"model.name": str(base), "model.init_from": str(adapter)})
    return find_start(config, find_model(str(base)).architecture.lora_targets(config.model.lora_targets))


def gap_to_peft(base, adapter, learner):
    learner.state = learner.state._replace(trained=start_weights(adapter, learner.spec))
    with torch.no_grad():
        wanted = torch_logprobs(peft.PeftModel.from_pretrained(torch_model(base), adapter), EPISODES).numpy()
    return np.abs(learner.logprobs(EPISODES, 1.0) - wanted).max()


@pytest.fixture(scope="module")
def base(tiny_model):
    return tiny_model("qwen3")


@pytest.fixture(scope="module")
def learner(base):
    return make_learner(base, LORA)


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    return trained_adapter(base, tmp_path_factory.mktemp("plain"))


def edited(plain, folder, **changes):
    path = shutil.copytree(plain, folder / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path.parent


@pytest.mark.parametrize(
    "options",
    [
        *({"init_lora_weights": how} for how in (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")),
        {"target_modules": r".*\.(q|up)_proj", "lora_dropout": 0.1, "task_type": "CAUSAL_LM"},
        {"target_modules": [*TARGETS, "k_proj"], "exclude_modules": ["k_proj"]},
        {"layers_to_transform": [0, 1], "layers_pattern": "layers", "fan_in_fan_out": True},
    ],
    ids=str,
)
def test_plain_lora_gives_the_model_of_peft(base, learner, tmp_path, options):
    assert gap_to_peft(base, start(base, trained_adapter(base, tmp_path, **options)), learner) < 1e-4


def test_lora_on_experts_gives_the_model_of_peft(tiny_model, tmp_path):
    base = tiny_model("gpt_oss")
    adapter = trained_adapter(base, tmp_path, target_modules=["q_proj"], target_parameters=EXPERTS)
    assert gap_to_peft(base, adapter, make_learner(base, LORA | {"model.lora_targets": ("q_proj", "experts")})) < 1e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"init_lora_weights": "pissa_niter_2"}, "init_lora_weights=pissa_niter_2"),
        ({"init_lora_weights": "olora"}, "init_lora_weights=olora"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"saving": {"save_embedding_layers": True}}, r"holds \S+lm_head.weight"),
        ({"target_modules": [*TARGETS, "embed_tokens"]}, r"holds \S+embed_tokens"),
        ({"target_modules": [*TARGETS, "lm_head"]}, r"holds \S+lm_head"),
        ({"bias": "all"}, r"holds \S+\.bias"),
        ({"bias": "lora_only"}, r"holds \S+\.bias"),
        ({"alora_invocation_tokens": [1, 2], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"config": peft.IA3Config(target_modules=["up_proj"], feedforward_modules=[])}, "peft_type=IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_more_than_plain_lora_is_refused_before_the_model_loads(base, tmp_path, options, cause):
    adapter = trained_adapter(base, tmp_path, **options)
    with pytest.raises(UserError, match=f"{cause}.*merge_and_unload"):
        start(base, adapter)
    with pytest.raises(UserError, match=cause):
        with_model(resolve({"model.name": str(base)}), str(adapter))


@pytest.mark.parametrize(
    "change",
    [
        *({"init_lora_weights": how} for how in ("corda", "astra", "loftq", "lora_ga", "OLoRA", "a_later_one")),
        *({option: {"a": 1}} for option in ("arrow_config", "kasa_config", "use_bdlora", "megatron_config")),
        {"a_later_option": True},
        {"target_modules": ["q_proj"]},
    ],
    ids=str,
)
def test_other_options_that_change_the_model_are_refused(plain, tmp_path, change):
    with pytest.raises(UserError, match=next(iter(change))):
        read_adapter(edited(plain, tmp_path, **change))


def test_pissa_that_peft_has_converted_to_plain_lora_gives_its_model(base, learner, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=list(TARGETS), init_lora_weights="pissa")
    first = peft.get_peft_model(torch_model(base), dataclasses.replace(config))
    first.peft_config["default"].init_lora_weights = True
    first.save_pretrained(tmp_path / "first", save_embedding_layers=False)
    saving = {"path_initial_model_for_weight_conversion": str(tmp_path / "first")}
    assert gap_to_peft(base, start(base, trained_adapter(base, tmp_path / "last", config, saving)), learner) < 1e-4


def test_an_adapter_on_some_layers_is_refused(base, learner, tmp_path):
    with pytest.raises(UserError, match=r"lacks \S+layers\.1\..* in every layer"):
        load_adapter(learner.spec, trained_adapter(base, tmp_path, layers_to_transform=0))


def test_the_adapter_of_a_deeper_model_is_refused(learner, tmp_path):
    deeper = build_model(tmp_path / "deeper", "qwen3", num_hidden_layers=3)
    with pytest.raises(UserError, match=r"no place for \S+layers\.2\."):
        load_adapter(learner.spec, trained_adapter(deeper, tmp_path / "adapter"))


def test_an_adapter_without_safetensors_or_without_tensors_is_named(base, tmp_path):
    adapter = trained_adapter(base, tmp_path, saving={"safe_serialization": False})
    with pytest.raises(UserError, match="must be in the safetensors format"):
        start(base, adapter)
    save_file({}, adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match="is empty"):
        start(base, adapter)


def test_an_adapter_is_not_added_to_the_export_that_has_it_merged_in(base, plain, tmp_path):
    edited(plain, export := shutil.copytree(base, tmp_path / "export"))
    with pytest.raises(UserError, match="merged in"):
        start(export, export)


def test_an_adapter_beside_a_config_is_scored_with_the_adapter(base, plain, tmp_path):
    folder, config = edited(plain, tmp_path), resolve({"model.name": str(base)})
    for file, name in (("config.json", base), ("model.safetensors", folder)):
        shutil.copy(base / file, folder)
        model = with_model(config, str(folder)).model
        assert (model.name, model.init_from, model.lora_rank) == (str(name), str(folder), 4)
