"""The limits of the model's Python, against files and listeners that each test sets up.

Most tests first show that the same code does succeed without the sandbox.
"""

import asyncio
import json
import os
import shutil
import socket
import sys
import time

import psutil
import pytest
from servers.launch import server_file, survivors

from mtgrpo_jax import PythonRunner
from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.user_code import bundled
from mtgrpo_jax.tools import ToolFault, ToolPool

FOLDER = bundled("envs") / "multi_tool"


def run(code, **limits):
    return asyncio.run(PythonRunner(**limits).run(code))


def test_ordinary_code_runs_and_its_errors_are_text():
    assert run("import statistics, random, hashlib, datetime\nprint(statistics.mean([1, 2]), 'é')") == ("1.5 é", True)
    assert run("x = 1") == ("[nothing was printed]", True)
    for code, words in {"print(1)\n1/0": "ZeroDivisionError", "def": "SyntaxError", "\0": "null bytes"}.items():
        text, ok = run(code)
        assert words in text and not ok


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_a_listener_on_this_machine_is_out_of_reach(family):
    with socket.socket(getattr(socket, family)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else f"\0mtgrpo-test-{os.getpid()}")
        listener.listen()
        listener.setblocking(False)
        code = f"import socket\nsocket.socket(socket.{family}).connect({listener.getsockname()!r})"
        assert not run(code).ok
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert run(code, isolated=False).ok
        listener.accept()[0].close()


def test_files_and_variables_outside_cannot_be_read(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("KEY=pelican")
    monkeypatch.setenv("SHOP_KEY", "pelican")
    monkeypatch.chdir(tmp_path)
    reading = f"print(open({str(tmp_path / '.env')!r}).read())"
    assert run(reading, isolated=False).text == "KEY=pelican"
    for code in (reading, "print(open('.env').read())"):
        assert "FileNotFoundError" in run(code).text
    text, ok = run("import os\nprint(dict(os.environ), os.path.exists('/proc'))")
    assert ok and "pelican" not in text and text.endswith("False")


def test_only_the_scratch_folder_can_be_written_and_nothing_stays(tmp_path):
    kept = tmp_path / "kept.txt"
    kept.write_text("before")
    code = f"import os\nos.makedirs({str(tmp_path)!r}, exist_ok=True)\nopen({str(kept)!r}, 'w').write('after')"
    run(code)
    assert kept.read_text() == "before"
    assert run(code, isolated=False).ok and kept.read_text() == "after"

    mounts = "('/', '/usr/lib', os.path.dirname(os.__file__), '.')"
    assert run(f"import os\nprint(*(os.access(p, os.W_OK) for p in {mounts}))").text == "False False False True"
    assert run("open('note', 'w').write('x')\nprint(open('note').read())") == ("x", True)
    assert run("import os\nprint(os.path.exists('note'))") == ("False", True)


def test_the_scratch_folder_and_memory_are_limited():
    files = "for n in range(3):\n    with open(str(n), 'wb') as file: file.write(bytes(2**20))"
    assert run(files, scratch_mib=4).ok and "No space left" in run(files, scratch_mib=2).text
    memory = "x = bytearray(100 * 2**20)"
    assert run(memory).ok and "MemoryError" in run(memory, memory_mib=64).text
    assert "ValueError" in run("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))").text


# Some builds of Python lack os.memfd_create.
MEMFD = (
    "import ctypes as c\nif c.CDLL(None, use_errno=True).memfd_create(b'x', 0) < 0: raise OSError(c.get_errno(), '')"
)


@pytest.mark.parametrize("code", ["os.fork() or os._exit(0)", MEMFD])
def test_there_is_no_memory_beside_the_limit(code):
    assert run(f"import os\n{code}", isolated=False).ok
    assert "PermissionError" in run(f"import os\n{code}").text


@pytest.mark.parametrize(
    ("code", "limits", "text"),
    [
        ("print('so far')\nwhile True: pass", {"cpu_seconds": 1}, "so far\n[stopped: it used 1 s of CPU time]"),
        ("import os, time\nos.close(1)\nos.close(2)\ntime.sleep(60)", {"seconds": 1}, "[stopped: it ran for 1 s]"),
        ("while True: print('x' * 999)", {"output_bytes": 5}, "xxxxx\n[stopped: it printed more than 5 bytes]"),
    ],
    ids=["cpu", "clock", "output"],
)
def test_code_is_stopped_at_its_limits_and_leaves_no_process(code, limits, text):
    def ours():
        return [p for p in psutil.process_iter(["cmdline"]) if str(123 * 2**20) in (p.info["cmdline"] or ())]

    async def watched():
        running, seen = asyncio.create_task(PythonRunner(memory_mib=123, **limits).run(code)), []
        while not running.done() and not (seen := ours()):
            await asyncio.sleep(0.05)
        return await running, seen

    outcome, seen = asyncio.run(watched())
    assert outcome == (text, False)
    assert seen or "output_bytes" in limits  # that one may end before it is seen
    deadline = time.monotonic() + 5
    while ours() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not ours()


def test_without_bubblewrap_the_server_refuses_unless_told_otherwise(tmp_path, monkeypatch):
    entry = json.loads((FOLDER / "servers.json").read_text().replace("${configFolder}", str(FOLDER)))
    servers = server_file(tmp_path, python=entry["mcpServers"]["python"] | {"env": {"PATH": str(tmp_path)}})

    async def use():
        async with ToolPool(ToolsConfig(servers)) as pool, pool.session() as tools:
            return (await tools.call("run_python", {"code": "print(6 * 7)"})).text

    monkeypatch.delenv("MTGRPO_SANDBOX", raising=False)
    with pytest.raises(UserError, match=r"(?s)no sandbox.*apt-get install bubblewrap.*MTGRPO_SANDBOX=off"):
        asyncio.run(use())
    monkeypatch.setenv("MTGRPO_SANDBOX", "off")
    assert asyncio.run(use()) == "42"
    assert not survivors(tmp_path)


def test_a_sandbox_that_breaks_during_a_run_is_a_fault(tmp_path):
    link = tmp_path / "bwrap"
    link.symlink_to(shutil.which("bwrap"))
    entry = {"command": sys.executable, "args": [str(FOLDER / "python_server.py")], "env": {"PATH": str(tmp_path)}}

    async def use():
        async with (
            ToolPool(ToolsConfig(server_file(tmp_path, python=entry), retries=0)) as pool,
            pool.session() as tools,
        ):
            assert (await tools.call("run_python", {"code": "print(1)"})).ok
            link.unlink()
            link.symlink_to(shutil.which("false"))
            await tools.call("run_python", {"code": "print(1)"})

    with pytest.raises(ToolFault, match="The sandbox failed"):
        asyncio.run(use())
