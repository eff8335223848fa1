"""The tasks of the learning runs: each one's data, splits and settings."""

import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from envs.search.search_index import Index
from mtgrpo_jax.rollout.rewards import mentions
from mtgrpo_jax.tasks import open_tasks

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
XQUAD_SEED = 31

# Fits a GPU's recipe to a CPU.
SMALL = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.lora_rank": 16,
    "model.recompute": False,
    "rollout.engine": "jax",
    "sft.batch_size": 4,
    "sft.learning_rate": 2e-3,
    "optim.learning_rate": 2e-4,
    "optim.warmup_steps": 0,
    "optim.decay": "linear",
    "train.micro_batch_tokens": 1024,
    "eval.enabled": False,
    "checkpoint.every": 10,
}
MANY_TURNS = SMALL | {
    "sft.steps": 40,
    "optim.learning_rate": 5e-5,
    "train.steps": 12,
    "train.groups_per_step": 4,
    "train.micro_batch_tokens": 2048,
}


class Job(NamedTuple):
    config: str
    settings: dict[str, Any]
    test: dict[str, Any]  # the settings that turn to the test split
    samples: int = 1  # of each test task


def mtgrpo(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "mtgrpo_jax.cli", *arguments], check=True)


def sql(folder: Path, data: Path) -> Job:
    return _example(EXAMPLES / "sql" / "sql.py")


def coding(folder: Path, data: Path) -> Job:
    return _example(EXAMPLES / "coding" / "shell.py")


def _example(config: Path) -> Job:
    if not (test := config.parent / "data" / "test.jsonl").exists():
        subprocess.run([sys.executable, str(config.with_name("make_data.py"))], check=True)
    return Job(str(config), {"eval.enabled": False}, {"data.eval": test})


def search(folder: Path, data: Path) -> Job:
    """XQuAD's 48 articles, shuffled: 30 to train on, 4 for validation and 14 for the test. All are in the index.

    SFT and GRPO take only the training questions whose own words find their answer, since the others seldom give a
    gradient. Validation and the test have all their questions.
    """
    file = _public(data / "xquad.en.json", "google-deepmind/xquad")
    articles = json.loads(file.read_bytes())["data"]
    random.Random(XQUAD_SEED).shuffle(articles)
    for split, part in {"train": articles[:30], "validation": articles[30:34], "test": articles[34:]}.items():
        (folder / f"{split}.json").write_text(json.dumps({"data": part}))
    if not (folder / "index").is_dir():
        mtgrpo("index", str(file), "--words", "40", "--out", str(folder / "index"))
    if not (findable := folder / "findable.jsonl").exists():
        findable.write_text("".join(_findable(folder / "train.json", Index(folder / "index"))))
    settings = {
        "data.train": findable,
        "data.eval": folder / "validation.json",
        "env.options": f"index={folder / 'index'},results=1,examples={findable}",
        "rollout.max_turns": 2,
        "rollout.max_turn_tokens": 64,
        "rollout.max_episode_tokens": 512,
        "rollout.temperature": 1.2,  # so that a group's answers differ more often
        "rollout.group_size": 16,
        "rollout.max_rows": 256,
        "sft.epochs": 1,
        "sft.learning_rate": 1e-3,
        "optim.learning_rate": 3e-4,
        "train.steps": 34,
        "train.groups_per_step": 16,
    }
    return Job("search", SMALL | settings, {"data.eval": folder / "test.json"}, samples=4)


def _findable(tasks: Path, index: Index) -> Iterator[str]:
    for task in open_tasks(str(tasks)):
        question = task.messages[-1]["content"]
        if mentions("".join(index.search(question, 1)), task.answers):
            yield json.dumps({"id": task.id, "question": question, "answers": task.answers}) + "\n"


def credit(folder: Path, data: Path) -> Job:
    """MT-GRPO's experiment, with the `search` recipe's rewards and a tiny model. `people.py` describes the task."""
    if not (folder / "index").is_dir():
        from benchmarks.learning import people  # loads PyTorch

        people.write_data(folder)
        people.write_model(folder / "two_layer_qwen3")
        mtgrpo("index", str(folder / "corpus.jsonl"), "--out", str(folder / "index"))
    settings = {
        "model.name": folder / "two_layer_qwen3",
        "model.lora_rank": 0,
        "data.train": folder / "train.jsonl",
        "data.eval": folder / "validation.jsonl",
        "env.options": f"index={folder / 'index'},results=1",
        "env.system_prompt": "Search.",
        "rollout.max_turns": 2,
        "rollout.max_turn_tokens": 32,
        "rollout.max_episode_tokens": 512,
        "sft.data": folder / "demonstrations.jsonl",
        "sft.epochs": 1,
        "sft.batch_size": 12,
        "sft.learning_rate": 3e-3,
        "sft.warmup_steps": 20,
        "optim.learning_rate": 7e-4,
        "optim.decay": "constant",
        "train.steps": 120,
        "train.groups_per_step": 8,
        "checkpoint.every": 0,
    }
    return Job("search", SMALL | settings, {"data.eval": folder / "test.jsonl"}, samples=4)


def math(folder: Path, data: Path) -> Job:
    """GSM8K's first 500 problems: 250 for SFT, 150 for GRPO and 100 for the test."""
    rows = _public(data / "gsm8k_train_500.jsonl", "openai/grade-school-math").read_bytes().splitlines(keepends=True)
    for split, part in {"sft": rows[:250], "train": rows[250:400], "test": rows[400:]}.items():
        (folder / f"{split}.jsonl").write_bytes(b"".join(part))
    settings = {
        "data.train": folder / "train.jsonl",
        "data.eval": folder / "test.jsonl",
        "env.options": f"examples={folder / 'sft.jsonl'},example_chars=400",
        "rollout.max_turn_tokens": 160,
        "rollout.max_episode_tokens": 512,
        "sft.epochs": 1,
        "sft.learning_rate": 1e-3,
        "rollout.group_size": 4,
        "train.steps": 10,
        "train.groups_per_step": 4,
    }
    return Job("math", SMALL | settings, {})


def conversation(folder: Path, data: Path) -> Job:
    limits = {"rollout.max_turn_tokens": 80, "rollout.max_episode_tokens": 1536}
    return Job("conversation", MANY_TURNS | limits, {"eval.max_tasks": 100})


def multi_tool(folder: Path, data: Path) -> Job:
    limits = {"rollout.max_turn_tokens": 96, "rollout.max_episode_tokens": 2048}
    return Job("multi_tool", MANY_TURNS | limits, {"eval.max_tasks": 140})


def _public(file: Path, repository: str) -> Path:
    if not file.is_file():
        sys.exit(f"{file} is missing. Its data is in {repository} on GitHub; give its folder as --data.")
    return file


JOBS: dict[str, Callable[[Path, Path], Job]] = {
    job.__name__: job for job in (sql, coding, search, credit, math, conversation, multi_tool)
}
