"""`mesh.context` beside the rest of a run, and what it leaves to each of eight H100s."""

import json
import subprocess
import sys

import numpy as np
import pytest
from launching import Started, flags, script
from running import REPOSITORY, TWO_TURNS, environment, episodes, metrics, train

H100_SHARE_GIB = 0.75 * 79.6  # what JAX takes of a card by default, which is less than a run takes
RUN = {"model.lora_rank": 0, "train.steps": 2, "eval.enabled": False, "algo.kl_coef": 0.01}


@pytest.mark.soak
def test_a_run_with_a_teacher_samples_and_learns_the_same_and_resumes_on_another_mesh(drawers, tmp_path):
    settings = drawers | RUN | {"teacher.name": drawers["model.name"]}
    train(tmp_path / "plain", settings, TWO_TURNS)
    train(tmp_path / "split", settings | {"train.steps": 1, "mesh.context": 2}, TWO_TURNS, devices=4)
    train(tmp_path / "split", settings, TWO_TURNS)
    plain, split = (metrics(tmp_path / name) for name in ("plain", "split"))
    for name in ("grad_norm", "entropy"):
        np.testing.assert_allclose([line[name] for line in split], [line[name] for line in plain], rtol=1e-3)
    assert split[0]["grad_norm"] > 0 and split[0]["sampler_gap/mean"] < 1e-4
    assert abs(split[0]["teacher/kl"]) < 1e-4  # the teacher is the model that the run starts from
    sampled = [[episode["token_ids"] for episode in episodes(tmp_path / name)] for name in ("plain", "split")]
    assert sampled[0] == sampled[1]


@pytest.mark.soak
def test_two_processes_split_one_tree(drawers, tmp_path):
    settings = RUN | {"rollout.engine": "vllm", "mesh.context": 2}
    command = [*script("local"), "--processes=2", f"--config={TWO_TURNS}", *flags(settings)]
    with Started(command, tmp_path, OUTPUT_DIR="run", MODEL_NAME=str(drawers["model.name"])) as run:
        assert "'context': 2" in run.finish(0)
    lines = metrics(tmp_path / "run")
    assert len(lines) == 2
    assert all(line["sampler_gap/mean"] < 1e-3 and line["grad_norm"] > 0 for line in lines)


def compiled(*arguments):
    variables = {
        "PYTHONPATH": f"{REPOSITORY}:{REPOSITORY / '.venv-gpu'}",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TRITON_INTERPRET": "0",
    }
    command = [sys.executable, REPOSITORY / "tests" / "long_compile.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**variables))
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    return json.loads(done.stdout)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the Triton kernels need Python 3.12")
@pytest.mark.parametrize(
    "attention", [pytest.param("triton", marks=pytest.mark.soak), pytest.param("chain", marks=pytest.mark.slow)]
)
def test_qwen3_8b_trains_all_weights_at_128k_on_eight_h100s(attention):
    settings = {"model.name": "Qwen/Qwen3-8B", "model.lora_rank": 0, "mesh.context": 8}
    report = compiled(131072, 8, attention, *flags(settings))
    assert max(report["step_gib"], report["apply_gib"]) < H100_SHARE_GIB
    assert report["state_gib"] == pytest.approx(8.19e9 * 3 * 4 / 8 / 2**30, rel=0.01)  # weights and two moments
    assert report["widest"] <= 1024  # of the model's 4,096 channels: the float32 parts of one key-value head
    if attention == "chain":  # the layer is recomputed, but its attention is not
        assert (report["cudnn_calls"], report["kernel_calls"]) == ({"fmhaSoftmax": 1, "fmhaSoftmaxBackward": 1}, {})
    else:
        assert report["kernel_calls"] == {"tree_forward": 1, "tree_d_queries": 1, "tree_d_keys": 1}
