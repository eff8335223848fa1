"""The limits, tools and scripts that two evaluations must share, and what may differ between machines."""

import json
import sys

import pytest
from starting import started

from mtgrpo_jax import UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.report.scoring_log import ScoringLog
from mtgrpo_jax.run.given import Given
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.provenance import TRAINING, identity, scoring_digest
from mtgrpo_jax.run.results import note_scoring, scoring_has_changed
from mtgrpo_jax.run.resuming import check_resume
from mtgrpo_jax.system.user_code import load_file

ROWS = {"data.train": [{"prompt": "T", "answer": "A"}], "data.eval": [{"prompt": "Q", "answer": "A"}]}
FILES = {
    "agent.py": "print('first')",
    "server.py": "PRICE = 1",
    "tools.py": 'ORDERS = __file__ + ".db"\ndef find(order: str) -> str:\n    """Finds it."""\n    return ORDERS\n',
    "servers.json": """{"mcpServers": {
        "shop": {"command": "${python}", "args": ["server.py", "--port=8000", "${configFolder}/shop.db"]},
        "web": {"url": "http://127.0.0.1:8000/mcp", "headers": {"Authorization": "Bearer sk-8000-abcdefghijkl"}}}}""",
}


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Starts a project, in a new folder each time, whose work folder is `tmp_path`."""

    def run(changes=None, edit=("", "")):
        project = tmp_path / f"project_{len(list(tmp_path.iterdir()))}"
        project.mkdir()
        monkeypatch.chdir(project)
        for name, text in FILES.items():
            (project / name).write_text(text.replace(*edit))
        settings = {"model.name": "random:qwen3", "train.steps": 2, "tools.servers": str(project / "servers.json")}
        settings["env.agent_command"] = f"{sys.executable} ${{workspaceFolder}}/agent.py"
        given = Given(ROWS, tools=[load_file(project / "tools.py").find])
        return started(resolve(settings | (changes or {})), tmp_path, given).provenance

    return run


def are_compared(first, second, folder):
    note_scoring(first, folder, 0)
    note_scoring(second, folder, 1)
    return ScoringLog(folder).alike({"step": 0}, {"step": 1})


SETTINGS = {"rollout.episode_timeout": 9, "env.reward_timeout": 9, "tools.call_timeout": 9, "tools.max_result_chars": 9}
SETTINGS |= {"env.episode_folder_mib": 9, "env.sandbox": False, "env.sandbox_network": True, "env.episode_folder": True}
SETTINGS |= {"tools.allow": "shop.*", "tools.stateful": "shop", "tools.fault_patterns": "busy"}
SETTINGS |= {"data.hidden_columns": "answer", "env.agent_variables": "PATH"}


@pytest.mark.parametrize(
    ("changes", "edit", "named"),
    [
        *(({name: value}, ("", ""), name) for name, value in SETTINGS.items()),
        ({}, ("first", "second"), "the script of env.agent_command"),
        ({}, ("PRICE = 1", "PRICE = 2"), "the tool servers"),
        ({}, ('"web"', '"news"'), "the tool servers"),
        ({}, ('"url"', '"disabledTools": ["search"], "url"'), "the tool servers"),
        ({}, ("return ORDERS", "return order"), "the function tools"),
        ({}, ("Finds it.", "Always call this first."), "the function tools"),
    ],
)
def test_a_change_is_named_and_no_gain_is_shown_across_it(opened, tmp_path, caplog, changes, edit, named):
    first, second = opened(), opened(changes, edit)
    check_resume(Progress(identity(first), grpo_step=1), second, tmp_path)
    assert named in caplog.text.partition("with a change of")[2]
    assert not are_compared(first, second, tmp_path)


def test_other_folders_ports_and_keys_are_no_change_and_are_not_stored(opened, tmp_path):
    first = opened({"tools.stateful": ["shop", "web"]})
    machine = {"tools.stateful": ["web", "shop"], "env.sandbox_readable": str(tmp_path), "tools.max_concurrency": 2}
    second = opened(machine, ("8000", "9000"))
    assert are_compared(first, second, tmp_path)
    assert "abcdefghijkl" not in json.dumps(identity(second)) + (tmp_path / "eval_scoring.json").read_text()


def test_a_finished_run_does_not_pass_off_its_scores_for_an_edited_agent(opened, tmp_path):
    finished = Progress(identity(opened()), grpo_step=2)
    finished.identity[TRAINING].pop("the code of the tools")  # each project's folder is a constant of its tool
    (tmp_path / "summary.json").write_text('{"sft_steps": 0, "grpo_steps": 2}')
    check_resume(finished, opened(), tmp_path)
    with pytest.raises(UserError, match=r"before the change of the script of env\.agent_command"):
        check_resume(finished, opened(edit=("first", "second")), tmp_path)


def test_a_folder_of_the_first_format_is_not_reported_as_changed(tmp_path):
    stored = {"digest": "5caa47a2f97a482f", "tasks": 1, "held_out": 1}  # as 7b8b196 wrote it for these settings
    (tmp_path / "eval_scoring.json").write_text(json.dumps({"format": 1, "steps": {"0": stored}}))
    config = resolve({"model.name": "random:qwen3", "train.steps": 0, "env.reward_timeout": 9})
    for step in 1, 2:  # two resumes
        run = started(config, tmp_path, Given({"data.eval": ROWS["data.eval"]})).provenance
        assert scoring_digest(run) == stored["digest"] and not scoring_has_changed(run, tmp_path, 0)
        note_scoring(run, tmp_path, step)
        assert ScoringLog(tmp_path).alike({"step": 0}, {"step": step})


def test_a_checkpoint_without_the_conditions_is_not_reported_as_changed(opened, tmp_path, caplog):
    run = opened({"env.reward_timeout": 9})
    saved = Progress(identity(run), grpo_step=2)
    for name in run.conditions:
        del saved.identity[TRAINING][name]
    (tmp_path / "summary.json").write_text('{"sft_steps": 0, "grpo_steps": 2}')
    check_resume(saved, run, tmp_path)
    assert "change" not in caplog.text
