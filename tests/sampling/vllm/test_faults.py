"""Servers that never work, and a disk that fills. Small programs stand in for vLLM's Python."""

import resource
import socket
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.sampling.vllm import replica
from mtgrpo_jax.sampling.vllm.process import ServerProcess


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "_DYING_SECONDS", 0)

    def make(script):
        path = tmp_path / "python"
        path.write_text(f"#!/bin/sh\necho $$ >> '{tmp_path}/starts'\n{script}\n")
        path.chmod(0o755)
        return {"vllm.python": path}

    return make


def starts(tmp_path):
    path = tmp_path / "starts"
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def test_a_server_that_cannot_start_stops_the_run_with_its_own_words(rig):
    with pytest.raises(
        RunStopped, match=r"status 1 while starting.*host0_replica0.log, says: .*No module named 'vllm'"
    ):
        rig("qwen3", {"vllm.python": sys.executable}).sync(0)


def test_restarts_in_a_row_are_limited(rig, program, tmp_path):
    killed = rig("qwen3", program("kill -9 $$") | {"vllm.max_restarts": 2})
    with pytest.raises(RunStopped, match=r"status 137.*vllm.max_restarts=2"):
        killed.sync(0)
    with pytest.raises(RunStopped, match="status 137"):
        killed.generate([1])
    assert len(starts(tmp_path)) == 3


def test_a_server_that_never_answers_is_given_up(rig, program):
    with pytest.raises(RunStopped, match=r"not ready after vllm.start_timeout=0.2 s"):
        rig("qwen3", program("exec sleep 60") | {"vllm.start_timeout": 0.2}).sync(0)


@pytest.mark.parametrize("parent", ["", "long" * 30])
def test_a_server_gets_a_socket_in_a_private_folder_and_no_port(tmp_path, monkeypatch, parent):
    if parent:
        (tmp_path / parent).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / parent))
    process = ServerProcess(["/bin/sh", "-c", 'echo "$@" "$VLLM_RPC_BASE_PATH"', "sh"], {}, tmp_path / "log")
    path = Path(process.start().removeprefix("unix:"))
    while process.status is None:
        time.sleep(0.01)
    assert process.log.read_text() == f"--uds={path} {path.parent}\n"
    assert path.parent.stat().st_mode & 0o777 == 0o700
    with socket.socket(socket.AF_UNIX) as inner:
        inner.bind(str(path.parent / str(uuid.uuid4())))  # as vLLM names those between its processes
    process.stop()
    assert not path.parent.exists()


def test_a_url_where_nothing_listens_is_named(rig):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(RunStopped, match=f"{url} is not ready.*Is it running there"):
            rig("qwen3", {"vllm.urls": url, "vllm.start_timeout": 0.2}).sync(0)


def test_the_wait_can_be_interrupted_and_closing_leaves_nothing(rig, program, tmp_path):
    def interrupt():
        if len(starts(tmp_path)) == 2:
            raise KeyboardInterrupt

    waiting = rig("qwen3", program("exec sleep 60") | {"vllm.replicas": 2}, check_signals=interrupt)
    with pytest.raises(KeyboardInterrupt):
        waiting.sync(0)
    waiting.engine.close()
    assert not any(map(psutil.pid_exists, starts(tmp_path)))
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache")
def test_a_full_disk_stops_the_run_and_leaves_no_half_snapshot(rig, program, tmp_path):
    full, limits = rig("qwen3", program("exec sleep 60")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))  # less than the model's 520 kB
    try:
        with pytest.raises(RunStopped, match=r"cannot be written to .*snapshots.*File too large.*vllm.snapshot_dir"):
            full.sync(0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "vllm" / "snapshots").iterdir())
