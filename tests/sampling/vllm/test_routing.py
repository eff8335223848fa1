"""Which replica an episode gets, and the way to one on another host."""

import asyncio
import collections
import contextlib

import httpx2
import pytest

from mtgrpo_jax.distributed.cipher import Cipher
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling
from mtgrpo_jax.sampling.vllm import forwarder
from mtgrpo_jax.sampling.vllm.client import exchange
from mtgrpo_jax.sampling.vllm.forwarder import Forwarder, RemoteReplica, address_towards
from mtgrpo_jax.sampling.vllm.sampler import VllmSampler

KEY, SAMPLING = EpisodeKey(7, "grpo", 3, 2, 1), Sampling(9, 0.7, 0.9, frozenset({2, 5}))
CIPHER = Cipher(b"the run's key")


def sampler_of(replicas, groups):
    """Its generations give the replica's number as their version."""

    def replica(number):
        async def generate(*_):
            return Generation([], [], number)

        return generate

    return VllmSampler([replica(number) for number in range(replicas)], groups=groups, group_size=4)


def replica_of(sampler, group, number):
    return asyncio.run(sampler.generate(EpisodeKey(0, "grpo", 1, group, number), [1], SAMPLING)).version


@pytest.mark.parametrize(("replicas", "groups", "per_group"), [(2, 6, 1), (4, 2, 2)])
def test_episodes_stay_on_a_replica_and_groups_split_only_to_fill_all(replicas, groups, per_group):
    sampler = sampler_of(replicas, groups)
    keys = [(group, number) for group in range(groups) for number in range(4)]
    first = {key: replica_of(sampler, *key) for key in keys}
    assert {key: replica_of(sampler, *key) for key in reversed(keys)} == first
    assert collections.Counter(first.values()) == dict.fromkeys(range(replicas), len(keys) // replicas)
    assert {len({first[group, number] for number in range(4)}) for group in range(groups)} == {per_group}


def test_a_released_episode_makes_room():
    sampler = sampler_of(2, 4)
    assert [replica_of(sampler, group, 0) for group in range(2)] == [0, 1]
    for _ in range(2):
        sampler.release(EpisodeKey(0, "grpo", 1, 1, 0))
    assert [replica_of(sampler, group, 0) for group in (2, 3)] == [1, 0]


def test_what_a_server_prefills_beyond_the_new_tokens_counts_as_recomputed():
    async def generate(key, ids, sampling):
        return Generation([7, 8, 9], [0.0] * 3, 0, prefilled=len(ids) - cached)

    sampler, prompt = VllmSampler([generate], groups=1, group_size=2), list(range(1000))
    turns = [
        (KEY, prompt, 0, 0),
        (KEY, [*prompt, 7, 8, 9, 5], 992, 10),  # it keeps whole blocks only
        (KEY._replace(branch=1), [*prompt[:600], 5, 5], 0, 600),
        (KEY._replace(group=3), prompt, 992, 0),
    ]
    for key, ids, cached, recomputed in turns:
        before = sampler.computed_tokens, sampler.recomputed_tokens
        asyncio.run(sampler.generate(key, ids, SAMPLING))
        assert sampler.computed_tokens - before[0] == len(ids) - cached + 2
        assert sampler.recomputed_tokens - before[1] == recomputed
    for key, *_ in turns:
        sampler.release(key)
    assert not sampler._prefixes._groups


@contextlib.asynccontextmanager
async def forwarded(generate):
    server = Forwarder([generate, generate], CIPHER)
    url, _ = await server.start(address_towards("127.0.0.1", 1))
    try:
        yield RemoteReplica(1, url, CIPHER)
    finally:
        await server.close()


def test_only_generation_with_the_key_crosses_hosts():
    seen, ids, generation = [], list(range(300_000)), Generation([4, 5], [-0.1234567890123, -2.0], 6)

    async def generate(*request):
        seen.append(request)
        return generation

    async def check():
        async with forwarded(generate) as remote:
            assert remote.url.startswith("http://127.0.0.1:")
            assert await remote.generate(KEY, ids, SAMPLING) == generation
            with pytest.raises(RunStopped, match=r"Host 1: .* gave 401"):
                await RemoteReplica(1, remote.url, Cipher(b"another key")).generate(KEY, [1], SAMPLING)
            control = remote.url.replace("/generate/0", "/collective_rpc")
            assert (await exchange("POST", control, 5, json={})).status_code == 404
            assert (await exchange("POST", remote.url, 5, json={"ids": [1]})).status_code == 401

    asyncio.run(check())
    assert seen == [(KEY, ids, SAMPLING)]


def test_nothing_crosses_in_the_open_or_counts_for_another_request(monkeypatch):
    crossed = []

    async def generate(*_):
        return Generation([123456789], [-1.0], 6)

    async def answer_as_at_first(method, url, seconds, content):
        if not crossed:
            crossed.extend([content, (await exchange(method, url, seconds, content=content)).content])
        return httpx2.Response(200, content=crossed[1])

    async def check():
        async with forwarded(generate) as remote:
            assert (await remote.generate(KEY, [123456789], SAMPLING)).ids == [123456789]
            with pytest.raises(RunStopped, match="without the run's key"):
                await remote.generate(KEY, [123456789], SAMPLING)
            other_replica = remote.url.replace("/generate/0", "/generate/1")
            assert (await exchange("POST", other_replica, 5, content=crossed[0])).status_code == 401

    monkeypatch.setattr(forwarder, "exchange", answer_as_at_first)
    asyncio.run(check())
    assert not any(b"123456789" in message for message in crossed)


def test_cancelling_and_failing_cross_hosts(monkeypatch):
    monkeypatch.setattr(forwarder, "_RETRY_SECONDS", 0)

    async def check():
        began, ended = asyncio.Event(), asyncio.Event()

        async def generate(*_):
            if began.is_set():
                raise RunStopped("vLLM failed.")
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.set()

        async with asyncio.timeout(10), forwarded(generate) as remote:
            request = asyncio.create_task(remote.generate(KEY, [1], SAMPLING))
            await began.wait()
            request.cancel()
            await ended.wait()
            with pytest.raises(RunStopped, match="Host 1: vLLM failed"):
                await remote.generate(KEY, [1], SAMPLING)
        with pytest.raises(RunStopped, match="Host 1 does not answer"):
            await remote.generate(KEY, [1], SAMPLING)

    asyncio.run(check())
