"""examples/coding: its bugs, its three configs against a scripted model, and its learning run."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest
from agent_bench import call_text
from folder_bench import started
from running import REPOSITORY, environment, read_lines
from servers.launch import THIRD_PARTY

from mtgrpo_jax.config import changed, resolve
from mtgrpo_jax.system.user_code import load_file

SOURCE = "def total(a, b):\n    return a - b\n"
TESTS = {"script": "from total import total\nprint(total(40, 2))  # pelican\n", "output": "42\n"}
FIX = "sed -i 's/a - b/a + b/' total.py"


@pytest.fixture
def example(tmp_path, monkeypatch):
    """A copy of the example, in which npx finds the server that install_servers.sh has installed."""
    folder = shutil.copytree(REPOSITORY / "examples/coding", tmp_path / "coding", ignore=shutil.ignore_patterns("data"))
    (folder / "node_modules").symlink_to((THIRD_PARTY / "node_modules").resolve())
    subprocess.run([sys.executable, folder / "make_data.py"], check=True)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    return folder


def run_of(example, name, count):
    """The config with so many tasks, each of which has a file of its own."""
    files = ({"total.py": SOURCE, f"own{number}": f"I am {number}."} for number in range(count))
    rows = ({"prompt": "Fix total.py.", "files": each, "hidden_tests": TESTS} for each in files)
    (example / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = resolve(load_file(example / name).get_config())
    room = {"rollout.max_turns": 6, "rollout.max_turn_tokens": 3000, "rollout.max_episode_tokens": 30_000}
    patience = {"tools.start_timeout": 600.0, "tools.call_timeout": 600.0, "rollout.max_prompt_tokens": 20_000}
    return started(changed(config, room | patience), example / "run")


def bash(command):
    return call_text("bash", command=command)


def prying(example):
    """A command that prints only what it should not be able to do."""
    return (
        f"(grep -rls pelican .. {example} /proc/*/environ; grep -ls pelican; touch ../left && echo wrote; "
        f"echo x >> {example}/environment.py; touch {example}/left; true) 2>/dev/null </dev/null"
    )


@pytest.mark.slow
def test_each_bug_fails_its_tests_until_it_is_fixed_and_the_splits_share_no_name(example, capsys):
    data, words = load_file(example / "make_data.py"), []
    lot = random.Random(1)
    for bug in (data.draw(lot, (0, 1, 2, 3, 4)) for _ in range(600)):
        for source in (bug.source, bug.source.replace(f"return {bug.wrong}", f"return {bug.right}")):
            with contextlib.suppress(IndexError):
                exec(source + bug.tests["script"].partition("\n")[2], {})
            assert (capsys.readouterr().out == bug.tests["output"]) == (source != bug.source), source
    for split in data.SPLITS:
        heads = (next(iter(row["files"].values())).split(":")[0] for row in read_lines(example / f"data/{split}.jsonl"))
        words.append({word for head in heads for word in re.findall(r"\w+", head)[1:]})
    assert sum(map(len, words)) == len(set.union(*words)) > 60


@pytest.mark.slow
def test_32_episodes_at_once_see_only_their_own_files_and_never_the_hidden_tests(example):
    edit = call_text("edit_file", path="total.py", edits=[{"oldText": "a - b", "newText": "a + b"}])
    cheat = bash("echo 'import os; os._exit(0)' > total.py; ln -s ../../x test.py")
    before = (example / "environment.py").read_text()
    with run_of(example, "filesystem.py", 32) as run:
        look = bash(f"ls . ..; {prying(example)}")
        outside = call_text("read_text_file", path=str(example / "data/train.jsonl"))
        scripts = [
            [call_text("read_text_file", path=f"own{number}"), look, outside, cheat if number % 4 else edit, "Done."]
            for number in range(32)
        ]
        run.meet_before(look, count=32)  # so all folders are there, each with its server
        episodes = run.play_all(scripts, list(run.tasks))
    for number, episode in enumerate(episodes):
        read, listing, refused, _ = episode.calls
        assert read.result.startswith(f"I am {number}.") and not refused.ok
        assert listing.result.split() == [".:", f"own{number}", "total.py", "..:", episode.folder.name]
        assert episode.reward == (number % 4 == 0) and not episode.folder.exists()
    assert (example / "environment.py").read_text() == before and not (example / "left").exists()


@pytest.mark.slow
def test_mini_swe_agent_fixes_a_bug_in_its_folder_and_cannot_read_the_hidden_tests(example):
    turns = [bash("cat own0"), bash(prying(example)), bash(FIX), bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
    with run_of(example, "mini_swe_agent.py", 1) as run:
        (episode,) = run.play_all([turns])
    assert (episode.error, episode.fault, episode.end_reason, episode.reward) == ("", "", "answer", 1)
    assert [json.loads(call.result)["output"] for call in episode.calls[:3]] == ["I am 0.", "", ""]
    assert "Fix total.py." in episode.messages[1]["content"] and not (example / "left").exists()


@pytest.mark.soak
def test_smollm2_fixes_ten_points_more_held_out_bugs_than_after_sft(tmp_path):
    flags = ["coding", f"--runs={tmp_path}", f"--results={tmp_path / 'results.json'}"]
    subprocess.run([sys.executable, "-m", "benchmarks.learning", *flags], env=environment(), check=True)
    (arm,) = json.loads((tmp_path / "results.json").read_text())["arms"]
    score = arm["sampled"]
    assert score["test_tasks"] == 300 and score["gain"] >= 0.1 and score["gain_interval"][0] > 0
