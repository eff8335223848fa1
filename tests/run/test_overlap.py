"""Overlap hides the time that tools wait."""

import json
import subprocess
import sys

import pytest
from in_process import train
from running import REPOSITORY, TWO_TURNS, environment, metrics


@pytest.mark.slow
def test_rollouts_of_the_next_step_run_during_an_update(drawers, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAWER_WAIT", "0.2")
    settings = {"rollout.max_staleness": 1, "train.steps": 4, "eval.enabled": False}
    train(tmp_path, drawers | settings, TWO_TURNS)
    steps = metrics(tmp_path)
    assert [line["staleness/max"] for line in steps] == [0, 1, 1, 1]
    assert steps[0]["sampler_gap/mean"] < 1e-4 < max(line["sampler_gap/mean"] for line in steps)
    assert all(line["importance"] == pytest.approx(1, abs=0.1) and "time/sampler_waited" in line for line in steps)
    assert all(0 <= line["sampler/recomputed_tokens"] <= line["sampler/computed_tokens"] for line in steps)
    assert steps[0]["sampler/computed_tokens"] > 0


@pytest.mark.soak
def test_overlap_gives_at_least_1_6_times_the_steps():
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.overlap"], cwd=REPOSITORY, env=environment(XLA_FLAGS="")
    )
    print(result := json.loads(printed))
    assert result["sampling_s"] < result["update_s"] / 3
    assert result["speedup"] >= 1.6
