"""Whole models through the Triton kernels, in the interpreter: against transformers and the plain forms."""

import dataclasses
import logging

import jax
import numpy as np
import pytest
import torch
from generating import as_if_on_gpu, drive, make_sampler
from running import metrics, read_lines, train
from tiny_models import flat, make_learner, perturb, random_groups, relative_error, torch_logprobs, torch_model

from benchmarks.steps import clip_gradient
from mtgrpo_jax import Episode, Task, Turn, UserError
from mtgrpo_jax.model import checks
from mtgrpo_jax.model import kernel_choice as choice
from mtgrpo_jax.model.checks import product_cases
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.kernels import cache_attention, grouped_product, tree_attention
from mtgrpo_jax.model.kernels.launch import INTERPRETER
from mtgrpo_jax.model.sharding import Layout
from mtgrpo_jax.sampling.embedded import bursts
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling

TRITON = {"model.attention": "triton"}
MESH = {"mesh.fsdp": 2, "mesh.tensor": 2}
ON_EXPERTS = {"model.lora_rank": 4, "model.lora_targets": ("v_proj", "experts")}


def gradient(learner):
    return clip_gradient(perturb(learner), random_groups(0, sizes=(3, 2)))[0]


@pytest.mark.parametrize(
    ("family", "settings", "devices"),
    [
        ("qwen3", {"model.lora_rank": 4, "model.keep_attention": False}, 1),
        pytest.param("gpt_oss", MESH, 4, marks=pytest.mark.slow),
        ("qwen3_moe", ON_EXPERTS | {"model.quantise": "nf4", "model.recompute": False}, 1),
    ],
)
def test_the_kernels_give_the_gradient_of_the_plain_forms(tiny_model, family, settings, devices):
    settings = settings | {"train.micro_batch_tokens": 128}
    ours = make_learner(tiny_model(family), settings | TRITON, devices=devices)
    assert (ours.spec.attention, ours.spec.product_kernel) == ("triton", True)
    assert relative_error(gradient(ours), gradient(make_learner(tiny_model(family), settings, devices=devices))) < 1e-5


def test_logprobs_through_the_kernels_match_transformers(tiny_model):
    episodes = flat(random_groups(0, longest_turn=40))
    with torch.no_grad():
        wanted = torch_logprobs(torch_model(tiny_model("gpt_oss")), episodes)
    np.testing.assert_allclose(make_learner(tiny_model("gpt_oss"), TRITON).logprobs(episodes, 1.0), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "devices"),
    [
        pytest.param("llama", MESH | {"model.lora_rank": 4, "model.quantise": "int8"}, 4, marks=pytest.mark.slow),
        ("gpt_oss", ON_EXPERTS, 1),
        pytest.param("qwen3_moe", ON_EXPERTS | {"mesh.context": 2}, 4, marks=pytest.mark.soak),
        pytest.param("qwen3_5_moe", {"model.lora_rank": 4, "mesh.tensor": 2}, 2, marks=pytest.mark.slow),
    ],
)
def test_the_sampler_agrees_with_the_plain_trainer(tiny_model, monkeypatch, family, settings, devices):
    monkeypatch.setattr(bursts, "STEPS", 2)
    sampler, learner = make_sampler(tiny_model(family), settings | TRITON, devices)
    sampler.set_weights(perturb(learner).weights, 0)
    prompts, sampling = [list(range(40)), [*range(30), 7, 7]], Sampling(3, 0.7, 1.0, frozenset())
    drawn = drive(sampler, [sampler.generate(EpisodeKey(0, "", 0, 0, n), p, sampling) for n, p in enumerate(prompts)])
    episodes = [
        Episode(Task("", []), token_ids=ids + each.ids, turns=[Turn(len(ids), len(ids) + 3)])
        for ids, each in zip(prompts, drawn, strict=True)
    ]
    plain = perturb(make_learner(tiny_model(family), settings, devices=devices))
    np.testing.assert_allclose([p for each in drawn for p in each.logprobs], plain.logprobs(episodes, 0.7), atol=1e-4)


@pytest.fixture
def chosen(tiny_model, monkeypatch, caplog):
    """What `auto` takes on a GPU, for which the interpreter stands in; and its notices."""
    monkeypatch.setattr(choice, "_gpu_at_hand", lambda spec: jax.devices()[0])

    def choose(family, **settings):
        choice._checked.cache_clear()
        choice._notice.cache_clear()
        learner = make_learner(tiny_model(family), {"model.lora_rank": 4})
        config = dataclasses.replace(learner.config.model, **{"dtype": "float32"} | settings)
        with caplog.at_level(logging.WARNING):
            spec = make_spec(config, learner.spec.architecture, as_if_on_gpu(learner.spec).layout)
        return (spec.attention, spec.cache_kernel, spec.product_kernel), caplog.text

    yield choose
    choice._checked.cache_clear()


@pytest.mark.slow
def test_kernels_that_pass_their_checks_are_taken(chosen, monkeypatch):
    """With the interpreter's large tiles, and one of them for each kind of product."""
    monkeypatch.setattr(Layout, "capability", INTERPRETER)
    monkeypatch.setattr(choice, "_triton_obstacle", lambda spec: "")
    every_case = product_cases.product_cases
    monkeypatch.setattr(
        product_cases, "product_cases", lambda spec: {case[1:3]: case for case in every_case(spec)}.values()
    )
    assert chosen("gpt_oss") == (("triton", True, True), "")


def test_each_wrong_kernel_is_named_and_replaced_by_its_plain_form(chosen, monkeypatch):
    backward, attend = tree_attention._run, cache_attention.cache_attention
    monkeypatch.setattr(  # only one of the gradients is off
        tree_attention,
        "_run",
        lambda f, *a: [x * (1.01 if f is tree_attention.tree_d_keys else 1) for x in backward(f, *a)],
    )
    monkeypatch.setattr(cache_attention, "cache_attention", lambda *a: attend(*a).at[2].set(np.nan))
    monkeypatch.setattr(grouped_product, "launch", lambda *a, **k: 1 / 0)
    taken, notices = chosen("qwen3")
    assert taken == ("blockwise", False, False)
    assert "Using blockwise attention, because the tree kernel is wrong on this GPU" in notices
    assert "the cache kernel is wrong on this GPU" in notices
    assert "the product kernel did not run on this GPU (ZeroDivisionError" in notices


def test_cudnn_replaces_a_failed_tree_kernel_where_it_fits_unless_triton_was_asked_for(chosen, monkeypatch):
    monkeypatch.setattr(choice, "CHECKS", dict.fromkeys(checks.CHECKS, lambda *case: 0.0) | {"tree": lambda spec: 0.5})
    assert chosen("qwen3", dtype="bfloat16")[0] == ("cudnn", True, True)
    assert chosen("gpt_oss", dtype="bfloat16")[0] == ("blockwise", True, True)
    with pytest.raises(UserError, match="triton cannot be used: the tree kernel is wrong"):
        chosen("qwen3", attention="triton")


def test_cudnn_is_checked_before_it_is_fallen_back_on(chosen):
    taken, notices = chosen("qwen3", dtype="bfloat16", kernels=False)  # a CPU has no cuDNN
    assert taken == ("blockwise", False, False)
    assert "Using blockwise attention, because the cudnn kernel did not run" in notices
    with pytest.raises(UserError, match="cudnn cannot be used: the cudnn kernel did not run"):
        chosen("qwen3", dtype="bfloat16", attention="cudnn")


@pytest.mark.parametrize(("interpret", "dtype"), [("0", "float32"), ("1", "bfloat16")])
def test_on_a_cpu_the_kernels_are_refused_outside_the_interpreter(tiny_model, monkeypatch, interpret, dtype):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(UserError, match="TRITON_INTERPRET=1 and in float32"):
        make_learner(tiny_model("qwen3"), TRITON | {"model.dtype": dtype})


@pytest.mark.slow
def test_the_whole_job_runs_through_the_kernels_and_samples_the_same_episodes(tmp_path):
    runs = {"triton": TRITON, "plain": {}}
    for name, settings in runs.items():
        train(tmp_path / name, settings)
    ours, plain = (read_lines(sorted((tmp_path / name / "episodes").iterdir())[-1]) for name in runs)
    assert [episode["token_ids"] for episode in ours] == [episode["token_ids"] for episode in plain]
    norms = [[line["grad_norm"] for line in metrics(tmp_path / name)] for name in runs]
    assert len(norms[0]) == 2 and min(norms[0]) > 0
    np.testing.assert_allclose(*norms, rtol=1e-2)
    for mine, theirs in zip(ours, plain, strict=True):
        np.testing.assert_allclose(mine["logprobs"], theirs["logprobs"], atol=1e-3)
