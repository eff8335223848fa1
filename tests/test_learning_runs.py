"""The learning runs' command, and the results that the docs show."""

import json
import random
import shutil
import sys

import pytest
from running import REPOSITORY, TWO_TURNS, read_lines
from scipy import stats

from benchmarks.learning import __main__ as learning
from benchmarks.learning import people
from benchmarks.learning.jobs import JOBS, Job
from benchmarks.learning.plot import plots
from benchmarks.learning.results import RESULTS, Arm, gain_text, mean_gain, read_results
from mtgrpo_jax.tasks import open_tasks


def test_the_plots_and_the_figures_show_the_recorded_runs():
    results, docs = read_results(), REPOSITORY / "docs"
    for name, text in plots(results).items():
        assert (docs / name).read_text() == text
    for arm, entry in results.items():
        assert arm.task in JOBS
        for score in (entry[decoding] for decoding in ("sampled", "greedy") if decoding in entry):
            row = f"| {score['before']:.1%} | {score['after']:.1%} | {gain_text(score)} |"
            assert row in (docs / "figures.md").read_text()


def test_one_seeds_interval_is_students_over_the_tasks():
    lot = random.Random(0)
    before, after = ({task: [lot.random() < rate] for task in range(50)} for rate in (0.3, 0.6))
    test = stats.ttest_rel(*([float(tries[0]) for tries in side.values()] for side in (after, before)))
    assert mean_gain(before, [after])[1:] == pytest.approx(tuple(test.confidence_interval()))


def test_the_interval_of_several_seeds_covers_the_true_gain_though_seeds_and_tasks_vary():
    lot, covered = random.Random(0), 0
    for _ in range(300):
        rates = [lot.uniform(0.2, 0.5) for _ in range(60)]
        before, *after = (
            {task: [lot.random() < rate + gain] for task, rate in enumerate(rates)}
            for gain in (0, *(lot.gauss(0.2, 0.1) for _ in range(3)))
        )
        _, low, high = mean_gain(before, after)
        covered += low < 0.2 < high
    assert 0.92 < covered / 300 < 0.995


def test_search_keeps_each_article_in_one_split_and_trains_on_the_findable_questions(tmp_path):
    def article(number):
        questions = {"found": (f"Who rules land{number}?", f"king{number}"), "missed": ("Who else?", "nobody")}
        qas = [
            {"id": f"{number} {name}", "question": q, "answers": [{"text": a}]} for name, (q, a) in questions.items()
        ]
        return {"title": "Lands", "paragraphs": [{"context": f"king{number} rules land{number}.", "qas": qas}]}

    (tmp_path / "xquad.en.json").write_text(json.dumps({"data": [article(number) for number in range(48)]}))
    job = JOBS["search"](tmp_path, tmp_path)
    files = job.settings["data.train"], job.settings["data.eval"], job.test["data.eval"]
    train, validation, test = ([task.id.split() for task in open_tasks(str(file))] for file in files)
    assert [kind for _, kind in train] == ["found"] * 30 and (len(validation), len(test)) == (2 * 4, 2 * 14)
    assert len({number for number, _ in train + validation + test}) == 48


def test_the_made_up_splits_ask_about_other_people_and_the_corpus_has_each_answer(tmp_path):
    people.write_data(tmp_path)
    corpus = dict(row["text"].split(": ") for row in read_lines(tmp_path / "corpus.jsonl"))
    asked_about = []
    for split in ("train", "validation", "test"):
        rows = read_lines(tmp_path / f"{split}.jsonl")
        questions = [row["prompt"].removesuffix(".").partition(" the ")[2].split(" of ") for row in rows]
        for row, (topic, person) in zip(rows, questions, strict=True):
            assert f"{topic} {row['answer']}" in corpus[person].split(", ")
        asked_about += {person for _, person in questions}
    assert sorted(asked_about) == sorted(corpus)


@pytest.mark.slow
def test_a_run_is_recorded_as_mtgrpo_eval_scored_it_and_other_runs_are_kept(tmp_path, monkeypatch):
    settings = {"sft.steps": 2, "train.steps": 1, "rollout.max_turn_tokens": 8, "eval.enabled": False}
    monkeypatch.setitem(JOBS, "tiny", lambda folder, data: Job(str(TWO_TURNS), settings, {"eval.max_tasks": 4}))
    results = shutil.copy(RESULTS, tmp_path / "results.json")
    flags = ["--advantage", "turn", "--seed", "3", f"--runs={tmp_path}", f"--results={results}"]
    monkeypatch.setattr(sys, "argv", ["learning", "tiny", *flags])
    learning.main()

    kept = read_results(results)
    entry = kept.pop(Arm("tiny", "turn", "token", "bfloat16"))
    (after,) = json.loads((tmp_path / "tiny/test/sampled/turn_token_3/summary.json").read_text())["models"]
    assert kept == read_results() and after["model"] == f"{tmp_path}/tiny/turn_token_3"
    assert entry["sampled"]["after_by_seed"] == [after["success_rate"]]
    assert (entry["sampled"]["test_tasks"], entry["steps"], entry["training"]["step"]) == (4, 1, [1])
    assert entry["command"].endswith("learning tiny --advantage turn --denominator token --seed 3 --dtype bfloat16")
