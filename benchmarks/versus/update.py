"""Our update against the same update in PyTorch, on rows of random ids, which share nothing."""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.steps import grpo_step
from benchmarks.turns import Update, by_turns, warm_up
from benchmarks.versus import results
from benchmarks.versus.figures import needed_gflop
from benchmarks.versus.machine import HUGE_PAGES, ceiling_gflops, unlock_mkl, versions
from benchmarks.versus.start_model import MODEL
from benchmarks.versus.workloads import LEARNING_RATE, LORA_RANK
from mtgrpo_jax.config import resolve
from mtgrpo_jax.episode import Episode, Task, Turn
from mtgrpo_jax.learn.samples import target_columns, to_samples, without_zero_advantages
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.files.export import write_adapter
from mtgrpo_jax.model.files.load import load_weights
from mtgrpo_jax.model.files.random_model import write_random_model
from mtgrpo_jax.model.files.source import ModelSource, find_model
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout

REPEATS = 3


class Case(NamedTuple):
    rows: int
    length: int
    sampled: int  # tokens at the end of each row
    rank: int  # 0 trains all weights
    micro_batch_tokens: int  # of both sides


CASES = {
    "short_rows": Case(8, 304, 48, LORA_RANK, 2560),
    "long_rows": Case(2, 1792, 224, LORA_RANK, 3584),
    "all_weights": Case(8, 304, 48, 0, 2560),
}


def random_group(case: Case, vocab: int) -> list[Episode]:
    """Rewards are 0 and 1 by turns, so every row has an advantage."""
    rows = np.random.default_rng(0).integers(vocab, size=(case.rows, case.length))
    rows[:, 0] = range(case.rows)
    turns, logprobs = [Turn(case.length - case.sampled, case.length)], [0.0] * case.length
    return [
        Episode(Task("", []), index=n, token_ids=row.tolist(), logprobs=logprobs, turns=turns, reward=float(n % 2))
        for n, row in enumerate(rows)
    ]


def our_update(case: Case, source: ModelSource, groups: list[list[Episode]], adapter: Path) -> Update:
    """Leaves its first adapter in that folder, so that PyTorch starts from the same."""
    model = {"dtype": "float32", "lora_rank": case.rank, "recompute": False}
    config = resolve({"model": model, "algo.kl_coef": 0.0, "train.micro_batch_tokens": case.micro_batch_tokens})
    layout = make_layout(config.mesh, source.architecture)
    spec = make_spec(config.model, source.architecture, layout, value_head=False)
    learner = Learner(config, spec, load_weights(spec, source.weight_files(), seed=0))
    if case.rank:
        write_adapter(adapter, spec, learner.weights, base_name=source.name)

    def update() -> float:
        metrics = grpo_step(learner, groups, 1, LEARNING_RATE)
        jax.block_until_ready(learner.state)
        return metrics["grad_norm"]

    return update


def torch_update(case: Case, source: ModelSource, groups: list[list[Episode]], adapter: Path) -> Update:
    """As lean as plain PyTorch gets: no mask, no recomputation, and the head only where a token was sampled."""
    import peft  # only now, after `unlock_mkl`
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source.weight_files()[0].parent, dtype=torch.float32)
    if case.rank:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=LEARNING_RATE, weight_decay=0, fused=True)
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    config = resolve({"algo.kl_coef": 0.0})
    samples = without_zero_advantages(to_samples(groups, config), config.algo)
    rows = case.micro_batch_tokens // max(len(sample.token_ids) for sample in samples)

    def update() -> float:
        for first in range(0, len(samples), rows):
            batch = samples[first : first + rows]
            ids, sampled = (
                pad_sequence([torch.tensor(getattr(sample, name)) for sample in batch], batch_first=True)
                for name in ("token_ids", "sampled")
            )
            columns = {name: torch.tensor(column) for name, column in target_columns(batch).items()}
            hidden = decoder(input_ids=ids[:, :-1], use_cache=False).last_hidden_state[sampled[:, 1:]]
            logprobs = head(hidden).log_softmax(-1).gather(-1, ids[sampled][:, None].long())[:, 0]
            ratio, advantage = (logprobs - logprobs.detach()).exp(), columns["advantage"]
            objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            (-objective * columns["weight"]).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return float(norm)

    return update


def compare(case: Case, source: ModelSource, adapter: Path, ceiling: float) -> dict[str, Any]:
    group = random_group(case, source.architecture.vocab)
    needed = needed_gflop([each.record() for each in group], source.architecture, backward=True, rank=case.rank)
    updates = {
        "ours": our_update(case, source, [group], adapter),
        "pytorch": torch_update(case, source, [group], adapter),
    }
    first = {name: warm_up(update) for name, update in updates.items()}
    sides = {name: times | first[name] for name, times in by_turns(updates, REPEATS).items()}
    for name, side in sides.items():
        side["share_of_ceiling"] = needed / side["update_s"] / ceiling
        print(f"{case}, {name}: {side}", flush=True)
    return case._asdict() | {"speedup": sides["pytorch"]["update_s"] / sides["ours"]["update_s"]} | sides


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versus.update", description=__doc__)
    results.add_arguments(parser)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--stock-mkl", action="store_true", help="leave PyTorch's MKL as it is on an AMD CPU")
    args = parser.parse_args()
    if not HUGE_PAGES.items() <= os.environ.items():  # glibc reads it only at a program's start
        os.execve(sys.executable, sys.orig_argv, os.environ | HUGE_PAGES)
    jax.config.update("jax_platforms", "cpu")
    unlocked = not args.stock_mkl and unlock_mkl()
    ceiling, cases = ceiling_gflops(args.small), {}
    with tempfile.TemporaryDirectory() as scratch:
        if args.small:
            write_random_model(Path(scratch, "model"), "llama", seed=0)
        source = find_model(str(Path(scratch, "model")) if args.small else MODEL)
        for name in args.cases:
            case = Case(4, 30, 6, CASES[name].rank, 64) if args.small else CASES[name]
            cases[name] = compare(case, source, Path(scratch, name), ceiling)
    doubts = [f"{name} was left out." for name in CASES if name not in cases]
    for name, compared in cases.items():
        if not math.isclose(*(compared[side]["first_grad_norm"] for side in ("ours", "pytorch")), rel_tol=2e-3):
            doubts.append(f"In {name} the gradients' norms differ, so it is not the same update.")
    section = {
        "doubts": doubts,
        "model": "tiny" if args.small else MODEL,
        "libraries": versions("jax", "jaxlib", "flax", "torch", "transformers", "peft"),
        "mkl_unlocked": unlocked,
        "ceiling_gflops": ceiling,
        "cases": cases,
    }
    least = min(compared["speedup"] for compared in cases.values())
    stock = "stock_" * args.stock_mkl
    results.write(args, f"{stock}update", {f"least_update_speedup_over_{stock}pytorch": least}, section)


if __name__ == "__main__":
    main()
