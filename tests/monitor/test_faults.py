"""A tracker that fails, prompts or hangs costs a run one warning."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from monitor.made_up import episode
from monitor.stand_in import KEY, wait_until
from running import environment, metrics, still_running

from mtgrpo_jax.monitor import trackers
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.system.signals import Interrupted

STEP = {"unscored": 0, "episodes": 1}
HANGS = "import time; time.sleep(600)"


@pytest.fixture
def broken_wandb(tmp_path, monkeypatch):
    """Puts a package named wandb, with this code, before the real one."""

    def plant(code):
        (folder := tmp_path / "packages").mkdir()
        (folder / "wandb.py").write_text(code)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("WANDB_PROJECT", "trials")
        return folder

    return plant


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (f"print('noise'); raise ValueError('bad\\nkey {KEY}')", "without it: ValueError: bad key [secret]"),
        ("input('Paste your key: ')", "without it: EOFError"),
        ("import os; os.abort()", "ended unexpectedly"),
    ],
    ids=["raises", "prompts", "crashes"],
)
def test_a_client_that_breaks_gives_one_warning(code, expected, broken_wandb, workdir, warnings, capfd):
    broken_wandb(f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {code}")
    with contextlib.closing(Records(workdir, Progress({}))) as records:
        records.write("grpo", 1, STEP, [episode(1)])
        wait_until(lambda: warnings)
        records.write("grpo", 2, STEP, [episode(2)])
    (warning,) = warnings
    assert warning.startswith("W&B") and expected in warning
    assert len(metrics(workdir)) == 2
    output = capfd.readouterr()
    assert not output.out and "Traceback" not in output.err


@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [("PATIENCE", 0.01, "has not answered"), ("BACKLOG", 10**5, "misses steps"), ("LAST_WAIT", 0.1, "was stopped")],
)
def test_a_client_that_hangs_holds_up_no_step(limit, value, expected, broken_wandb, workdir, warnings, monkeypatch):
    broken_wandb(HANGS)
    monkeypatch.setattr(trackers, "LAST_WAIT", 0.1)
    monkeypatch.setattr(trackers, limit, value)
    with contextlib.closing(Records(workdir, Progress({}))) as records:
        for step in range(1, 21):  # more than a pipe holds
            records.write("grpo", step, STEP, [episode(step, result="x" * 10_000)])
            time.sleep(0.005)
    (warning,) = warnings
    assert expected in warning


def test_ctrl_c_ends_the_last_wait_and_a_stopped_run_waits_less(broken_wandb, workdir, warnings, monkeypatch):
    broken_wandb(HANGS)
    monkeypatch.setattr(trackers, "HURRIED_WAIT", 0.1)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt), contextlib.closing(Records(workdir, Progress({}))):
        raise KeyboardInterrupt
    records = Records(workdir, Progress({}))
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(Interrupted):
        records.close()
    assert len(warnings) == 2 and signal.getsignal(signal.SIGINT) is handler


def test_a_tracker_ends_with_a_run_that_is_killed(broken_wandb, workdir):
    packages = broken_wandb(f"open('began', 'w'); {HANGS}")
    code = (
        f"import pathlib, sys; sys.path.insert(0, {str(packages)!r}); "
        "from mtgrpo_jax.monitor.trackers import Trackers; "
        f"Trackers(pathlib.Path({str(workdir)!r}), resumed=False); {HANGS}"
    )
    with subprocess.Popen([sys.executable, "-c", code], env=environment(TMPDIR=str(workdir))) as run:
        try:
            wait_until(lambda: os.path.exists("began"))
            children = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.kill()
    assert children and not still_running(children)


@pytest.mark.slow
def test_the_real_clients_give_one_warning_each_for_a_refused_key(workdir, server, monkeypatch, warnings):
    monkeypatch.setenv("WANDB_PROJECT", "trials")
    monkeypatch.setenv("WEAVE_PROJECT", "traces")
    server.refuses["/"] = 401
    with contextlib.closing(Records(workdir, Progress({}))) as records:
        records.write("grpo", 1, STEP, [episode(1)])
    assert sorted(warning.split(", ")[0] for warning in warnings) == ["W&B failed", "Weave failed"]
    assert all("401" in warning for warning in warnings), warnings


@pytest.mark.slow
def test_uploads_that_are_refused_or_never_answered_give_one_warning_each(workdir, server, monkeypatch, warnings):
    monkeypatch.setenv("WANDB_PROJECT", "trials")
    monkeypatch.setenv("WEAVE_PROJECT", "traces")
    monkeypatch.setattr(trackers, "LAST_WAIT", 2.0)
    server.refuses |= {"/file_stream": None, "/calls/complete": 400}
    with contextlib.closing(Records(workdir, Progress({}))) as records:
        for step in range(1, 600):
            records.write("grpo", step, STEP, [episode(step)])
            if warnings:
                break
            time.sleep(0.2)
    refused, unanswered = warnings
    assert refused.startswith("Weave may miss some steps") and "refused by the stand-in" in refused
    assert unanswered.startswith("W&B had not finished after 2 s")
