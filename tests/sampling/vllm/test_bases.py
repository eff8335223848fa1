"""What the snapshots for a server hold, and who can read them."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from tiny_models import make_learner, perturb

from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.model.files.export import model_tensors
from mtgrpo_jax.plan.machine import found_machine
from mtgrpo_jax.sampling.vllm import shared_memory
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.launch import plan_serving
from mtgrpo_jax.sampling.vllm.snapshots import Snapshots
from mtgrpo_jax.system import memory


def two_snapshots(folder, settings, workdir):
    learner = make_learner(folder, {"rollout.engine": "vllm", "model.lora_rank": 4} | settings)
    serving = plan_serving(learner.config, SidecarGpus(("0",), 0.9), learner.spec.architecture)
    snapshots = Snapshots(learner.config, serving, workdir, "run")
    first, second = (snapshots.write(learner.spec, learner.weights, version) for version in range(2))
    snapshots.keep_only(second)
    assert second.adapter.is_dir() and second.weights == first.weights
    return learner, second


@pytest.mark.parametrize(
    ("family", "quantise", "has_experts"),
    [("qwen3", "int8", False), ("qwen3_moe", "nf4", True), ("mxfp4", "nf4", False)],
)
def test_a_quantised_base_is_written_once_unpacked_and_kept(models, tmp_path, family, quantise, has_experts):
    learner, snapshot = two_snapshots(models[family], {"model.quantise": quantise}, tmp_path)
    base, original = (load_file(folder / "model.safetensors") for folder in (snapshot.weights, models[family]))
    assert base.keys() == {name for name in original if has_experts or ".experts." not in name}
    exported = dict(model_tensors(learner.spec, learner.frozen))
    for name, tensor in base.items():
        np.testing.assert_array_equal(tensor, exported[name])
        assert np.array_equal(tensor, original[name]) != name.endswith("_proj.weight")


@pytest.mark.parametrize("settings", [{}, {"vllm.urls": "http://127.0.0.1:8000"}], ids=["ours", "users"])
def test_a_server_with_mxfp4_gets_nothing_but_adapters(models, tmp_path, settings):
    assert two_snapshots(models["mxfp4"], settings, tmp_path)[1].weights is None


def test_snapshots_in_a_shared_place_are_private_and_anothers_folder_is_refused(models, tmp_path, monkeypatch):
    settings = {"vllm.snapshot_dir": str(tmp_path / "shm")}
    assert two_snapshots(models["qwen3"], settings, tmp_path)[1].adapter.parent.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(Snapshots, "clear", lambda _: None)  # as with a folder that we may not remove
    with pytest.raises(RunStopped, match="File exists"):
        two_snapshots(models["qwen3"], settings, tmp_path)


def whole_snapshots(folder, workdir, settings=()):
    """Yields the file of each new snapshot of all weights, once it has been checked."""
    learner = make_learner(folder, {"rollout.engine": "vllm"} | dict(settings))
    snapshots = Snapshots(learner.config, plan_serving(learner.config, SidecarGpus()), workdir, "run")
    for version in range(3):
        snapshot = snapshots.write(learner.spec, perturb(learner, seed=version).weights, version)
        snapshots.keep_only(snapshot)
        path = snapshot.weights / "model.safetensors"
        np.testing.assert_equal(load_file(path), dict(model_tensors(learner.spec, learner.weights)))
        yield path
    snapshots.clear()


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
def test_all_weights_take_turns_in_two_private_memory_files(models, tmp_path):
    targets = []
    for path in whole_snapshots(models["qwen3"], tmp_path):
        targets.append(path.readlink())
        assert "memfd:mtgrpo" in os.readlink(targets[-1])
        assert path.stat().st_mode & 0o777 == 0o600
    assert targets[0] == targets[2] != targets[1]
    assert not any("memfd:mtgrpo" in os.path.realpath(target) for target in targets)


@pytest.mark.parametrize("cause", ["no room", "no links", "no access", "a user's server"])
def test_all_weights_go_to_the_disk_where_memory_will_not_do(models, tmp_path, monkeypatch, cause):
    if cause == "no room":
        monkeypatch.setattr(shared_memory, "available_bytes", lambda: 2**20)
    elif cause == "no links":
        monkeypatch.setattr(Path, "symlink_to", lambda *_: os.symlink("a", tmp_path))  # an OSError
    elif cause == "no access":
        monkeypatch.setattr(shared_memory.subprocess, "run", lambda *_, **__: subprocess.check_call(["false"]))
    settings = {"vllm.urls": "http://127.0.0.1:8000"} if cause == "a user's server" else {}
    assert [path.is_symlink() for path in whole_snapshots(models["qwen3"], tmp_path, settings)] == [False] * 3


@pytest.mark.parametrize(
    ("groups", "limits", "wanted"),
    [
        ("0::/", {"memory.max": "max"}, 9000 * 1024),
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}, 5000 - 1024),
        ("5:cpu:/\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 3000}, 3000 - 1024),
    ],
    ids=["no limit", "slurm", "docker with cgroups v1"],
)
def test_the_room_in_memory_is_within_a_containers_limit(tmp_path, monkeypatch, groups, limits, wanted):
    files = {"meminfo": "MemFree: 1 kB\nMemAvailable:  9000 kB", "self/status": "VmRSS:\t1 kB", "self/cgroup": groups}
    for name, text in (files | limits).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available_bytes() == wanted
    if groups != "0::/":  # the plan offloads no more than the limit either
        assert found_machine(None).host_bytes == wanted + 1024


def test_a_float32_trainer_keeps_a_small_update_in_the_merge_for_a_bfloat16_server(models, tmp_path):
    learner = make_learner(models["qwen3"], {"model.lora_rank": 4})
    learner.frozen = {name: weight.astype("bfloat16").astype("float32") for name, weight in learner.frozen.items()}
    base = dict(model_tensors(learner.spec, learner.weights))
    exact = dict(model_tensors(learner.spec, perturb(learner, 1e-4).weights))
    serving = dataclasses.replace(plan_serving(learner.config, SidecarGpus()), dtype="bfloat16")
    snapshot = Snapshots(learner.config, serving, tmp_path, "run").write(learner.spec, learner.weights, 0)
    sent = load_file(snapshot.weights / "model.safetensors")
    update = np.concatenate([(exact[name] - base[name]).ravel() for name in base])
    kept = np.concatenate([(sent[name].astype("bfloat16").astype("float32") - base[name]).ravel() for name in base])
    assert kept @ update / (update @ update) == pytest.approx(1, abs=0.1)
