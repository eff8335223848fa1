"""`make bench-gpu`, as far as a CPU shows it."""

import dataclasses
import importlib.util
import json
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest
from running import REPOSITORY, environment

from benchmarks.agent_batch import agent_episodes, distinct_tokens
from benchmarks.gpu_speed import decoding, profile, update, workload
from benchmarks.gpu_speed.measurements import MEASUREMENTS, Measurement
from benchmarks.gpu_speed.worker import run_all
from benchmarks.steps import grpo_step
from mtgrpo_jax.config import resolve
from mtgrpo_jax.learn.advantages import grpo
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.plan.machine import named_machine
from mtgrpo_jax.plan.plan import Plan

HAS_KERNELS = sys.version_info >= (3, 12) and importlib.util.find_spec("jax_triton") is not None


def bench(folder, *flags, without=(), status=0, **variables):
    """The results and what was printed. No process of the benchmark can import the packages in `without`."""
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({without!r}))")
    command = [sys.executable, "-m", "benchmarks.gpu_speed", "--results", folder / "gpu.json", *flags]
    variables = environment(PYTHONPATH=f"{REPOSITORY}:{folder}", OMP_NUM_THREADS="1", **variables)
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr[-3000:]
    results = json.loads((folder / "gpu.json").read_text()) if (folder / "gpu.json").exists() else None
    return results, done.stdout + done.stderr


def test_the_agent_batch_has_the_documented_size():
    episodes = [episode for group in agent_episodes(0) for episode in group]
    assert (sum(len(episode.token_ids) for episode in episodes), distinct_tokens(episodes)) == (192_032, 88_096)


@pytest.mark.slow
def test_small_times_the_same_update_on_every_side_and_each_back_end(tmp_path):
    backends = {"attention_triton": "triton", "attention_cudnn": "xla", "attention_blockwise": "blockwise"}
    results, printed = bench(tmp_path, "--small", "--only", "agent_0.6b", "row_0.6b", *backends)
    assert results["machine"]["libraries"]["jax"] == jax.__version__
    for name in ("agent_0.6b", "row_0.6b"):
        sides = results[name]["sides"]
        for other in ("pytorch", "trl"):
            assert sides[other]["first_grad_norm"] == pytest.approx(sides["ours"]["first_grad_norm"], rel=1e-4)
            assert results[name]["speedup_over"][other] == sides[other]["update_s"] / sides["ours"]["update_s"]
        assert 0 < sum(kernel["share"] for kernel in results[name]["kernels"]) <= 1
    agent = results["agent_0.6b"]
    assert agent["sides"]["pytorch"]["lora"] == "PEFT"
    # TRL repeats one token at each fork, and eight episodes have seven.
    assert agent["sides"]["trl"]["computed_tokens"] == agent["distinct_tokens"] + 7 < agent["tokens"] / 2
    for name, ran in backends.items():
        if ran != "triton" or HAS_KERNELS:
            assert results[name]["ran"] == ran
            assert results[name]["row"]["nodes"] == results["row_0.6b"]["tokens"]
    assert printed.count("times as fast") == 4


@pytest.mark.slow
def test_small_needs_only_jax_and_transformers(tmp_path):
    absent = ("mcp", "ml_collections", "jaxtyping", "aiohttp", "peft", "trl", "datasets")
    flags = "--small", "--only", "agent_0.6b", "decoding_64", "vllm"
    results, printed = bench(tmp_path, *flags, without=absent, XDG_DATA_HOME=str(tmp_path))
    ours, pytorch = results["agent_0.6b"]["sides"].values()
    assert pytorch["first_grad_norm"] == pytest.approx(ours["first_grad_norm"], rel=1e-4)
    for words in ("PEFT is not installed", "trl is left out", "vLLM is not installed"):
        assert words in printed
    if HAS_KERNELS:
        decoded = results["decoding_64"]
        assert decoded["cache_kernel"] and decoded["kernels"]
        assert decoded["tokens_per_s"] == pytest.approx(decoded["rows"] / decoded["step_s"])
        assert 0 < decoded["share_of_bandwidth"] < decoded["share_of_bandwidth_by_row"] < 1


@pytest.mark.slow
def test_vllm_decodes_the_same_prompts(tmp_path):
    results, _ = bench(tmp_path, "--small", "--only", "vllm")
    assert [batch["rows"] for batch in results["vllm"]["batches"]] == [8, 16]
    assert all(batch["tokens_per_s"] > 0 for batch in results["vllm"]["batches"])


def test_without_a_gpu_it_says_so(tmp_path):
    results, printed = bench(tmp_path, status=1)
    assert results is None
    assert "JAX sees no GPU" in printed


def test_what_does_not_fit_the_time_is_named(tmp_path):
    results, printed = bench(tmp_path, "--small", "--minutes", "0", "--only", "row_4b", "vllm")
    assert results["row_4b"]["status"] == "out of time"
    assert '--only machine row_4b vllm"' in printed


def behaving(*ways):
    return {how: Measurement("bench_parts:behave", (how,), share) for how, share in ways}


@pytest.mark.slow
def test_a_measurement_that_fails_keeps_its_findings_and_the_others_go_on():
    ways = [("refuse", 0.1), ("raise", 0.1), ("die", 0.1), ("work", 0.1), ("other share", 0.2)]
    refused, raised, died, worked, other = dict(run_all(behaving(*ways), False, 600)).values()
    assert (refused["status"], refused["why"]) == ("skipped", "Not here.")
    assert (raised["status"], raised["why"]) == ("failed", "ValueError: no good")
    assert (died["status"], died["why"]) == ("failed", "Its process ended with status 7.")
    assert worked["finished"] and (worked["share"], other["share"]) == ("0.1", "0.2")
    assert refused["process"] == raised["process"]
    assert len({each["process"] for each in (raised, died, worked, other)}) == 4
    assert not psutil.pid_exists(other["process"])


@pytest.mark.slow
def test_a_measurement_that_hangs_is_ended_and_leaves_time_for_the_next():
    began = time.monotonic()
    hung, worked = dict(run_all(behaving(("hang", 0.1), ("work", 0.1)), False, 40)).values()
    assert time.monotonic() - began < 40
    assert (hung["status"], worked["status"]) == ("out of time", "done")
    assert not psutil.pid_exists(hung["process"])


@pytest.mark.parametrize("name", ["agent_0.6b", "row_0.6b", "row_4b", "agent_4b", "row_alone_4b", "agent_alone_4b"])
def test_on_an_h100_our_share_of_the_card_holds_trees_of_16k_tokens(name):
    model, batch, *_ = MEASUREMENTS[name].arguments
    architecture = Architecture.from_hf(workload.MODELS[model])
    episodes = [episode for group in workload.batch(batch, architecture.vocab, False) for episode in group]
    config = resolve(workload.update_settings(episodes))
    whole = named_machine(config)
    shared = Plan(config, architecture, dataclasses.replace(whole, jax_share=MEASUREMENTS[name].jax_share))
    assert shared.fits and shared.config.train.budget >= 16384 and not shared.spec.offload_activations
    assert shared.spec.recompute == (name in ("row_4b", "agent_4b"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_has_our_gradient_when_memory_is_short(dtype, monkeypatch):
    """As for the 4B on a GPU: several micro-batches, the head in parts, and recomputation."""
    from benchmarks.gpu_speed import torch_side
    from benchmarks.gpu_speed.torch_model import TorchModel

    monkeypatch.setattr(torch_side, "_HEAD_TOKENS", 8)
    groups = workload.batch("agent", workload.TINY["vocab_size"], True)
    episodes = [episode for group in groups for episode in group]
    config, spec = workload.settle(workload.TINY, workload.update_settings(episodes) | {"model.dtype": dtype})
    learner = Learner(config, spec, workload.device_weights(spec))
    adapters = {name: np.array(weight) for name, weight in learner.state.trained.items()}
    model = TorchModel(workload.TINY, spec, learner.frozen, adapters, 1e-6)
    kept_all = torch_side.tokens_that_fit(model)
    advantages = [float(turns[0]) for group in groups for turns in grpo(group, config.algo)]
    lean, setup = torch_side.lean_update(model, episodes, advantages, room=60)

    assert setup["recomputed_layers"] and torch_side.tokens_that_fit(model) > 3 * kept_all
    ours = grpo_step(learner, groups, 1, 1e-6)["grad_norm"]
    assert lean() == pytest.approx(ours, rel=update.SAME_NORM[dtype])


def test_another_gradient_is_an_error():
    sides = {
        name: {"first_grad_norm": norm, "update_s": seconds}
        for name, norm, seconds in (("ours", 1.0, 2.0), ("pytorch", 1.02, 6.0), ("trl", float("nan"), 1.0))
    }
    speedups, mismatches = update.compare(sides, 0.03)
    assert speedups == {"pytorch": 3.0, "trl": 0.5}
    assert [text.split()[0] for text in mismatches] == ["trl"]
    assert len(update.compare(sides, 0.01)[1]) == 2


def test_a_step_of_decoding_reads_the_weights_and_the_cache():
    _, spec = workload.settle(workload.MODELS["0.6b"], {"model.dtype": "bfloat16", "model.lora_rank": 0})
    weights, token = 2 * 596_049_920, 2 * 28 * 2 * 8 * 128
    # Two rows with four distinct tokens. Over three steps each has 1, 2 and 3 tokens more.
    assert decoding.step_bytes(spec, [[1, 2, 3], [1, 2, 4]], 3) == (weights + 8 * token, weights + 10 * token)


def test_a_gpu_profile_counts_the_streams_alone():
    def line(name, *events):
        listed = "".join(f"events {{ metadata_id: {n} duration_ps: {ms * 10**9} }}" for n, ms in events)
        return f'lines {{ name: "{name}" {listed} }}'

    names = "".join(f'event_metadata {{ key: {n} value {{ id: {n} name: "kernel{n}" }} }}' for n in (1, 2))
    device = line("Stream #13(Compute)", (1, 2), (2, 3), (2, 3)) + line("XLA Ops", (1, 50))
    text = f'planes {{ name: "/device:GPU:0" {device} {names} }} planes {{ name: "/host:CPU" {device} {names} }}'
    ranked = profile.rank(jax.profiler.ProfileData.from_text_proto(text), on_gpu=True)
    assert ranked["kernels_s"] == pytest.approx(0.008)
    assert [(each["name"], each["calls"], round(each["share"], 6)) for each in ranked["kernels"]] == [
        ("kernel2", 2, 0.75),
        ("kernel1", 1, 0.25),
    ]
