"""No server outlives its run, however either of them behaves."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers.launch import HERE, faulty, journal, running, server_file, survivors

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.system.supervisor import tied
from mtgrpo_jax.tools import ToolFault, ToolPool

ROOT = HERE.parents[1]
TRAINER = """
import asyncio, signal, sys
from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.tools import ToolPool

async def main():
    signal.signal(signal.SIGINT, lambda *_: None)
    async with ToolPool(ToolsConfig(servers=sys.argv[1])) as pool, pool.session() as tools:
        for line in sys.stdin:
            print((await tools.call("note", {"text": line.strip()})).text, "jax" in sys.modules, flush=True)

asyncio.run(main())
"""


def test_servers_survive_ctrl_c_but_not_the_trainers_sigkill(folder):
    servers = server_file(folder, faulty=faulty(folder, "--stubborn"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", TRAINER, servers], cwd=ROOT, process_group=0, **pipes) as trainer:
        for text, expected in [("a", "a False\n"), ("b", "a b False\n")]:
            print(text, file=trainer.stdin)
            assert trainer.stdout.readline() == expected
            os.killpg(trainer.pid, signal.SIGINT)  # as a terminal sends it
        assert len(running(folder)) == 3  # supervisor, server and daemon
        os.kill(journal(folder)[0]["pid"], signal.SIGSTOP)
        trainer.kill()
    assert not survivors(folder, wait=15)


def test_a_pool_in_another_thread_closes_from_another_task_with_a_call_in_flight(folder):
    pool = ToolPool(ToolsConfig(servers=server_file(folder, faulty=faulty(folder, "--stubborn"))))

    async def main():
        await asyncio.create_task(pool.__aenter__())
        call = asyncio.create_task(pool.session().call("add", {"a": 1, "b": 1, "fault": "hang"}))
        while not journal(folder):
            await asyncio.sleep(0.02)
        await asyncio.create_task(pool.__aexit__(None, None, None))
        with pytest.raises(ToolFault):
            await call

    with ThreadPoolExecutor() as threads:
        threads.submit(asyncio.run, main()).result(timeout=60)
    assert not running(folder)


async def test_a_cancelled_start_leaves_nothing(folder):
    pool = ToolPool(ToolsConfig(servers=server_file(folder, slow={"command": "sleep", "args": ["600"]})))
    start = asyncio.create_task(pool.__aenter__())
    while not running(folder):
        await asyncio.sleep(0.02)
    start.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start
    assert not running(folder)


@pytest.mark.parametrize(("script", "status"), [("cat; sleep 600 & exit 3", 3), ("cat; kill -9 $$", 128 + 9)])
def test_a_tied_command_keeps_its_streams_and_status(script, status):
    done = subprocess.run(tied(["sh", "-c", script]), input=b"tea", capture_output=True, timeout=30)
    assert (done.returncode, done.stdout) == (status, b"tea")


def test_a_run_without_servers_needs_no_sdk():
    script = "import sys; sys.modules['mcp'] = None\n" + TRAINER
    done = subprocess.run([sys.executable, "-c", script, ""], cwd=ROOT, input="a\n", capture_output=True, text=True)
    assert done.stdout == "There is no tool note. False\n", done.stderr
