"""The choice of tilings, and the process in which kernels are tried. The CPU stands in for a GPU."""

import dataclasses
import json
import os
import sys

import jax
import jax.numpy as jnp
import pytest
import stand_in_trials
from published_models import MODELS

from mtgrpo_jax.config import resolve
from mtgrpo_jax.model import kernel_choice, tuning
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.model.trial_process import Outcome, run_apart

QWEN3 = Architecture.from_hf(MODELS["Qwen/Qwen3-0.6B"][0])


@pytest.fixture
def spec():
    config = resolve()
    plain = kernel_choice.make_spec(config.model, QWEN3, make_layout(config.mesh, QWEN3, jax.devices()[:1]))
    return dataclasses.replace(plain, attention="triton", cache_kernel=True)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Has the timings that the next trial process gives, and the names that each was asked for."""
    card = {"timings": [("forward", 0, 2.0), ("forward", 1, 1.0), ("decode", 0, 1.0)], "asked": []}

    def timed(trial, spec, names, seconds):
        card["asked"].append(names)
        return Outcome(card["timings"], "")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(kernel_choice, "_gpu_at_hand", lambda spec: jax.devices()[0])
    monkeypatch.setattr(tuning, "TRIALS", {"tree": {"forward": None}, "cache": {"decode": None}})
    monkeypatch.setattr(tuning, "run_apart", timed)
    return card


def test_another_tiling_wins_only_if_it_is_clearly_faster():
    timings = [("a", 0, 1.0), ("a", 1, 0.99), ("b", 0, 1.0), ("b", 1, 0.9), ("b", 2, 0.8), ("c", 0, 1.0)]
    assert tuning.fastest(timings) == {"a": 0, "b": 2, "c": 0}


def test_a_tiling_that_is_wrong_or_does_not_run_is_left_out(spec, monkeypatch):
    def trial(factors):
        return lambda spec: (lambda x: x / factors[spec.variant("a") + spec.variant("b")], (jnp.ones(4),))

    trials = {"a": trial([1.0, 1.01, 1.0]), "b": trial([1.0, float("nan"), None])}
    monkeypatch.setattr(tuning, "TRIALS", {"tree": trials})
    assert [found[:2] for found in tuning.time_variants(spec, ["a", "b"])] == [("a", 0), ("a", 2), ("b", 0)]


def test_a_card_is_timed_once_for_each_model(spec, card):
    assert [tuning.tuned_variants(spec, samples=True) for _ in range(2)] == [(("forward", 1),)] * 2
    assert card["asked"] == [["forward", "decode"]]
    other = dataclasses.replace(spec, architecture=dataclasses.replace(QWEN3, head_dim=64))
    tuning.tuned_variants(other, samples=False)
    assert card["asked"][1:] == [["forward"]]


@pytest.mark.parametrize("first", [[("forward", 0, 2.0), ("forward", 1, 1.0)], []], ids=["tuned", "not tuned"])
def test_a_resumed_run_keeps_its_tilings_on_another_machine(spec, card, tmp_path, monkeypatch, first):
    card["timings"], own_file = first, tmp_path / "run" / "tilings.json"
    began_with = tuning.tuned_variants(spec, samples=True, own_file=own_file)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other machine"))
    card["timings"] = [("forward", 0, 2.0), ("forward", 2, 1.0)]
    assert tuning.tuned_variants(spec, samples=True, own_file=own_file) == began_with
    assert tuning.tuned_variants(spec, samples=True) == (("forward", 2),)

    own_file.write_text(json.dumps(json.loads(own_file.read_text()) | {"key": "another card"}))
    assert tuning.tuned_variants(spec, samples=True, own_file=own_file) == (("forward", 2),)


def test_a_tuned_tiling_that_fails_its_check_does_not_cost_the_kernel(spec, monkeypatch):
    monkeypatch.setattr(kernel_choice, "_triton_obstacle", lambda spec: "")
    monkeypatch.setattr(kernel_choice, "_failure", lambda spec, kernel: "it is wrong." * spec.variant("cache"))
    config = dataclasses.replace(resolve().model, attention="triton")
    tuned = kernel_choice.make_spec(config, QWEN3, spec.layout, variants=(("tree_forward", 2), ("cache", 1)))
    assert tuned.cache_kernel and tuned.variants == (("tree_forward", 2),)


def test_nothing_is_timed_without_a_gpu(spec, tmp_path):
    assert tuning.tuned_variants(spec, samples=True, own_file=tmp_path / "tilings.json") == ()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_trial_that_dies_or_hangs_leaves_its_results_so_far(spec):
    results, failure = run_apart(stand_in_trials.dies, spec, "LLVM ERROR: no such target", seconds=600)
    assert results == [[QWEN3.head_dim, 1]]
    assert "status 134" in failure and "LLVM ERROR: no such target" in failure
    assert run_apart(stand_in_trials.hangs, spec, seconds=0.5) == ([], "it took more than 0 s")


@pytest.mark.slow
def test_a_trial_takes_one_gpu_and_no_module_from_the_current_folder(spec, tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit('a file of the user')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [os.path.abspath(folder) for folder in sys.path if folder])
    assert run_apart(stand_in_trials.visible_gpus, spec, seconds=600) == (["0"], "")


@pytest.mark.slow
def test_on_a_card_newer_than_hopper_the_check_runs_apart_and_its_verdict_counts(spec, monkeypatch):
    monkeypatch.setattr(kernel_choice, "_gpu_at_hand", lambda spec: jax.devices()[0])
    monkeypatch.setattr(kernel_choice, "_HOPPER", -1)
    monkeypatch.setattr(kernel_choice, "CHECKS", {})  # so that no check can pass in this process
    small = dataclasses.replace(spec, architecture=dataclasses.replace(QWEN3, heads=2, kv_heads=1, head_dim=16))
    assert kernel_choice._failure(small, "tree") == ""
    monkeypatch.setattr(kernel_choice, "_failures", stand_in_trials.only_dies)
    assert "the cache kernel did not compile for this GPU" in kernel_choice._failure(small, "cache")
