"""Server-file entries for the test servers, and a check for processes that they leave behind.

servers = server_file(tmp_path, faulty=faulty(tmp_path, "--rate", "0.1"))
... run with tools.servers=servers ...
assert not survivors(tmp_path)
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from mtgrpo_jax.system.supervisor import tied

HERE = Path(__file__).parent
THIRD_PARTY = HERE.parents[1] / ".venv-servers"
MARK = "TEST_SERVER_FOLDER"  # inherited, so it finds a server's children too
KEY = "k3y-7f3a9c2e/51b8+d0"


def server_file(folder, **servers):
    """Writes the file, marks its processes for `survivors`, and returns its path."""
    for entry in servers.values():
        if "command" in entry:
            entry["env"] = entry.get("env", {}) | {MARK: str(folder)}
    (folder / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    return str(folder / "servers.json")


def faulty(folder, *flags, name="faulty"):
    arguments = ["-S", str(HERE / "faulty.py"), str(folder / f"{name}.jsonl"), *flags]
    return {"command": sys.executable, "args": arguments, "env": {"FAULTY_API_KEY": KEY}}


def journal(folder, name="faulty"):
    """The calls that reached a faulty server: tool, arguments, fault, pid and time."""
    path = folder / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def shop():
    return {"command": sys.executable, "args": [str(HERE / "shop.py")], "env": {"SHOP_API_KEY": KEY}}


def running(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == str(folder):
                found.append(process)
    return found


def survivors(folder, wait=0.0):
    """Commands of the folder's servers that still run after up to `wait` seconds. They are then killed."""
    deadline = time.monotonic() + wait
    while (found := running(folder)) and time.monotonic() < deadline:
        time.sleep(0.1)
    commands = []
    for process in found:
        with contextlib.suppress(psutil.Error):
            commands.append(process.cmdline())
            process.kill()
    return commands


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def listening(command, port, env=None):
    """Runs a server that listens on the port, and yields its origin."""
    process = subprocess.Popen(
        tied(command, grace=0.5), env={"PATH": os.environ["PATH"], **(env or {})}, stdout=subprocess.DEVNULL
    )
    try:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def third_party(folder):
    """Entries for the reference servers time, git (on the new repository folder/repo) and everything (over HTTP)."""
    if not (THIRD_PARTY / "installed").exists():
        pytest.fail("Run tests/tools/install_servers.sh first.")
    repo = folder / "repo"
    subprocess.run(["git", "init", "-q", str(repo)], check=True)
    (repo / "tea.txt").write_text("Assam\n")
    port = free_port()
    everything = THIRD_PARTY / "node_modules/@modelcontextprotocol/server-everything/dist/index.js"
    command = ["node", "--require", str(HERE / "loopback.cjs"), str(everything), "streamableHttp"]
    with listening(command, port, {"PORT": str(port)}) as origin:
        yield {
            "time": {"command": str(THIRD_PARTY / "bin/mcp-server-time"), "args": ["--local-timezone", "UTC"]},
            "git": {"command": str(THIRD_PARTY / "bin/mcp-server-git"), "args": ["--repository", str(repo)]},
            "everything": {"url": f"{origin}/mcp"},
        }
