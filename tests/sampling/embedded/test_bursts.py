"""The sampler as a GPU runs it, in bursts, with plain attention. `tests/model/kernels` has it with the kernels."""

import asyncio
import time

import numpy as np
import pytest
import torch
from generating import RESULT, STOPS, drive, make_sampler, three_turns, twelve_episodes
from tiny_models import perturb, torch_logprobs, torch_model

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.sampling.embedded import burst_programs, bursts
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling

pytestmark = pytest.mark.usefixtures("few_shapes")


@pytest.fixture(scope="module")
def one_by_one(tiny_model):
    return twelve_episodes(make_sampler(tiny_model("qwen3"))[0])


@pytest.mark.parametrize(
    ("settings", "devices", "steps"),
    [
        ({}, 1, 16),
        ({"rollout.max_rows": 3, "rollout.cache_tokens": 512}, 1, 5),
        ({"mesh.data": 2, "mesh.tensor": 2}, 8, 5),
    ],
    ids=["plain", "few rows and evicting", "2x2x2"],
)
def test_bursts_sample_the_ids_of_single_passes(tiny_model, one_by_one, monkeypatch, settings, devices, steps):
    monkeypatch.setattr(bursts, "STEPS", steps)
    sampler, _ = make_sampler(tiny_model("qwen3"), settings, devices, bursts=True)
    for episode, wanted in zip(twelve_episodes(sampler), one_by_one, strict=True):
        assert episode.token_ids == wanted.token_ids
        np.testing.assert_allclose(episode.logprobs, wanted.logprobs, atol=1e-4)
    assert sampler._index.available == sampler._index.size


def test_a_shared_prompt_is_prefilled_once_and_an_episodes_cache_survives_its_tool_calls(tiny_model):
    sampler, _ = make_sampler(tiny_model("qwen3"), bursts=True)
    episodes = twelve_episodes(sampler)
    assert sampler.computed_tokens == 300 + 3 + sum(len(episode.token_ids) - 301 for episode in episodes)


def test_windows_sinks_and_experts_match_transformers(tiny_model):
    sampler, _ = make_sampler(tiny_model("gpt_oss"), bursts=True)
    episodes = drive(sampler, [three_turns(sampler, 0, index) for index in range(2)])
    with torch.no_grad():
        wanted = torch_logprobs(torch_model(tiny_model("gpt_oss")), episodes, 0.7)
    np.testing.assert_allclose([p for episode in episodes for p in episode.logprobs], wanted, atol=1e-4)


def test_each_row_of_a_burst_has_its_own_limit_stops_temperature_and_top_p(tiny_model):
    many = frozenset(range(0, 320, 7))
    samplings = [(1, 1, 1, STOPS), (40, 0, 1, frozenset()), (17, 0.5, 0.6, frozenset()), (30, 1, 1, many)]
    results = []
    for in_bursts in (True, False):
        sampler, _ = make_sampler(tiny_model("qwen3"), bursts=in_bursts)
        requests = [sampler.generate(EpisodeKey(0, "", 0, 0, n), RESULT, Sampling(*s)) for n, s in enumerate(samplings)]
        results.append([generation.ids for generation in drive(sampler, requests)])
    assert results[0] == results[1]
    assert list(map(len, results[0][:3])) == [1, 40, 17]
    assert results[0][3][-1] in many


def test_new_weights_take_over_after_a_burst(tiny_model):
    sampler, learner = make_sampler(tiny_model("qwen3"), bursts=True)

    def swap_after_one_burst():
        if sampler.computed_tokens == len(RESULT) + bursts.STEPS:
            sampler.set_weights(perturb(learner, 0.05).weights, 1)

    request = sampler.generate(EpisodeKey(0, "grpo", 1, 0, 0), RESULT, Sampling(24, 1.0, 1.0, frozenset()))
    (generation,) = drive(sampler, [request], swap_after_one_burst)
    episode = Episode(Task("", []), token_ids=RESULT + generation.ids, turns=[Turn(45, 69)])
    gaps = np.abs(learner.logprobs([episode], 1.0) - generation.logprobs)
    assert generation.version == 0
    assert gaps[:16].mean() > 0.05
    assert gaps[16:].max() < 1e-4


def test_a_request_that_can_never_end_is_refused_and_a_cancelled_one_can_be_asked_again(tiny_model):
    sampler, _ = make_sampler(tiny_model("qwen3"), bursts=True)
    key, sampling = EpisodeKey(0, "", 0, 0, 0), Sampling(2, 1.0, 1.0, frozenset())
    for ids, limits in (([], sampling), ([1], Sampling(0, 1.0, 1.0, frozenset()))):
        with pytest.raises(ValueError, match="needs a prompt"):
            drive(sampler, [sampler.generate(key, ids, limits)])

    async def again():
        first = asyncio.create_task(sampler.generate(key, RESULT, sampling))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        second = asyncio.create_task(sampler.generate(key, RESULT[:5], sampling))
        for _ in range(5):
            await asyncio.sleep(0)
            sampler.work()
        return await asyncio.wait_for(second, 1)

    assert len(asyncio.run(again()).ids) == 2


def test_the_host_takes_under_a_millisecond_for_a_step_of_256_rows(tiny_model, monkeypatch):
    """Admitting, planning prefills of 1,700 tokens and the bursts all count. The model takes no time."""
    monkeypatch.setattr(bursts, "PREFILL_TOKENS", 2048)  # the sizes of a real run
    monkeypatch.setattr(bursts, "_PREFILL_RUNS", 64)
    monkeypatch.setattr(bursts, "_NARROWEST", 4096)
    settings = {"rollout.max_rows": 256, "rollout.cache_tokens": 2**19, "rollout.max_episode_tokens": 4096}
    sampler, _ = make_sampler(tiny_model("qwen3"), settings, bursts=True)
    rng, rows = np.random.default_rng(0), []
    ids, logprobs = rng.integers(1, 150_000, (bursts.STEPS, 256), np.int32), np.zeros((bursts.STEPS, 256), np.float32)
    monkeypatch.setattr(burst_programs, "prefill", lambda spec, weights, cache, new: cache)
    monkeypatch.setattr(burst_programs, "decode", lambda *a: rows.append(a[3].most.sum()) or (a[2], ids, logprobs))
    system, sampling = rng.integers(0, 150_000, 1536).tolist(), Sampling(256, 1.0, 1.0, frozenset([0]))
    prompts = [system + task for task in rng.integers(0, 150_000, (32, 164)).tolist()]

    async def seconds():
        sampler.set_weights({}, 0)
        keys = [EpisodeKey(0, "grpo", 1, *divmod(n, 8)) for n in range(256)]
        everything = asyncio.gather(*(sampler.generate(key, prompts[key.group], sampling) for key in keys))
        await asyncio.sleep(0)
        start = time.thread_time()
        while sampler.work():
            pass
        spent = time.thread_time() - start
        await everything
        return spent

    per_step = min(asyncio.run(seconds()) for _ in range(3)) / 256
    print(f"{per_step * 1e3:.2f} ms a step")
    assert rows == [256 * bursts.STEPS] * (3 * 256 // bursts.STEPS)
    assert per_step < 1e-3


def test_the_index_gives_each_prefix_its_own_slots_through_forks_bursts_and_eviction():
    rng, index, ids, computed, reused = np.random.default_rng(0), PrefixCache(120), {}, {}, 0
    for _ in range(3000):
        key = int(rng.integers(4))
        if len(ids.get(key, ())) > 18 or rng.random() < 0.2:
            index.release(key)
            ids[key] = []
        new = rng.integers(0, 2, rng.integers(1, 9)).tolist()
        ids[key], before = ids.get(key, []) + new, len(index.path(key))
        if rng.random() < 0.3:
            slots, start = index.take(len(new) + 2), before
            path = np.concatenate([index.path(key), slots[:-2]])
            index.fill(slots[:-2], np.concatenate([[-1], path])[before:-1], np.array(new))
            index.lengthen(key, path)
            index.give_back(slots[-2:])
        else:
            start = index.extend(key, ids[key], 99).start
        reused += start - before
        computed |= {slot: ids[key][: n + 1] for n, slot in enumerate(index.path(key)) if n >= start}
        for each, wanted in ids.items():
            assert [computed[slot] for slot in index.path(each)] == [wanted[: n + 1] for n in range(len(wanted))]
        assert index.available == 120 - len({slot for each in ids for slot in index.path(each)})
    assert reused > 1000


def test_a_keys_entropy_is_that_of_the_first_release():
    assert EpisodeKey(3, "grpo", 1, 2, 4).entropy(1700) == 2801868044058411413
