"""`mtgrpo eval`, `mtgrpo collect` and `export_best/`, on a tiny model that has learnt something."""

import json
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
from in_process import one_device
from running import TWO_TURNS, metrics, read_lines
from safetensors.numpy import load_file
from task_files import write_rows

from mtgrpo_jax.cli import main
from mtgrpo_jax.run import results

SETTINGS = {"model.lora_rank": 4, "eval.max_tasks": 16}


@one_device()
def mtgrpo(command, workdir, settings, *more):
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    return main([command, "--config", str(TWO_TURNS), "--workdir", str(workdir), *flags, *map(str, more)])


@pytest.fixture(scope="module")
def spoilt(drawers, tmp_path_factory):
    """A run whose rate is so high that its one step ruins the model."""
    workdir, settings = tmp_path_factory.mktemp("spoilt"), drawers | SETTINGS
    assert mtgrpo("train", workdir, settings | {"train.steps": 1, "optim.learning_rate": 1.0}) == 0
    return workdir, settings


def test_every_form_of_a_model_gets_the_score_of_its_weights(spoilt, capsys):
    workdir, settings = spoilt
    before, after = (line["success_rate"] for line in metrics(workdir, "eval"))
    assert before > after == 0
    assert json.loads((workdir / "export_best" / "evaluation.json").read_text())["step"] == 0
    logged = (workdir / "metrics.jsonl").read_text()

    names = ["base", workdir / "export_best", workdir / "checkpoints" / "1", workdir / "export" / "adapter"]
    assert mtgrpo("eval", workdir, settings, "--json", "--samples=2", *(f"--model={name}" for name in names)) == 0
    base, best, checkpoint, adapter = json.loads(capsys.readouterr().out)["models"]
    episodes = read_lines(f"{base['folder']}/eval/step_000000.jsonl")
    assert statistics.fmean(e["success"] for e in episodes if e["index"] == 0) == before  # the run's own evaluation
    assert base["success_rate"] == best["success_rate"] == statistics.fmean(e["success"] for e in episodes)
    assert base["pass@2"] == len({e["group"] for e in episodes if e["success"]}) / 16
    assert best["gain_interval"][0] < best["gain"] == 0 < best["gain_interval"][1]
    assert checkpoint["gain"] == adapter["gain"] == -base["success_rate"]
    assert checkpoint["tokens/sampled"] == adapter["tokens/sampled"] != base["tokens/sampled"]
    assert (workdir / "metrics.jsonl").read_text() == logged


def test_eval_takes_the_work_folders_checkpoint_and_prints_a_table(spoilt, tmp_path, capsys):
    workdir, settings = spoilt
    assert mtgrpo("eval", workdir, settings, "--samples=1", "--output", tmp_path) == 0
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines() if line)
    table = {name: " ".join(cells) for name, *cells in rows}
    assert header == [str(workdir)]
    assert (table["success_rate"], table["success_interval"]) == ("0.0%", "0.0% to 19.4%")
    assert (table["tasks"], table["held_out_tasks"]) == ("16", "64")
    assert (table["rewards/solved"], table["unscored"], table["episodes"]) == ("0.000", "0", "16")


@pytest.mark.slow
def test_several_held_out_sources_are_scored_apart(spoilt, tmp_path, capsys):
    workdir, settings = spoilt
    files = [write_rows(tmp_path / word / "test.jsonl", [{"prompt": word * 4}] * 20) for word in "ab"]
    flags = "--samples=1", "--model=base", f"--model={workdir}", "--output", tmp_path / "scores"
    assert mtgrpo("eval", workdir, settings | {"data.eval": ",".join(files)}, *flags) == 0
    table = {name: cells for name, *cells in map(str.split, filter(None, capsys.readouterr().out.splitlines()))}
    base, trained = json.loads((tmp_path / "scores" / "summary.json").read_text())["models"]
    episodes = read_lines(f"{base['folder']}/eval/step_000000.jsonl")
    assert base["success_rate"] > 0
    for name in ("a/test", "b/test"):
        rate = statistics.fmean(episode["success"] for episode in episodes if episode["source"] == name)
        assert base[f"sources/{name}/success_rate"] == base[f"sources/{name}/reward"] == rate
        assert trained[f"sources/{name}/gain"] == -rate
        assert table[f"sources/{name}/success_rate"] == [f"{rate:.1%}", "0.0%"]
        assert table[f"sources/{name}/success_interval"][3:] == ["0.0%", "to", "32.4%"]  # Wilson's, for 0 of 8
        assert table[f"sources/{name}/episodes"] == ["8", "8"]


def test_the_best_adapter_can_be_merged_again(spoilt, tmp_path):
    assert main(["export", str(spoilt[0]), "--best", "--output", str(tmp_path)]) == 0
    merged, best, last = (
        load_file(f / "model.safetensors") for f in (tmp_path, *sorted(spoilt[0].glob("export*"))[::-1])
    )
    assert all(np.allclose(merged[name], best[name], atol=1e-6) for name in best)
    assert not all(np.allclose(merged[name], last[name], atol=1e-2) for name in best)


@pytest.mark.parametrize(("norms", "warns"), [([0, 0], True), ([0, 0.1], False), ([], False)])
def test_a_run_without_any_gradient_says_so(tmp_path, monkeypatch, norms, warns):
    monkeypatch.setattr(results.logger, "warning", (said := []).append)
    lines = {"eval": [], "grpo": [{"grad_norm": norm, "time/step": 1} for norm in norms]}
    results.summarise(tmp_path, SimpleNamespace(sft_step=0, grpo_step=len(norms)), lines)
    assert ["GRPO taught nothing" in text for text in said] == [True] * warns


@pytest.mark.slow
def test_collected_successes_serve_as_sft_data(drawers, tmp_path):
    settings = drawers | SETTINGS
    assert mtgrpo("collect", tmp_path, settings | {"train.steps": 2}) == 0
    every, good = (read_lines(tmp_path / "collected" / "1" / f"{name}.jsonl") for name in ("episodes", "successful"))
    assert len(every) == 2 * 4 * 8
    assert [] != good == [episode for episode in every if episode["success"]] != every
    assert not (tmp_path / "checkpoints").exists()

    data = {"sft.data": tmp_path / "collected" / "1" / "successful.jsonl", "sft.batch_size": len(good), "sft.steps": 1}
    assert mtgrpo("train", tmp_path, settings | data | {"train.steps": 0, "eval.enabled": False}) == 0
    assert metrics(tmp_path, "sft")[0]["tokens/sampled"] == sum(sum(episode["sampled"]) for episode in good)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval --samples=0", "--samples must be at least 1"),
        ("eval --model=./nowhere", "no folder ./nowhere"),
        ("eval --config.env.name= --config.env.rewards=format --config.env.turn_rewards=", "Set data.eval"),
        ("eval --output=.", "is in use"),
        ("collect --config.train.steps=0", "Set train.steps"),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").touch()
    command, *flags = arguments.split()
    assert mtgrpo(command, tmp_path / "run", {}, *flags) == 1
    assert message in capsys.readouterr().err
