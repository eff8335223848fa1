"""Our update against transformers', at the width of Qwen3.5-0.8B with four layers and random weights.

One case is a step of the quickstart, which `make quickstart` leaves in its work folder. The other shares nothing.
"""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax

from benchmarks.steps import read_groups
from benchmarks.turns import by_turns, warm_up
from benchmarks.versus import results
from benchmarks.versus.machine import HUGE_PAGES, REPOSITORY, unlock_mkl, versions
from benchmarks.versus.update import CASES, Case, our_update, random_group, torch_update
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.model.files.source import find_model

REPEATS = 2
SIZES = {"vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584, "head_dim": 256}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
SMALL = {"vocab_size": 50_000, "hidden_size": 32, "intermediate_size": 32, "head_dim": 32}
SMALL_HEADS = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}


def write_model(folder: Path, small: bool) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = (SMALL | SMALL_HEADS if small else SIZES) | HEADS
    config = transformers.Qwen3_5TextConfig(num_hidden_layers=4, tie_word_embeddings=True, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def compare(case: Case, groups: list[list[Episode]], model: Path, adapter: Path) -> dict[str, Any]:
    source = find_model(str(model))
    updates = {
        "ours": our_update(case, source, groups, adapter),
        "pytorch": torch_update(case, source, groups, adapter),
    }
    first = {name: warm_up(update) for name, update in updates.items()}
    sides = {name: times | first[name] for name, times in by_turns(updates, REPEATS).items()}
    print(adapter.name, sides, flush=True)
    tokens = sum(len(episode.token_ids) for group in groups for episode in group)
    return {"tokens": tokens, "speedup": sides["pytorch"]["update_s"] / sides["ours"]["update_s"]} | sides


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versus.recurrent", description=__doc__)
    results.add_arguments(parser)
    parser.add_argument("--episodes", type=Path, default=REPOSITORY / "runs/quickstart/episodes/step_000001.jsonl")
    parser.add_argument("--cases", nargs="+", choices=("quickstart", "unshared"), default=("quickstart", "unshared"))
    args = parser.parse_args()
    if "quickstart" in args.cases and not args.episodes.is_file():
        parser.error(f"{args.episodes} does not exist. Run `make quickstart` first, or give --episodes.")
    if not HUGE_PAGES.items() <= os.environ.items():  # glibc reads it only at a program's start
        os.execve(sys.executable, sys.orig_argv, os.environ | HUGE_PAGES)
    jax.config.update("jax_platforms", "cpu")
    unlocked = unlock_mkl()
    case, cases = CASES["short_rows"], {}
    with tempfile.TemporaryDirectory() as scratch:
        write_model(model := Path(scratch, "model"), args.small)
        for name in args.cases:
            groups = read_groups(args.episodes) if name == "quickstart" else [random_group(case, SMALL["vocab_size"])]
            cases[name] = compare(case, groups, model, Path(scratch, name))
    doubts = [
        f"In {name} the gradients' norms differ, so it is not the same update."
        for name, each in cases.items()
        if not math.isclose(each["ours"]["first_grad_norm"], each["pytorch"]["first_grad_norm"], rel_tol=2e-3)
    ]
    libraries = versions("jax", "torch", "transformers", "peft")
    section = {"doubts": doubts, "libraries": libraries, "mkl_unlocked": unlocked, "cases": cases}
    headlines = {f"recurrent_{name}_speedup_over_pytorch": each["speedup"] for name, each in cases.items()}
    results.write(args, "recurrent", headlines, section)


if __name__ == "__main__":
    main()
