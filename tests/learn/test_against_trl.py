"""Our losses against TRL's own `_compute_loss`, on the same log-probs."""

import collections
import dataclasses
import types

import jax
import numpy as np
import pytest
import torch
from trl import GRPOTrainer

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.config import resolve
from mtgrpo_jax.learn.losses import Objective, Predictions, Targets, target_losses
from mtgrpo_jax.learn.samples import target_columns, to_samples

LONGEST = 12
CASES = {
    "token mean": ({}, {"loss_type": "bnpo"}),
    "episode mean": ({"algo.denominator": "episode"}, {"loss_type": "grpo"}),
    "dapo": ({"algo.preset": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28, "beta": 0.0}),
    "dr_grpo": ({"algo.preset": "dr_grpo"}, {"loss_type": "dr_grpo", "beta": 0.0}),
    "cispo": ({"algo.preset": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0, "beta": 0.0}),
    "gspo": (
        {"algo.preset": "gspo"},
        {"importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4, "beta": 0.0},
    ),
    "entropy": ({"algo.denominator": "episode", "algo.entropy_coef": 0.3}, {"entropy_coef": 0.3}),
    "stale sampler": ({"rollout.engine": "vllm"}, {"loss_type": "bnpo", "use_vllm": True}),
}


def trl_loss(new, entropy, inputs, options):
    """Calls the trainer's method on an object that has only the attributes that it reads."""
    attributes = {
        "loss_type": "grpo",
        "epsilon_low": 0.2,
        "epsilon_high": 0.2,
        "beta": 0.01,
        "importance_sampling_level": "token",
        "entropy_coef": 0.0,
        "_entropy_bonus_enabled": "entropy_coef" in options,
        "use_adaptive_entropy": False,
        "use_vllm": False,
        "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_importance_sampling_clip_min": None,
        "vllm_importance_sampling_clip_max": 2.0,
        "max_completion_length": LONGEST,
        "top_entropy_quantile": 1.0,
        "off_policy_mask_threshold": None,
        "aux_loss_enabled": False,
        "current_gradient_accumulation_steps": 1,
        "model": types.SimpleNamespace(training=True),
        "args": types.SimpleNamespace(delta=None, use_bias_correction_kl=False, steps_per_generation=1),
        "accelerator": types.SimpleNamespace(
            gather=lambda x: x, reduce=lambda x, reduction: x, num_processes=1, sync_gradients=True, device="cpu"
        ),
        "_metrics": {"train": collections.defaultdict(list)},
        "_get_per_token_logps_and_entropies": lambda *_, **__: (new, entropy, None),
    }
    return GRPOTrainer._compute_loss(types.SimpleNamespace(**attributes | options), None, inputs)


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_trl(case):
    settings, options = CASES[case]
    as_in_trl = {"algo.kl_coef": options.get("beta", 0.01), "algo.trust_region": 0}
    config = resolve({"rollout.max_turns": 1, "rollout.max_turn_tokens": LONGEST} | as_in_trl | settings)
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, LONGEST + 1, 16)
    mask = np.arange(LONGEST) < lengths[:, None]
    old = rng.normal(-3, 0.5, mask.shape).astype(np.float32)
    new, reference, sampler, entropy = old + rng.normal(0, 0.9, (4, *mask.shape)).astype(np.float32)
    group = [
        Episode(
            Task("", []), token_ids=[0] * LONGEST, logprobs=row.tolist(), turns=[Turn(0, length)], reward=rng.random()
        )
        for row, length in zip(sampler, lengths, strict=True)
    ]
    samples = to_samples([group], config)
    columns = target_columns(samples) | {"old_logprobs": old[mask]}
    columns |= {"reference_logprobs": reference[mask]} if config.algo.kl_coef else {}
    names = {field.name for field in dataclasses.fields(Objective)} & vars(config.algo).keys()
    objective = Objective(**{name: getattr(config.algo, name) for name in names}, correct_sampler="use_vllm" in options)

    def ours(new, entropy):
        targets = Targets(**{name: column[None] for name, column in columns.items()})
        predictions = Predictions(new[mask][None], entropy[mask][None], None)
        losses, metrics = target_losses(objective, predictions, targets, np.nonzero(mask)[0][None])
        return (losses * targets.weight).sum(), metrics["clipped"].mean()

    (value, clipped), gradients = jax.jit(jax.value_and_grad(ours, (0, 1), has_aux=True))(new, entropy)
    leaves = [torch.tensor(x, requires_grad=True) for x in (new, entropy)]
    inputs = dict.fromkeys(
        ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), torch.tensor(mask).long()
    ) | {
        "advantages": torch.tensor([sample.advantage[0] for sample in samples]),
        "old_per_token_logps": torch.tensor(old),
        "ref_per_token_logps": torch.tensor(reference),
        "sampling_per_token_logps": torch.tensor(sampler),
        "num_items_in_batch": torch.tensor(float(mask.sum())),
    }
    theirs = trl_loss(*leaves, inputs, options)
    assert 0 < clipped < 1
    assert float(value) == pytest.approx(theirs.item(), rel=1e-4)
    for got, wanted in zip(gradients, torch.autograd.grad(theirs, leaves, materialize_grads=True), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-8)
