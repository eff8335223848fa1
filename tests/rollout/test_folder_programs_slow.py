"""Programs that npx and uvx fetch, and what is left of a run's folders after a kill."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import psutil
import pytest
from folder_bench import folder_run, sh
from running import environment, still_running, wait_until
from servers.launch import HERE

from mtgrpo_jax import UserError

pytestmark = pytest.mark.slow

KILLED = """
import pathlib, sys
from folder_bench import folder_run, sh, shell_server
with folder_run(pathlib.Path(sys.argv[1]), servers={"shell": shell_server()}) as run:
    run.play(sh("mkdir -p a/b; chmod 0 a/b; chmod 500 a; touch begun; sleep 300"))
"""


def npm_package(folder):
    """The shell server, as a package whose program has another name."""
    (package := folder / "package").mkdir()
    shutil.copy(HERE / "shell.py", package)
    (package / "start").write_text('#!/bin/sh\nexec python3 -S "$(dirname "$(readlink -f "$0")")/shell.py" "$@"\n')
    (package / "package.json").write_text(
        json.dumps({"name": "@tea/shell", "version": "1.0.0", "bin": {"go": "start"}})
    )
    subprocess.run(["tar", "czf", "shell.tgz", "package"], cwd=folder, check=True)
    shutil.rmtree(package)
    variables = {"npm_config_cache": str(folder / ".npm"), "npm_config_offline": "true"}
    return {"command": "npx", "args": ["-y", f"file:{folder}/shell.tgz"], "env": variables}


def python_package(folder):
    with zipfile.ZipFile(wheel := folder / "tea_shell-1-py3-none-any.whl", "w") as files:
        files.writestr("tea_shell.py", (HERE / "shell.py").read_text() + "main = int\n")
        about = {
            "METADATA": "Metadata-Version: 2.1\nName: tea-shell\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ntea-shell = tea_shell:main\n",
            "RECORD": "",
        }
        for name, text in about.items():
            files.writestr(f"tea_shell-1.dist-info/{name}", text)
    options = ["--no-index", "--find-links", str(wheel.parent), "--python", sys.executable]
    return {"command": "uvx", "args": [*options, "tea-shell@1"], "env": {"UV_CACHE_DIR": str(folder / ".uv")}}


@pytest.mark.parametrize("package", [npm_package, python_package])
def test_a_package_is_fetched_once_and_outside_and_the_sandbox_cannot_change_it(tmp_path, monkeypatch, package):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    server = package(tmp_path)
    server["args"] += ["${episodeFolder}", "sh"]
    with folder_run(tmp_path, [{"files": {"a": "tea"}}], servers={"shell": server}) as run:
        (archive,) = [*tmp_path.glob("*.tgz"), *tmp_path.glob("*.whl")]
        archive.unlink()
        episode = run.play(sh("cat a"), sh(f"find {tmp_path} -name '*shell.py' -exec touch {{}} +"))
    assert episode.calls[0].result == "tea" and "Read-only file system" in episode.calls[1].result

    shutil.rmtree(next(tmp_path.glob(".[nu]*")))
    with pytest.raises(UserError, match=r"Server shell: \w+ could not fetch"):
        folder_run(tmp_path, servers={"shell": server}).__enter__()


@pytest.mark.parametrize("with_its_keeper", [False, True])
def test_folders_and_their_processes_are_gone_after_a_kill(tmp_path, monkeypatch, with_its_keeper):
    (temporary := tmp_path / "temporary").mkdir()
    variables = environment(TMPDIR=str(temporary))
    variables["PYTHONPATH"] += os.pathsep + str(HERE.parent)
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], env=variables, stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(temporary.glob("*/*/begun")), process)
        family = psutil.Process(process.pid).children(recursive=True)
        if with_its_keeper:
            next(member for member in family if "trap" in " ".join(member.cmdline())).kill()
        process.kill()
    assert not still_running(family, seconds=120)
    assert any(temporary.glob("mtgrpo-*")) == with_its_keeper
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with folder_run(tmp_path):  # the next run
        pass
    assert not any(temporary.glob("mtgrpo-*"))
