"""A whole run in bfloat16 along a GPU's route, on the CPU: it learns, and its export is the model that it trained."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from chat_families import template
from in_process import one_device
from running import metrics

from mtgrpo_jax import Trainer
from mtgrpo_jax.model.sharding import Layout

SETTINGS = {
    "model.dtype": "bfloat16",
    "model.kernels": False,
    "model.attention": "blockwise",
    "rollout.max_turn_tokens": 1,
    "rollout.max_episode_tokens": 128,
    "rollout.group_size": 16,
    "train.groups_per_step": 4,
    "train.micro_batch_tokens": 256,
    "train.steps": 20,
    "optim.learning_rate": 2e-5,
    "eval.enabled": False,
}
# As version 4 of transformers saves them.
TOKENIZER_SETTINGS = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}


def is_letter(episode):
    return episode.turns[0].text.isalpha()


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu_route")
    base = shutil.copytree(tiny_model("qwen3"), folder / "base")
    transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    (base / "chat_template.jinja").unlink(missing_ok=True)
    (base / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_SETTINGS | {"chat_template": template("qwen3")}))
    tasks = [f"Say {n}" for n in range(10, 99)]
    with mock.patch.object(Layout, "on_gpu", True), one_device():
        Trainer(base, tasks, rewards=[is_letter], settings=SETTINGS, workdir=folder / "run").train().close()
    return base, folder / "run"


@pytest.mark.slow
def test_it_learns_and_its_export_keeps_what_it_learnt(run):
    base, workdir = run
    assert all(line["grad_norm"] > 0 and line["sampler_gap/mean"] < 0.02 for line in metrics(workdir))
    tokenizer = transformers.AutoTokenizer.from_pretrained(workdir / "export")
    prompts = [[{"role": "user", "content": f"Say {n}"}] for n in range(100, 356)]
    ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    letters = [number for number in range(256) if tokenizer.decode([number]).isalpha()]

    def load(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def success(model):
        return model(ids).logits[:, -1].softmax(-1)[:, letters].sum(-1).mean().item()

    before, exported = success(load(base)), success(load(workdir / "export"))
    adapted = success(peft.PeftModel.from_pretrained(load(base), workdir / "export" / "adapter"))
    assert adapted > 1.01 * before
    assert (exported - before) / (adapted - before) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["export", "export/adapter"])
def test_the_export_has_the_bases_tokenizer_files_with_the_runs_template(run, folder):
    base, export = run[0], run[1] / folder
    assert (export / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    written = (export / "chat_template.jinja").read_text()
    assert json.loads((export / "tokenizer_config.json").read_text()) == TOKENIZER_SETTINGS | {"chat_template": written}
    prompt = transformers.AutoTokenizer.from_pretrained(export).apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert prompt.endswith("<think>\n\n</think>\n\n")
