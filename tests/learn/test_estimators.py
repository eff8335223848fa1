"""Advantages, GAE and the schedule against plain versions."""

import dataclasses

import numpy as np
import plain_algorithms as plain
import pytest
import torch
import transformers
from branched_episodes import branched_groups, in_turn_order
from tiny_models import awkward_groups, flat

from mtgrpo_jax.config import resolve
from mtgrpo_jax.learn.advantages import has_signal, normalised
from mtgrpo_jax.learn.gae import advantages_and_returns, explained_variance
from mtgrpo_jax.learn.losses import Predictions
from mtgrpo_jax.learn.optimiser import learning_rate
from mtgrpo_jax.learn.samples import (
    minibatches,
    note_advantages,
    sampled_counts,
    target_columns,
    to_samples,
    with_predictions,
    without_zero_advantages,
)


def planned(groups, settings):
    return [target_columns(part) for part in minibatches(to_samples(groups, resolve(settings)))]


@pytest.mark.parametrize("kind", ["grpo", "outcome", "turn"])
@pytest.mark.parametrize(("scale", "alpha"), [(True, 1.0), (False, 0.7)])
def test_group_advantages_match_their_formulas(kind, scale, alpha):
    for seed in range(20):
        groups = awkward_groups(seed)
        settings = {"algo.advantage": kind, "algo.scale_rewards": scale, "algo.turn_discount": alpha}
        (update,) = planned(groups, settings)
        wanted = flat(flat(plain.advantages(group, kind, scale, alpha) for group in groups))
        np.testing.assert_allclose(update["advantage"], wanted, atol=1e-9)


def test_equal_rewards_give_exactly_zero():
    assert not normalised([0.1] * 7, scale=True).any()
    assert not normalised([0.1 + 0.2, 0.3], scale=True).any()
    mixed, single, equal, lost, *_ = awkward_groups(0)
    assert [has_signal(group, resolve().algo) for group in (mixed, single, equal, lost)] == [True, False, False, False]


def test_without_turn_rewards_turn_is_outcome():
    groups = awkward_groups(1)
    for turn in flat(episode.turns for episode in flat(groups)):
        turn.reward = 0.0
    (turn,), (outcome,) = (planned(groups, {"algo.advantage": kind}) for kind in ("turn", "outcome"))
    assert turn["advantage"].any()
    np.testing.assert_array_equal(turn["advantage"], outcome["advantage"])


def test_a_cut_off_episode_can_leave_the_loss_but_stays_in_its_groups_statistics():
    group = awkward_groups(2)[-1]
    group[0].end_reason = "max_turn_tokens"
    (update,) = planned([group], {"algo.drop_cut_off": True})
    np.testing.assert_allclose(update["advantage"], flat(plain.advantages(group, "grpo")[1:]))
    assert update["weight"].sum() == pytest.approx(1)


@pytest.mark.parametrize("per", ["token", "turn"])
def test_gae_matches_the_sum_of_discounted_errors(per):
    algo = resolve({"algo.gamma": 0.9, "algo.gae_lambda": 0.8, "algo.discount_per": per}).algo
    for seed in range(10):
        episodes = [episode for episode in flat(awkward_groups(seed)) if episode.scored]
        counts = sampled_counts(episodes)
        values = np.random.default_rng(seed).normal(size=counts.sum()).astype(np.float32)
        split = np.split(values, np.cumsum(counts)[:-1])
        wanted = flat(plain.gae(episode, own, 0.9, 0.8, per) for episode, own in zip(episodes, split, strict=True))
        advantages, returns = advantages_and_returns(episodes, values, algo)
        np.testing.assert_allclose(advantages, wanted, atol=1e-5)
        np.testing.assert_allclose(returns, wanted + values, atol=1e-5)


@pytest.mark.parametrize("kind", ["grpo", "outcome", "turn", "gae"])
def test_credit_follows_the_turns_across_sequences_and_each_token_is_trained_once(kind):
    def predict(samples):
        values = np.sin(np.concatenate([sample.token_ids[sample.sampled] for sample in samples]), dtype=np.float32)
        return Predictions(values, values, values)

    for seed in range(5):
        groups = branched_groups(seed)
        config = resolve({"algo.advantage": kind, "algo.turn_discount": 0.7})
        samples = to_samples(groups, config)
        samples = with_predictions(samples, predict(samples), flat(groups), config.algo)
        note_advantages(flat(groups), samples)
        scored = [episode for episode in flat(groups) if episode.scored]
        if kind == "gae":
            values = [np.sin(in_turn_order(e, [each.token_ids for each in e.sequences])) for e in scored]
            wanted = np.array(flat(plain.gae(e, v, 0.99, 0.95, "token") for e, v in zip(scored, values, strict=True)))
            wanted = (wanted - wanted.mean()) / wanted.std()
        else:
            wanted = flat(flat(plain.advantages(group, kind, True, 0.7) for group in groups))
        noted = flat(in_turn_order(e, [each.advantages for each in e.sequences]) for e in scored)
        np.testing.assert_allclose(noted, wanted, atol=1e-5)
        everywhere = flat(each.advantages for episode in flat(groups) for each in episode.sequences)
        assert np.count_nonzero(everywhere) == np.count_nonzero(noted)
        assert sum(sample.sampled.sum() for sample in samples) == len(wanted)


def test_an_episodes_sequences_stay_together_when_only_some_have_an_advantage():
    first, _ = group = [episode for episode in flat(branched_groups(0)) if len(episode.branches) == 1][:2]
    for episode in group:
        episode.reward = 1.0
        for turn in episode.turns:
            turn.reward = float(turn is first.turns[0])
    config = resolve({"algo.advantage": "turn", "algo.preset": "gspo"})
    samples = without_zero_advantages(to_samples([group], config), config.algo)
    kept = [(sample.episode, sample.sequence, sample.advantage.any()) for sample in samples]
    assert kept == [(0, 0, True), (0, 1, False), (1, 0, True), (1, 1, False)]


def test_episodes_without_an_advantage_go_unless_another_term_needs_them_or_none_would_be_left():
    mixed, _, equal, *_ = awkward_groups(0)
    again = [dataclasses.replace(episode, group=99) for episode in equal]

    def kept(groups, settings):
        config = resolve(settings)
        return {sample.group for sample in without_zero_advantages(to_samples(groups, config), config.algo)}

    assert kept([equal, mixed], {}) == {mixed[0].group}
    assert kept([equal, mixed], {"algo.kl_coef": 0.01}) == {equal[0].group, mixed[0].group}
    assert kept([equal, again], {}) == {equal[0].group}


def test_explained_variance():
    returns = np.array([0.0, 2.0, 4.0])
    assert [explained_variance(values, returns) for values in (returns, returns / 2, returns * 0)] == [1, 0.75, 0]


@pytest.mark.parametrize("decay", ["linear", "cosine"])
def test_the_rate_warms_up_and_then_decays_as_in_transformers(decay):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (theirs,) = transformers.get_scheduler(decay, optimiser, num_warmup_steps=4, num_training_steps=12).lr_lambdas
    ours = [learning_rate(step, peak=2.0, warmup=4, total=12, decay=decay) for step in range(1, 13)]
    np.testing.assert_allclose(ours, [0.5, 1, 1.5, 2] + [2 * theirs(step) for step in range(4, 12)])
