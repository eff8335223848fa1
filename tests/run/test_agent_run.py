"""Whole runs whose episodes a user's agent plays, checked with transformers."""

import json
import shlex
import signal
import statistics
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from agent_bench import ask
from launching import Started, flags, script
from running import REPOSITORY, TWO_TURNS, episodes, finish, metrics, read_lines, start, train, wait_until
from tiny_models import torch_model

from mtgrpo_jax import Trainer
from mtgrpo_jax.cli import main

slow, soak = pytest.mark.slow, pytest.mark.soak

SETTINGS = {
    "env.agent": f"{Path(__file__).parent / 'summarising_agent.py'}:play",
    "rollout.max_turns": 5,
    "rollout.temperature": 0.7,
    "rollout.group_size": 4,
    "rollout.max_rows": 8,
    "train.groups_per_step": 2,
    "eval.temperature": 0.7,
    "eval.max_tasks": 4,
}
IN_PROCESS = SETTINGS | {"rollout.max_staleness": 1, "mesh.data": -1}


def mtgrpo(command, workdir, settings, *more):
    return main([command, f"--config={TWO_TURNS}", f"--workdir={workdir}", *flags(settings), *map(str, more)])


def largest_gap(folder, lines):
    """Between the log-probs of transformers and those of the sampler, over every sequence of these episodes."""
    model, gaps = torch_model(folder), []
    for sequence in (each for line in lines for each in (line, *line["branches"])):
        ids, at = torch.tensor(sequence["token_ids"]), np.flatnonzero(sequence["sampled"])
        with torch.no_grad():
            logprobs = (model(ids[None]).logits[0] / 0.7).log_softmax(-1)[at - 1, ids[at]]
        gaps.append(np.abs(logprobs.numpy() - np.array(sequence["logprobs"])[at]).max())
    return max(gaps)


def assert_played(lines):
    assert lines and {(line["fault"], len(line["turns"]), len(line["branches"])) for line in lines} == {("", 5, 3)}
    assert all("helper" in line["extra"] for line in lines)


@pytest.fixture(scope="module")
def resumed(drawers, tmp_path_factory):
    workdir, settings = tmp_path_factory.mktemp("agent"), drawers | IN_PROCESS
    for steps in (2, 3):
        assert mtgrpo("train", workdir, settings | {"train.steps": steps}) == 0
    return workdir, settings


@slow
def test_each_sequence_has_the_log_probs_of_transformers_with_overlap_and_a_resume(resumed, drawers):
    workdir, _ = resumed
    lines = episodes(workdir)
    assert_played(lines)
    assert [line["step"] for line in metrics(workdir)] == [1, 2, 3]
    assert "Going on after GRPO step 2" in (workdir / "train.log").read_text()
    assert sorted({line["group"] for line in lines}) == list(range(6))
    assert any(any(branch["advantages"]) for line in lines for branch in line["branches"])
    assert largest_gap(drawers["model.name"], lines[:8]) < 1e-4
    last = episodes(workdir, "eval")[-4:]
    assert largest_gap(workdir / "export", last) < 1e-4 < largest_gap(drawers["model.name"], last)


@slow
def test_eval_and_collect_play_through_the_agent(resumed, tmp_path, capsys):
    workdir, settings = resumed
    assert mtgrpo("eval", workdir, settings, "--json", "--samples=1") == 0
    (result,) = json.loads(capsys.readouterr().out)["models"]
    assert_played(lines := episodes(result["folder"], "eval"))
    assert largest_gap(workdir / "export", lines) < 1e-4

    assert mtgrpo("collect", workdir, settings | {"train.steps": 1}, "--output", tmp_path / "collected") == 0
    assert_played(read_lines(tmp_path / "collected" / "episodes.jsonl"))


@soak
def test_doctors_rollouts_play_through_the_agent(resumed, capsys):
    assert mtgrpo("doctor", *resumed, "--rollouts=4") == 0
    assert "scripted episodes of your agent" in (said := capsys.readouterr().out) and "enough to learn from" in said


@slow
def test_the_trained_model_chats_through_the_function_that_the_trainer_got(drawers, tmp_path):
    def framing(task, endpoint):
        return f"<{ask(endpoint, task.messages, max_tokens=2)['role']}>"

    settings = drawers | {"train.steps": 0, "eval.enabled": False, "mesh.data": -1}
    with Trainer(config=TWO_TURNS, agent=framing, settings=settings, workdir=tmp_path).train() as model:
        assert model.chat("aaaa") == "<assistant>"


@soak
def test_ctrl_c_leaves_no_agent_behind(drawers, tmp_path):
    command = shlex.join(["sh", "-c", f"setsid sleep 300 & echo >> {tmp_path}/started; wait"])
    process = start(tmp_path / "run", drawers | {"env.agent_command": command, "env.max_agents": 3}, TWO_TURNS)
    wait_until(lambda: (path := tmp_path / "started").exists() and path.read_text() == "\n" * 3, process)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert len(family) >= 9 and not any(each.is_running() for each in family)


@soak
@pytest.mark.parametrize("hosts", [1, 2])
def test_an_agent_trains_through_vllm(drawers, tmp_path, hosts):
    settings, workdir = SETTINGS | {"rollout.engine": "vllm", "train.steps": 2}, tmp_path / "run"
    if hosts == 1:
        train(workdir, drawers | settings, TWO_TURNS)
    else:
        command = [*script("local"), "--processes=2", f"--config={TWO_TURNS}", *flags(settings)]
        with Started(command, tmp_path, OUTPUT_DIR="run", MODEL_NAME=str(drawers["model.name"])) as run:
            run.finish(0, seconds=900)
    assert_played(lines := episodes(workdir))
    assert [line["sampler_gap/mean"] < 1e-3 for line in metrics(workdir)] == [True, True]
    assert largest_gap(drawers["model.name"], lines[:8]) < 1e-3
    assert len(list((workdir / "vllm").glob("*.log"))) == hosts


@soak
def test_the_example_learns_without_a_branch_and_nearly_as_fast_as_our_own_loop(tmp_path):
    def run(name, config, settings=()):
        finish(start(tmp_path / name, settings, config, XLA_FLAGS=""), timeout=3600)
        return statistics.median(line["time/step"] for line in metrics(tmp_path / name))

    theirs = run("agent", REPOSITORY / "examples" / "lookup_agent" / "config.py")
    before, after = (line["success_rate"] for line in metrics(tmp_path / "agent", "eval"))
    ours = run("own", "quickstart", {"eval.max_tasks": 8})
    print(f"Success went from {before:.0%} to {after:.0%}. A step took {theirs:.1f} s, and {ours:.1f} s in our loop.")
    assert before < 0.2 and after > 0.7
    assert not any(line["branches"] or line["fault"] for line in episodes(tmp_path / "agent"))
    assert theirs <= 1.25 * ours
