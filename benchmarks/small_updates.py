"""Whether bfloat16 keeps what GRPO learns: `python -m benchmarks.small_updates WORKDIR`.

First SmolLM2-135M trains in bfloat16 with default settings on a one-token task, and transformers scores its adapter
and its export. Then the effect of `vllm_rounding`'s adapter, trained at 5e-6, is measured in the trainer, the embedded
sampler and the merged export.
"""

import argparse
import asyncio
import dataclasses
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import vllm_rounding
from benchmarks.vllm_rounding import MODEL, print_kept_share, rms, trainers_logprobs
from mtgrpo_jax import Episode, Trainer
from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.files.export import model_config, model_tensors, write_json, write_tensors
from mtgrpo_jax.model.files.load import load_adapter, load_weights
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.sampling.embedded.sampler import EmbeddedSampler
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling

QUESTIONS = [f"What is {a} times {b}?" for a in range(11, 31) for b in range(11, 31)]
TRAINING, HELD_OUT = [question for n, question in enumerate(QUESTIONS) if n % 3], QUESTIONS[::3]


def starts_with_digit(episode: Episode) -> bool:
    return episode.turns[0].text.isdigit()


def learn_with_defaults(workdir: Path) -> None:
    settings = {"model.dtype": "bfloat16", "rollout.max_turn_tokens": 1, "train.steps": 30}
    trainer = Trainer(
        MODEL, TRAINING, eval_tasks=HELD_OUT, rewards=[starts_with_digit], settings=settings, workdir=workdir
    )
    summary = trainer.train().summary
    print(f"The run's own evaluation: {summary['success_before']:.1%} to {summary['success_after']:.1%}")

    tokenizer = AutoTokenizer.from_pretrained(workdir / "export")
    prompts = [[{"role": "user", "content": question}] for question in HELD_OUT]
    ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    digits = [number for number in range(len(tokenizer)) if tokenizer.decode([number]).isdigit()]

    def report(name: str, model: Any) -> None:
        print(f"{name}: {next_logprobs(model, ids).exp()[:, digits].sum(-1).mean():.1%}")

    report("The base in float32", base := load(MODEL, torch.float32))
    report("The adapter in float32", peft.PeftModel.from_pretrained(base, workdir / "export" / "adapter"))
    report("The export in bfloat16", load(workdir / "export", torch.bfloat16))


def measure_small_adapter(workdir: Path) -> None:
    config, source = resolve(vllm_rounding.SETTINGS), find_model(MODEL)
    wide = make_spec(config.model, source.architecture, make_layout(config.mesh, source.architecture))
    narrow = dataclasses.replace(wide, dtype=jnp.dtype("bfloat16"))
    prompts = [ids[:-1] for ids in vllm_rounding.train(workdir)]
    adapter, base = (
        load_adapter(wide, workdir / "lora/export/adapter"),
        load_weights(narrow, source.weight_files(), seed=0),
    )

    # With the same random numbers most prompts get the same token before and after, and those are compared.
    sampler = EmbeddedSampler(narrow, config.rollout)
    before, after = (asyncio.run(sample(sampler, weights, prompts)) for weights in (base, base | adapter))
    alike = [n for n in range(len(prompts)) if before[n].ids == after[n].ids]
    sequences = [prompts[n] + before[n].ids for n in alike]

    def in_trainer(spec: ModelSpec) -> np.ndarray:
        return trainers_logprobs(spec, base | adapter, sequences) - trainers_logprobs(spec, base, sequences)

    def in_transformers(model: str | Path) -> np.ndarray:
        logprobs = next_logprobs(load(model, torch.bfloat16), [ids[:-1] for ids in sequences])
        return logprobs[range(len(sequences)), [ids[-1] for ids in sequences]].numpy()

    write_tensors(workdir / "merged_export", model_tensors(narrow, base | adapter))
    write_json(workdir / "merged_export" / "config.json", model_config(narrow, source.hf_config))
    exact = in_trainer(wide)
    effects = {
        "trainer": in_trainer(narrow),
        "embedded sampler": np.array([after[n].logprobs[0] - before[n].logprobs[0] for n in alike]),
        "merged export": in_transformers(workdir / "merged_export") - in_transformers(MODEL),
    }
    print(f"In float32 the adapter moves {len(exact)} log-probs by {rms(exact):.3f} (root mean square).")
    for name, effect in effects.items():
        print_kept_share(name, effect, exact)


async def sample(sampler: EmbeddedSampler, weights: Weights, prompts: list[list[int]]) -> list[Any]:
    sampler.set_weights(weights, 0)
    sampling = Sampling(max_tokens=1, temperature=1.0, top_p=1.0, stop_ids=frozenset())
    requests = (sampler.generate(EpisodeKey(0, "eval", 0, n, 0), ids, sampling) for n, ids in enumerate(prompts))
    generations = asyncio.gather(*requests)
    while not generations.done():
        sampler.work()
        await asyncio.sleep(0)
    return generations.result()


def load(model: str | Path, dtype: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


@torch.no_grad()
def next_logprobs(model: Any, prompts: list[list[int]]) -> Any:
    """The prompts all have one length."""
    return model(torch.tensor(prompts), logits_to_keep=1).logits[:, 0].float().log_softmax(-1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    folder = parser.parse_args().workdir.resolve()
    learn_with_defaults(folder / "defaults")
    measure_small_adapter(folder)
