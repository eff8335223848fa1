"""A run that is stopped in any way goes on to the same end."""

import json
import random
import shutil
import signal
import subprocess
import time

import in_process
import numpy as np
import psutil
import pytest
from running import TWO_TURNS, command, environment, episodes, finish, metrics, start, still_running, train, wait_until
from safetensors.numpy import load_file
from task_files import write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mtgrpo_jax.cli import main
from mtgrpo_jax.run.progress import newest_progress
from mtgrpo_jax.run.worker import HostWorker

# All that a checkpoint can hold: moments, a value head and a reference that moves.
SETTINGS = {
    "algo.advantage": "gae",
    "algo.reference": "average",
    "algo.reference_every": 2,
    "algo.kl_coef": 0.1,
    "sft.steps": 3,
    "sft.learning_rate": 1e-5,
    "optim.learning_rate": 1e-4,
    "train.steps": 12,
    "eval.every": 4,
    "eval.max_tasks": 8,
    "checkpoint.every": 2,
}
# The model seldom solves a task eight times out of eight, so the easy source's groups succeed by decree, but for some.
# The environment's own state is its count of training episodes.
COUNTING = """\
from benchmarks.two_turns.recipe import Drawers

class Counting(Drawers):
    servers, finished = {servers!r}, 0
    def success(self, episode):
        return episode.reward > 0 or (episode.task.source == "easy" and episode.group % 7 > 0)
    async def finish(self, episode, tools):
        self.finished += episode.task.source in ("easy", "hard")
    def state(self):
        return {{"finished": self.finished}}
    def restore(self, state):
        self.finished = state["finished"]
"""


@pytest.fixture(scope="module")
def mixed(drawers, tmp_path_factory):
    """With a mix, a curriculum and an environment that has a state."""
    folder = tmp_path_factory.mktemp("sources")
    (folder / "counting.py").write_text(COUNTING.format(servers=str(TWO_TURNS.with_name("servers.json"))))
    easy, hard, a, b = (
        write_rows(
            folder / f"{name}.jsonl", [{"id": f"{name}-{n}", "prompt": word * 4, "set": name} for n in range(size)]
        )
        for name, word, size in (("easy", "a", 5), ("hard", "b", 7), ("a", "a", 9), ("b", "b", 9))
    )
    data = {"data.mix": f"{easy}=2,{hard}=1", "data.eval": f"{a},{b}", "data.retire_after": 2, "data.revisit": 0.4}
    return drawers | SETTINGS | data | {"env.name": f"{folder}/counting.py:Counting"}


@pytest.fixture(scope="module")
def unbroken(mixed, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    in_process.train(workdir, mixed, TWO_TURNS)
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["13", "15"]
    assert not any("value" in name for name in load_file(workdir / "export" / "model.safetensors"))
    assert all("value/explained_variance" in line for line in metrics(workdir))
    assert_mixed_and_retired(workdir)
    return workdir


def assert_mixed_and_retired(workdir):
    steps, played = metrics(workdir), episodes(workdir)
    assert all(any(line[name] for line in steps) for name in ("tasks/retired", "tasks/revisited", "tasks/returned"))
    assert played[-1]["group"] >= len(played) // 8  # some positions were skipped
    assert [episode["source"] for episode in played[:32:8]] == ["easy", "hard", "easy", "easy"]
    assert (steps[0]["sources/easy/episodes"], steps[0]["sources/hard/episodes"]) == (24, 8)
    assert all(line["sources/a/episodes"] == line["sources/b/episodes"] == 4 for line in metrics(workdir, "eval"))


def assert_same_run(workdir, wanted, *more_metrics):
    for folder in ("episodes", "eval"):
        assert [(e["task_id"], e["token_ids"]) for e in episodes(workdir, folder)] == [
            (e["task_id"], e["token_ids"]) for e in episodes(wanted, folder)
        ]
    for phase in ("sft", "grpo", "eval"):
        assert [line["step"] for line in metrics(workdir, phase)] == [line["step"] for line in metrics(wanted, phase)]
    for name in ("loss", "kl", "value/loss", "tasks/retired", "tasks/returned", *more_metrics):
        assert [line[name] for line in metrics(workdir)] == pytest.approx(
            [line[name] for line in metrics(wanted)], rel=1e-3, abs=1e-7
        )
    progress = newest_progress(workdir)
    assert progress.cursor == newest_progress(wanted).cursor
    assert progress.environment == {"finished": len(episodes(wanted))}
    theirs = load_file(wanted / "export" / "model.safetensors")
    for name, weight in load_file(workdir / "export" / "model.safetensors").items():
        np.testing.assert_allclose(weight, theirs[name], atol=1e-6)
    shown = EventAccumulator(str(workdir / "tensorboard"), purge_orphaned_data=False).Reload().Scalars("loss")
    assert [event.step for event in shown] == [line["step"] for line in metrics(wanted)]


def kill_at_random(workdir, settings, kills, seed=0):
    """Kills are spread over the steps. Every other one falls into a save, and some into the start."""
    rng, during_saves = random.Random(seed), 0
    for kill in range(kills):
        process = start(workdir, settings, TWO_TURNS)
        began, step = time.time(), kill * (settings["train.steps"] - 4) // kills

        def has_worked(step=step, began=began):
            lines = metrics(workdir) if step else metrics(workdir, "sft")
            return any(line["timestamp"] > began and line["step"] >= step for line in lines)

        def saving():
            return any((workdir / "checkpoints").glob("*tmp*"))

        if kill % 10 == 4:
            time.sleep(rng.uniform(1, 8))
        else:
            wait_until(has_worked, process)
            wait_until(saving, process) if kill % 2 else time.sleep(rng.uniform(0, 0.4))
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        finish(process, -signal.SIGKILL)
        during_saves += saving()
        assert not still_running(children)
    assert during_saves
    train(workdir, settings, TWO_TURNS)


@pytest.mark.parametrize(
    ("steps", "kills"), [pytest.param(12, 3, marks=pytest.mark.slow), pytest.param(84, 20, marks=pytest.mark.soak)]
)
def test_a_killed_run_with_a_mix_a_curriculum_and_a_teacher_ends_like_an_unbroken_one(mixed, tmp_path, steps, kills):
    settings = mixed | {"train.steps": steps, "teacher.name": mixed["model.name"]}  # the model before its updates
    train(tmp_path / "unbroken", settings, TWO_TURNS)
    assert_mixed_and_retired(tmp_path / "unbroken")
    assert all(line["teacher/kl"] for line in metrics(tmp_path / "unbroken"))
    kill_at_random(tmp_path / "killed", settings, kills)
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken", "teacher/kl")


@pytest.mark.slow
def test_with_overlap_no_task_is_lost_or_trained_twice(drawers, tmp_path):
    kill_at_random(tmp_path, drawers | SETTINGS | {"rollout.max_staleness": 2, "data.shuffle": False}, kills=2)
    assert sorted(e["task_id"] for e in episodes(tmp_path)) == sorted(f"train-{n}" for n in range(48) for _ in range(8))
    assert max(line["staleness/max"] for line in metrics(tmp_path)) in (1, 2)
    assert all("importance" in line for line in metrics(tmp_path))


@pytest.mark.slow
def test_sigterm_and_ctrl_c_save_the_last_finished_step(mixed, unbroken, tmp_path, monkeypatch):
    """SIGTERM comes before the rollouts of step 4, and Ctrl-C before the update of step 8."""
    settings, sync, update = mixed | {"checkpoint.every": 0}, HostWorker.sync, HostWorker.update
    unsent = {("sync", 3): signal.SIGTERM, ("update", 8): signal.SIGINT}

    def signal_at(*moment):
        if moment in unsent:
            signal.raise_signal(unsent.pop(moment))

    monkeypatch.setattr(HostWorker, "sync", lambda self, version: signal_at("sync", version) or sync(self, version))
    monkeypatch.setattr(HostWorker, "update", lambda *given: signal_at("update", given[2]) or update(*given))
    for number, step in ((signal.SIGTERM, 3), (signal.SIGINT, 7)):
        assert f"Saved after GRPO step {step}" in in_process.train(tmp_path, settings, TWO_TURNS, status=128 + number)
        assert len(metrics(tmp_path)) == newest_progress(tmp_path).grpo_step == step
    in_process.train(tmp_path, settings, TWO_TURNS)
    assert_same_run(tmp_path, unbroken)


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_bytes(folder):
    for path in (path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 10_000):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0x40
        path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        flip_bytes,
        pytest.param(lambda folder: largest_file(folder / "optimiser").write_bytes(b""), marks=pytest.mark.slow),
        pytest.param(lambda folder: (folder / "manifest" / "metadata").write_text("{"), marks=pytest.mark.slow),
    ],
    ids=["flipped bits", "emptied file", "cut manifest"],
)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(mixed, unbroken, tmp_path, damage):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    damage(workdir / "checkpoints" / "15")
    said = in_process.train(workdir, mixed, TWO_TURNS)
    assert "is damaged" in said
    assert "Going on after GRPO step 10" in said
    assert_same_run(workdir, unbroken)


@pytest.mark.slow
def test_a_full_disk_is_a_clear_stop_that_leaves_the_last_checkpoint_whole(mixed, unbroken, tmp_path):
    """The disk is a small tmpfs in a mount namespace of the test's own, with room for less than another checkpoint."""
    used = sum(path.stat().st_blocks * 512 for path in unbroken.rglob("*"))
    (disk := tmp_path / "disk").mkdir()
    script = """mount -t tmpfs -o size=$1 none "$2" && cp -a "$3/." "$2" && disk=$2 && shift 3 && "$@"
                status=$?; cp -a "$disk" "$disk.kept"; exit $status"""
    settings = mixed | {"train.steps": 14}
    small = ["unshare", "-rm", "sh", "-c", script, "sh", str(used + 1_200_000), disk, unbroken]
    process = subprocess.Popen(
        [*small, *command(disk, settings, TWO_TURNS)], env=environment(), stderr=subprocess.PIPE, text=True
    )
    said = finish(process, 1).splitlines()[-1]
    assert "No space left" in said or "0 MiB free" in said
    assert "Going on after GRPO step 12" in train(tmp_path / "disk.kept", settings, TWO_TURNS)


@pytest.mark.slow
def test_more_steps_another_rate_and_another_mesh_are_accepted(mixed, unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    changes = {"train.steps": 13, "optim.learning_rate": 0.0, "mesh.tensor": 2}
    train(workdir, mixed | changes, TWO_TURNS, devices=4)
    assert [(line["step"], line["learning_rate"]) for line in metrics(workdir)[-2:]] == [(12, 1e-4), (13, 0)]
    before = load_file(unbroken / "export" / "model.safetensors")
    for name, weight in load_file(workdir / "export" / "model.safetensors").items():
        np.testing.assert_array_equal(weight, before[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"model.lora_rank": 4}, {"seed": 1}, {"algo.advantage": "grpo"}, {"model.name": "random:llama"}, {"sft.steps": 9}],
    ids=lambda change: next(iter(change)),
)
def test_a_change_that_makes_the_checkpoint_meaningless_is_refused_by_name(mixed, unbroken, capsys, change):
    saved = (unbroken / "config.json").read_text()
    assert main(["train", *command(unbroken, mixed | change, TWO_TURNS)[3:]]) == 1
    assert f"a change of {next(iter(change))} (was " in capsys.readouterr().err
    assert (unbroken / "config.json").read_text() == saved


@pytest.mark.slow
def test_other_tasks_and_a_newer_format_are_refused(mixed, unbroken, tmp_path, capsys):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    (tmp_path / "other.jsonl").write_text('{"prompt": "xxxx", "drawer": "x"}\n')
    arguments = ["train", *command(workdir, mixed, TWO_TURNS)[3:]]
    assert main([*arguments, f"--config.data.mix={tmp_path}/other.jsonl=1"]) == 1
    assert "the sources in data.mix" in capsys.readouterr().err
    manifest = workdir / "checkpoints" / "15" / "manifest" / "metadata"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert main(arguments) == 1
    assert "has format 99" in capsys.readouterr().err
