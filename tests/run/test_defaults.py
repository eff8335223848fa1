"""The defaults that depend on other settings, and what a resumed run keeps of them."""

import json

import pytest

from mtgrpo_jax import Trainer
from mtgrpo_jax.config import PRESETS, resolve
from mtgrpo_jax.config.recipes import find_config, load_config
from mtgrpo_jax.config.saved import write_config

RECIPE = find_config("qwen3_0_6b")


def three(config):
    return config.optim.learning_rate, config.algo.kl_coef, config.algo.trust_region


@pytest.mark.parametrize("preset", PRESETS)
def test_the_rate_depends_on_lora_and_no_preset_has_a_kl_term(preset):
    assert three(resolve({"algo.preset": preset})) == (2e-5, 0, 0.2)
    assert three(resolve({"algo.preset": preset, "model.lora_rank": 0})) == (5e-6, 0, 0.2)


def test_only_three_recipes_have_a_kl_term_and_none_trains_lora_at_the_rate_for_all_weights():
    recipes = {path.stem: load_config(path) for path in RECIPE.parent.glob("*.py")}
    with_kl = {name: config.algo.kl_coef for name, config in recipes.items() if config.algo.kl_coef}
    assert with_kl == dict.fromkeys(["qwen3_0_6b_gae", "qwen2_5_1_5b_full", "llama3_2_3b"], 0.01)
    assert min(config.optim.learning_rate for config in recipes.values() if config.model.lora_rank) == 2e-5


def test_a_saved_configs_default_rate_follows_a_change_to_all_weights(tmp_path):
    for rate, wanted in ((None, 5e-6), (3e-5, 3e-5)):
        write_config(tmp_path, resolve({"optim.learning_rate": rate}), str)
        assert load_config(tmp_path / "config.json", ["--config.model.lora_rank=0"]).optim.learning_rate == wanted


def test_a_resumed_run_keeps_its_values_unless_they_are_set(tmp_path):
    write_config(tmp_path, resolve({"optim.learning_rate": 1e-4, "algo.kl_coef": 0.1, "algo.trust_region": 0.3}), str)
    (tmp_path / "checkpoints" / "1.orbax-checkpoint-tmp" / "manifest").mkdir(parents=True)
    assert three(load_config(RECIPE, workdir=tmp_path)) == (2e-5, 0, 0.2)  # without a checkpoint it starts anew
    (tmp_path / "checkpoints" / "1" / "manifest").mkdir(parents=True)
    assert three(load_config(RECIPE, workdir=tmp_path)) == (1e-4, 0.1, 0.3)
    assert three(Trainer("random:qwen3", workdir=tmp_path).config) == (1e-4, 0.1, 0.3)
    assert three(load_config(RECIPE, ["--config.algo.kl_coef=0"], workdir=tmp_path)) == (1e-4, 0, 0.3)


def test_a_run_of_an_earlier_release_keeps_the_defaults_of_that_release(tmp_path):
    saved = {"format": 1, "optim": {"learning_rate": 5e-6}, "algo": {"kl_coef": 0.01}, "vllm": {"host": "127.0.0.1"}}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    (tmp_path / "checkpoints" / "1" / "manifest").mkdir(parents=True)
    assert three(load_config(RECIPE, ["--config.algo.reference=average"], workdir=tmp_path)) == (5e-6, 0.01, 0)
    assert three(load_config(tmp_path / "config.json")) == (5e-6, 0.01, 0)
