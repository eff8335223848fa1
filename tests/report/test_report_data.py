"""What goes into the page, read back without a browser."""

import base64
import collections
import itertools
import json
import math
import subprocess
import sys
import zlib

import psutil
import pytest
from report.made_runs import LOST, episode, format_1, page_data, said, tool_turn, write_lines, write_run
from running import environment
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mtgrpo_jax import Episode, Task, UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.episode import EPISODE_FORMAT
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.report import tasks
from mtgrpo_jax.report.intervals import gain, success
from mtgrpo_jax.report.page import write_report
from mtgrpo_jax.report.scoring_log import setting_changes
from mtgrpo_jax.report.selection import as_json, drawn_groups, episode_files, select_episodes
from mtgrpo_jax.report.token_text import TokenText
from mtgrpo_jax.run.evaluation import outcomes
from mtgrpo_jax.run.workdir import locked
from mtgrpo_jax.system.files import write_text

MODEL = "random:qwen3"


def unpacked(group):
    return json.loads(zlib.decompress(base64.b64decode(group["packed"])))


def curves(data):
    return {(curve["phase"], curve["metric"]): curve for chart in data["charts"] for curve in chart["curves"]}


def groups_of(count, size=3):
    """Lines of unequal lengths, with task ids that look like the field which says where a group ends."""
    return [
        episode(f'"group": {index}', group, index, parts=([1] * (1 + group * 7 % 40), [2]))
        for group in range(count)
        for index in range(size)
    ]


def test_headlines_and_times_follow_the_metrics(tmp_path):
    times = {"time/step": 10, "time/rollout": 6, "time/update": 3, "time/sync": 0.5, "compile/seconds": 1}
    metrics = [{"step": 1, "phase": "sft", "time/step": 7, "timestamp": 1007}]
    metrics += [{"step": n, "phase": "grpo", "success_rate": n / 20, **times} for n in range(1, 21)]
    metrics += [
        {"step": 0, "phase": "eval", "success_rate": 0.25, "episodes": 20, "time/step": 2},
        {"step": 20, "phase": "eval", "success_rate": 0.5, "episodes": 20, "unscored": 1, "timestamp": 1300},
    ]
    data = page_data(write_report(write_run(tmp_path, metrics)))
    held_out, training = data["headlines"]
    note = "20 episodes, of which 1 stayed unscored and count as failed"
    assert (held_out["before"], held_out["value"], held_out["note"]) == (0.25, 0.5, note)
    assert (held_out["labels"], training["labels"]) == (
        ["after SFT", "after step 20"],
        ["steps 1 to 2", "steps 19 to 20"],
    )
    assert (training["before"], training["value"]) == pytest.approx((1.5 / 20, 19.5 / 20))
    parts = {"Rollouts": 120, "Updates": 60, "Weight sync": 10, "Rest of GRPO": 10, "Evaluation": 2, "SFT": 7}
    assert dict(data["time"]["parts"]) == parts | {"Teacher": 0}
    assert (data["time"]["compiling"], data["time"]["elapsed"]) == (20, 300)


def test_the_intervals_are_those_of_mtgrpo_eval(tmp_path):
    def played(wins):
        """Four episodes for each task of two sources that number and word their rows alike. One is unscored."""
        made = [Task(f"row-{n % 3}", [said("user", "?")], source="ab"[n // 3]) for n in range(6)]
        episodes = [
            Episode(task, n, index, task.messages, reward=1.0, success=index < won)
            for n, (task, won) in enumerate(zip(made, wins, strict=True))
            for index in range(4)
        ]
        episodes[-1].reward, episodes[-1].success = None, False
        return episodes

    sides = {0: played([0, 0, 1, 3, 0, 1]), 9: played([3, 1, 2, 3, 0, 2])}
    metrics = [{"step": step, "phase": "eval", "success_rate": 0.1, "episodes": 24, "unscored": 1} for step in sides]
    write_run(tmp_path, metrics, held_out={step: map(Episode.record, side) for step, side in sides.items()})
    (tile,) = page_data(write_report(tmp_path))["headlines"]
    before, after = map(outcomes, sides.values())
    assert [tile["before"], *tile["intervals"][0]] == pytest.approx(success(before))
    assert [tile["value"], *tile["intervals"][1]] == pytest.approx(success(after))
    assert tile["gain"] == pytest.approx(gain(before, after))


def test_without_its_episodes_an_evaluation_has_wilsons_interval_and_no_gain(tmp_path):
    metrics = [{"step": step, "phase": "eval", "success_rate": step / 2, "episodes": 10} for step in (0, 1)]
    write_run(tmp_path, [*metrics, {"step": 1, "phase": "grpo"}], held_out={1: [episode()]})
    (tile,) = page_data(write_report(tmp_path))["headlines"]
    assert [*tile["intervals"][0], *tile["intervals"][1]] == pytest.approx([0, 0.2775, 0.2366, 0.7634], abs=1e-4)
    assert (tile["labels"], tile["value"], tile["gain"]) == (["before training", "after step 1"], 0.5, None)


def test_unsolved_tasks_are_found_in_both_formats_and_within_the_bounds(tmp_path, monkeypatch):
    def later(task, **fields):
        return episode(task, **fields) | {"source": "train"}

    def found():
        phases = tasks.unsolved_tasks(tmp_path)["phases"]
        return {
            phase: [(task["source"], task["task"], task["episodes"], task["step"]) for task in phases[phase]["listed"]]
            for phase in phases
        }

    arguments = {"reward": 1, "success": True, "token_ids": [1]}  # they look like the fields of a line
    misleading = [said("user", "?"), *tool_turn("log", arguments, "")]
    training = {
        1: [format_1(episode("early")), format_1(episode("late", **LOST)), format_1(episode("never", **LOST))],
        2: [later("early", **LOST), later("late"), later("once", **LOST), later("never", **LOST, messages=misleading)],
        3: [later("unscored", reward=None, success=False), later("never", reward=None, success=False), {"group": 1}],
    }
    write_run(tmp_path, training=training, held_out={0: [format_1(episode("early", **LOST))]})
    assert found() == {"grpo": [("train", "never", 2, 2), ("train", "once", 1, 2)], "eval": [("", "early", 1, 0)]}
    groups = page_data(write_report(tmp_path))["episodes"]["groups"]
    assert [group["source"] for group in groups if group["step"] == 1] == ["train"]

    monkeypatch.setattr(tasks, "MAX_READ_BYTES", sum(p.stat().st_size for p in tmp_path.glob("episodes/*[23].jsonl")))
    monkeypatch.setattr(tasks, "MAX_LISTED", 2)
    bounded = tasks.unsolved_tasks(tmp_path)
    assert (bounded["since"], bounded["phases"]["grpo"]["unsolved"]) == (1, 3)
    assert found() == {"grpo": [("train", "early", 1, 2), ("train", "once", 1, 2)]}


def test_the_history_of_settings_follows_the_steps_that_the_folder_holds(tmp_path, caplog):
    def resume(number, rate):
        write_config(tmp_path, resolve({"optim.learning_rate": rate}), str, number)
        return [(c["axis"], c["step"], *row[1:]) for c in setting_changes(tmp_path, 4) for row in c["settings"]]

    resume(0, 0.1)
    older = json.loads((tmp_path / "config.json").read_text())
    del older["teacher"]  # an earlier release had no such settings
    write_lines(tmp_path / "config.json", [older])
    assert resume(1, 0.1) == []
    first = ("SFT step", 2, "0.1", "0.2")
    assert resume(2, 0.2) == [first]
    assert resume(14, 0.3) == [first, ("step", 10, "0.2", "0.3")]
    assert resume(14, 0.2) == [first]  # 0.3 took no step that is still there
    resume(14, 0.3)
    assert resume(9, 0.4) == [first, ("step", 5, "0.2", "0.4")]  # checkpoint 14 was damaged
    (tmp_path / "config_until_2.json").write_text("{")
    assert resume(9, 0.5) == [("step", 5, "0.2", "0.5")] and "config_until_2.json" in caplog.text
    assert resume(0, 0.6) == []


def test_a_long_curve_is_the_means_of_its_steps(tmp_path):
    metrics = [{"step": n, "phase": "grpo", "loss": n} for n in range(1, 3001)]
    curve = curves(page_data(write_report(write_run(tmp_path, metrics))))["grpo", "loss"]
    assert (curve["span"], curve["steps"], curve["values"]) == (3, [*range(3, 3001, 3)], [*range(2, 3001, 3)])


def test_a_running_folder_with_half_written_lines_and_metrics_that_are_not_finite(tmp_path):
    metrics = [{"step": n, "phase": "grpo", "loss": loss} for n, loss in enumerate([1.5, None, math.nan, 2.5], 1)]
    write_run(tmp_path, metrics, {1: [episode(logprob=lambda: -math.inf), episode(index=1, reward=None)]})
    for name, half in (("metrics.jsonl", '{"step": 5, "pha'), ("episodes/step_000001.jsonl", '{"group": 1, "mess')):
        with (tmp_path / name).open("a") as file:
            file.write(half)
    (tmp_path / "episodes" / ".step_000002.jsonl.partial").write_text("{")
    with locked(tmp_path):
        data = page_data(write_report(tmp_path))
    loss, (group,) = curves(data)["grpo", "loss"], data["episodes"]["groups"]
    assert (loss["steps"], loss["values"]) == ([1, 4], [1.5, 2.5])
    assert [outcome for outcome, _ in group["results"]] == ["success", "unscored"]
    assert unpacked(group)[0]["runs"][1]["logprobs"] == [None]
    assert data["episodes"]["unreadable"] == 1


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize(("count", "size"), [(1, 1), (2, 5), (23, 1), (40, 3)])
def test_each_group_is_drawn_once_and_whole(tmp_path, count, size, in_order):
    records = groups_of(count, size)
    for step in range(5):
        write_lines(tmp_path / f"step_{step:06d}.jsonl", records)
    drawn = [
        (step, list(map(json.loads, lines))) for step, lines in drawn_groups(episode_files(tmp_path), in_order=in_order)
    ]
    wanted = [(step, records[first : first + size]) for step in range(5) for first in range(0, len(records), size)]
    assert sorted(drawn, key=lambda group: (group[0], group[1][0]["group"])) == wanted


def test_files_that_vanish_or_are_replaced_give_no_more_groups(tmp_path):
    paths = [tmp_path / f"step_00000{step}.jsonl" for step in (1, 2, 3, 4)]
    for path in paths:
        write_lines(path, groups_of(4))
    files = episode_files(tmp_path)
    paths[3].unlink()
    drawn = drawn_groups(files, in_order=False)
    assert sorted(next(drawn).step for _ in range(3)) == [1, 2, 3]
    paths[0].unlink()
    write_text(paths[1], "".join(json.dumps(record) + "\n" for record in groups_of(9, 2)))
    assert [group.step for group in drawn] == [3, 3, 3]


def test_a_selection_keeps_its_budget_and_spreads_over_the_run(tmp_path):
    evaluations = dict.fromkeys((0, 100, 200), groups_of(50, 1))
    write_run(tmp_path, training=dict.fromkeys(range(1, 201), groups_of(4)), held_out=evaluations)
    selection = select_episodes(tmp_path, MODEL, 20_000, {})
    assert 19_000 < len(as_json(selection["groups"])) <= 20_001
    assert selection["phases"] == {"grpo": {"steps": 200, "whole": False}, "eval": {"steps": 3, "whole": False}}
    training = [group for group in selection["groups"] if group["phase"] == "grpo"]
    steps = sorted(group["step"] for group in training)
    assert (steps[0], steps[-1]) == (1, 200)
    assert max(b - a for a, b in itertools.pairwise(steps)) <= 2 * 200 / len(steps) + 1
    assert {len(unpacked(group)) for group in training} == {3}
    tasks = collections.Counter(group["number"] for group in selection["groups"] if group["phase"] == "eval")
    assert tasks[0] == tasks[1] == 3


def test_one_large_file_is_sampled_from_end_to_end_without_being_read_whole(tmp_path):
    records = [episode("t", group, index, parts=([1] * 300, [2])) for group in range(1000) for index in range(3)]
    write_run(tmp_path, held_out={0: records})
    select_episodes(tmp_path, MODEL, 0, {})  # imports read files too
    before = psutil.Process().io_counters().read_chars
    groups = select_episodes(tmp_path, MODEL, 20_000, {})["groups"]
    assert psutil.Process().io_counters().read_chars - before < (tmp_path / "eval/step_000000.jsonl").stat().st_size / 5
    assert {group["number"] // 100 for group in groups} == set(range(10))


def test_a_group_larger_than_the_page_leaves_room_for_the_others(tmp_path):
    write_run(tmp_path, training={1: [episode("small")], 2: [episode("huge", parts=([1] * 50_000, [2]))]})
    selection = select_episodes(tmp_path, MODEL, 5000, {})
    assert [group["task"] for group in selection["groups"]] == ["small"]
    assert not selection["phases"]["grpo"]["whole"]


def test_replies_in_a_prompt_are_not_turns(tmp_path):
    roles = ["user", "assistant", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": str(n)} for n, role in enumerate(roles)]
    write_run(tmp_path, training={1: [episode(parts=([1], [2], [3], [4]), messages=messages)]})
    (group,) = page_data(write_report(tmp_path))["episodes"]["groups"]
    assert [message["content"] for message in unpacked(group)[0]["messages"]] == ["3", "4", "5"]
    assert group["question"] == "2"


def test_tokens_that_are_parts_of_a_character_are_joined():
    tokenizer = byte_tokenizer()
    tokens, ids = TokenText(tokenizer.backend_tokenizer), tokenizer.encode("a中é😀<|im_end|>")
    assert tokens.pieces(ids) == ["a", "", "", "中", "", "é", "", "", "", "😀", "<|im_end|>"]
    lone_bytes, beyond = [ids[2], ids[2]], 300
    assert tokens.pieces([*lone_bytes, ids[0], beyond, ids[1]]) == ["\ufffd", "\ufffd", "a", "⟨id 300⟩", "\ufffd"]


def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_joins_its_bytes():
    words = ["▁", "a", "▁a", "<0xE4>", "<0xB8>", "<0xAD>"]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert TokenText(tokenizer).pieces(tokenizer.encode("a a中").ids) == [" a", " a", "", "", "中"]


def test_the_tokenizer_comes_from_the_models_folder(tmp_path, tiny_model):
    folder = tiny_model("qwen3")
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("hi").ids
    write_run(tmp_path, training={1: [episode(parts=(ids, ids))]}, model=str(folder))
    prompt, turn = unpacked(page_data(write_report(tmp_path))["episodes"]["groups"][0])[0]["runs"]
    assert prompt["text"] == "".join(turn["pieces"]) == "hi"


def test_mistakes_are_named_and_lose_nothing(tmp_path):
    with pytest.raises(UserError, match="not a work folder"):
        write_report(tmp_path / "missing")
    write_run(tmp_path, [{"step": 1, "phase": "grpo"}])
    with pytest.raises(UserError, match="Give one of these"):
        write_report(write_run(tmp_path / "other" / "run").parent)
    write_lines(tmp_path / "other" / "config.json", [{"model_type": "qwen3"}])
    with pytest.raises(UserError, match="is not a run's"):
        write_report(tmp_path / "other")
    with pytest.raises(UserError, match=r"ends in \.html"):
        write_report(tmp_path, tmp_path / "metrics.jsonl")
    with pytest.raises(UserError, match="cannot be written"):
        write_report(tmp_path, tmp_path / "metrics.jsonl" / "report.html")
    write_lines(tmp_path / "episodes" / "step_000001.jsonl", [episode() | {"format": EPISODE_FORMAT + 1}])
    with pytest.raises(UserError, match="Upgrade"):
        write_report(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "episodes", "metrics.jsonl", "other"]
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == {"step": 1, "phase": "grpo"}


def test_the_command_prints_the_path_and_loads_no_jax(tmp_path):
    write_run(tmp_path, training={1: [episode()]})
    byte_tokenizer().save_pretrained(tmp_path / "export")
    output = tmp_path / "new" / "folder" / "page.html"
    code = "import sys; from mtgrpo_jax.cli import main; sys.exit(main() or 'jax' in sys.modules)"
    command = [sys.executable, "-c", code, "report", tmp_path, "--output", output]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{output}\n", "")
    assert page_data(output)["episodes"]["hasTokens"]


@pytest.mark.parametrize(("rate", "phases"), [(0.0, []), (0.5, ["grpo"])])
def test_a_run_with_only_a_teacher_shows_its_time_and_lists_unsolved_tasks_only_if_any_can_succeed(
    tmp_path, rate, phases
):
    line = {"phase": "grpo", "step": 1, "success_rate": rate, "time/step": 5, "time/teacher": 2}
    settings = {"env": {"rewards": []}, "teacher": {"name": "large"}, "algo": {"replace_rounds": 3}}
    data = page_data(write_report(write_run(tmp_path, [line], {1: [episode(**LOST)]}, **settings)))
    assert list(data["unsolved"]["phases"]) == phases and not data["replacesGroups"]
    assert {label: seconds for label, seconds in data["time"]["parts"] if seconds} == {"Teacher": 2, "Rest of GRPO": 3}
    assert curves(data)["grpo", "time/teacher"]["label"] == "teacher"
