"""The gradient is the same on trees and on unshared rows, for any split, on either route and on any mesh."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import awkward_groups, build_model, flat, make_learner, perturb, random_groups, relative_error

from benchmarks.steps import sft_step
from mtgrpo_jax.learn import step
from mtgrpo_jax.learn.losses import Objective, Targets
from mtgrpo_jax.learn.passes import finish
from mtgrpo_jax.learn.samples import (
    needs_predictions,
    target_columns,
    to_samples,
    with_predictions,
    without_zero_advantages,
)
from mtgrpo_jax.learn.trees import Buckets, Shape, empty_trees, pack
from mtgrpo_jax.learn.update import grpo_objective

MESH = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}
LOSSES = {
    "clip": {"algo.entropy_coef": 0.1, "algo.kl_coef": 0.01, "algo.denominator": "prompt"}
    | {"rollout.max_staleness": 1, "algo.trust_region": 0.002},
    "gspo": {"algo.preset": "gspo", "algo.clip_low": 0.05, "algo.clip_high": 0.05, "model.lora_rank": 4},
    "cispo": {"algo.preset": "cispo", "algo.clip_high": 0.2, "algo.denominator": "constant", "model.lora_rank": 4},
    "gae": {"algo.advantage": "gae", "algo.denominator": "episode", "model.lora_rank": 4},
}


def gradient(folder, loss, seed, split, settings=(), **options):
    """Of a batch's second update, so that clipping acts. `split` makes the micro-batches."""
    learner = make_learner(folder, LOSSES[loss] | dict(settings), **options)
    perturb(learner, seed=1).start_grpo()
    groups, temperature = awkward_groups(seed), learner.config.rollout.temperature

    def packed(samples):
        return split(samples, trees=learner.spec.layout.trees, rows=learner.spec.attention != "blockwise")

    samples = without_zero_advantages(to_samples(groups, learner.config), learner.config.algo)
    batches = packed(samples)
    old = functools.partial(perturb(learner, seed=2).passes.predict, batches, learner.weights, temperature)
    if needs_predictions(learner.config):
        samples = with_predictions(samples, finish(old()), list(itertools.chain(*groups)), learner.config.algo)
    columns = target_columns(samples)
    finish(learner.add_logprobs(columns, batches, needs_old=True))
    objective = grpo_objective(learner.config, 1)
    result, metrics = finish(perturb(learner, seed=3).accumulate(columns, batches, objective, 0.7, 1))
    assert 0 < metrics["clipped"] < 1
    assert loss != "clip" or 0 < metrics["trust_region/masked"] < 1
    return result


def in_parts(parts_of, budget=16):
    """Packs each part of the episodes by itself."""

    def split(episodes, **options):
        counts, batches = np.array([sample.sampled.sum() for sample in episodes]), []
        places = np.split(np.arange(counts.sum()), np.cumsum(counts)[:-1])
        for part in parts_of(len(episodes)):
            own = np.concatenate([places[n] for n in part])
            for batch in pack([episodes[n] for n in part], budget=budget, **options):
                batches.append(batch._replace(places=np.where(batch.places >= 0, own[batch.places], -1)))
        return [padded(batch, 96) for batch in batches]

    return split


def padded(batch, nodes):
    """All in one shape, which saves compiling."""
    empty = batch._replace(trees=empty_trees(Shape(nodes), 1), places=np.full((1, Shape(nodes).targets), -1))
    for target, source in zip(jax.tree.leaves(empty[:2]), jax.tree.leaves(batch[:2]), strict=True):
        target[tuple(map(slice, source.shape))] = source
    return empty


def one_tree(episodes, **options):
    return pack(episodes, budget=512, **options)


UNSHARED = in_parts(lambda count: [[n] for n in range(count)])


@pytest.fixture(scope="module")
def on_rows(tiny_model):
    return functools.cache(lambda loss, seed: gradient(tiny_model("qwen3"), loss, seed, UNSHARED))


@pytest.mark.parametrize("loss", LOSSES)
def test_trees_give_the_gradient_of_unshared_rows(tiny_model, on_rows, loss):
    assert relative_error(gradient(tiny_model("qwen3"), loss, 0, one_tree), on_rows(loss, 0)) < 1e-5


@pytest.mark.parametrize("loss", LOSSES)
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2), shuffle=st.randoms(use_true_random=False), parts=st.integers(1, 8))
def test_any_split_gives_the_same_gradient(tiny_model, on_rows, loss, seed, shuffle, parts):
    def split(episodes, **options):
        order = shuffle.sample(range(len(episodes)), len(episodes))
        return in_parts(lambda _: np.array_split(order, parts), budget=96)(episodes, **options)

    assert relative_error(gradient(tiny_model("qwen3"), loss, seed, split), on_rows(loss, seed)) < 1e-5


@pytest.mark.parametrize("loss", LOSSES)
def test_a_mesh_gives_the_gradient_of_one_device(tiny_model, on_rows, loss):
    assert relative_error(gradient(tiny_model("qwen3"), loss, 0, one_tree, MESH, devices=8), on_rows(loss, 0)) < 1e-5


@pytest.mark.soak
@pytest.mark.parametrize(("loss", "attention"), [("gspo", "blockwise"), ("gae", "xla")])
def test_so_do_trees_whose_tokens_are_split(tiny_model, on_rows, loss, attention):
    """Four devices share two key-value heads, and an episode's ratio is a mean over all of them."""
    mesh = {"mesh.fsdp": 2, "mesh.context": 4}
    result = gradient(tiny_model("qwen3"), loss, 0, one_tree, mesh, devices=8, attention=attention)
    assert relative_error(result, on_rows(loss, 0)) < 1e-5


@pytest.mark.soak
def test_in_bfloat16_split_tokens_add_no_error(tiny_model, on_rows):
    def error(devices):
        settings = {"model.dtype": "bfloat16", "mesh.context": devices}
        result = gradient(tiny_model("qwen3"), "cispo", 0, one_tree, settings, devices=devices)
        return relative_error(result, on_rows("cispo", 0))

    assert error(4) < 1.3 * error(1) < 0.2


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(budget=st.integers(16, 200_000), context=st.integers(2, 16))
def test_the_devices_on_context_divide_every_bucket_and_the_budget_fits_the_largest(budget, context):
    buckets = Buckets(budget, 0, context=context)
    assert all(nodes % (16 * context) == 0 for nodes in (*buckets.sizes, buckets.stride))
    assert budget <= buckets.sizes[-1] < budget + 128 * context


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "loss", "settings"),
    [
        ("gpt_oss", "clip", {}),
        ("qwen3_moe", "gspo", {"model.quantise": "nf4", "model.lora_targets": ("v_proj", "experts")}),
    ],
)
def test_a_mixture_gives_the_gradient_of_unshared_rows_on_trees_over_a_mesh(tiny_model, family, loss, settings):
    wanted = gradient(tiny_model(family), loss, 0, UNSHARED, settings)
    trees = functools.partial(pack, budget=96)
    assert relative_error(gradient(tiny_model(family), loss, 0, trees, MESH | settings, devices=8), wanted) < 1e-5


def test_the_row_route_gives_the_same_gradient_on_a_mesh_without_recomputation(tiny_model, on_rows):
    result = gradient(tiny_model("qwen3"), "clip", 0, one_tree, MESH, devices=8, attention="xla", recompute=False)
    assert relative_error(result, on_rows("clip", 0)) < 1e-5


@pytest.mark.slow
def test_each_device_holds_its_share_and_does_at_most_a_quarter_of_the_work(tmp_path):
    folder = build_model(tmp_path, "qwen3", hidden_size=256, intermediate_size=512, vocab_size=2048)
    flops = {}
    for devices, mesh in ((1, {}), (8, MESH)):
        learner = make_learner(folder, mesh | {"algo.kl_coef": 0.01}, devices=devices)
        batch = empty_trees(Shape(256), 4), Targets(np.zeros((4, Shape(256).targets), np.float32))
        arguments = learner.state.trained, learner.state.trained, {}, *learner.spec.layout.put(batch, "trees")
        lowered = step.accumulate.lower(learner.spec, Objective("sft"), *arguments, 1.0, np.zeros(2, np.uint32))
        flops[devices] = lowered.compile().cost_analysis()["flops"]
    assert flops[8] <= flops[1] / 4

    sft_step(learner, flat(random_groups(0)), 1, 1e-3)
    learner.start_grpo()
    for arrays in (learner.state.trained, learner.state.optimiser, learner.reference):
        leaves = jax.tree.leaves(arrays)
        held = sum(math.prod(leaf.addressable_shards[0].data.shape) for leaf in leaves)
        assert held / sum(leaf.size for leaf in leaves) == pytest.approx(1 / 4, abs=0.005)  # fsdp x tensor


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 10**6), budget=st.integers(16, 600), trees=st.integers(1, 4), rows=st.booleans())
def test_every_target_sees_exactly_its_episodes_prefix(seed, budget, trees, rows):
    episodes = flat(random_groups(seed, longest_turn=30))
    found = {}
    for batch in pack(episodes, budget=budget, trees=trees, rows=rows):
        for t, target in zip(*np.nonzero(batch.places >= 0), strict=True):
            tree = jax.tree.map(lambda x: x[t], batch.trees)  # noqa: B023
            edge = tree.target_edges[target]
            node = tree.edge_nodes[edge]
            seen = np.flatnonzero(tree.visibility.subtree_end[: node + 1] > node)
            assert edge < tree.edge_count
            assert tree.positions[seen].tolist() == list(range(len(seen)))
            if rows:
                row, depth = divmod(tree.visibility.node_places[node], tree.visibility.row_nodes.shape[1])
                assert tree.visibility.row_nodes[row, : depth + 1].tolist() == seen.tolist()
                assert depth < tree.visibility.row_lengths[row]
            assert batch.places[t, target] not in found
            found[batch.places[t, target]] = [*tree.tokens[seen], tree.edge_ids[edge]]
    wanted = [episode.token_ids[: at + 1] for episode in episodes for at in episode.sampled_positions]
    assert found == dict(enumerate(wanted))


def test_a_tree_holds_each_distinct_token_once():
    episodes = flat(random_groups(0))
    (batch,) = pack(episodes, budget=256, trees=1, rows=False)
    assert batch.nodes == len({tuple(e.token_ids[:n]) for e in episodes for n in range(1, len(e.token_ids))})


def test_shapes_are_few():
    batches = flat(
        pack(flat(random_groups(n, (4,) * (1 + n % 30), 40)), budget=1024, trees=1, rows=False) for n in range(60)
    )
    assert len({batch.trees.tokens.shape for batch in batches}) <= 5


def test_a_large_tree_whose_adapters_are_merged_gives_the_same_gradient(tiny_model, on_rows):
    def large(episodes, **options):
        return [padded(batch, 1024) for batch in one_tree(episodes, **options)]

    assert relative_error(gradient(tiny_model("qwen3"), "cispo", 0, large), on_rows("cispo", 0)) < 1e-5
