"""The work folders that each release wrote are resumed, exported, evaluated and reported by today's code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from in_process import mtgrpo
from running import REPOSITORY, episodes, metrics, read_lines
from safetensors.numpy import load_file

STORED = REPOSITORY / "tests" / "old_work_folders"
# Without the learning rate, which the run with all weights was given, and the KL weight, whose default has changed.
RUNS = {
    "lora": ["model.lora_rank=2", "model.lora_targets=v_proj,down_proj"],
    "all_weights": ["model.lora_rank=0", "algo.advantage=gae", "optim.name=adamw_8bit"],
}
RATES = {"lora": 5e-6, "all_weights": 1e-4}

pytestmark = [pytest.mark.parametrize("release", ["996ef2c", "61549c7"]), pytest.mark.parametrize("run", RUNS)]


@pytest.fixture
def workdir(release, run, tmp_path, monkeypatch):
    """A copy of the work folder after its first step, inside a copy of the project, which is the current folder."""
    project = shutil.copytree(STORED / "project", tmp_path / "project")
    workdir = shutil.copytree(STORED / release / run, project / run)
    for path in [*workdir.rglob("*.json"), *workdir.glob("checkpoints/*/manifest/metadata")]:
        path.write_text(path.read_text().replace("/PROJECT", str(project.resolve())))
    monkeypatch.chdir(project)
    return workdir


def flags(run, steps):
    return ["--config=recipe.py", f"--workdir={run}", *(f"--config.{x}" for x in (*RUNS[run], f"train.steps={steps}"))]


def weights(folder):
    return np.concatenate([x.ravel() for _, x in sorted(load_file(folder / "model.safetensors").items())])


def test_it_takes_the_step_that_its_release_would_have_taken(workdir, release, run):
    """That step depends on all that the checkpoint holds: the weights, the moments, the reference and the cursor."""
    before, theirs = weights(workdir / "export"), STORED / release / "next_step" / run
    said = mtgrpo("train", *flags(run, 2))
    assert "Going on after GRPO step 1" in said and "a change of" not in said

    last, algo = metrics(workdir)[-1], json.loads((workdir / "config.json").read_text())["algo"]
    assert (last["step"], last["learning_rate"], algo["kl_coef"], algo["trust_region"]) == (2, RATES[run], 0.01, 0)
    assert "kl" in last
    played = read_lines(workdir / "episodes" / "step_000002.jsonl")
    assert [episode["token_ids"] for episode in played] == json.loads((theirs / "token_ids.json").read_text())
    got, wanted = weights(workdir / "export") - before, weights(theirs) - before
    assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)

    summary = json.loads((workdir / "summary.json").read_text())
    assert summary["reward_before"] == metrics(workdir, "eval")[0]["reward/mean"]
    assert not (workdir / "earlier_best").exists()


def test_it_exports_the_model_that_its_release_exported(workdir, tmp_path):
    mtgrpo("export", workdir, "--output", tmp_path / "exported")
    np.testing.assert_allclose(weights(tmp_path / "exported"), weights(workdir / "export"), rtol=0, atol=1e-7)
    assert np.abs(weights(tmp_path / "exported") - weights(STORED / "project" / "model")).max() > 1e-6


def test_an_evaluation_plays_its_checkpoint_with_the_random_numbers_of_the_runs_first(workdir, run, capsys):
    mtgrpo("eval", *flags(run, 1), "--json", "--samples=1")
    (scores,) = json.loads(capsys.readouterr().out)["models"]
    assert json.loads(Path(scores["folder"], "config.json").read_text())["model"]["init_from"].endswith("checkpoints/1")
    assert scores["reward/mean"] == pytest.approx(metrics(workdir, "eval")[0]["reward/mean"])
    for ours, before_training in zip(episodes(scores["folder"], "eval"), episodes(workdir, "eval")[:2], strict=True):
        assert ours["token_ids"] == before_training["token_ids"]  # one small step changes no draw


def test_its_report_shows_every_group(workdir):
    mtgrpo("report", workdir)
    page = (workdir / "report.html").read_text()
    assert '"unreadable":0' in page and '"hasTokens":true' in page
    assert all(f'"task":"{episode["task_id"]}"' in page for episode in episodes(workdir) + episodes(workdir, "eval"))
