"""The tasks of the learning runs: each one's data, splits and settings. The settings are not tuned."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

SQL = Path(__file__).resolve().parents[2] / "examples" / "sql"


class Job(NamedTuple):
    config: str
    settings: dict[str, Any]
    test: Path


def mtgrpo(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "mtgrpo_jax.cli", *arguments], check=True)


def sql(folder: Path, data: Path) -> Job:
    if not (test := SQL / "data" / "test.jsonl").exists():
        subprocess.run([sys.executable, str(SQL / "make_data.py")], check=True)
    return Job(str(SQL / "sql.py"), {}, test)


def search(folder: Path, data: Path) -> Job:
    """XQuAD's 48 articles, in order: 30 to train on, 4 for validation and 14 for the test. All are in the index."""
    if not (file := data / "xquad.en.json").is_file():
        sys.exit(f"{file} is missing. It is in google-deepmind/xquad on GitHub; give its folder as --data.")
    articles = json.loads(file.read_bytes())["data"]
    for split, part in {"train": articles[:30], "validation": articles[30:34], "test": articles[34:]}.items():
        (folder / f"{split}.json").write_text(json.dumps({"data": part}))
    if not (folder / "index").is_dir():
        mtgrpo("index", str(file), "--words", "40", "--out", str(folder / "index"))
    settings = {
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "model.recompute": False,
        "data.train": folder / "train.json",
        "data.eval": folder / "validation.json",
        "env.options": (f"index={folder / 'index'}", "results=1", f"examples={folder / 'train.json'}"),
        "rollout.engine": "jax",
        "rollout.max_turns": 2,
        "rollout.max_turn_tokens": 64,
        "rollout.max_episode_tokens": 512,
        "sft.steps": 48,
        "sft.batch_size": 4,
        "sft.learning_rate": 1e-3,
        "algo.kl_coef": 0,
        "optim.learning_rate": 2e-4,
        "optim.warmup_steps": 0,
        "optim.decay": "linear",
        "train.steps": 30,
        "train.groups_per_step": 8,
        "train.micro_batch_tokens": 1024,
        "eval.every": 15,
        "checkpoint.every": 5,
    }
    return Job("search", settings, folder / "test.json")


JOBS: dict[str, Callable[[Path, Path], Job]] = {"sql": sql, "search": search}
