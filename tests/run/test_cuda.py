"""A machine with GPUs: what a run refuses, and what the Makefile installs for its driver."""

import os
import shutil
import subprocess

import pytest
from running import REPOSITORY

from mtgrpo_jax import Trainer, UserError
from mtgrpo_jax.run import cuda


@pytest.fixture
def with_gpus(monkeypatch):
    monkeypatch.setattr(cuda, "visible_gpus", lambda: ("0",))


@pytest.fixture
def not_asked_for_the_cpu(with_gpus, monkeypatch):
    monkeypatch.setattr(cuda, "_cpu_was_asked_for", lambda: False)


def test_a_run_stops_if_jax_is_on_the_cpu_beside_gpus(not_asked_for_the_cpu, tmp_path):
    with pytest.raises(UserError, match=r"JAX sees only the CPU.*cuda13.*JAX_PLATFORMS=cpu"):
        Trainer("random:qwen3", [{"prompt": "a", "answer": "b"}], workdir=tmp_path).train()


def test_the_cpu_may_be_asked_for(with_gpus):
    assert os.environ["JAX_PLATFORMS"] == "cpu" and cuda.check_cuda() is None


@pytest.mark.parametrize(
    ("places", "refusal"), [("aa", "nvidia-nccl-cu12 and nvidia-nccl-cu13"), ("ab", "only the CPU")]
)
def test_wheels_of_two_cuda_versions_clash_in_one_folder(not_asked_for_the_cpu, tmp_path, monkeypatch, places, refusal):
    for place, version in zip(places, (12, 13), strict=True):
        (folder := tmp_path / place / f"nvidia_nccl_cu{version}-2.0.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: nvidia-nccl-cu{version}\nVersion: 2.0\n")
    for place in set(places):
        monkeypatch.syspath_prepend(tmp_path / place)
    with pytest.raises(UserError, match=refusal):
        cuda.check_cuda()


@pytest.mark.parametrize(
    ("gpus", "has_cuda_12", "extra", "tests_in"),
    [
        ("", False, None, ".venv"),
        ("580.65.06, 9.0", False, "cuda13", ".venv"),
        ("570.172.08, 9.0", False, "cuda", ".venv-tests"),
        ("580.65.06, 7.0", False, "cuda", ".venv-tests"),
        ("580.65.06, 9.0", True, "cuda", ".venv-tests"),
    ],
)
def test_make_chooses_cuda_by_the_driver_and_keeps_pytorch_away_from_cuda_12(
    tmp_path, gpus, has_cuda_12, extra, tests_in
):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, tmp_path)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    if has_cuda_12:
        (tmp_path / ".venv/lib/python3.12/site-packages/jax_cuda12_plugin").mkdir(parents=True)

    def installs(goal):
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        commands = subprocess.check_output(
            ["make", "-n", goal, "PYTHON=python3"], cwd=tmp_path, env=variables, text=True
        )
        return [line.strip() for line in commands.splitlines() if "-r pyproject.toml" in line]

    assert installs("quickstart")[0].endswith(f"--extra {extra}" if extra else "pyproject.toml")
    assert len(installs("test")) == 2
    for line in installs("test"):
        assert f"--python {tests_in}/bin/python" in line and not line.endswith("--extra cuda")
