"""The embedded sampler against transformers, and against itself under other batching."""

import asyncio

import numpy as np
import pytest
import torch
from generating import RESULT, RNG, STOPS, SYSTEM, drive, make_sampler, three_turns, twelve_episodes
from tiny_models import VOCAB, perturb, torch_logprobs, torch_model

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.sampling.embedded import cpu_passes, decoding
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache
from mtgrpo_jax.sampling.embedded.tiles import new_tokens
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling


@pytest.fixture(scope="module")
def plain(tiny_model):
    sampler, _ = make_sampler(tiny_model("qwen3"))
    return twelve_episodes(sampler), sampler.computed_tokens


def test_logprobs_match_transformers_across_tool_results(tiny_model, plain):
    with torch.no_grad():
        wanted = torch_logprobs(torch_model(tiny_model("qwen3")), plain[0], 0.7)
    np.testing.assert_allclose([p for episode in plain[0] for p in episode.logprobs], wanted, atol=1e-4)


@pytest.mark.parametrize(("family", "devices"), [("qwen3_moe", 1), ("gpt_oss", 8)])
def test_a_mixtures_logprobs_match_transformers_far_beyond_the_window(tiny_model, family, devices):
    settings = {"model.lora_rank": 4} | ({"mesh.data": 2, "mesh.tensor": 2} if devices > 1 else {})
    sampler, _ = make_sampler(tiny_model(family), settings, devices)
    episodes = drive(sampler, [three_turns(sampler, 0, index) for index in range(2)])
    with torch.no_grad():
        wanted = torch_logprobs(torch_model(tiny_model(family)), episodes, 0.7)
    np.testing.assert_allclose([p for episode in episodes for p in episode.logprobs], wanted, atol=1e-4)


def test_each_distinct_token_is_computed_once(plain):
    episodes, computed = plain
    assert computed == len({tuple(e.token_ids[:n]) for e in episodes for n in range(1, len(e.token_ids))})
    assert len({tuple(episode.token_ids) for episode in episodes}) == 12


@pytest.mark.parametrize(
    ("settings", "devices", "order"),
    [
        ({}, 1, -1),
        ({"rollout.max_rows": 3}, 1, 1),
        ({"rollout.cache_tokens": 512}, 1, 1),
        pytest.param({"mesh.data": 2, "mesh.tensor": 2}, 8, 1, marks=pytest.mark.slow),
    ],
    ids=["reversed", "few rows", "evicting", "2x2x2"],
)
def test_samples_do_not_depend_on_batching(tiny_model, plain, settings, devices, order):
    sampler, _ = make_sampler(tiny_model("qwen3"), settings, devices)
    assert [e.token_ids for e in twelve_episodes(sampler, order)] == [e.token_ids for e in plain[0]]


@pytest.mark.parametrize(("temperature", "top_p"), [(0.5, 1.0), (0.5, 0.6), (0.0, 1.0)])
def test_ids_follow_the_models_distribution(tiny_model, temperature, top_p):
    sampler, _ = make_sampler(tiny_model("qwen3"))
    sampling, count = Sampling(1, temperature, top_p, STOPS), 4000

    async def draw(key):
        generation = await sampler.generate(key, RESULT, sampling)
        sampler.release(key)
        return generation

    draws = drive(sampler, [draw(EpisodeKey(0, "eval", 0, 0, n)) for n in range(count)])
    with torch.no_grad():
        full = (torch_model(tiny_model("qwen3"))(torch.tensor([RESULT])).logits[0, -1] / (temperature or 1)).softmax(-1)
    ordered, order = full.sort(descending=True)
    wanted = np.zeros(VOCAB)
    kept = (ordered.cumsum(0) - ordered < top_p) if temperature else torch.arange(VOCAB) == 0
    wanted[order[kept]] = ordered[kept] / ordered[kept].sum()
    ids = [draw.ids[0] for draw in draws]
    counts = np.bincount(ids, minlength=VOCAB)
    assert not counts[wanted == 0].any()
    assert np.all(np.abs(counts - count * wanted) <= 4.5 * np.sqrt(count * wanted) + 1)
    assert abs(counts[256:].sum() - count * wanted[256:].sum()) < 100  # the second, partial block of the vocabulary
    np.testing.assert_allclose([draw.logprobs[0] for draw in draws], full.log()[ids], atol=1e-4)


def test_drafts_save_passes_and_change_no_sample(tiny_model, monkeypatch):
    """At a low temperature a random model repeats itself, so some drafts are right and some wrong."""

    def run():
        sampler, _ = make_sampler(tiny_model("qwen2"))
        passes, sampling = [], Sampling(80, 0.1, 1.0, frozenset())
        requests = [sampler.generate(EpisodeKey(0, "grpo", 1, 0, n), RESULT, sampling) for n in range(2)]
        return drive(sampler, requests, lambda: passes.append(1)), len(passes), sampler.computed_tokens

    drafted, few_passes, more_tokens = run()
    monkeypatch.setattr(cpu_passes, "LONGEST_DRAFT", 0)
    plain, passes, tokens = run()
    assert [generation.ids for generation in drafted] == [generation.ids for generation in plain]
    np.testing.assert_allclose([g.logprobs for g in drafted], [g.logprobs for g in plain], atol=1e-3)
    assert few_passes < 0.8 * passes
    assert more_tokens > tokens


def test_no_cached_prefix_outlives_its_weights(tiny_model):
    sampler, learner = make_sampler(tiny_model("qwen3"))
    passes = iter(range(1000))

    def swap_midway():
        if next(passes) == 6:
            sampler.set_weights(perturb(learner, 0.05).weights, 1)

    request = sampler.generate(EpisodeKey(0, "grpo", 1, 0, 0), RESULT, Sampling(12, 1.0, 1.0, frozenset()))
    (generation,) = drive(sampler, [request], swap_midway)
    episode = Episode(Task("", []), token_ids=RESULT + generation.ids, turns=[Turn(45, 57)])
    gaps = np.abs(learner.logprobs([episode], 1.0) - generation.logprobs)
    assert generation.version == 0
    assert gaps[:6].mean() > 0.05
    assert gaps[6:].max() < 1e-4


def test_a_cancelled_request_frees_its_row(tiny_model):
    sampler, _ = make_sampler(tiny_model("qwen3"), {"rollout.max_rows": 1})

    async def give_up():
        task = asyncio.create_task(sampler.generate(EpisodeKey(0, "", 0, 0, 0), [1], Sampling(500, 1, 1, frozenset())))
        for _ in range(5):
            await asyncio.sleep(0)
        task.cancel()
        return await sampler.generate(EpisodeKey(0, "", 0, 0, 1), [2], Sampling(3, 1, 1, frozenset()))

    assert len(drive(sampler, [give_up()])[0].ids) == 3
    assert sampler.computed_tokens < 20


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_long_episodes_that_share_little_get_other_tiles_and_the_same_logprobs(tiny_model, family, monkeypatch):
    monkeypatch.setattr(cpu_passes, "_MOST_PATIENCE", 0)  # a tiny model would pad these passes to its first shape
    sampler, _ = make_sampler(tiny_model(family), {"rollout.max_episode_tokens": 1024, "rollout.cache_tokens": 4096})
    prompts, widths, extend = RNG.integers(0, VOCAB, (4, 830)).tolist(), set(), decoding.extend
    monkeypatch.setattr(
        decoding, "extend", lambda *a: widths.add(len(a[-1].tokens) // a[-1].read_slots.shape[1]) or extend(*a)
    )
    requests = [
        (EpisodeKey(0, "grpo", 1, 0, n), ids, Sampling(4, 0.7, 1.0, frozenset())) for n, ids in enumerate(prompts)
    ]
    generations = drive(sampler, [sampler.generate(*request) for request in requests])
    assert widths >= {1, 32, 256}
    episodes = [
        Episode(Task("", []), token_ids=ids + each.ids, turns=[Turn(830, 834)])
        for ids, each in zip(prompts, generations, strict=True)
    ]
    with torch.no_grad():
        wanted = torch_logprobs(torch_model(tiny_model(family)), episodes, 0.7)
    np.testing.assert_allclose([p for each in generations for p in each.logprobs], wanted, atol=1e-4)


def test_the_worked_example_of_a_tile():
    index = PrefixCache(64)
    index.extend("prompt", [7, 8], 2)
    new = new_tokens([index.extend(0, [7, 8, 1], 9), index.extend(1, [7, 8, 2, 3], 9)], 4, index, block=8)
    assert new.read_slots[0, 0, :5].tolist() == [0, 1, 2, 3, 4]
    assert new.seen_by[0, 0, 0].tolist() == [0b111, 0b111, 0b001, 0b110, 0b100, 0, 0, 0]


def test_in_any_tiling_a_token_sees_its_own_path_and_no_more():
    rng, widths = np.random.default_rng(0), set()
    for _ in range(300):
        index, shared, most = PrefixCache(4096), rng.integers(0, 9, rng.integers(40)).tolist(), rng.choice([1, 2, 70])
        episodes = [shared + rng.integers(0, 9, rng.integers(1, 200)).tolist() for _ in range(rng.integers(1, 6))]
        for key, ids in enumerate(episodes):
            index.extend(key, ids, len(ids))
        runs = [index.extend(key, ids + [9 + key] * rng.integers(1, most + 1), 99) for key, ids in enumerate(episodes)]
        size = next(size for size in (4, 8, 16, 48, 96, 192, 384) if size >= sum(run.size for run in runs))
        new = new_tokens(runs, size, index, block=16)
        widths.add(width := size // new.read_slots.shape[1])
        seen = {}
        for place in np.flatnonzero(new.slots < index.size):
            tile, bit = divmod(int(place), width)
            sees = new.seen_by[: new.blocks, tile, bit // 32] >> (bit % 32) & 1 == 1
            seen[new.slots[place]] = sorted(new.read_slots[: new.blocks, tile][sees]), new.positions[place]
        assert seen == {r.path[n]: (sorted(r.path[: n + 1]), n) for r in runs for n in range(r.start, len(r.path))}
    assert widths >= {1, 2, 32, 96}


def test_after_many_passes_rare_shapes_take_compiled_ones_and_give_the_same_episodes(tiny_model, plain, monkeypatch):
    sampler, _ = make_sampler(tiny_model("qwen3"))
    key = EpisodeKey(0, "", 0, 0, 0)
    drive(sampler, [sampler.generate(key, SYSTEM[:60], Sampling(400, 0.7, 1.0, frozenset()))])
    sampler.release(key)
    monkeypatch.setattr(cpu_passes, "_RARE", 0.5)  # as if that had been many more
    sizes, extend, sample = set(), decoding.extend, decoding.sample
    monkeypatch.setattr(decoding, "extend", lambda *a: sizes.add(("new", len(a[-1].tokens))) or extend(*a))
    monkeypatch.setattr(decoding, "sample", lambda *a: sizes.add(("rows", len(a[-1].slots))) or sample(*a))

    episodes = twelve_episodes(sampler)
    assert sizes <= {("new", 4), ("new", 64), ("rows", 8)}  # twelve episodes need both smaller and larger ones
    for episode, wanted in zip(episodes, plain[0], strict=True):
        assert episode.token_ids == wanted.token_ids
        np.testing.assert_allclose(episode.logprobs, wanted.logprobs, atol=1e-5)


def test_a_shape_is_compiled_once_it_is_no_longer_rare():
    chooser, small, large = cpu_passes.BucketChooser(), np.zeros(4), np.zeros(8)
    for _ in range(1000):
        chooser.choose(large, list, divisible=False)
    chosen = [len(chooser.choose(small, lambda: [large], divisible=False)) for _ in range(30)]
    assert chosen == [8] * 20 + [4] * 10  # 21 is the first that reaches a fiftieth of all


def test_a_shape_is_padded_until_that_has_cost_as_much_as_compiling():
    chooser, small, large = cpu_passes.BucketChooser(patience=100), np.zeros(4), np.zeros(8)
    assert len(chooser.choose(large, list, divisible=True)) == 8
    assert [len(chooser.choose(small, lambda: [large], divisible=False)) for _ in range(6)] == [8] * 4 + [4] * 2


def test_a_shape_that_would_be_padded_far_is_compiled_sooner():
    chooser, decode, tail, prefill = cpu_passes.BucketChooser(), np.zeros(4), np.zeros(16), np.zeros(256)
    for each in [prefill] + [decode] * 1000:
        chooser.choose(each, list, divisible=False)
    chosen = [len(chooser.choose(tail, lambda: [prefill], divisible=False)) for _ in range(3)]
    assert chosen == [256, 16, 16]  # two prefills are a fiftieth of the work, though only a 500th of the passes
