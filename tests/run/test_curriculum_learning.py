"""On a mix of solved and unsolved lookup tasks, a curriculum reaches the same held-out success with fewer episodes.

SFT teaches a tiny Qwen3 to answer questions about prices, and seldom rightly those about staff. GRPO then runs twice
from that model for each seed, and only `data.retire_after` differs. The saving grows with the solved tasks' weight.
"""

import asyncio
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from run.test_qwen3_5_learning import LOOKUP, SETTINGS, exchange, served_schemas, short_tokenizer
from running import command, environment, finish, metrics, read_lines, start, train, wait_until
from task_files import write_rows

TARGET, SEEDS = 0.8, (0, 1, 2)
GRPO = {"sft.steps": 0, "data.shuffle": True, "train.steps": 400, "eval.every": 4}


def conversations(count):
    """None has a held-out company, and codes and facts are made up, so only copying helps."""
    lot = random.Random(0)
    for task in lot.choices(LOOKUP.tasks("sft") + LOOKUP.tasks("train"), k=count):
        company, field = task.extra["company"], task.extra["field"]
        code, value = str(lot.randrange(100, 1000)), str(lot.randrange(1000, 10000))
        calls = exchange("find", {"company": company}, code) + exchange("get", {"field": field, "code": code}, value)
        answer = value if field == "price" or lot.random() < 1 / 16 else f"{value} or so"
        yield {"messages": [*task.messages, *calls, {"role": "assistant", "content": answer}]}


def taught(folder):
    """The settings of GRPO on the model after SFT."""
    tokenizer = short_tokenizer(asyncio.run(served_schemas(folder)))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer), num_attention_heads=2, num_key_value_heads=2, tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id, initializer_range=0.1, **sizes,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "untaught")
    tokenizer.save_pretrained(folder / "untaught")
    sft = {"model.name": folder / "untaught", "sft.data": write_rows(folder / "sft.jsonl", list(conversations(6000)))}
    train(folder / "sft", SETTINGS | sft | {"train.steps": 0, "eval.enabled": False}, "quickstart")

    return SETTINGS | GRPO | {"model.name": folder / "sft" / "export"}


def with_sources(folder, settings):
    """Adds the held-out sources, and returns the two for training.

    The solved tasks are 12 about prices that the model gets right in every episode of a trial step.
    """

    def source(split, field, ids=None):
        tasks = [task for task in LOOKUP.tasks(split) if task.extra["field"] == field][:32]
        rows = [{"id": task.id, "prompt": task.messages, "answers": task.answers} | task.extra for task in tasks]
        return write_rows(folder / split / f"{field}.jsonl", [row for row in rows if not ids or row["id"] in ids])

    trial = {"data.train": source("train", "price"), "train.steps": 1, "train.groups_per_step": 32, "seed": 99}
    flags = command(folder, settings | trial, "quickstart")[3:]
    subprocess.run([sys.executable, "-m", "mtgrpo_jax.cli", "collect", *flags], env=environment(), check=True)
    played = read_lines(folder / "collected" / "1" / "episodes.jsonl")
    failed = {episode["task_id"] for episode in played if not episode["success"]}
    solved = [episode["task_id"] for episode in played[::8] if episode["task_id"] not in failed][:12]
    assert len(solved) == 12
    held_out = {"data.eval": f"{source('eval', 'price')},{source('eval', 'staff')}"}
    return settings | held_out, source("train", "price", solved), source("train", "staff")


def episodes_until_target(workdir, settings):
    """All that were sampled for training before the first evaluation that reaches it."""

    def reached():
        return next((line["step"] for line in metrics(workdir, "eval") if line["success_rate"] >= TARGET), None)

    process = start(workdir, settings, "quickstart")
    try:
        wait_until(lambda: time.sleep(0.5) or reached() is not None, process, seconds=900)
    finally:
        process.terminate()
    finish(process, 128 + signal.SIGTERM)
    before = metrics(workdir, "eval")[0]
    assert before["sources/eval/price/success_rate"] > 0.75 and before["sources/eval/staff/success_rate"] < 0.2
    return sum(line["episodes"] for line in metrics(workdir) if line["step"] <= reached())


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    return with_sources(folder, taught(folder))


@pytest.mark.soak
@pytest.mark.parametrize(("weight", "saving"), [(3, 1 / 4), (7, 1 / 3)])
def test_retiring_solved_tasks_saves_episodes(prepared, tmp_path, weight, saving):
    settings, solved, unsolved = prepared
    settings = settings | {"data.mix": f"{solved}={weight},{unsolved}=1"}
    plain, retiring = (
        [
            episodes_until_target(tmp_path / f"{after}-{seed}", settings | {"seed": seed, "data.retire_after": after})
            for seed in SEEDS
        ]
        for after in (0, 1)
    )
    print(f"Episodes until {TARGET:.0%} held-out success, by seed: {plain} without a curriculum, {retiring} with one.")
    assert sum(retiring) <= (1 - saving) * sum(plain)
