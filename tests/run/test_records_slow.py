"""What a whole run stores of its episodes, and how it accounts for its time."""

import threading
from types import SimpleNamespace

import pytest
from in_process import one_device
from running import episodes, read_lines

from mtgrpo_jax import Trainer
from mtgrpo_jax.monitor import metrics
from mtgrpo_jax.monitor.episode_files import EpisodeFiles, stored_bytes
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.run import loop, results
from mtgrpo_jax.run.progress import newest_progress
from mtgrpo_jax.run.prompts import Prompts
from mtgrpo_jax.run.session import Session
from mtgrpo_jax.run.worker import HostWorker

pytestmark = pytest.mark.slow

TASKS = [{"prompt": f"{n}+1?", "answer": str(n + 1)} for n in range(20)]
SMALL = {"train.steps": 4, "train.groups_per_step": 4, "rollout.group_size": 2, "rollout.max_turn_tokens": 1}


def train(workdir, settings=(), **arguments):
    with one_device():
        Trainer("random:llama", TASKS, settings=SMALL | dict(settings), workdir=workdir, **arguments).train()


def test_every_wait_is_in_one_part_of_one_line(tmp_path, monkeypatch):
    """The clock moves only inside what a run may wait for."""
    clock, at_each_line = SimpleNamespace(now=0), []

    def taking_a_second(function):
        def timed(*arguments, **keywords):
            clock.now += threading.current_thread() is threading.main_thread()
            return function(*arguments, **keywords)

        return timed

    waits = {
        HostWorker: ["start_grpo", "sync", "sft_update", "update", "save"],
        Session: ["wait_for", "collector"],
        Prompts: ["demonstrations"],
        EpisodeFiles: ["wait", "write_evaluation"],
        loop.Run: ["reserve_checkpoint_space"],
        loop: ["to_samples", "note_advantages", "batch_metrics", "held_out_metrics"],
        results: ["keep_if_best", "note_scoring"],
    }
    for owner, names in waits.items():
        for name in names:
            monkeypatch.setattr(owner, name, taking_a_second(getattr(owner, name)))
    write = taking_a_second(Records.write)
    monkeypatch.setattr(Records, "write", lambda *arguments: (at_each_line.append(clock.now), write(*arguments)))
    monkeypatch.setattr(metrics, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    settings = {"checkpoint.every": 2, "eval.every": 3, "sft.steps": 2, "sft.batch_size": 1}
    rows = {"sft": [{"prompt": "Hi", "answer": "Ho"}], "eval_tasks": [{"prompt": "Hm?", "answer": "Ha"}]}
    train(tmp_path, settings, callbacks=taking_a_second(lambda line: None), **rows)
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert {line["phase"] for line in lines} == {"sft", "grpo", "eval"}
    for line in lines:
        parts = {name for name in line if name.startswith("time/")} - {"time/step", "time/sampler_waited"}
        assert sum(line[name] for name in parts) == line["time/step"] > 0
    assert sum(line["time/step"] for line in lines[1:]) == at_each_line[-1] - at_each_line[0]


def test_a_checkpoint_waits_for_its_episodes_which_keep_their_limit(tmp_path, monkeypatch):
    is_waited_for, write, wait, save = threading.Event(), EpisodeFiles._write_step, EpisodeFiles.wait, HostWorker.save
    found = []

    def write_when_waited_for(*arguments):
        assert is_waited_for.wait(60)
        write(*arguments)

    def let_it_write(files):
        is_waited_for.set()
        wait(files)
        is_waited_for.clear()

    def look_and_save(worker, progress):
        found.append((progress.grpo_step, len(list(tmp_path.glob("episodes/step_*")))))
        save(worker, progress)

    monkeypatch.setattr(EpisodeFiles, "_write_step", write_when_waited_for)
    monkeypatch.setattr(EpisodeFiles, "wait", let_it_write)
    monkeypatch.setattr(HostWorker, "save", look_and_save)
    train(tmp_path, {"checkpoint.every": 2, "eval.enabled": False, "train.keep_episodes_gib": 20_000 / 2**30})
    assert found == [(2, 2), (4, 4)]
    assert 8 <= len(episodes(tmp_path)) < 32 and stored_bytes(tmp_path) <= 20_000


@pytest.mark.parametrize(("failing", "stops"), [(2, False), (2, True), (4, False)])
def test_a_failed_write_stops_the_run_with_its_cause_and_what_was_learnt_is_saved(tmp_path, failing, stops):
    def callback(line):
        if line["step"] == failing - 1:
            (tmp_path / "episodes").mkdir(exist_ok=True)
            (tmp_path / "episodes" / f".step_{failing:06d}.jsonl.partial").symlink_to("/dev/full")
        return not (stops and line["step"] == failing)

    with pytest.raises(OSError, match=f"No space left.*step_{failing:06d}"):
        train(tmp_path, {"eval.enabled": False}, callbacks=callback)
    assert newest_progress(tmp_path).grpo_step in (failing, failing + 1)
    assert not (tmp_path / "summary.json").exists()
