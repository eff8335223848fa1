"""The model that all sides start from: a short SFT under the chat template whose calls TRL can read."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers, trainers

from benchmarks.versus import ours
from benchmarks.versus.workloads import Workload
from mtgrpo_jax.model.files.random_model import write_random_model
from mtgrpo_jax.model.files.source import find_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SFT = {"sft.steps": 16, "sft.batch_size": 4, "sft.learning_rate": 2e-3}
_SMALL_SFT = {"sft.steps": 120, "sft.batch_size": 4, "sft.learning_rate": 5e-3, "model.lora_rank": 0}
_SMALL_VOCAB = 768
_FIND_TRL = "import importlib.util as u; print(u.find_spec('trl').origin)"


def sft_export(workload: Workload, folder: Path, trl_python: Path) -> Path:
    """Made once for each set of demonstrations and settings."""
    trl = Path(subprocess.check_output([trl_python, "-c", _FIND_TRL], text=True).strip()).parent
    template = (trl / "chat_templates" / "qwen2_5.jinja").read_text(encoding="utf-8")
    settings = _SMALL_SFT if workload.small else _SFT
    recipe = json.dumps([MODEL, settings, template, workload.schemas(), workload.demonstrations()])
    folder = folder / f"sft-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not (folder / "run" / "summary.json").is_file():
        print("Teaching the model the format, once.", flush=True)
        base = folder / "base"
        base.mkdir(parents=True, exist_ok=True)
        if workload.small:
            _write_tiny_model(base, workload, template)
        else:
            _link_files(find_model(MODEL).weight_files()[0].parent, base)
        (base / "chat_template.jinja").write_text(template, encoding="utf-8")  # it goes before the tokenizer's own
        ours.train(workload, folder, {"model.name": base, "train.steps": 0, **settings})
    return folder / "run" / "export"


def _link_files(source: Path, folder: Path) -> None:
    for file in source.iterdir():
        if file.name != "chat_template.jinja":
            (folder / file.name).unlink(missing_ok=True)
            (folder / file.name).symlink_to(file.resolve())


def _write_tiny_model(folder: Path, workload: Workload, template: str) -> None:
    """Its tokens are whole phrases of the demonstrations, so that it learns them in seconds."""
    from transformers.utils.chat_template_utils import render_jinja_template

    write_random_model(folder, "llama", seed=0)
    texts, _ = render_jinja_template(workload.demonstrations(), tools=workload.schemas(), chat_template=template)
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    spec = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8")) | {"added_tokens": []}
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=_SMALL_VOCAB,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=32,
        show_progress=False,
    )
    tokenizer.train_from_iterator((text.replace(special[1], "\n").replace(special[2], "\n") for text in texts), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))

    config, tensors = json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
    config |= {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id(special[2])}
    rng, shape = np.random.default_rng(0), (config["vocab_size"], config["hidden_size"])
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = rng.normal(0, 0.05, shape).astype(np.float32)
    (folder / "model.safetensors").unlink()  # the tensors that were read may still map it
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
