"""What `mtgrpo doctor` is told about the trackers."""

import subprocess
import sys

import pytest
from monitor.stand_in import KEY
from running import environment

from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.monitor.trackers import problems
from mtgrpo_jax.run.progress import Progress


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"WANDB_API_KEY": ""}, []),
        ({"WANDB_PROJECT": "a", "WEAVE_PROJECT": "b", "WANDB_API_KEY": ""}, ["WANDB_MODE=offline", "WANDB_API_KEY"]),
        ({"WANDB_PROJECT": "a", "WANDB_API_KEY": "", "WANDB_MODE": "offline"}, []),
        ({"WANDB_PROJECT": "a/b", "WANDB_MODE": "disabled", "WEAVE_PROJECT": "a/b/c", "WEAVE_DISABLED": "True"}, []),
        ({"WANDB_PROJECT": "team/a", "WEAVE_PROJECT": "a/b/c"}, ["WANDB_ENTITY", "ENTITY/PROJECT"]),
    ],
)
def test_each_problem_names_its_fix(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = problems()
    assert len(found) == len(expected)
    assert all(fix in problem for fix, problem in zip(expected, found, strict=True))


def test_a_missing_package_is_one_warning_though_a_folder_has_its_name(workdir, monkeypatch, warnings):
    monkeypatch.setenv("WANDB_PROJECT", "a")
    (workdir / "wandb").mkdir()
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "wandb", raising=False)
        patch.setattr(sys, "path", [str(workdir)])
        (problem,) = problems()
        records = Records(workdir, Progress({}))
    records.write("sft", 1, {"loss": 1.0})
    records.close()
    assert "pip install 'mtgrpo_jax[wandb]'" in problem
    assert warnings == [f"The run goes on without W&B. {problem}"]


def test_a_key_from_wandb_login_counts_and_asking_loads_no_client_and_no_jax(server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    (tmp_path / "home/.netrc").write_text(f"machine 127.0.0.1:{server.server_port}\n  login user\n  password {KEY}\n")
    code = "import sys; from mtgrpo_jax.monitor.trackers import problems; print(problems(), *sys.modules)"
    variables = environment(WANDB_PROJECT="a", WEAVE_PROJECT="team/b")
    found, *modules = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split()
    assert found == "[]"
    assert not {"wandb", "weave", "jax", "sentry_sdk"} & set(modules)
    assert not server.requests
