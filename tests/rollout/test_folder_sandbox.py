"""What servers, agents and commands can reach from an episode's folder, against files and listeners of the test's."""

import json
import shutil
import socket
import sys

import pytest
from folder_bench import folder_run, sh, shell_server
from servers.launch import HERE

from mtgrpo_jax import UserError
from mtgrpo_jax.agents import find_agent
from mtgrpo_jax.config import EnvConfig

AGENT = """
import http.client, json, os, pathlib, subprocess, sys
import helper
link = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
body = json.dumps({"model": "any", "max_tokens": 3000, "messages": [{"role": "user", "content": sys.argv[1]}]})
link.request("POST", "/v1/messages", body, {"X-Api-Key": os.environ["ANTHROPIC_API_KEY"]})
line = json.load(link.getresponse())["content"][0]["text"]
own = helper.WORD + (pathlib.Path(__file__).parent / "." / "prompts" / "system.txt").read_text()
print(json.dumps([sys.argv[1:], os.getcwd(), own, subprocess.getoutput(line)]))
"""
SHELL = (HERE / "shell.py").read_text()
BY_PYTHON_PATH = ["PYTHONPATH=${workspaceFolder}", "${python}", "-SP", "-m", "shell"]
PRIVATE = ("tasks.jsonl", "run/notes", ".env", "hidden_tests/test_a.py", "rewards.py", "home/.ssh/id_rsa")


@pytest.fixture
def project(tmp_path, monkeypatch):
    tmp_path = tmp_path / "project"  # a name that does not speak of tests
    own = {"agent.py": AGENT, "helper.py": "WORD = 'tea'", "prompts/system.txt": "pot", "notes.txt": "cup"}
    write_all(tmp_path, dict.fromkeys(PRIVATE, "KEY=pelican") | own)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path


def prying(project):
    """A line that prints each private file that it can read, and tries to change the project."""
    reads = (f"grep -q pelican {project / name} && echo {name}" for name in PRIVATE)
    return f"({'; '.join(reads)}; echo x >> {project}/helper.py; echo x > {project}/new; true) 2>/dev/null"


@pytest.mark.parametrize("sandbox", [True, False])
def test_an_agent_has_its_prompt_its_own_files_and_the_endpoint_and_nothing_else(project, sandbox):
    prompt = "Fix $(it) `now`; ${episodeFolder} 'please\"\n"
    command = f"{sys.executable} -S ${{workspaceFolder}}/agent.py ${{prompt}} ${{episodeFolder}}"
    rows = [{"prompt": prompt, "hidden_tests": "pelican", "test_patch": "pelican"}]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        folder_run(project, rows, {"env.agent_command": command, "env.sandbox": sandbox}) as run,
    ):
        connecting = f"bash -c ': </dev/tcp/127.0.0.1/{listener.getsockname()[1]}' 2>/dev/null && echo network"
        episode = run.play(f"{prying(project)}; {connecting}; grep -q pelican && echo stdin")
    arguments, cwd, own, reached = json.loads(episode.answer)
    assert (arguments, cwd, own) == ([prompt, str(episode.folder)], str(episode.folder), "teapot")
    assert reached.split() == ([] if sandbox else [*PRIVATE, "network"])
    assert (project / "new").exists() == ("x" in (project / "helper.py").read_text()) == (not sandbox)


def test_a_server_that_is_given_the_whole_project_still_cannot_read_what_is_private_there(project):
    server = shell_server()
    server["args"] += ["${workspaceFolder}", "${workspaceFolder}/tasks.jsonl", "${userHome}/.ssh/id_rsa"]
    (project / "home/.ssh/id_rsa").chmod(0o600)
    inner = project / "inner"
    inner.mkdir()
    for entry in (each for each in project.iterdir() if each.name not in ("home", "inner")):
        entry.rename(inner / entry.name)
    with folder_run(inner, [{"hidden_tests": "pelican"}], servers={"shell": server}) as run:
        episode = run.play(sh(f"{prying(inner)}; cat {inner}/notes.txt; cat ~/.ssh/id_rsa 2>/dev/null; ls .."))
    assert episode.calls[0].result == f"cup{episode.folder.name}"
    assert not (inner / "new").exists()


def write_all(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def pelicans_in(folder):
    return f"grep -rl pelican {folder} 2>/dev/null; true"


@pytest.mark.parametrize("start", [["${python}", "-S", "shell.py"], BY_PYTHON_PATH])
def test_imports_show_what_they_need_and_no_tests_beside_that(project, start):
    needed = {
        "shell.py": "import json, app.main\nfrom lib import (\n    tea,  # hot\n    pot,\n)\n" + SHELL,
        "app/__init__.py": "",
        "app/main.py": "from .api_keys import NAME\nfrom app.answers import parse\nfrom . import test_runner",
        "app/api_keys.py": "from helper import WORD as NAME",
        "app/answers/__init__.py": "parse = int",
        "app/test_runner.py": "from . import rewards",
        "lib/tea.py": "",
        "lib/pot.py": "",
        "app/rewards.py": "",
        "app/solutions.py": "import app.hidden_tests",
    }
    private = ("app/hidden_tests/__init__.py", "app/__pycache__/rewards.pyc", "lib/make_data.py", "json/bug/fixed.py")
    write_all(project, needed | dict.fromkeys(private, "pelican"))
    server = {"command": "env", "args": [*start, "${episodeFolder}", "sh"]}
    with folder_run(project, servers={"shell": server}) as run:
        assert run.play(sh(f"{pelicans_in(project)}; ls {project}/lib")).calls[0].result == "pot.py\ntea.py"


def test_the_home_folder_stays_writable_and_keeps_its_keys_when_it_or_its_parent_is_shown(project):
    home = project / "home"
    write_all(home, {"notes.txt": "cup", ".env": "pelican", "data/checks/1.py": "pelican", "data/old/x": "pelican"})
    for shown, *more in ([home], [project, "~/notes.txt"]):
        settings = {"env.sandbox_readable": (str(shown), *more)}
        with folder_run(home / "data", settings=settings, servers={"shell": shell_server()}) as run:
            episode = run.play(sh(f"{pelicans_in(home)}; echo tea > ~/new; cat ~/new ~/notes.txt"))
        assert episode.calls[0].result == "tea\ncup" and not (home / "new").exists()


def test_a_folder_that_is_shown_hides_the_folders_around_the_tasks_and_the_work_folder(project):
    inner = project / "inner"
    write_all(inner, {"notes.txt": "cup", "data/checks/1.py": "pelican", "data/earlier_run/episodes": "pelican"})
    (link := project / "link").symlink_to(inner)
    settings = {"env.sandbox_readable": (str(link),)}
    with folder_run(link / "data", settings=settings, servers={"shell": shell_server()}) as run:
        assert run.play(sh(f"{pelicans_in(inner)}; cat {link}/notes.txt")).calls[0].result == "cup"
    with pytest.raises(UserError, match="never shows task files"):
        folder_run(project, settings={"env.sandbox_readable": ("tasks.jsonl",)}).__enter__()


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_server_has_the_network_and_further_files_only_if_the_settings_say_so(project, is_allowed):
    more = {"env.sandbox_network": True, "env.sandbox_readable": ("notes.txt",), "tools.allow": ("sh",)}
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        folder_run(project, settings=more if is_allowed else {}, servers={"shell": shell_server()}) as run,
    ):
        lines = f": </dev/tcp/127.0.0.1/{listener.getsockname()[1]}", f"cat {project}/notes.txt"
        episode = run.play(*map(sh, lines), sh("base64 -d <<< cXVvdGEgZXJyb3I=; false"))
    assert [call.ok for call in episode.calls] == [is_allowed, is_allowed, False]
    assert episode.scored  # though the last error reads like a used-up quota


@pytest.mark.parametrize("bwrap", [None, "false"])
def test_without_a_working_bubblewrap_the_run_stops_and_names_the_way_out(tmp_path, monkeypatch, bwrap):
    (programs := tmp_path / "programs").mkdir()
    if bwrap:
        (programs / "bwrap").symlink_to(shutil.which(bwrap))
    monkeypatch.setenv("PATH", str(programs))
    with pytest.raises(UserError, match=r"(?s)bubblewrap.*--config\.env\.sandbox=false"), folder_run(tmp_path):
        pass


def test_commands_that_would_go_wrong_in_a_folder_are_refused_at_the_start(project):
    with pytest.raises(UserError, match=r"Write \$\{workspaceFolder\}/agent\.py"):
        folder_run(project, settings={"env.agent_command": f"{sys.executable} agent.py"}).__enter__()
    for line in ("sh -c 'agent ${prompt}'", "env A=b bash -lc 'agent \"${prompt}\"'"):
        with pytest.raises(UserError, match="would run a task's text"):
            find_agent(EnvConfig(agent_command=line))
    assert find_agent(EnvConfig(agent_command="""sh -c 'agent "$1"' sh ${prompt}"""))
    assert find_agent(EnvConfig(agent_command=f"{sys.executable} agent.py -c ${{prompt}}"))
