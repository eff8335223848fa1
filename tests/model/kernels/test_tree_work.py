"""How attention's work is shared out: over a card's multiprocessors, and between the tree kernel and cuDNN."""

import dataclasses
import heapq
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from generating import as_if_on_gpu
from published_models import MODELS
from running import REPOSITORY, environment
from tiny_models import VOCAB, flat, make_learner, perturb, random_groups, relative_error

from benchmarks.agent_batch import agent_episodes
from benchmarks.steps import clip_gradient
from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.config import resolve
from mtgrpo_jax.learn.trees import pack
from mtgrpo_jax.model import attention
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.checks import comparison
from mtgrpo_jax.model.checks import tree_attention as checks
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.kernels import tree_attention
from mtgrpo_jax.model.kernels.launch import shared_bytes
from mtgrpo_jax.model.sharding import Layout, make_layout

MULTIPROCESSORS = 132  # of an H100, each of which holds one program
OVERHEAD_TURNS = 8  # for a program to load its keys and store its results


def on_h100(monkeypatch, model, settings=(), devices=1):
    monkeypatch.setattr(Layout, "capability", 90)
    config, architecture = resolve(dict(settings)), Architecture.from_hf(MODELS[model][0])
    on_cpu = make_spec(config.model, architecture, make_layout(config.mesh, architecture, jax.devices()[:devices]))
    return make_spec(config.model, architecture, as_if_on_gpu(on_cpu).layout)


def finish_over_even_share(spec, subtree_end, parts):
    """Programs of `tree_d_keys` start in the grid's order, each on the first multiprocessor that is free."""
    heads, kv_heads = attention.device_heads(spec)
    bounds = jax.jit(lambda ends: tree_attention.schedule(attention.kernel_tilings(spec), ends))(subtree_end).lists[2][
        1
    ]
    turns = np.diff(bounds[0]) * (heads // kv_heads)  # of each block, without and with a mask
    free_at = [0] * MULTIPROCESSORS
    for block in turns:
        for part in list(range(parts)) * kv_heads:
            own = np.sum(block * (part + 1) // parts - block * part // parts)
            heapq.heapreplace(free_at, free_at[0] + own + OVERHEAD_TURNS)
    return max(free_at) / (turns.sum() * kv_heads / MULTIPROCESSORS)


@pytest.mark.parametrize(
    ("model", "settings", "devices"),
    [
        ("Qwen/Qwen2.5-1.5B-Instruct", {}, 1),
        ("Qwen/Qwen3.5-0.8B", {}, 1),
        ("Qwen/Qwen3-8B", {"mesh.tensor": 2, "mesh.context": 2}, 4),
    ],
)
def test_the_keys_gradient_keeps_a_card_busy_with_two_key_value_heads(monkeypatch, model, settings, devices):
    spec = on_h100(monkeypatch, model, settings, devices)
    batch = pack(flat(agent_episodes()), budget=16384, trees=1, rows=False)[0]
    ends = batch.trees.visibility.subtree_end
    assert (attention.device_heads(spec)[1], ends.size) == (2, 16384)
    whole, cut = (finish_over_even_share(spec, ends, parts) for parts in (1, attention.key_parts(spec)))
    assert cut <= 1.5 < whole


def lone_episodes(lengths):
    """Each starts with an id of its own, so they share nothing."""
    rng = np.random.default_rng(0)
    return [
        Episode(Task("", []), 0, n, [], [n, *rng.integers(0, VOCAB, size - 1).tolist()], [-6.0] * size,
                [Turn(size // 2, size)], reward=float(n % 2))
        for n, size in enumerate(lengths)
    ]  # fmt: skip


def marked(episodes, trees=1):
    batches = pack(episodes, budget=128, trees=trees, rows=False)
    return [(batch.trees.tokens.shape[1], batch.chains) for batch in batches]


def test_only_large_chains_are_marked():
    assert marked(lone_episodes([150, 125, 95])) == [(192, True), (128, True), (96, True)]
    assert marked(lone_episodes([50])) == [(64, False)]
    assert marked(lone_episodes([125, 95, 60, 60])) == [(128, True), (128, False), (96, False)]
    assert marked(lone_episodes([125, 60, 60]), trees=2) == [(128, False)]


def test_a_marked_tree_is_a_chain_and_fills_the_budget_where_other_trees_fork():
    sizes_beside_forks = set()
    for seed in range(40):
        batches = pack(flat(random_groups(seed, longest_turn=10 + seed)), budget=128, trees=1, rows=False)
        is_chain = [batch.trees.positions[0, : batch.nodes].tolist() == list(range(batch.nodes)) for batch in batches]
        assert all(chain for chain, batch in zip(is_chain, batches, strict=True) if batch.chains)
        if not all(is_chain):
            sizes_beside_forks |= {batch.trees.tokens.size for batch in batches if batch.chains}
    assert min(sizes_beside_forks) == 128


@pytest.mark.slow
def test_chains_give_the_same_gradient_and_logprobs_through_the_causal_kernel(tiny_model, monkeypatch):
    lengths, causal, results = [], attention.chain_attention, []
    monkeypatch.setattr(attention, "chain_attention", lambda *x: lengths.append(x[1].shape[1]) or causal(*x))
    episodes = lone_episodes([96, 90])
    for chain_kernel in (False, True):
        settings = {"train.micro_batch_tokens": 96, "mesh.context": 2}
        learner = perturb(make_learner(tiny_model("qwen3"), settings, devices=2, chain_kernel=chain_kernel))
        results.append(clip_gradient(learner, [episodes])[0] | {"logprobs": learner.logprobs(episodes, 1.0)})
        assert set(lengths) == ({128} if chain_kernel else set())
    for name in results[0]:
        if not name.endswith("k_proj.bias"):  # whose gradient is nearly zero
            assert relative_error({name: results[1][name]}, {name: results[0][name]}) < 1e-4, name


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
def test_the_causal_kernel_passes_its_check_unless_it_is_wrong(tiny_model, monkeypatch, dtype):
    spec = make_learner(tiny_model("qwen3"), {"model.dtype": dtype}).spec
    assert checks.chain_error(spec) < comparison.tolerance(spec)
    monkeypatch.setattr(attention, "chain_attention", lambda _, *x: jax.nn.dot_product_attention(*x))
    assert checks.chain_error(spec) > comparison.tolerance(spec)


@pytest.mark.slow
@pytest.mark.parametrize("name", checks.TRIALS)
def test_a_trial_runs_one_kernel_and_gives_the_same_with_each_tiling(tiny_model, monkeypatch, name):
    for constant, nodes in (("_TRIAL_NODES", 256), ("_TRIAL_PROMPT", 70), ("_TRIAL_EPISODE", 50)):
        monkeypatch.setattr(checks, constant, nodes)
    spec, launched, launch = make_learner(tiny_model("qwen3")).spec, [], tree_attention.launch
    tilings = tree_attention.tilings  # the interpreter needs float32, which has only one tiling
    monkeypatch.setattr(tree_attention, "tilings", lambda _, dim, __, variants: tilings(90, dim, "bfloat16", variants))
    monkeypatch.setattr(tree_attention, "launch", lambda *x, **k: launched.append(x) or launch(*x, **k))
    results = []
    for variant in range(3):
        function, arguments = checks.TRIALS[name](dataclasses.replace(spec, variants=((name, variant),)))
        results.append(dict(enumerate(jax.jit(function)(*arguments))))
    assert [call[0].__name__ for call in launched] == [name] * 3
    assert len({call[3] for call in launched}) == 3
    assert max(relative_error(other, results[0]) for other in results[1:]) < 1e-4


@pytest.mark.soak
@pytest.mark.parametrize("capability", [80, 90])
def test_the_other_tilings_fit_the_card_without_spills(capability):
    cases = [f"tree {dim} variant {variant}" for dim in (64, 128, 256) for variant in (1, 2)]
    command = [sys.executable, REPOSITORY / "tests" / "kernel_compile.py", str(capability), *cases]
    printed = subprocess.check_output(command, text=True, env=environment(TRITON_INTERPRET="0"))
    reports = list(map(json.loads, printed.splitlines()))
    assert len(reports) == 3 * len(cases)
    for report in reports:
        assert report["shared"] <= shared_bytes(capability) and not report["spilled"], report
