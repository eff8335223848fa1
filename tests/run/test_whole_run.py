"""One command from tasks to an export, checked with transformers, PEFT and TensorBoard's own reader."""

import json

import in_process
import jax
import numpy as np
import peft
import plain_algorithms as plain
import psutil
import pytest
import torch
import transformers
from running import TWO_TURNS, episodes, finish, metrics, start, still_running, train, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_models import torch_model

from mtgrpo_jax.config.recipes import load_config

SETTINGS = {
    "rollout.temperature": 0.7,
    "eval.temperature": 0.7,
    "eval.every": 2,
    "eval.max_tasks": 8,
    "train.steps": 5,
    "optim.learning_rate": 2e-3,
    "model.lora_rank": 4,
    "algo.kl_coef": 0.01,
}


@pytest.fixture(scope="module")
def run(drawers, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    process = start(workdir, drawers | SETTINGS, TWO_TURNS, flags=["--profile"])
    wait_until(lambda: metrics(workdir), process)
    servers = psutil.Process(process.pid).children(recursive=True)
    finish(process)
    assert servers
    assert not still_running(servers, seconds=0)
    return workdir


def largest_gap(model, workdir):
    """Between a model's log-probs and those that the last evaluation sampled with."""
    gaps = []
    for episode in episodes(workdir, "eval")[-8:]:
        ids, at = torch.tensor(episode["token_ids"]), np.flatnonzero(episode["sampled"])
        with torch.no_grad():
            logprobs = (model(ids[None]).logits[0] / 0.7).log_softmax(-1)[at - 1, ids[at]]
        gaps.append(np.abs(logprobs.numpy() - np.array(episode["logprobs"])[at]).max())
    return max(gaps)


def test_sampler_and_trainer_agree_after_updates_over_tool_calls(run):
    steps = metrics(run)
    assert [line["step"] for line in steps] == [1, 2, 3, 4, 5]
    assert all(line["sampler_gap/mean"] < 1e-4 and line["turns/mean"] > 1.5 for line in steps)
    assert all(0 < line["tokens/computed"] < line["tokens/episodes"] / 4 and line["tools/calls"] for line in steps)
    assert steps[-1]["kl"] > 1e-4


def test_speed_and_compiling_are_logged_and_one_step_is_traced(run):
    steps = metrics(run)
    assert steps[0]["compile/programs"] > 0 < steps[0]["compile/seconds"]
    assert min(line["compile/programs"] for line in steps) == 0
    assert all(0 < line["speed/utilisation"] < 1 < line["speed/tokens_per_s"] for line in steps)
    (trace,) = (run / "tensorboard").glob("plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    assert {"grpo", "PjitFunction(accumulate)", "PjitFunction(extend)"} <= names


def test_the_export_and_the_adapter_give_the_trained_logprobs(run, drawers):
    base = torch_model(drawers["model.name"])
    assert largest_gap(base, run) > 1e-2
    assert largest_gap(torch_model(run / "export"), run) < 1e-4
    assert largest_gap(peft.PeftModel.from_pretrained(base, run / "export" / "adapter"), run) < 1e-4


def test_the_exported_tokenizer_writes_the_episode_that_was_trained_on(run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "export")
    episode = next(episode for episode in episodes(run) if episode["success"])
    tools = [{"name": name, "description": "", "parameters": {"type": "object", "properties": {}}} for name in "xy"]
    text = tokenizer.apply_chat_template(episode["messages"], tools=tools, tokenize=False)
    assert tokenizer.encode(text.removesuffix("\n")) == episode["token_ids"]
    assert episode["token_ids"][-1] in transformers.GenerationConfig.from_pretrained(run / "export").eos_token_id


def test_episode_files_hold_what_was_trained(run):
    for group in np.reshape(episodes(run), (20, 8)):
        assert len({(episode["task_id"], episode["group"]) for episode in group}) == 1
        wanted = plain.n([episode["reward"] + sum(episode["turn_rewards"]) for episode in group])
        for episode, advantage in zip(group, wanted, strict=True):
            sampled = np.array(episode["sampled"])
            assert len(episode["token_ids"]) == len(sampled)
            assert sampled[-1] == 1
            assert not np.array(episode["logprobs"])[sampled == 0].any()
            np.testing.assert_allclose(episode["advantages"], advantage * sampled, atol=1e-6)
    assert [episode["policy_version"] for episode in episodes(run)[::32]] == [0, 1, 2, 3, 4]


def test_evaluation_comes_before_during_and_after(run):
    evaluations = metrics(run, "eval")
    assert [line["step"] for line in evaluations] == [0, 2, 4, 5]
    assert {episode["task_id"][:4] for episode in episodes(run, "eval")} == {"eval"}
    assert json.loads((run / "summary.json").read_text())["success_after"] == evaluations[-1]["success_rate"]
    assert "grpo 5:" in (run / "train.log").read_text()


def test_tensorboard_has_scalars_times_and_episodes(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for tag in ("reward/mean", "time/rollout", "time/update", "rewards/solved", "turn_rewards/right_drawer"):
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([line[tag] for line in metrics(run)])
    assert [event.step for event in events.Scalars("eval/success_rate")] == [0, 2, 4, 5]
    text = events.Tensors("episode/0")[0].tensor_proto.string_val[0].decode()
    assert "[assistant]" in text
    assert all(line.startswith("    ") for line in text.splitlines())


def test_the_saved_config_is_a_config(run, drawers):
    flags = [f"--config.{name}={value}" for name, value in (drawers | SETTINGS).items()]
    assert load_config(run / "config.json") == load_config(TWO_TURNS, flags)


@pytest.mark.parametrize("source", [".", "export/adapter"])
def test_a_new_run_starts_from_a_checkpoint_or_an_adapter(run, drawers, tmp_path, source):
    in_process.train(tmp_path, drawers | SETTINGS | {"model.init_from": run / source, "train.steps": 0}, TWO_TURNS)
    assert [line["step"] for line in metrics(tmp_path, "eval")] == [0]
    assert largest_gap(torch_model(run / "export"), tmp_path) < 1e-4


@pytest.mark.slow
def test_all_weights_train_on_a_mesh_with_sft_from_a_file(run, drawers, tmp_path):
    solved = [json.dumps(episode) + "\n" for episode in episodes(run) if episode["success"]][:8]
    (tmp_path / "solved.jsonl").write_text("".join(solved))
    settings = {"model.lora_rank": 0, "mesh.tensor": 2, "train.steps": 2, "algo.kl_coef": 0, "sft.learning_rate": 1e-5}
    settings |= {
        "sft.data": tmp_path / "solved.jsonl",
        "sft.batch_size": 4,
        "sft.epochs": 1.5,
        "optim.learning_rate": 1e-4,
    }
    train(tmp_path, drawers | SETTINGS | settings, TWO_TURNS, devices=4)
    assert [line["step"] for line in metrics(tmp_path, "sft")] == [1, 2, 3]
    assert all(line["sampler_gap/mean"] < 1e-4 and line["grad_norm"] > 0 for line in metrics(tmp_path))
    assert largest_gap(torch_model(tmp_path / "export"), tmp_path) < 1e-4
    assert not (tmp_path / "export" / "adapter").exists()
