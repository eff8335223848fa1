"""One update with LoRA: ours, by turns with lean PyTorch and with TRL's AsyncGRPOTrainer."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.agent_batch import distinct_tokens
from benchmarks.gpu_speed import Findings, workload
from benchmarks.gpu_speed.profile import costliest_kernels
from benchmarks.gpu_speed.worker import explain
from benchmarks.steps import grpo_step, sft_step
from benchmarks.turns import Update, by_turns, warm_up
from benchmarks.versus.figures import needed_gflop
from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.learn.advantages import grpo
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.spec import ModelSpec

LEARNING_RATE = 1e-6
SAME_NORM = {"float32": 2e-3, "bfloat16": 3e-2}  # how far rounding may move a gradient's norm
_ROUNDS, _SECONDS = 5, 10  # fewer rounds if they are long

Side = tuple[Update, dict[str, Any]]  # and how it is set up


def measure(model: str, batch: str, with_peers: bool = True, *, small: bool) -> Findings:
    hf_config = workload.hf_config(model, small)
    groups = workload.batch(batch, hf_config["vocab_size"], small)
    episodes = [episode for group in groups for episode in group]
    config, spec = workload.settle(hf_config, workload.update_settings(episodes))
    tokens = sum(len(episode.token_ids) for episode in episodes)
    needed = needed_gflop([each.record() for each in episodes], spec.architecture, backward=True, rank=spec.lora_rank)
    yield {"tokens": tokens, "distinct_tokens": distinct_tokens(episodes), "dtype": spec.dtype.name}

    updates, sides = dict[str, Update](), dict[str, dict[str, Any]]()
    notes, errors = list[str](), list[str]()
    makers = _sides(config, spec, hf_config, groups)
    for name in makers if with_peers else ["ours"]:
        try:
            update, setup = makers[name]()
            first = warm_up(update)
            updates[name], sides[name] = update, setup | first
        except Exception as error:
            if name != "ours" and isinstance(error, ModuleNotFoundError | UserError):
                notes.append(f"{name} is left out: {error}")
            else:
                errors.append(f"{name}: {explain(error)}")
        yield {"sides": sides, "notes": notes, "errors": errors}

    for name, times in by_turns(updates, 1 if small else _ROUNDS, _SECONDS).items():
        seconds = times["update_s"]
        sides[name] |= times | {"tokens_per_s": tokens / seconds, "needed_tflop_per_s": needed / 1e3 / seconds}
    speedups, mismatches = compare(sides, SAME_NORM[spec.dtype.name])
    yield {"sides": sides, "speedup_over": speedups, "errors": errors + mismatches}
    if "ours" in updates and sides["ours"]["update_s"] < _SECONDS / 2:
        yield costliest_kernels(updates["ours"])


def compare(sides: dict[str, dict[str, Any]], tolerance: float) -> tuple[dict[str, float], list[str]]:
    """How much faster we are than each other side, and which of them computed another gradient."""
    if not (ours := sides.get("ours")):
        return {}, []
    mismatches = [
        f"{name} has the gradient norm {side['first_grad_norm']:.4g} and we have {ours['first_grad_norm']:.4g}, "
        "so it is not the same update."
        for name, side in sides.items()
        if not math.isclose(side["first_grad_norm"], ours["first_grad_norm"], rel_tol=tolerance)
    ]
    return {name: side["update_s"] / ours["update_s"] for name, side in sides.items() if side is not ours}, mismatches


def _sides(
    config: Config, spec: ModelSpec, hf_config: dict[str, Any], groups: list[list[Episode]]
) -> dict[str, Callable[[], Side]]:
    """Each is made only once the ones before it have run, and so finds how much memory they have left."""
    learner = Learner(config, spec, workload.device_weights(spec))
    adapters = {name: np.array(weight) for name, weight in learner.state.trained.items()}  # before any update
    episodes = [episode for group in groups for episode in group]
    # One row has no group to be compared with. It takes SFT's step, whose gradient is that of an advantage of 1.
    alone = len(episodes) == 1
    advantages = [1.0] if alone else [float(turns[0]) for group in groups for turns in grpo(group, config.algo)]

    def ours() -> Side:
        setup = {
            "attention": spec.attention,
            "budget": config.train.budget,
            "recompute": spec.recompute,
            "keep_attention": spec.keep_attention,
            "tilings": dict(spec.variants),
        }

        def update() -> float:
            if alone:
                metrics = sft_step(learner, episodes, 1, LEARNING_RATE)
            else:
                metrics = grpo_step(learner, groups, 1, LEARNING_RATE)
            jax.block_until_ready(learner.state)
            setup["computed_tokens"] = int(metrics["tokens/padded"])
            return float(metrics["grad_norm"])

        return update, setup

    def model() -> Any:
        from benchmarks.gpu_speed.torch_model import TorchModel

        return TorchModel(hf_config, spec, learner.frozen, adapters, LEARNING_RATE)

    def pytorch() -> Side:
        from benchmarks.gpu_speed.torch_side import lean_update

        return lean_update(model(), episodes, advantages)

    def trl() -> Side:
        from benchmarks.gpu_speed.trl_side import trl_update

        return trl_update(model(), episodes, advantages, config.train.budget)

    return {"ours": ours, "pytorch": pytorch, "trl": trl}
