"""What an update does differently on a GPU: the host stays ahead, and the gradients take other forms."""

import jax
import pytest
from generating import as_if_on_gpu
from tiny_models import make_learner, perturb, random_groups, relative_error

from benchmarks.steps import clip_gradient, grpo_step
from mtgrpo_jax.learn import step, trees
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.kernels import cpu_gradients


def test_each_micro_batch_is_laid_out_after_the_last_has_started_and_metrics_are_read_once(tiny_model, monkeypatch):
    learner, events = make_learner(tiny_model("qwen3"), {"train.micro_batch_tokens": 64, "algo.kl_coef": 0}), []

    def record(module, name, event):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: events.append(event) or function(*arguments))

    def accumulate(*arguments, real=step.accumulate):
        gradient, metrics = real(*arguments)
        started.append(metrics)
        return gradient, metrics

    started, waits = [], []
    monkeypatch.setattr(step, "accumulate", accumulate)
    monkeypatch.setattr(jax, "block_until_ready", lambda x: waits.append(any(each is started[-1] for each in x)))
    record(trees, "_micro_batch", "lay out")
    record(step, "accumulate", "start")
    record(jax, "device_get", "read")
    grpo_step(learner, random_groups(0), 1, 1e-3)
    assert len(started) > 2
    assert events == ["lay out", "start"] * len(started) + ["read"]
    assert waits == [False] * len(started)  # never for the one that it has just started


@pytest.mark.parametrize(
    ("family", "settings", "devices"),
    [
        ("qwen3", {}, 1),
        ("qwen3", {"model.lora_rank": 4}, 1),
        pytest.param("qwen3_5", {}, 1, marks=pytest.mark.slow, id="a quarter of each head rotates"),
        pytest.param("qwen2", {"model.lora_rank": 4, "model.recompute": False}, 1, marks=pytest.mark.slow, id="biases"),
        pytest.param("qwen3", {"model.lora_rank": 4, "mesh.tensor": 2}, 4, marks=pytest.mark.slow, id="mesh"),
    ],
)
def test_a_gpus_forms_give_the_cpus_gradient(tiny_model, monkeypatch, family, settings, devices):
    monkeypatch.setattr(cpu_gradients, "MERGED_FROM", 128)
    on_cpu = perturb(make_learner(tiny_model(family), settings, devices=devices))
    wanted, _ = clip_gradient(on_cpu, random_groups(0))
    for name in ("normalised", "trained_product", "low_rank", "merged"):
        monkeypatch.delattr(cpu_gradients, name)
    on_gpu = Learner(on_cpu.config, as_if_on_gpu(on_cpu.spec), on_cpu.weights)
    got, _ = clip_gradient(on_gpu, random_groups(0))
    assert relative_error(got, wanted) < 1e-5
