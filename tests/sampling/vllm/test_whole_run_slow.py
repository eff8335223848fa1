import time

import psutil
import pytest
import running

pytestmark = pytest.mark.slow


def wait_for_steps(process, workdir, steps):
    deadline = time.monotonic() + 600
    while len(running.metrics(workdir)) < steps:
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_run_outlives_its_server_and_a_server_never_outlives_its_run(models, tmp_path):
    settings = {
        "model.name": models["qwen2"],
        "rollout.engine": "vllm",
        "rollout.temperature": 0.7,
        "rollout.top_p": 0.8,
        "rollout.max_turn_tokens": 64,
        "sft.learning_rate": 1e-2,  # so a server that restarts with the model's own weights would show
        "train.steps": 1000,
        "eval.temperature": 0,
        "vllm.snapshot_dir": tmp_path / "fast disk",
    }
    workdir = tmp_path / "run"
    process = running.start(workdir, settings)
    try:
        wait_for_steps(process, workdir, 2)
        family = psutil.Process(process.pid).children(recursive=True)
        (engine,) = [child for child in family if "EngineCore" in child.name()]
        server = engine.parent()
        assert server.net_connections("inet") == [], "its routes have no port"
        assert {link.laddr.ip for link in engine.net_connections() if not link.raddr} <= {"127.0.0.1"}
        while sum(link.laddr.endswith("/http") for link in server.net_connections("unix")) < 5:
            time.sleep(0.01)  # until requests are in flight
        server.kill()
        wait_for_steps(process, workdir, len(running.metrics(workdir)) + 3)
        family += psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    process.communicate()

    psutil.wait_procs(family, timeout=15)
    assert [child for child in family if child.is_running() and child.status() != psutil.STATUS_ZOMBIE] == []
    steps = running.metrics(workdir)
    assert steps[-1]["sync/restarts"] == 1
    assert max(step["sampler_gap/mean"] for step in steps) < 1e-3, "log-probs span the whole vocabulary at top_p 0.8"
    assert not any(episode["fault"] for episode in running.episodes(workdir))
    assert "Restarting it" in (workdir / "train.log").read_text()
    assert 1 <= len(list((tmp_path / "fast disk").glob("*/v*"))) <= 2
