import asyncio
import re
import signal
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from in_process import one_device
from nbclient import NotebookClient
from running import REPOSITORY, TWO_TURNS, environment, episodes, metrics, read_lines
from transformers import AutoModelForCausalLM

from mtgrpo_jax import Environment, Task, Trainer, UserError, default_config
from mtgrpo_jax.system.signals import Interrupted
from mtgrpo_jax.tasks import Listed, open_tasks

TINY = {"train.steps": 2, "train.groups_per_step": 2, "rollout.group_size": 2, "rollout.max_turn_tokens": 8}


@one_device()
def test_functions_train_and_chat_inside_a_running_loop(drawers, tmp_path):
    opened = []

    def x() -> str:
        opened.append("x")
        return "3"

    async def y() -> str:
        opened.append("y")
        return "7"

    def says_three(episode):
        return float(episode.answer == "3")

    async def cell():
        settings = {
            "env.name": "",
            "env.success": "says_three",
            "train.steps": 1,
            "model.lora_rank": 4,
        }
        tasks = ["aaaa", {"question": "bbbb"}, Task("own", [{"role": "user", "content": "aaaa"}])]
        held_out = [{"prompt": word * 4, "split": "test"} for word in "aba"]
        trainer = Trainer(
            drawers["model.name"], tasks, eval_tasks=held_out, tools=[x, y], rewards=says_three,
            turn_rewards=[lambda episode, turn: len(turn.calls)], config=TWO_TURNS, settings=settings, workdir=tmp_path,
        )  # fmt: skip
        with trainer.train() as model:
            opened.clear()
            episode = model.play("aaaa")
            assert [call.name for call in episode.calls] == opened != []
            assert model.chat("aaaa") == episode.answer != ""
            return model.evaluate(samples=2, against_base=True)

    scores = asyncio.run(cell())
    (step,) = metrics(tmp_path)
    said = [episode["messages"][-1]["content"] == "3" for episode in episodes(tmp_path)]
    assert 0 < step["rewards/says_three"] == sum(said) / len(said) < 1
    assert step["turn_rewards/reward_2"] > 0.5
    assert {episode["task_id"] for episode in episodes(tmp_path)} == {"row-1", "row-2", "own"}
    assert scores["episodes"] == 6 and scores["gain_interval"][0] < scores["gain"] < scores["gain_interval"][1]


@one_device()
def test_a_callback_ends_the_run_and_the_same_trainer_goes_on_with_its_environments_state(drawers, tmp_path):
    class Counting(Environment):
        played = 0

        async def finish(self, episode, tools):
            self.played += 1
            episode.task.extra["number"] = self.played

        def state(self):
            return self.played

        def restore(self, state):
            self.played = state

    def until_the_first_step(line):
        return (line["phase"], line["step"]) != ("grpo", 1)

    seen, settings = [], {"train.steps": 2, "model.lora_rank": 4, "eval.every": 0}
    trainer = Trainer(
        drawers["model.name"], ["aaaa"], eval_tasks=["bbbb"], environment=Counting, rewards=lambda episode: 1.0,
        turn_rewards=[], group_rewards=lambda group: [each.index for each in group],
        callbacks=[until_the_first_step, seen.append],
        config=TWO_TURNS, settings=settings, workdir=tmp_path,
    )  # fmt: skip
    summary = trainer.train().summary
    assert (summary["grpo_steps"], summary["success_after"]) == (1, None) and (tmp_path / "export").is_dir()
    assert trainer.train().summary["grpo_steps"] == 2
    assert seen == read_lines(tmp_path / "metrics.jsonl") and len(seen) == 4
    played = episodes(tmp_path) + episodes(tmp_path, "eval")
    assert sorted(episode["extra"]["number"] for episode in played) == list(range(1, len(played) + 1))
    assert all(episode["reward"] == 1 + episode["index"] for episode in played)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tasks": [{"prompt": "a", "answer": 1}, {"prompt": "b"}]}, "data.train, item 1: The reward exact_match"),
        ({"tasks": [{"prompt": "a", "answer": 1, "when": object()}]}, "may hold only text, numbers"),
        ({"tasks": {"prompt": ["a"]}}, "must be a list, not a dict"),
        ({"tasks": [Task("t", [{"role": "user", "content": "a"}], "42")]}, "answers must be a list of texts"),
        ({"tasks": [{"prompt": "a", "answer": float("nan")}]}, "needs an answer"),
        ({"callbacks": ["stop"]}, "A callback must be a function"),
        ({"agent": 7}, "The agent must be a function"),
        ({"tasks": []}, "has no rows"),
        ({"tasks": ["a"], "rewards": [lambda reply, answer: 1]}, r"must take \(episode\)"),
        ({"tasks": ["a"], "rewards": [lambda completions, unit: [1]]}, "needs the column unit"),
        ({"settings": {"train": {"step": 1}}}, "Did you mean train.steps"),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Trainer("random:qwen3", workdir=tmp_path, **arguments).train()


def test_numpys_values_and_tuples_arrive_as_pythons():
    (task,) = open_tasks(Listed("rows", [{"prompt": "a", "answer": ("x", "y"), "n": np.int64(5), "v": np.ones(2)}]))
    assert (task.answers, task.extra) == (["x", "y"], {"n": 5, "v": [1.0, 1.0]})


def test_a_list_of_held_out_files_is_no_list_of_prompts(tmp_path):
    assert Trainer("a/b", eval_tasks=["a.jsonl", tmp_path]).config.data.held_out == ("a.jsonl", str(tmp_path))
    assert not any(Trainer("a/b", eval_tasks=[text]).config.data.eval for text in ("3/4", "Open data.json"))


def test_arguments_go_before_settings():
    config = Trainer("a/b", rewards=["contains"], config=default_config(), settings=default_config()).config
    assert (config.model.name, config.env.rewards) == ("a/b", ("contains",))


@pytest.mark.slow
def test_the_readmes_example_runs(tmp_path):
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.S)[1]
    assert len(list(filter(None, example.splitlines()))) <= 10
    example, changes = re.subn(r'"Qwen/[^"]*"(.*)settings=\{.*?\}', rf'"random:qwen3"\1settings={TINY}', example)
    assert changes == 1
    done = subprocess.run(
        [sys.executable, "-c", example], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert len(metrics(tmp_path / "runs" / "python")) == 2
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "my_model").config.model_type == "qwen3"


@pytest.mark.slow
def test_the_local_notebook_runs(tmp_path):
    notebook = nbformat.read(REPOSITORY / "notebooks" / "local.ipynb", as_version=4)
    (choices,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    choices.source += f"\nMODEL = 'random:qwen3'\nSETTINGS |= {TINY | {'sft.steps': 2, 'eval.max_tasks': 4}}"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute(env=environment())
    workdir = tmp_path / "runs" / "notebook"
    assert [len(metrics(workdir, phase)) for phase in ("sft", "grpo", "eval")] == [2, 2, 2]
    assert (workdir / "report.html").is_file()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "stock_model").config.model_type == "qwen3"


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_is_no_error_that_a_sweep_would_catch(tmp_path, monkeypatch, number, ending):
    def stopped(*_, **__):
        raise Interrupted(number)

    monkeypatch.setattr("mtgrpo_jax.run.start.train", stopped)
    with pytest.raises(ending):
        Trainer("random:qwen3", ["hi"], workdir=tmp_path).train()
