"""What the learner keeps between steps, and the batches that break other trainers."""

import jax
import numpy as np
import pytest
from tiny_models import awkward_groups, flat, make_learner, perturb, relative_error

from benchmarks.steps import grpo_samples, grpo_step, sft_step
from mtgrpo_jax.learn.passes import finish
from mtgrpo_jax.learn.update import grpo_objective

GROUPS = awkward_groups(3)
LORA = {"model.lora_rank": 4, "train.micro_batch_tokens": 1024}


def host(weights):
    return {name: np.array(weight) for name, weight in weights.items()}


@pytest.mark.parametrize(("kind", "share"), [("frozen", 0.0), ("copy", 1.0), ("average", 0.25)])
def test_the_reference_is_the_sft_model_and_moves_every_n_steps(tiny_model, kind, share):
    settings = {"algo.reference": kind, "algo.reference_every": 2, "algo.reference_mix": 0.25}
    learner = make_learner(tiny_model("qwen3"), LORA | settings | {"algo.kl_coef": 0.01})
    sft_step(learner, flat(GROUPS), 1, 1e-2)
    learner.start_grpo()
    after_sft = host(learner.state.trained)
    assert all("lora" in name for name in learner.reference)  # no second copy of the base
    assert grpo_step(learner, GROUPS, 1, 1e-2)["kl"] < 1e-9
    assert relative_error(learner.reference, after_sft) == 0
    assert grpo_step(learner, GROUPS, 2, 1e-2)["kl"] > 1e-3
    policy = host(learner.state.trained)
    assert relative_error(learner.reference, {n: share * policy[n] + (1 - share) * after_sft[n] for n in policy}) < 1e-6


def test_without_kl_there_is_no_reference_and_no_forward_pass(tiny_model, monkeypatch):
    learner = make_learner(tiny_model("qwen3"), LORA | {"algo.kl_coef": 0})
    monkeypatch.setattr("mtgrpo_jax.learn.step.predict", None)
    learner.start_grpo()
    metrics = grpo_step(learner, GROUPS, 1, 1e-2)
    assert learner.reference is None
    assert metrics["grad_norm"] > 0
    assert metrics["clipped"] == 0


def test_critic_warm_up_trains_only_the_value_head(tiny_model):
    settings = {"algo.advantage": "gae", "algo.critic_warmup": 8, "algo.kl_coef": 0, "optim.weight_decay": 0.1}
    learner = perturb(make_learner(tiny_model("qwen3"), LORA | settings), 0.001)
    before = host(learner.state.trained)
    steps = [grpo_step(learner, GROUPS, step, 5e-3) for step in range(1, 9)]
    assert {n for n, w in host(learner.state.trained).items() if (w != before[n]).any()} == {
        "value_head.weight",
        "value_head.bias",
    }
    assert steps[-1]["value/loss"] < steps[0]["value/loss"]
    assert not grpo_objective(learner.config, 9).only_value_head


def test_a_batch_with_nothing_to_train_changes_nothing(tiny_model):
    learner = make_learner(tiny_model("qwen3"), LORA)
    before = host(learner.state.trained)
    assert grpo_step(learner, [GROUPS[3]], 1, 1e-2) == {"loss": 0, "grad_norm": 0, "tokens/computed": 0}
    assert relative_error(learner.state.trained, before) == 0


def test_an_update_that_is_not_finite_is_skipped_and_counted(tiny_model):
    learner = make_learner(tiny_model("qwen3"), LORA | {"algo.kl_coef": 0})
    groups = awkward_groups(3)
    groups[0][0].reward = float("nan")
    before = jax.tree.map(np.array, learner.state)
    assert grpo_step(learner, groups, 1, 1e-2)["updates/skipped"] == 1
    jax.tree.map(np.testing.assert_array_equal, learner.state, before)
    assert grpo_step(learner, GROUPS, 2, 1e-2)["updates/skipped"] == 0


def test_lora_dropout_acts_in_sft_only_and_differs_by_step(tiny_model):
    plain, dropping = (
        perturb(make_learner(tiny_model("qwen3"), LORA | {"algo.kl_coef": 0, "sft.lora_dropout": rate}), 0.1)
        for rate in (0, 0.5)
    )
    losses = [sft_step(dropping, flat(GROUPS), step, 0.0)["loss"] for step in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2] != sft_step(plain, flat(GROUPS), 2, 0.0)["loss"]
    assert grpo_step(dropping, GROUPS, 1, 0.0) == grpo_step(plain, GROUPS, 1, 0.0)


def test_an_update_yields_before_each_micro_batch_and_may_be_dropped_until_it_changes_the_weights(tiny_model):
    learner = make_learner(tiny_model("qwen3"), LORA | {"algo.kl_coef": 0, "algo.passes": 2})
    before, seen = host(learner.state.trained), []

    def note(can_stop):
        seen.append((can_stop, relative_error(learner.state.trained, before) == 0))

    finish(learner.update(grpo_samples(learner, GROUPS), 1, 1e-2), note)
    assert seen == [(True, True), (True, True), (False, False)]  # old log-probs, the first pass, the second
