"""Which tasks are scored, which are trained on, and which scores are set side by side."""

import json
from types import SimpleNamespace

import pytest
from starting import started
from task_files import write_rows

from mtgrpo_jax import Environment, Episode, Task, UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.report import page
from mtgrpo_jax.report.tasks import unsolved_tasks
from mtgrpo_jax.run import evaluation, results
from mtgrpo_jax.run.given import Given
from mtgrpo_jax.system.files import write_text
from mtgrpo_jax.tasks.identity import task_digest

ROWS = [{"prompt": f"Question {n}", "answer": str(n)} for n in range(20)]


@pytest.fixture
def opened(tmp_path):
    def run(train=(), held_out=ROWS, settings=None, sft=(), until="provenance", **given):
        rows = {
            name: each for name, each in {"data.train": train, "data.eval": held_out, "sft.data": sft}.items() if each
        }
        usual = {"model.name": "random:qwen3"} | ({} if train else {"train.steps": 0})
        return started(resolve(usual | (settings or {})), tmp_path, Given(rows, **given), until).provenance

    return run


@pytest.fixture
def evaluated(tmp_path):
    """Writes an evaluation as a run does, or with `recorded=False` as earlier releases did."""
    lines = []

    def write(run, step, rate, *, unscored=0, recorded=True, reply=lambda task: task.answers[0]):
        count, episodes = len(run.data.eval_tasks), []
        for place, task in enumerate(run.data.eval_tasks):
            won = place < (rate or 0) * count
            episode = Episode(task, place, 0, task.messages, reward=None if place >= count - unscored else float(won))
            episode.rewards, episode.success = {"exact_match": float(won)}, None if rate is None else won
            episode.given_answer, episode.task_digest = reply(task) if won else "no", task_digest(task)
            episodes.append(json.dumps(episode.record()) + "\n")
        write_config(tmp_path, run.config, str, lines[-1]["step"] if lines else 0)
        if recorded:
            results.note_scoring(run, tmp_path, step, lines)
        write_text(tmp_path / f"eval/step_{step:06d}.jsonl", "".join(episodes))
        line = {"step": step, "phase": "eval", "episodes": count, "unscored": unscored, "reward/mean": step / 10}
        lines.append(line | {"time/step": 1} | ({} if rate is None else {"success_rate": rate}))
        write_text(
            tmp_path / "metrics.jsonl",
            "".join(json.dumps(each) + "\n" for each in [*lines, {"step": 1, "phase": "grpo"}]),
        )
        summary = results.summarise(tmp_path, SimpleNamespace(sft_step=0, grpo_step=step), {"eval": lines})
        return summary, page._gather(tmp_path)["headlines"][0]

    return write


@pytest.fixture
def exported(monkeypatch):
    steps = []
    monkeypatch.setattr(results, "export", lambda *arguments: steps.append(arguments[-1]["step"]))
    return steps


def test_a_sorted_held_out_set_is_scored_on_a_seeded_sample(opened, evaluated, caplog):
    caplog.set_level("INFO")
    rows = [{"prompt": f"{n}", "answer": "easy" if n < 512 else "hard"} for n in range(1024)]
    run = opened(held_out=rows)
    assert 230 < sum(task.answers == ["easy"] for task in run.data.eval_tasks) < 282
    assert run.data.eval_tasks == opened(held_out=rows, settings={"seed": 7}).data.eval_tasks
    assert "a seeded sample of 512 of the 1,024 tasks" in caplog.text
    summary, tile = evaluated(run, 0, 0.5)
    assert (summary["scored_tasks"], summary["held_out_tasks"]) == (512, 1024) and "sample of 512" in tile["note"]


def test_a_held_out_task_with_a_long_prompt_stays(opened):
    rows = [{"prompt": "word " * size, "answer": "A"} for size in (1, 500, 5000)]
    run = opened(held_out=rows, until="prompt_lengths")
    assert len(run.data.eval_tasks) == 3


@pytest.mark.parametrize("settings", [{}, {"eval.max_tasks": 1}, {"eval.enabled": False}])
def test_held_out_tasks_are_left_out_of_training_but_not_out_of_its_fingerprint(opened, caplog, settings):
    copies = [row | {"id": f"test-{n}", "level": 1} for n, row in enumerate(ROWS[8:])]
    run = opened(ROWS[:12], [*copies, ROWS[0] | {"answer": "other"}], settings)
    assert (run.data.tasks.held_out, run.data.steps) == ({8, 9, 10, 11}, 1)
    assert "4 of 12 training tasks are also held-out tasks" in caplog.text
    assert run.data.tasks.fingerprint() == opened(ROWS[:12], ()).data.tasks.fingerprint()


def test_without_answers_the_other_columns_tell_tasks_apart(opened, tmp_path):
    train = [{"id": n, "uid": n, "prompt": "Play.", "seed": n, "extra_info": {"index": n}} for n in range(3)]
    table = [{"id": "x", "uid": "y", "prompt": "Play.", "seed": n, "extra_info": {"index": 9}} for n in (2, 3)]
    settings = {"data.eval": write_rows(tmp_path / "test.csv", table), "env.rewards": "format"}
    assert opened(train, (), settings).data.tasks.held_out == {2}


def test_a_run_whose_tasks_are_all_held_out_is_refused_with_a_way_on(opened):
    with pytest.raises(UserError, match=r"--config\.eval\.enabled=false"):
        opened(ROWS, ROWS)
    assert opened(ROWS, ROWS, {"eval.enabled": False}).data.steps == 3


def test_a_conversation_that_solves_a_held_out_task_is_left_out_of_sft(opened):
    run = opened(
        held_out=ROWS[:2], sft=[{"prompt": row["prompt"], "output": f"It is {row['answer']}."} for row in ROWS[1:3]]
    )
    assert [each.messages[0]["content"] for each in run.data.conversations] == ["Question 2"]


CHOICES = [
    {"choices": ["Oslo", "Lima"]},
    {"choices": {"text": ["Oslo", "Lima"], "label": ["X", "Y"]}},
    {"Options": {"A": "Oslo", "B": "Lima"}},
    {"options": ["A)Oslo", "B)Lima"]},
    {"options": "a ) Oslo , b ) Lima"},
    {"option_a": "Oslo", "option_b": "Lima"},
    {"A": "Oslo", "B": "Lima", "C": "Oslo"},
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("columns", CHOICES)
def test_choices_that_the_model_never_sees_are_refused(opened, tmp_path, suffix, columns):
    def read(question, **settings):
        file = write_rows(tmp_path / f"a.{suffix}", [{"question": question, "answer": "B"} | columns])
        return opened(held_out=(), settings={"data.eval": file} | settings)

    with pytest.raises(UserError, match=f"line .: the model never sees .*hidden_columns={','.join(columns)}$"):
        read("Which is not Oslo?")
    assert (
        read("Which? A. Oslo B. Lima").data.eval_tasks
        and read("Which?", **{"data.hidden_columns": [*columns]}).data.eval_tasks
    )


def test_choices_may_come_from_the_environment_and_options_may_be_its_settings(opened):
    class Listing(Environment):
        def prompt(self, task):
            return [{"role": "user", "content": " or ".join(task.extra["choices"])}]

    assert opened(held_out=[{"question": "Which?", "answer": "B"} | CHOICES[0]], environment=Listing).data.eval_tasks
    assert opened(
        held_out=[{"question": "Sort.", "answer": "done", "options": {"mode": "fast", "size": 3}}]
    ).data.eval_tasks


@pytest.mark.parametrize("recorded", [True, False], ids=["this release", "an earlier one"])
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"held_out": [*ROWS[:19], {"prompt": "New", "answer": "1"}]},
        {"held_out": ROWS[:10]},
        {"settings": {"eval.temperature": 0}},
        {"settings": {"env.rewards": "contains"}},
        {"settings": {"env.reward_weights": [2]}},
        {"settings": {"rollout.max_turns": 9}},
    ],
)
def test_only_evaluations_that_were_scored_alike_are_compared(opened, evaluated, change, recorded):
    evaluated(opened(), 0, 0.2, recorded=recorded)
    evaluated(opened(), 5, 0.3, recorded=recorded)
    summary, tile = evaluated(opened(**change), 9, 0.5, recorded=recorded)
    assert summary["success_before"] == tile.get("before") == (None if change else 0.2)
    assert summary["success_after"] == tile["value"] == 0.5 and bool(tile["gain"]) == (not change)


@pytest.mark.parametrize(("reply", "before"), [("{}", 0.2), ("{}!", None)], ids=["same verdicts", "paid wrongly"])
def test_an_earlier_releases_evaluation_is_compared_if_todays_rules_agree(opened, evaluated, reply, before):
    evaluated(opened(), 0, 0.2, recorded=False, reply=lambda task: reply.format(*task.answers))
    assert evaluated(opened(), 5, 0.5)[0]["success_before"] == before


@pytest.mark.parametrize(("first", "last", "before"), [(1, 1, 0.2), (2, 0, None), (0, 2, None)])
def test_no_gain_is_shown_if_over_a_twentieth_stayed_unscored(opened, evaluated, first, last, before):
    evaluated(opened(), 0, 0.2, unscored=first)
    summary, tile = evaluated(opened(), 5, 0.5, unscored=last)
    assert summary["success_before"] == tile.get("before") == before
    assert (summary["unscored_before"], summary["unscored_after"], tile["value"]) == (first, last, 0.5)


@pytest.mark.parametrize(("unscored", "has_gain"), [((1, 0), True), ((2, 0), False), ((0, 2), False)])
def test_eval_shows_no_gain_then_either(opened, tmp_path, monkeypatch, unscored, has_gain):
    def play(config, folder, *_, **__):
        results.note_scoring(run, folder, 0)
        lost = counts.pop(0)
        played = [Episode(Task("t", []), n, reward=None if n < lost else 1.0, success=n >= lost) for n in range(20)]
        return played, evaluation.held_out_metrics(played)

    run, counts = opened(), list(unscored)
    monkeypatch.setattr(evaluation, "_play", play)
    scores = evaluation.evaluate_models(run.config, ["base", "base"], tmp_path, 1)["models"]
    assert ("gain" in scores[1]) == has_gain
    assert [each["success_rate"] for each in scores] == [1 - lost / 20 for lost in unscored]


def test_without_a_rule_of_success_the_reward_is_shown(opened, evaluated, tmp_path):
    evaluated(opened(), 0, None)
    summary, tile = evaluated(opened(), 5, None)
    assert [summary[name] for name in ("success_after", "reward_before", "reward_after")] == [None, 0, 0.5]
    assert (tile["title"], tile["before"], tile["value"]) == ("Held-out reward", 0, 0.5)
    assert unsolved_tasks(tmp_path)["phases"] == {}


def test_the_report_keeps_tasks_with_one_id_apart(opened, evaluated, tmp_path):
    run = opened(held_out=[{"id": "vane", "prompt": "Where?", "answer": way} for way in ("north", "south")])
    _, tile = evaluated(run, 0, 0.5)
    found = unsolved_tasks(tmp_path)["phases"]["eval"]
    assert (tile["value"], found["tried"], found["unsolved"]) == (0.5, 2, 1)


def keep_best(folder, run, **note):
    write_text(folder / "export_best/evaluation.json", json.dumps({"scoring": results.scoring_digest(run)} | note))


@pytest.mark.parametrize("has_digest", [True, False], ids=["this release", "an earlier one"])
def test_a_score_on_other_tasks_is_no_rival_and_its_model_is_kept(opened, evaluated, tmp_path, exported, has_digest):
    evaluated(opened(), 1, 0.9, recorded=has_digest)
    keep_best(tmp_path, opened(), step=1, success_rate=0.9, **({} if has_digest else {"scoring": None}))
    for step, run in (2, opened()), (3, opened(held_out=ROWS[:10])):
        evaluated(run, step, 0.5)
        results.keep_if_best(SimpleNamespace(provenance=run), tmp_path, {"step": step, "success_rate": 0.5}, [{}])
    assert exported == [3]
    assert json.loads((tmp_path / "earlier_best/1/evaluation.json").read_text())["step"] == 1


@pytest.mark.parametrize(("teacher", "steps"), [("", [3]), ("large", [2, 3])])
def test_without_success_the_best_goes_by_reward_and_a_tie_by_the_teacher(opened, tmp_path, exported, teacher, steps):
    run = opened(settings={"teacher.name": teacher})
    keep_best(tmp_path, run, step=0, **{"reward/mean": 0.5})
    for step, reward in (1, 0.4), (2, 0.5), (3, 0.6):
        results.keep_if_best(SimpleNamespace(provenance=run), tmp_path, {"step": step, "reward/mean": reward}, [{}])
    assert exported == steps


def test_the_best_export_outlives_a_resume_and_a_full_disk(opened, tmp_path, monkeypatch):
    def export(session, folder, evaluation):
        tried.append(evaluation["step"])
        raise OSError("No space left")

    tried, run = [], opened()
    monkeypatch.setattr(results, "export", export)
    keep_best(tmp_path, run, step=90, success_rate=0.8, **{"reward/mean": 0.8})
    for step, rate, reward in ((60, 0.6, 2.0), (70, 0.8, 0.8), (80, 0.8, 0.9)):
        results.keep_if_best(
            SimpleNamespace(provenance=run), tmp_path, {"step": step, "success_rate": rate, "reward/mean": reward}, [{}]
        )
    assert tried == [80]
