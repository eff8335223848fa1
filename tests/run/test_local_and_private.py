"""What a run writes goes to a local path, where only its owner can read it."""

import os
import stat
from pathlib import Path

import pytest

from mtgrpo_jax import Trainer, UserError
from mtgrpo_jax.cli import main
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.saved import masked_settings, read_config, write_config
from mtgrpo_jax.run.workdir import locked
from mtgrpo_jax.system.files import new_folder, write_text


@pytest.fixture(autouse=True)
def usual_umask_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_new_folders_are_private_and_one_that_the_user_made_stays_as_it_is():
    Path("team").mkdir()
    with locked(Path("runs/a")), locked(Path("team")):
        pass
    new_folder(Path("untrained/evaluations"))
    new_folder(Path("unused"), Path("collected"))
    write_text(Path("report.html"), "Patient 4711", private=True)
    assert [mode(each) for each in ("runs/a", "untrained", "collected")] == [0o700] * 3
    assert (mode("report.html"), mode("team")) == (0o600, 0o755)


@pytest.mark.parametrize(
    "arguments",
    [
        "train --config smoke --workdir s3://bucket/run",
        "eval --config smoke --output gs://bucket/scores",
        "collect --config smoke --output hf://datasets/me/episodes",
        "export . --output s3://bucket/model",
        "report . --output file:///tmp/report.html",
        "index corpus.jsonl --out abfss://index",
        "tools https://me:hunter22@localhost/mcp",
    ],
)
def test_a_url_is_refused_where_only_a_path_works(arguments, capsys):
    assert main(arguments.split()) == 1
    said = capsys.readouterr().err
    assert "not a URL" in said and "hunter22" not in said and not os.listdir()


@pytest.mark.parametrize("workdir", ["s3://bucket/run", Path("s3://bucket/run")])
def test_a_trainer_refuses_a_url_as_its_work_folder(workdir):
    with pytest.raises(UserError, match=r"not a URL \(s3://"):
        Trainer("random:qwen3", ["Hi"], workdir=workdir)


def test_a_saved_config_tells_a_masked_secret_from_the_same_word_in_a_prompt(tmp_path):
    settings = {"env.system_prompt": "Never say [secret].", "env.options": ["token=abc"], "model.name": "random:llama"}
    write_config(tmp_path, resolve(settings), str)
    assert masked_settings(tmp_path / "config.json") == ["env.options"]
    assert resolve(read_config(tmp_path / "config.json")).env.system_prompt == "Never say [secret]."
