"""What the plan does for long episodes: offloading, the host's memory, other meshes, and the sampler's cache."""

import dataclasses
import re

import pytest
from launching import flags
from published_models import MODELS, config_folder

from mtgrpo_jax import UserError
from mtgrpo_jax.cli import main
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.recipes import parse_overrides
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.plan.advice import describe
from mtgrpo_jax.plan.machine import PINNED_VARIABLE, named_machine
from mtgrpo_jax.plan.plan import Plan

GIB = 2**30
EIGHT_B = {"model.name": "Qwen/Qwen3-8B", "rollout.max_episode_tokens": 131072}
TWO_TRAINERS = {"rollout.engine": "vllm", "plan.gpus": 3}
NO_OFFLOADING = {"model.offload_activations": False}


def planned(settings, **machine):
    config = resolve(settings)
    architecture = Architecture.from_hf(MODELS[config.model.name][0])
    return Plan(config, architecture, dataclasses.replace(named_machine(config), **machine))


def ways(plan):
    found = re.search(r"It fits at this length with (.*)\.$", describe(plan), re.MULTILINE)
    return found[1].split(" or with ") if found else []


def test_one_h100_holds_128k_tokens_of_an_8b_model_by_offloading():
    plan = planned(EIGHT_B)
    assert plan.fits and plan.spec.offload_activations
    assert plan.offloaded == 36 * 131072 * 4096 * 2  # each layer's input
    assert "model.offload_activations=true." in describe(plan)
    assert "1 whole episode of 131,072" in describe(plan)
    assert ways(planned(EIGHT_B | NO_OFFLOADING)) == ["model.offload_activations=true"]


def test_attentions_output_is_kept_too_if_the_host_has_room_for_it(monkeypatch):
    settings = EIGHT_B | {"rollout.engine": "vllm", "plan.gpus": 2}
    assert not planned(settings).spec.keep_attention
    forced = planned(settings | {"model.keep_attention": True, "model.offload_activations": True})
    assert not forced.fits and f"raise {PINNED_VARIABLE}" in describe(forced)
    monkeypatch.setenv(PINNED_VARIABLE, "128")
    assert planned(settings).spec.keep_attention
    assert not planned(settings, host_bytes=100 * GIB).spec.keep_attention
    monkeypatch.setenv(PINNED_VARIABLE, "lots")
    with pytest.raises(UserError, match="must be a whole number"):
        planned(EIGHT_B)


def test_the_gpus_of_a_host_share_its_memory():
    assert planned(EIGHT_B, host_bytes=64 * GIB).fits
    plan = planned(EIGHT_B | {"plan.gpus": 2, "model.offload_activations": True}, host_bytes=64 * GIB)
    assert plan.spare > 0 and not plan.fits
    assert "each GPU lacks 12.0 GiB in host memory" in describe(plan)
    assert "mesh.context=2" in ways(plan)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"model.name": "Qwen/Qwen3.5-9B", "rollout.max_episode_tokens": 98304} | NO_OFFLOADING, "mesh.tensor=2"),
        ({"model.name": "Qwen/Qwen3-8B", "rollout.max_episode_tokens": 262144}, "mesh.context=2"),
        (
            EIGHT_B | NO_OFFLOADING | {"plan.gpus": 8, "rollout.max_episode_tokens": 163840},
            "mesh.context=2 vllm.replicas=2",
        ),
    ],
)
def test_another_mesh_is_advised_in_place_of_shorter_episodes_and_does_fit(settings, wanted):
    plan = planned(TWO_TRAINERS | settings)
    assert not plan.fits and any(wanted in way for way in ways(plan))
    assert "max_episode_tokens" not in describe(plan)
    for way in ways(plan):
        assert planned(TWO_TRAINERS | settings | parse_overrides([f"--config.{each}" for each in way.split()])).fits


def test_shorter_episodes_are_advised_only_where_this_machine_cannot_hold_them():
    plan = planned(EIGHT_B | {"rollout.max_episode_tokens": 262144, "rollout.engine": "vllm", "plan.gpus": 2})
    assert ways(plan) == ["4 GPUs on each host and mesh.context=2 vllm.replicas=2"]
    assert "with rollout.max_episode_tokens no larger" in describe(plan)


def test_the_command_names_a_mesh_that_needs_no_offloading_and_counts_vllms_episodes(tmp_path, capsys):
    settings = EIGHT_B | TWO_TRAINERS | {"model.name": config_folder(tmp_path, "Qwen/Qwen3-8B")}
    assert main(["plan", "--config", "qwen3_0_6b", "--config.plan.gpu=h100-80", *flags(settings)]) == 0
    said = capsys.readouterr().out
    assert re.search(r"It also fits without offloading, with .*mesh.context=2", said)
    assert "2 whole episodes of 131,072" in said  # 53 GiB, at 18 for each


def test_a_recurrent_models_episodes_also_need_states():
    settings = {"model.name": "Qwen/Qwen3.5-0.8B", "rollout.cache_tokens": 200 * 4096}
    assert planned(settings | {"rollout.max_rows": 256}).embedded.episodes == 200
    assert 64 <= planned(settings | {"rollout.max_rows": 64}).embedded.episodes < 96  # it has 96 states
