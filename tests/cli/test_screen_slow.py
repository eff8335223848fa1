"""`mtgrpo screen`, with a tiny model that solves a quarter of its episodes, and the whole way from a server file."""

import json
import re
import shlex
import shutil
import statistics

import pytest
from chat_server import chat_server, without_usage
from in_process import mtgrpo
from running import TWO_TURNS, episodes, read_lines
from servers.launch import THIRD_PARTY, server_file
from task_files import write_rows

from mtgrpo_jax.run.screen_log import ScreenLog
from mtgrpo_jax.tasks import open_tasks

pytestmark = pytest.mark.slow

REWARDS = """
import os
from mtgrpo_jax import EpisodeError, ToolFault

def by_kind(episode):
    kind = episode.task.extra["kind"]
    if kind == "flaky" and os.path.exists("outage"):
        raise ToolFault("The grader is down.")
    if kind == "crash":
        raise EpisodeError("It crashed.")
    return {"easy": 1, "impossible": 0}.get(kind, episode.index == 0)

def graded(episodes):
    return [0.8 * by_kind(episode) for episode in episodes]
"""


@pytest.fixture
def screen(drawers, tmp_path, monkeypatch, capsys):
    """Runs the command, and returns all that it has printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(REWARDS)

    def run(settings, *more, command="screen", status=0):
        flags = [f"--config.{name}={value}" for name, value in (drawers | settings).items()]
        usual = ["--output", "out.jsonl", "--samples", 4] if command == "screen" else []
        return mtgrpo(command, "--config", TWO_TURNS, *flags, *usual, *more, status=status) + capsys.readouterr().out

    return run


def by_kind(path, *kinds):
    rows = [{"prompt": "aaaa", "kind": kind, "n": n} for n, kind in enumerate(kinds)]
    return {"data.train": write_rows(path, rows), "env.rewards": "rewards.py:by_kind", "env.turn_rewards": ""}


def rates(path):
    return {row["kind"]: row["pass_rate"] for row in read_lines(path)}


def test_tasks_are_sorted_by_what_they_can_teach_and_a_fault_is_played_again(screen, drawers, tmp_path):
    settings = by_kind(tmp_path / "tasks.csv", "easy", "mixed", "impossible", "flaky", "crash", "held out")
    settings["data.eval"] = write_rows(tmp_path / "test.jsonl", [{"prompt": "aaaa", "kind": "held out", "n": 5}])
    settings["model.name"] = shutil.copytree(drawers["model.name"], tmp_path / "model")
    (tmp_path / "outage").touch()
    said = screen(settings)
    assert rates("out.jsonl") == {"mixed": 0.25}
    assert rates("out.screening/unsolved.jsonl") == {"impossible": 0, "crash": 0}
    assert re.findall(r"(\d) of 4 +(\d)", said) == [("0", "2"), ("1", "1"), ("2", "0"), ("3", "0"), ("4", "1")]
    assert "1 tasks got no score" in said and "The grader is down" in said and "4 episodes ended with an error" in said

    (tmp_path / "outage").unlink()
    assert "Going on after the 4" in screen(settings | {"optim.learning_rate": 1e-3})
    assert rates("out.jsonl") == {"mixed": 0.25, "flaky": 0.25}
    assert "changed: rollout.max_turns, --samples" in screen(
        settings | {"rollout.max_turns": 3}, "--samples=5", status=1
    )
    assert "changed: rollout.episode_timeout" in screen(settings | {"rollout.episode_timeout": 7}, status=1)
    by_kind(tmp_path / "tasks.csv", "easy", "mixed", "impossible", "easy", "crash", "held out")
    (tmp_path / "model" / "model.safetensors").touch()
    assert re.search("changed: the tasks, .*the model's files", screen(settings, status=1))


def test_a_stop_loses_no_finished_task_and_changes_no_score(screen, tmp_path, monkeypatch):
    settings = {"data.train": write_rows(tmp_path / "t.jsonl", [{"prompt": "aaaa", "n": n} for n in range(12)])}
    settings["train.groups_per_step"] = 1
    screen(settings, "--output=whole.jsonl")
    assert 0 < statistics.fmean(row["pass_rate"] for row in read_lines("whole.screening/all.jsonl")) < 0.6

    def add_until_five(log, scores, add=ScreenLog.add):
        add(log, scores)
        if len(log.scores) == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ScreenLog, "add", add_until_five)
        assert "5 tasks have been played" in screen(settings, status=130)
    with (log := tmp_path / "out.screening" / "played.jsonl").open("a") as file:
        file.write('{"row": 11, "succ')
    screen(settings)
    assert len(read_lines(log)) == 1 + 12
    assert read_lines("out.jsonl") == read_lines("whole.jsonl") != []


def test_a_mix_keeps_its_sources_and_weights(screen, tmp_path):
    settings = by_kind(tmp_path / "a.jsonl", "mixed", "easy") | by_kind(tmp_path / "b.parquet", "easy", "mixed")
    said = screen(settings | {"data.train": "", "data.mix": "a.jsonl=3,b.parquet=0.5"})
    assert said.endswith("--config.data.mix=out.screening/1_a.jsonl=3,out.screening/2_b.jsonl=0.5\n")
    assert [(task.source, task.id) for task in open_tasks("out.jsonl")] == [("a", "row-1"), ("b", "row-2")]
    assert [(task.source, task.id) for task in open_tasks("out.screening/2_b.jsonl")] == [("b", "row-2")]


def test_without_a_rule_of_success_it_goes_by_the_mean_reward(screen, tmp_path):
    settings = by_kind(tmp_path / "tasks.jsonl", "easy", "mixed", "impossible")
    said = screen(settings | {"env.rewards": "", "env.group_rewards": "rewards.py:graded"})
    assert rates("out.screening/all.jsonl") == pytest.approx({"easy": 0.8, "mixed": 0.2, "impossible": 0})
    assert (list(rates("out.jsonl")), list(rates("out.screening/unsolved.jsonl"))) == (["mixed"], ["impossible"])
    assert re.findall(r"([\d.]+) to [\d.]+ +1 ", said) == ["0", "0.2", "0.8"]


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("flaky", "", "tasks in a row got no score"),
        ("crash", "", "ended with the same error"),
        ("easy", "--samples=1", "--samples cannot be 1"),
        ("easy", "--output=out.csv", "must name a .jsonl file"),
        ("easy", "--output=tasks.jsonl", "would replace the tasks"),
        ("easy", "--output=outage.jsonl", "outage.jsonl exists"),
        ("easy", "--model=./nowhere", "no folder ./nowhere"),
    ],
)
def test_a_mistake_is_named(screen, tmp_path, kind, flags, message):
    for name in ("outage", "outage.jsonl"):
        (tmp_path / name).touch()
    assert message in screen(by_kind(tmp_path / "tasks.jsonl", *[kind] * 8), *flags.split(), status=1)
    assert not (tmp_path / "out.jsonl").exists()


@without_usage
def model_reply(request):
    """Writes tasks when it is asked to. As a judge, it gives each episode of a group another score."""
    asked = request["messages"][-1]["content"]
    if "look at the real data" in asked:
        return '[{"name": "get_current_time", "arguments": {"timezone": "Asia/Tokyo"}}]'
    if "varied tasks" in asked:
        assert "+09:00" in asked
        return json.dumps([{"prompt": f"Time in {city}?"} for city in ("Tokyo", "Oslo", "Lima", "Cairo")])
    ids = re.findall(r'{"id": (\d+), "reason"', asked)
    return json.dumps([{"id": n, "reason": "So.", "score": n} for n in ids]) if ids else "- The zone is named."


def test_the_commands_that_draft_prints_lead_from_a_reference_server_to_a_gain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    servers = server_file(tmp_path, time={"command": str(THIRD_PARTY / "bin/mcp-server-time")})
    tiny = {"model.name": "random:qwen3", "rollout.group_size": 2, "rollout.max_turn_tokens": 4}
    tiny |= {"train.groups_per_step": 2, "optim.learning_rate": 0.1, "rollout.max_prompt_tokens": 4000}
    with chat_server() as server:
        server.replies = [model_reply]
        mtgrpo("draft", servers, "--url", server.url, "--model=big", "--count=4", "--held-out=0.5", "--output=drafted")
        commands = [shlex.split(line) for line in re.findall(r"^  mtgrpo (.*)", capsys.readouterr().out, re.M)]
        assert [command[0] for command in commands] == ["screen", "train", "eval"]
        for command in commands:
            mtgrpo(*command, *(f"--config.{name}={value}" for name, value in tiny.items()))

    screened = read_lines("drafted/train_screened.jsonl")
    assert [row["pass_rate"] for row in screened] == pytest.approx([0.15, 0.15])
    assert {episode["task_id"] for episode in episodes("runs/drafted")} == {row["id"] for row in screened}
    base, trained = json.loads((tmp_path / "runs/drafted/evaluations/1/summary.json").read_text())["models"]
    assert trained["gain_in"] == "reward/mean" and "success_rate" not in trained
    assert trained["gain"] == pytest.approx(trained["reward/mean"] - base["reward/mean"])
    assert re.search(r"^gain +[+-]0\.\d{3}$", capsys.readouterr().out, re.M)
