"""A tiny Qwen3.5 learns the lookup task from nothing, through its real template and the real MCP server.

SFT teaches it to write XML calls and to copy names and digits, from conversations that are seldom right. GRPO then
teaches it to look the code up first, and to answer with the number alone.
"""

import asyncio
import json
import random

import numpy as np
import pytest
import torch
import transformers
from chat_families import CHATML, QWEN3, template
from running import REPOSITORY, episodes, metrics, train
from tiny_models import HYBRID, torch_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from mtgrpo_jax.config import EnvConfig, ToolsConfig
from mtgrpo_jax.rollout.environment import load_environment
from mtgrpo_jax.tools import ToolPool

LOOKUP = load_environment(EnvConfig(name="lookup"))
SETTINGS = {
    "model.lora_rank": 0,
    "sft.steps": 900,
    "sft.batch_size": 12,
    "sft.learning_rate": 5e-3,
    "sft.warmup_steps": 20,
    "optim.beta2": 0.95,
    "optim.learning_rate": 3e-4,
    "optim.decay": "constant",
    "rollout.max_rows": 32,
    "rollout.max_turn_tokens": 24,
    "rollout.max_episode_tokens": 128,
    "train.steps": 100,
    "train.groups_per_step": 4,
    "train.micro_batch_tokens": 512,
    "checkpoint.every": 0,
    "eval.every": 0,
    "eval.export_best": False,
}


def exchange(name, arguments, result):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]


def conversations(count):
    """One in 36 is right. None has a held-out company, and codes and facts are made up, so only copying helps."""
    lot, tasks = random.Random(0), LOOKUP.tasks("sft") + LOOKUP.tasks("train")
    for task in lot.choices(tasks, k=count):
        company, field = task.extra["company"], task.extra["field"]
        code, value = str(lot.randrange(100, 1000)), str(lot.randrange(1000, 10000))
        if lot.random() < 1 / 3:
            calls, answer = exchange("get", {"field": field, "code": company}, "no such code"), "unknown"
        else:
            calls = exchange("find", {"company": company}, code)
            calls += exchange("get", {"field": field, "code": code}, value)
            answer = value if lot.random() < 1 / 24 else f"{value} or so"
        yield [*task.messages, *calls, {"role": "assistant", "content": answer}]


async def served_schemas(scratch):
    async with ToolPool(ToolsConfig(servers=str(REPOSITORY / "envs/lookup/servers.json")), scratch) as pool:
        return pool.schemas


def short_tokenizer(tools):
    """Digits and the words of companies' names are tokens of their own. The template's long texts merge into few.

    A word's token has no leading space, so it is the same in the question and in the call, and is easy to copy.
    """
    words = sorted({word for task in LOOKUP.tasks("train") for word in task.extra["company"].split()})
    backend = Tokenizer(models.BPE())
    apart = pre_tokenizers.Split(Regex(rf"\d|\b({'|'.join([*words, 'find', 'get'])})\b"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([apart, as_bytes]), decoders.ByteLevel()
    plain = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template("qwen3_5_nothink"))
    pieces = []
    for messages in conversations(400):
        text = plain.apply_chat_template(
            [{"role": "system", "content": LOOKUP.system_prompt}, *messages], tools=tools, tokenize=False
        )
        for tag in CHATML + QWEN3:
            text = text.replace(tag, "\0")
        pieces += text.split("\0")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(pieces, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(CHATML)
    backend.add_tokens(QWEN3)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=plain.chat_template, eos_token="<|im_end|>"
    )


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    return asyncio.run(served_schemas(tmp_path_factory.mktemp("servers")))


@pytest.fixture(scope="module")
def untaught(tools, tmp_path_factory):
    """Settings for a run of a model that transformers has just initialised."""
    folder, tokenizer = tmp_path_factory.mktemp("qwen3_5"), short_tokenizer(tools)
    sizes = {
        "vocab_size": 1098,  # a little beyond the tokenizer, as with Qwen
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "tie_word_embeddings": True,
        "eos_token_id": tokenizer.eos_token_id,
        "initializer_range": 0.1,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3_5TextConfig(**HYBRID | sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = (json.dumps({"messages": messages}) + "\n" for messages in conversations(6000))
    (folder / "sft.jsonl").write_text("".join(rows))
    return SETTINGS | {"model.name": folder, "sft.data": folder / "sft.jsonl"}


def largest_gap(folder, sampled):
    """Between the log-probs of a saved model in transformers, and those that these episodes were sampled with."""
    model, gaps = torch_model(folder), []
    for episode in sampled:
        ids, at = torch.tensor(episode["token_ids"]), np.flatnonzero(episode["sampled"])
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0].log_softmax(-1)[at - 1, ids[at]]
        gaps.append(np.abs(logprobs.numpy() - np.array(episode["logprobs"])[at]).max())
    return max(gaps)


@pytest.mark.soak
def test_it_learns_the_lookup_task_and_its_export_is_the_trained_model(untaught, tools, tmp_path):
    train(tmp_path, untaught, "quickstart")
    after_sft, after_grpo = (line["success_rate"] for line in metrics(tmp_path, "eval"))
    assert after_sft < 0.1 and after_grpo > 0.7
    assert all(line["sampler_gap/mean"] < 1e-4 for line in metrics(tmp_path))

    held_out = episodes(tmp_path, "eval")[-64:]
    assert largest_gap(tmp_path / "export", held_out) < 1e-4
    solved = next(episode for episode in held_out if episode["success"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    text = tokenizer.apply_chat_template(solved["messages"], tools=tools, tokenize=False)
    assert text == tokenizer.decode(solved["token_ids"]) + "\n"


@pytest.mark.slow
def test_a_short_run_calls_the_server_in_xml_and_exports_the_trained_model(untaught, tmp_path):
    """This much SFT teaches the form of a call but not its values, so a made-up reward gives GRPO a gradient."""
    (tmp_path / "rewards.py").write_text("def odd(episode):\n    return episode.index % 2\n")
    short = {"sft.steps": 80, "train.steps": 2, "eval.max_tasks": 8, "env.rewards": f"{tmp_path}/rewards.py:odd"}
    short["train.micro_batch_tokens"] = 256  # has fewer buckets to compile
    train(workdir := tmp_path / "run", untaught | short, "quickstart")
    steps = metrics(workdir)
    assert len(steps) == 2
    assert all(line["tools/calls"] and line["grad_norm"] and line["sampler_gap/mean"] < 1e-4 for line in steps)
    before, after = episodes(workdir, "eval")[:8], episodes(workdir, "eval")[8:]
    assert largest_gap(workdir / "export", after) < 1e-4
    assert largest_gap(workdir / "export", before) > 1e-2
