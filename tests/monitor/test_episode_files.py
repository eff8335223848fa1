"""Episode files: their lines, their limit on disk, and their writing in the background."""

import contextlib
import json
import logging
import random
import threading

import pytest
from running import episodes, read_lines

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.episode import Branch
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.monitor import episode_files
from mtgrpo_jax.monitor.episode_files import DiskLimit, EpisodeFiles, stored_bytes
from mtgrpo_jax.monitor.episode_lines import EpisodeMasker, as_line
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.report.page import _gather
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.system.masking import Masker

GROUPS, SIZE, STEPS = 8, 3, 12


def played(step):
    def episode(group, index):
        ids = list(range(lot.randrange(50, 150)))
        messages = [{"role": "user", "content": "?"}]
        return Episode(Task(f"task-{group}", []), group, index, messages, ids, [-0.5] * len(ids), reward=0.0)

    lot = random.Random(step)
    return [episode(step * GROUPS + group, index) for group in range(GROUPS) for index in range(SIZE)]


def store(workdir, limit, first=1, last=STEPS, steps=STEPS):
    with contextlib.closing(Records(workdir, Progress({}, grpo_step=first - 1))) as records:
        records.episodes.limit = DiskLimit(limit, steps)
        for step in range(first, last + 1):
            records.write("grpo", step, {"episodes": GROUPS * SIZE, "unscored": 0}, played(step))
    return {path.name: path.read_bytes() for path in workdir.glob("episodes/*")}


@pytest.fixture
def unlimited(tmp_path_factory):
    store(workdir := tmp_path_factory.mktemp("unlimited"), 2**30)
    return workdir


def test_a_line_is_ascii_json_whatever_the_messages_hold():
    arguments = {"huge": 10**30, 7: "\ud800 \u2028 é"}
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
    branch = Branch(messages, [1, 2, 3], [0.0, -1e-30, -0.1 - 0.2])
    record = EpisodeMasker().record(Episode(Task("t", []), messages=messages, branches=[branch, branch]))
    assert json.loads(as_line(record).decode("ascii")) == json.loads(json.dumps(record))
    assert json.loads(as_line({"logprobs": [float("nan"), -float("inf")]})) == {"logprobs": [None, None]}


def test_only_the_ids_of_a_secret_change_in_any_script_and_in_tools_too():
    tokenizer, lot = byte_tokenizer(), random.Random(0)
    for _ in range(100):
        before, secret, after = ("".join(lot.choices(letters, k=8)) for letters in ("a é中😀", "bü文🙂", "a é中😀"))
        ids = tokenizer.encode(before + secret + after)
        episode = Episode(Task("", []), tools=[{"description": secret}], token_ids=ids * 2, turns=[Turn(0, len(ids))])
        record = EpisodeMasker(Masker([secret]), tokenizer).record(episode)
        assert record["tools"] == [{"description": "[secret]"}]
        assert tokenizer.decode(record["token_ids"]) == (before + "*" * len(secret.encode()) + after) * 2


def test_a_branch_that_keeps_a_replys_ids_without_its_thinking_does_not_keep_the_secret_in_them():
    tokenizer, reply = byte_tokenizer(), {"role": "assistant", "content": "ok"}
    ids, thought = tokenizer.encode("hunter2 ok"), reply | {"reasoning_content": "hunter2"}
    episode = Episode(Task("", []), messages=[thought], token_ids=ids, branches=[Branch([reply], ids)])
    record = EpisodeMasker(Masker(["hunter2"]), tokenizer).record(episode)
    assert tokenizer.decode(record["branches"][0]["token_ids"]) == "******* ok"


@pytest.mark.parametrize("part", [0, 0.05, 0.3, 0.9])
def test_a_limit_keeps_whole_groups_from_all_over_the_run_and_the_report_says_so(tmp_path, unlimited, part, caplog):
    limit = part * stored_bytes(unlimited)
    with caplog.at_level(logging.INFO, logger="mtgrpo_jax"):
        files = store(tmp_path, limit)
    kept, everything = episodes(tmp_path), episodes(unlimited)
    assert limit * 0.7 <= stored_bytes(tmp_path) <= limit
    groups = {episode["group"] for episode in kept}
    assert sorted(kept, key=lambda episode: episode["group"]) == [e for e in everything if e["group"] in groups]
    if part:
        assert min(files) <= "step_000004.jsonl" and max(files) >= "step_000010.jsonl"
        assert len({group % GROUPS for group in groups}) > 2
        assert "of its 8 groups (train.keep_episodes_gib)" in caplog.text
    (tmp_path / "summary.json").write_text("{}")
    sampled = _gather(tmp_path)["sampledSteps"]
    assert sampled["episodes"] - sampled["stored"] == len(everything) - len(kept) > 0


def test_a_run_within_its_limit_stores_everything_in_order(unlimited):
    assert episodes(unlimited) == [episode.record() for step in range(1, STEPS + 1) for episode in played(step)]
    (unlimited / "episodes" / f"step_{STEPS:06d}.jsonl").unlink()  # as while it is being written
    assert _gather(unlimited)["sampledSteps"]["steps"] == 0


def test_a_resumed_run_stores_the_same_sample_and_a_longer_one_keeps_the_limit(tmp_path):
    for name in ("whole", "broken"):
        (tmp_path / name).mkdir()
    wanted = store(tmp_path / "whole", 200_000)
    store(tmp_path / "broken", 200_000, last=7)
    (tmp_path / "broken" / "episodes" / ".step_000013.jsonl.partial").write_text("{")
    assert store(tmp_path / "broken", 200_000, first=5) == wanted
    assert store(tmp_path / "whole", 200_000, first=13, last=20, steps=20).items() >= wanted.items()
    assert stored_bytes(tmp_path / "whole") <= 200_000


def test_a_file_appears_whole_after_the_step_has_gone_on_with_the_values_of_its_time(tmp_path, monkeypatch):
    has_begun, may_go_on = threading.Event(), threading.Event()

    def held_up(record):
        has_begun.set()
        assert may_go_on.wait(60)
        return as_line(record)

    monkeypatch.setattr(episode_files, "as_line", held_up)
    step, shared = played(1), ["then"]
    step[-1].task.extra["shared"] = shared
    with contextlib.closing(EpisodeFiles(tmp_path, EpisodeMasker())) as files:
        files.start_writing(1, step)
        assert has_begun.wait(60)
        files.check()
        shared.append("later")
        assert not files.path("grpo", 1).exists()
        may_go_on.set()
    assert read_lines(files.path("grpo", 1))[-1]["extra"] == {"shared": ["then"]}


def test_a_failed_write_is_raised_once_with_its_cause_and_leaves_no_file(tmp_path):
    with contextlib.closing(EpisodeFiles(tmp_path, EpisodeMasker())) as files:
        (tmp_path / "episodes").mkdir()
        (tmp_path / "episodes" / ".step_000001.jsonl.partial").symlink_to("/dev/full")
        files.start_writing(1, played(1))
        with pytest.raises(OSError, match=r"No space left.*step_000001\.jsonl"):
            files.start_writing(2, played(2))
    assert not list(tmp_path.glob("episodes/*"))
