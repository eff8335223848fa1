"""`smoke` runs from a built wheel and from a git URL, outside the checkout and inside it."""

import shutil
import site
import subprocess
import sys
import zipfile

import pytest
from running import REPOSITORY, environment, metrics

pytestmark = pytest.mark.slow


def run(*command, cwd=None):
    variables = environment(HF_HUB_OFFLINE="1", PYTHONPATH="")
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the tracked files as they are now, so that building leaves nothing in the real one."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", cwd=REPOSITORY).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Copy"],
    ):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_smoke_runs_from_an_install(checkout, tmp_path, source):
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
        assert {name.split("/")[0] for name in zipfile.ZipFile(requirement).namelist() if "dist-info" not in name} == {
            "mtgrpo_jax"
        }
    # A new environment that borrows the dependencies of this one.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    (packages,) = (tmp_path / "env" / "lib").glob("python*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    python = tmp_path / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement)

    assert run(python, "-c", "import mtgrpo_jax; print(mtgrpo_jax.__file__)", cwd=tmp_path).startswith(str(packages))
    run(python.with_name("mtgrpo"), "train", "--config", "smoke", cwd=tmp_path)
    run(python, "-m", "mtgrpo_jax.train", "--config", "smoke", "--workdir", tmp_path / "inside", cwd=checkout)
    run(python.with_name("mtgrpo"), "report", "runs/smoke", cwd=tmp_path)
    assert "No problem found" in run(python.with_name("mtgrpo"), "doctor", "--config", "smoke", cwd=tmp_path)
    for workdir in (tmp_path / "runs" / "smoke", tmp_path / "inside"):
        assert len(metrics(workdir)) == 2
        assert (workdir / "export" / "model.safetensors").is_file()
