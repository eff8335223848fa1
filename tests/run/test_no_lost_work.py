"""A run saves its last step when its terminal closes, when its time is up and when its disk is full."""

import contextlib
import errno
import os
import pty
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from in_process import one_device
from running import command, environment, metrics

from mtgrpo_jax import Trainer, UserError
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.run import reserve
from mtgrpo_jax.run.progress import newest_progress
from mtgrpo_jax.system.signals import Signals

SFT_ALONE = {"sft.steps": 5, "sft.batch_size": 1, "train.steps": 0, "eval.enabled": False}
ROWS = [{"prompt": "1+1?", "answer": "2"}]


def train(workdir, at_step_two=lambda: None, settings=None):
    def callback(line):
        if line["step"] == 2:
            at_step_two()

    settings = SFT_ALONE | (settings or {})
    with one_device():
        Trainer("random:llama", sft=ROWS, settings=settings, workdir=workdir, callbacks=callback).train()


@contextlib.contextmanager
def handling_sighup(handler):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, before)


def test_sighup_saves_and_stops(tmp_path):
    with handling_sighup(lambda *_: None), pytest.raises(SystemExit) as stop:
        train(tmp_path, lambda: signal.raise_signal(signal.SIGHUP))
    assert stop.value.code == 128 + signal.SIGHUP and newest_progress(tmp_path).sft_step == 2


def test_under_nohup_sighup_stops_nothing():
    with handling_sighup(signal.SIG_IGN), Signals() as signals:
        signal.raise_signal(signal.SIGHUP)
    assert not signals.received


@pytest.mark.parametrize("make_ends", [os.pipe, pty.openpty])
def test_printing_goes_on_when_the_reader_has_gone(make_ends, monkeypatch):
    reader, writer = make_ends()
    os.close(reader)
    with open(writer, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with Signals():
            print("A step has ended.", file=sys.stderr, flush=True)
        assert sys.stderr is stream and os.path.samestat(os.fstat(writer), os.stat(os.devnull))


@pytest.mark.parametrize(("minutes", "saved"), [(1e-9, ["5", "4", "3", "2", "1"]), (0, ["5"])])
def test_checkpoints_go_by_the_clock_too(tmp_path, minutes, saved):
    train(tmp_path, settings={"checkpoint.minutes": minutes, "checkpoint.keep": 9})
    assert [folder.name for folder in checkpoint_folders(tmp_path)] == saved


def test_a_step_whose_records_find_no_room_is_saved(tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space left"):
        train(tmp_path, lambda: monkeypatch.setattr(Records, "write", no_room))
    assert newest_progress(tmp_path).sft_step == 3


def test_where_no_space_can_be_held_the_run_stops_while_a_checkpoint_still_fits(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "fallocate")

    def fill_disk():
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=2**25))

    monkeypatch.setattr(reserve, "_allocate", unsupported)
    with pytest.raises(UserError, match="No space left for the next checkpoint"):
        train(tmp_path, fill_disk)
    assert newest_progress(tmp_path).sft_step == 2


FILLS_THE_DISK = """
import contextlib, sys
from mtgrpo_jax import Trainer

def fill(line):
    if line["step"] == 2:
        with contextlib.suppress(OSError), open(sys.argv[1] + "/filler", "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))

settings = {"train.steps": 50, "train.groups_per_step": 1, "rollout.group_size": 2, "rollout.max_turn_tokens": 1}
tasks = [{"prompt": "1+1?", "answer": "2"}]
Trainer("random:llama", tasks, settings=settings, workdir=sys.argv[1] + "/run", callbacks=fill).train()
"""


@pytest.mark.slow
def test_a_disk_that_another_program_fills_still_takes_the_last_step(tmp_path):
    """The disk is a small tmpfs in a mount namespace of the test's own."""
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m none "$1" && "$2" -c "$3" "$1"; cp -a "$1/run" "$1.kept"'
    arguments = ["unshare", "-rm", "sh", "-c", script, "sh", disk, sys.executable, FILLS_THE_DISK]
    said = subprocess.run(arguments, env=environment(), capture_output=True, text=True, check=True).stderr
    assert "No space left" in said and newest_progress(tmp_path / "disk.kept").grpo_step == 3


@pytest.mark.slow
def test_closing_a_real_terminal_saves_every_finished_step(tmp_path):
    window, terminal = pty.openpty()
    settings = {"sft.steps": 0, "train.steps": 1000, "eval.enabled": False, "rollout.max_turn_tokens": 1}
    process = subprocess.Popen(
        ["env", "--default-signal=HUP", "setsid", "--ctty", *command(tmp_path, settings)],
        env=environment(),
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    try:
        while b"grpo 2:" not in os.read(window, 2**16):
            pass
        os.close(window)
        assert process.wait(300) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert newest_progress(tmp_path).grpo_step == len(metrics(tmp_path)) >= 2
