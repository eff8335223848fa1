"""The learning runs' command, and the results that the docs show."""

import json
import sys

import pytest
from running import REPOSITORY, TWO_TURNS

from benchmarks.learning import __main__ as learning
from benchmarks.learning.jobs import JOBS, Job
from benchmarks.learning.plot import RESULTS, gain_text, svg
from mtgrpo_jax.tasks import open_tasks

RUNS = json.loads(RESULTS.read_text())


def test_the_plot_and_the_figures_show_the_recorded_runs():
    assert (REPOSITORY / "docs" / "learning.svg").read_text() == "\n".join(svg(RUNS)) + "\n"
    figures = (REPOSITORY / "docs" / "figures.md").read_text()
    for run in RUNS:
        assert f"| {run['before']:.1%} | {run['after']:.1%} | {gain_text(run)} |" in figures
    assert {run["task"] for run in RUNS} == JOBS.keys()


def test_search_keeps_each_article_in_one_split(tmp_path):
    articles = [{"title": f"article {number}"} for number in range(48)]
    (tmp_path / "xquad.en.json").write_text(json.dumps({"data": articles}))
    (tmp_path / "index").mkdir()
    job = JOBS["search"](tmp_path, tmp_path)
    files = job.settings["data.train"], job.settings["data.eval"], job.test["data.eval"]
    assert [article for file in files for article in json.loads(file.read_text())["data"]] == articles


def test_search_twice_trains_on_the_findable_questions_and_is_tested_on_all(tmp_path):
    def article(number):
        questions = {"found": (f"Who rules land{number}?", f"king{number}"), "missed": ("Who else?", "nobody")}
        qas = [{"id": f"{name}{number}", "question": q, "answers": [{"text": a}]} for name, (q, a) in questions.items()]
        return {"title": "Lands", "paragraphs": [{"context": f"king{number} rules land{number}.", "qas": qas}]}

    (tmp_path / "xquad.en.json").write_text(json.dumps({"data": [article(number) for number in range(48)]}))
    (folder := tmp_path / "search_twice").mkdir()
    job = JOBS["search_twice"](folder, tmp_path)
    assert [task.id for task in open_tasks(str(job.settings["data.train"]))] == [f"found{n}" for n in range(30)]
    assert len(open_tasks(str(job.test["data.eval"]))) == 2 * 14


@pytest.mark.slow
def test_a_run_is_recorded_as_mtgrpo_eval_scored_it_and_other_runs_are_kept(tmp_path, monkeypatch):
    settings = {"sft.steps": 2, "train.steps": 1, "rollout.max_turn_tokens": 8, "eval.enabled": False}
    monkeypatch.setitem(JOBS, "tiny", lambda folder, data: Job(str(TWO_TURNS), settings, {"eval.max_tasks": 4}))
    (results := tmp_path / "results.json").write_text(json.dumps(RUNS[:1]))
    flags = ["--advantage", "turn", "--seed", "3", f"--runs={tmp_path}", f"--results={results}"]
    monkeypatch.setattr(sys, "argv", ["learning", "tiny", *flags])
    learning.main()

    kept, run = json.loads(results.read_text())
    (summary,) = tmp_path.glob("tiny/test/*/summary.json")
    before, after = json.loads(summary.read_text())["models"]
    assert kept == RUNS[0] and [before["model"], after["model"]] == [
        f"{tmp_path}/tiny/{name}" for name in ("sft", "turn_3")
    ]
    assert run["gain_interval"] == pytest.approx(after["gain_interval"], abs=1e-4)
    assert (run["test_tasks"], run["steps"]) == (4, 1)
    assert run["command"] == "python -m benchmarks.learning tiny --advantage turn --seed 3 --dtype float32"
