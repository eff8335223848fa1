"""Runs whose disks vanish, and whose store goes down, against a real S3 server."""

import concurrent.futures
import json
import os
import random
import shutil
import signal
import threading
import time
from unittest import mock

import in_process
import numpy as np
import pytest
from launching import SFT_ALONE, free_port
from running import TWO_TURNS, command, episodes, finish, metrics, start, wait_until
from safetensors.numpy import load_file
from seaweed import BUCKET, SECRET_KEY, Seaweed

from mtgrpo_jax import Trainer
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.run.mirror import writer
from mtgrpo_jax.run.mirror.store import Store
from mtgrpo_jax.run.progress import newest_progress
from mtgrpo_jax.run.serving import serving_config

THIS_PROCESS = mock.Mock(poll=lambda: None)  # for `wait_until`
STEPS = 8
SETTINGS = {
    "sft.steps": 0,
    "train.steps": STEPS,
    "train.groups_per_step": 2,
    "optim.learning_rate": 1e-4,
    "eval.every": 3,
    "eval.max_tasks": 8,
    "checkpoint.every": 1,
}
# A pause in each step leaves time for uploads, and the environment has a state to resume.
PACED = """\
import asyncio, os
from benchmarks.two_turns.recipe import Drawers

class Paced(Drawers):
    servers, finished = {servers!r}, 0
    async def finish(self, episode, tools):
        self.finished += episode.task.id.startswith("train")
        await asyncio.sleep(float(os.environ.get("PAUSE", 0)))
    def state(self):
        return {{"finished": self.finished}}
    def restore(self, state):
        self.finished = state["finished"]
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    others = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    with mock.patch.dict(os.environ, others | server.variables, clear=True):
        try:
            server.start()
            yield server
        finally:
            server.kill()


@pytest.fixture(autouse=True)
def short_watch(monkeypatch):
    """Runs in this process start only after the one before has ended."""
    monkeypatch.setattr(writer, "BEAT_SECONDS", 0.5)


@pytest.fixture(scope="module")
def settings(drawers, tmp_path_factory):
    path = tmp_path_factory.mktemp("environment") / "paced.py"
    path.write_text(PACED.format(servers=str(TWO_TURNS.with_name("servers.json"))))
    return SETTINGS | {"model.name": str(drawers["model.name"]), "env.name": f"{path}:Paced"}


@pytest.fixture(scope="module")
def unbroken(s3, settings, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    train(workdir, settings, "unbroken")
    assert any(line["grad_norm"] for line in metrics(workdir))
    return workdir


def url(prefix):
    return f"s3://{BUCKET}/{prefix}"


def train(workdir, settings, prefix, status=0):
    flags = command(workdir, settings, TWO_TURNS)[3:]
    return in_process.mtgrpo("train", *flags, "--mirror", url(prefix), status=status)


def trainer(workdir, settings, prefix, callback):
    return Trainer(config=TWO_TURNS, settings=settings, workdir=workdir, mirror=url(prefix), callbacks=[callback])


def indexed(s3, prefix):
    has_index = "mirror.json" in s3.keys(prefix)
    return json.loads(s3.read(f"{prefix}/mirror.json"))["files"] if has_index else {}


def checkpoints(names):
    return {int(name.split("/")[1]) for name in names if name.startswith("checkpoints/")}


def assert_mirror_has_same_run(s3, prefix, wanted, scratch):
    """It copies the objects by their names, as any S3 client would."""
    keys = s3.keys(prefix)
    assert {key for key in keys if not key.startswith(".mirror/")} == {*indexed(s3, prefix), "mirror.json"}
    assert checkpoints(keys) == {STEPS - 1, STEPS}
    for key in keys:
        (scratch / key).parent.mkdir(parents=True, exist_ok=True)
        (scratch / key).write_bytes(s3.read(f"{prefix}/{key}"))
    for folder in ("episodes", "eval"):
        assert [e["token_ids"] for e in episodes(scratch, folder)] == [e["token_ids"] for e in episodes(wanted, folder)]
    for phase, name in (("grpo", "grad_norm"), ("eval", "reward/mean")):
        ours, theirs = ({line["step"]: line[name] for line in metrics(run, phase)} for run in (scratch, wanted))
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-7) and len(ours) == len(metrics(scratch, phase))
    assert newest_progress(scratch).environment == newest_progress(wanted).environment
    assert json.loads((scratch / "summary.json").read_text())["grpo_steps"] == STEPS
    for export in ("export", "export_best"):
        ours, theirs = (load_file(run / export / "model.safetensors") for run in (scratch, wanted))
        for name, weight in theirs.items():
            np.testing.assert_allclose(ours[name], weight, atol=1e-6)


def kill_and_wipe(s3, workdir, settings, prefix, rng, *, earliest=1):
    """Half of the kills wait for a checkpoint to be on its way."""
    had = checkpoints(indexed(s3, prefix))
    process = start(workdir, settings, TWO_TURNS, flags=["--mirror", url(prefix)], PAUSE="0.6")
    began, step = time.time(), rng.randint(min(max(had, default=0) + earliest, STEPS), STEPS)

    def has_reached_step():
        return any(line["step"] >= step and line["timestamp"] > began for line in metrics(workdir))

    def is_uploading():
        return bool(checkpoints(s3.keys(prefix)) - checkpoints(indexed(s3, prefix)))

    wait_until(lambda: process.poll() is not None or has_reached_step(), process)
    if rng.random() < 0.5:
        wait_until(lambda: process.poll() is not None or is_uploading(), process)
    else:
        time.sleep(rng.uniform(0, 1))
    process.kill()
    _, said = process.communicate()
    assert process.returncode in (0, -signal.SIGKILL) and "Warning: Left out" not in said, said
    shutil.rmtree(workdir)
    has = checkpoints(indexed(s3, prefix))
    assert max(has, default=0) >= max(had, default=0)
    print(f"{prefix}: killed after step {step}, with checkpoints {sorted(has)}; in an upload: {is_uploading()}")


def end_and_compare(s3, settings, prefix, unbroken, tmp_path):
    newest = max(checkpoints(indexed(s3, prefix)), default=0)
    said = train(tmp_path / "run", settings, prefix)
    assert (f"Going on after GRPO step {newest}." in said) == bool(newest) and "Left out" not in said
    assert_mirror_has_same_run(s3, prefix, unbroken, tmp_path / "copy")
    return newest


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(10))
def test_a_run_killed_at_random_with_its_disk_wiped_ends_as_the_unbroken_one(s3, settings, unbroken, tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(2 if seed % 5 == 4 else 1):
        kill_and_wipe(s3, tmp_path / "run", settings, f"drill{seed}", rng)
    end_and_compare(s3, settings, f"drill{seed}", unbroken, tmp_path)


@pytest.mark.slow
def test_a_run_goes_on_after_a_kill_with_its_disk_wiped(s3, settings, unbroken, tmp_path):
    kill_and_wipe(s3, tmp_path / "run", settings, "killed", random.Random(1), earliest=4)
    end_and_compare(s3, settings, "killed", unbroken, tmp_path)


@pytest.mark.slow
def test_a_second_run_is_refused_and_sigterm_uploads_the_last_step(s3, settings, tmp_path):
    def at_first_step(line):
        wait_until(lambda: ".mirror/writer.json" in s3.keys("stopped"), THIS_PROCESS)
        with mock.patch.object(writer, "_MISSED_BEATS", 600):  # the watch ends at the first beat
            assert "is using the mirror s3://runs/stopped" in train(tmp_path / "second", settings, "stopped", status=1)
        signal.raise_signal(signal.SIGTERM)

    rarely = settings | {"checkpoint.every": 100, "eval.enabled": False}
    with pytest.raises(SystemExit, match="143"), in_process.one_device():
        trainer(tmp_path / "run", rarely, "stopped", at_first_step).train()
    log = (tmp_path / "run" / "train.log").read_text()
    assert "The mirror s3://runs/stopped is current." in log and "Done" not in log
    assert checkpoints(indexed(s3, "stopped")) == {1}


@pytest.mark.slow
def test_an_outage_during_an_upload_stops_no_step_but_holds_back_done(s3, settings, unbroken, tmp_path, monkeypatch):
    workdir, is_down, upload = tmp_path / "run", threading.Event(), Store.upload
    log = workdir / "train.log"

    def upload_and_kill(store, key, chunks):
        def then_kill():
            yield from chunks
            if "/trained/" in key and not is_down.is_set():
                is_down.set()
                s3.kill()

        upload(store, key, then_kill())

    def wait_for_outage(line):
        assert line["step"] < 3 or is_down.wait(300)

    def mend():
        try:
            assert is_down.wait(300)
            wait_until(lambda: "Waiting until" in log.read_text() and "tried again" in log.read_text(), THIS_PROCESS)
            return len(metrics(workdir)), log.read_text()
        finally:
            s3.start()

    monkeypatch.setattr(Store, "upload", upload_and_kill)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that the client gives up soon, as it does in a long outage
    with concurrent.futures.ThreadPoolExecutor() as pool, in_process.one_device():
        mending = pool.submit(mend)
        trainer(workdir, settings, "outage", wait_for_outage).train()
    steps_taken, log_in_outage = mending.result()
    assert steps_taken == STEPS and "Done" not in log_in_outage
    assert "Done" in log.read_text()
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == [str(STEPS - 1), str(STEPS)]
    shutil.rmtree(workdir)
    assert end_and_compare(s3, settings, "outage", unbroken, tmp_path) == STEPS


@pytest.mark.slow
def test_other_commands_start_from_the_mirror_and_fetch_only_what_they_need(s3, settings, unbroken, tmp_path, capsys):
    mirror, before = ["--mirror", url("unbroken")], indexed(s3, "unbroken")
    in_process.mtgrpo("report", tmp_path / "report", *mirror)
    assert (tmp_path / "report" / "report.html").is_file() and not any((tmp_path / "report").rglob("*.safetensors"))
    assert "Give that run's --mirror" in in_process.train(tmp_path / "report", settings, TWO_TURNS, status=1)

    in_process.mtgrpo("export", tmp_path / "a", *mirror)
    ours, theirs = (load_file(run / "export" / "model.safetensors") for run in (tmp_path / "a", unbroken))
    assert all(np.array_equal(ours[name], weight) for name, weight in theirs.items())
    assert not any((tmp_path / "a").rglob("optimiser")) and not (tmp_path / "a" / "episodes").exists()

    capsys.readouterr()
    in_process.mtgrpo("eval", "--config", tmp_path / "b" / "config.json", "--samples", 1, "--json", *mirror)
    (scored,) = json.loads(capsys.readouterr().out)["models"]
    assert scored["model"] == str(tmp_path / "b") and scored["episodes"] == 8

    for model, kind in ((tmp_path / "c", "work folder"), (tmp_path / "d" / "export_best", "model")):
        with mock.patch("mtgrpo_jax.run.serving.serve"):
            in_process.mtgrpo("serve", model, *mirror)
        assert locate(str(model)).kind == kind and locate(str(model)).workdir
        serving_config(str(model), {}, tmp_path)
    assert indexed(s3, "unbroken") == before


@pytest.mark.slow
def test_mistakes_are_refused_and_change_nothing(s3, settings, unbroken, tmp_path, monkeypatch):
    before = {key: s3.read(f"unbroken/{key}") for key in s3.keys("unbroken")}
    said = train(tmp_path / "other", settings | {"seed": 5}, "unbroken", status=1)
    assert "seed (was 0, now 5)" in said and "The mirror s3://runs/unbroken holds that run" in said
    assert {key: s3.read(f"unbroken/{key}") for key in s3.keys("unbroken")} == before

    s3.client.put_object(Bucket=BUCKET, Key="photos/2026/cat.jpg", Body=b"cat")
    assert "holds other files, such as 2026/cat.jpg" in train(tmp_path / "new", settings, "photos", status=1)
    assert s3.keys("photos") == {"2026/cat.jpg"}

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", wrong := SECRET_KEY[::-1])
    said = train(unbroken, settings, "unbroken", status=1)
    assert "cannot be used" in said and wrong not in said


@pytest.mark.soak
def test_two_hosts_resume_from_the_mirror_into_their_shared_folder(s3, tmp_path):
    def run_hosts(steps, settings):
        shared = {"MTGRPO_COORDINATOR": f"127.0.0.1:{free_port()}", "MTGRPO_NUM_PROCESSES": "2"}
        settings = SFT_ALONE | {"sft.steps": steps} | settings
        hosts = [
            start(tmp_path / "run", settings, flags=["--mirror", url("hosts")], MTGRPO_PROCESS_ID=number, **shared)
            for number in "01"
        ]
        try:
            return "".join([finish(host) for host in hosts])
        finally:
            for host in hosts:
                host.kill()

    run_hosts(1, {"algo.kl_coef": 0.25})
    shutil.rmtree(tmp_path / "run")
    said = run_hosts(2, {})  # both must take the saved weight of the KL, or their settings differ
    assert said.count("Fetching") == said.count("Going on after SFT step 1.") == said.count("Done.") == 1
    assert checkpoints(indexed(s3, "hosts")) == {1, 2}
    assert json.loads(s3.read("hosts/config.json"))["algo"]["kl_coef"] == 0.25
