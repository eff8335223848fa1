"""A work folder that a release wrote is resumed, evaluated, exported and reported by today's code."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from released import RELEASES, unpack
from running import TWO_TURNS, command, environment, episodes, metrics, train
from safetensors.numpy import load_file

RUNS = {
    "lora": {"model.lora_rank": 4},
    "all_weights": {"model.lora_rank": 0, "algo.advantage": "gae", "optim.name": "adamw_8bit"},
}


def mtgrpo(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "mtgrpo_jax.cli", *map(str, arguments)],
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("commit", RELEASES)
def test_a_released_work_folder_opens_whole(drawers, tmp_path, commit, run):
    code, theirs, ours = unpack(commit, tmp_path / "code"), tmp_path / "theirs", tmp_path / "ours"
    settings = drawers | RUNS[run] | {"eval.max_tasks": 8, "optim.learning_rate": 1e-4, "optim.decay": "constant"}

    def train_with_the_release(steps):
        arguments = command(theirs, settings | {"train.steps": steps}, TWO_TURNS)
        subprocess.run(arguments, cwd=code, env=environment(PYTHONPATH=str(code)), check=True, capture_output=True)

    def weights(folder):
        return load_file(folder / "model.safetensors")

    train_with_the_release(1)
    shutil.copytree(theirs, ours)

    mtgrpo("export", ours, "--output", tmp_path / "exported")
    for name, first in (after_one := weights(theirs / "export")).items():
        np.testing.assert_allclose(weights(tmp_path / "exported")[name], first, atol=1e-6)

    (scores,) = json.loads(mtgrpo("eval", *command(ours, settings, TWO_TURNS)[3:], "--json", "--samples=1"))["models"]
    assert scores["success_rate"] == metrics(theirs, "eval")[-1]["success_rate"]

    mtgrpo("report", ours)
    assert episodes(theirs)[0]["task_id"] in (ours / "report.html").read_text()

    # The second step depends on all that the checkpoint holds: the weights, the moments, the reference and the tasks.
    train_with_the_release(2)
    assert "Going on after GRPO step 1" in train(ours, settings | {"train.steps": 2}, TWO_TURNS)
    assert [e["token_ids"] for e in episodes(ours)] == [e["token_ids"] for e in episodes(theirs)]
    got, wanted = (
        np.concatenate([(x - after_one[name]).ravel() for name, x in sorted(weights(folder / "export").items())])
        for folder in (ours, theirs)
    )
    assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)
