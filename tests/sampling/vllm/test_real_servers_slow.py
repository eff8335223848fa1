"""Sampling and the weight sync against real vLLM. Each test is a new run on a server that others have used."""

import asyncio
import time

import numpy as np
import pytest
from branched_episodes import branched_groups
from safetensors.numpy import load_file, save_file
from teaching import END_OF_TEXT, IM_END, distil, end_turns_in_every_way, make_worker
from tiny_models import VOCAB, build_model, perturb, torch_logprobs, torch_model

from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.learn.samples import Sample
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.run.teacher_checks import check_teacher
from mtgrpo_jax.sampling.vllm import snapshots
from mtgrpo_jax.sampling.vllm.client import Client
from mtgrpo_jax.sampling.vllm.teacher import ServedTeacher

pytestmark = pytest.mark.slow

PROMPT = np.random.default_rng(0).integers(VOCAB, size=80).tolist()  # two cache blocks, and ids beyond the tokenizer
ALL_WEIGHTS, LORA = {"model.lora_rank": 0}, {"model.lora_rank": 6}  # 6 is no rank that vLLM has a slot for
NF4 = LORA | {"model.quantise": "nf4"}
both_routes = pytest.mark.parametrize("route", [ALL_WEIGHTS, LORA], ids=["all", "lora"])


@pytest.fixture
def served(rig, servers):
    return lambda family, settings=(): rig(family, {"vllm.urls": servers[family]} | dict(settings))


def gap(rig, prompt, generation):
    return np.abs(rig.learner.logprobs([rig.episode(prompt, generation)], 0.8) - generation.logprobs)


def wait_until_running(url, count):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        metrics = asyncio.run(Client(url, 30)._call("GET", "/metrics"))
        lines = [line for line in metrics.splitlines() if line.startswith("vllm:num_requests_running")]
        if float(lines[0].split()[-1]) == count:
            return
        time.sleep(0.02)
    pytest.fail(f"The server never ran {count} requests.")


@pytest.mark.parametrize(
    ("family", "route"),
    [("qwen2", ALL_WEIGHTS), ("qwen2", LORA), ("qwen3", ALL_WEIGHTS), ("qwen3", LORA), ("qwen3", NF4)],
    ids=["qwen2-all", "qwen2-lora", "qwen3-all", "qwen3-lora", "qwen3-nf4"],
)
def test_the_sampler_follows_four_large_updates(served, family, route, tmp_path):
    rig = served(family, route | {"algo.kl_coef": 0.0})
    assert max(rig.follow_large_updates(4)) < 1e-3
    assert len(list((tmp_path / "vllm" / "snapshots").glob("v*"))) == 1
    rig.engine.close()
    assert not (tmp_path / "vllm" / "snapshots").exists()


def test_a_runs_own_server_reads_all_weights_from_memory_and_says_what_it_computed_twice(rig, tmp_path):
    own = rig("qwen2", ALL_WEIGHTS | {"algo.kl_coef": 0.0})
    assert max(own.follow_large_updates(2)) < 1e-3
    (path,) = (tmp_path / "vllm" / "snapshots").glob("*/model.safetensors")
    assert "memfd:" in str(path.resolve())

    own.engine.metrics()
    ids = PROMPT + own.generate(PROMPT, group=5).ids + [1]
    ids += [*own.generate(ids, group=5).ids, 1]
    assert own.engine.metrics()["sampler/recomputed_tokens"] == 87 % 32, "only whole blocks are reused"
    own.sync(3)
    own.generate(ids, group=5)
    assert own.engine.metrics() == {"sampler/computed_tokens": 98 + 7, "sampler/recomputed_tokens": 96}


def test_a_server_teaches_as_the_same_model_in_the_trainer_does(served, servers, models, tmp_path):
    policy, groups = build_model(tmp_path / "policy", "qwen3", vocab_size=VOCAB + 64), branched_groups(3)
    groups[0][0].token_ids[groups[0][0].turns[0].start] = VOCAB + 1  # which neither teacher has
    end_turns_in_every_way(groups)
    rig = served("qwen2", ALL_WEIGHTS)
    rig.sync(0)  # other tests leave their own weights on the server
    held, remote = (
        make_worker(policy, {"rollout.max_episode_tokens": 512, "tools.fault_patience": 30} | teacher, tmp_path)
        for teacher in ({"teacher.name": str(models["qwen2"])}, {"teacher.url": servers["qwen2"]})
    )
    with pytest.raises(UserError, match="Start it without --skip-tokenizer-init"):
        check_teacher(remote.learner.config, byte_tokenizer())
    (larger := byte_tokenizer()).add_tokens([f"<{n}>" for n in range(100)])
    with pytest.raises(UserError, match=f"has 365 ids, and the teacher only {VOCAB}"):
        check_teacher(remote.learner.config, larger)
    for policys_ends in ([END_OF_TEXT], []):
        (_, wanted, _), (_, advantages, _) = distil(held, groups, policys_ends), distil(remote, groups, policys_ends)
        np.testing.assert_allclose(advantages, wanted, atol=1e-3)
    assert ServedTeacher(remote.learner.config, byte_tokenizer(), VOCAB, asyncio.run).end_ids == [IM_END]
    assert wanted.min() < -10


def test_sampling_agrees_with_transformers(served, models):
    rig, model = served("qwen2"), torch_model(models["qwen2"])
    rig.sync(0)
    for temperature in (0.8, 0.0):
        generation = rig.generate(PROMPT, tokens=24, temperature=temperature)
        wanted = torch_logprobs(model, [rig.episode(PROMPT, generation)], temperature or 1.0)
        np.testing.assert_allclose(generation.logprobs, wanted.detach(), atol=1e-4)
    assert rig.generate(PROMPT, tokens=24, temperature=0.0, number=1).ids == generation.ids

    free = rig.generate(PROMPT, tokens=600, temperature=2.0).ids
    assert len(free) == 600
    assert model.config.eos_token_id in free[:-1], "only the run's stop ids end a turn"
    assert max(free) >= 265, "ids beyond the tokenizer come through"
    assert rig.generate(PROMPT, tokens=5, temperature=2.0, number=1).ids != free[:5]
    stopped = rig.generate(PROMPT, tokens=600, temperature=2.0, stop_ids=[free[9], free[20]]).ids
    assert stopped == free[: min(free.index(free[9]), free.index(free[20])) + 1]


@both_routes
def test_generations_go_on_under_new_weights_without_holding_up_the_sync(served, servers, route):
    rig = served("qwen3", route)
    rig.sync(3)
    perturb(rig.learner, 0.05, seed=1)
    rig.sync(4)
    old = rig.learner.weights
    perturb(rig.learner, 0.05, seed=2)
    running = [rig.begin(PROMPT, number=number, tokens=600) for number in range(3)]
    wait_until_running(servers["qwen3"], 3)
    rig.sync(5)
    assert not any(future.done() for future in running)

    for generation in (future.result(120) for future in running):
        assert (generation.version, len(generation.ids)) == (4, 600)
        is_old = np.abs(rig.learner.logprobs([rig.episode(PROMPT, generation)], 0.8, old) - generation.logprobs) < 1e-4
        change = int(np.argmin(is_old))
        assert change > 0
        assert gap(rig, PROMPT, generation)[change:].max() < 1e-3, "no key or value of the old weights is used"
    assert rig.generate(PROMPT).version == 5


def test_a_cancelled_generation_stops_on_the_server(served, servers):
    rig = served("qwen3")
    rig.sync(0)
    future = rig.begin(PROMPT, tokens=4000)
    wait_until_running(servers["qwen3"], 1)
    future.cancel()
    began = time.monotonic()
    wait_until_running(servers["qwen3"], 0)
    assert time.monotonic() - began < 3


@pytest.mark.parametrize("route", [ALL_WEIGHTS, LORA, NF4], ids=["all", "lora", "nf4"])
def test_a_server_that_has_lost_its_weights_gets_them_again(served, servers, models, route):
    rig = served("qwen3", route)
    perturb(rig.learner)
    rig.sync(0)

    async def forget():  # what a restart by its owner amounts to
        client = Client(servers["qwen3"], 60)
        await client.load_weights(models["qwen3"])
        await client.set_label("default")

    asyncio.run(forget())
    assert gap(rig, PROMPT, rig.generate(PROMPT)).max() < 1e-3
    assert rig.sync(1)["sync/restarts"] == 1


def test_bfloat16_noise_does_not_stop_a_run(served):
    rig = served("qwen2", {"model.dtype": "bfloat16"})
    for version in range(4):
        metrics = rig.sync(version)
        assert 1e-3 < metrics["sync/gap"] < metrics["sync/gap_limit"]
        perturb(rig.learner, seed=version)


async def skip(*_):
    pass


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sync_that_is_always_skipped_stops_the_run(served, monkeypatch, dtype):
    served("qwen2").sync(0)
    monkeypatch.setattr(Client, "load_weights", skip)
    with pytest.raises(RunStopped, match="kept its old weights"):
        served("qwen2", {"model.dtype": dtype}).sync(0)


def test_a_later_sync_that_is_skipped_stops_the_run(served, monkeypatch):
    rig = served("qwen3")
    rig.sync(0)
    monkeypatch.setattr(Client, "load_weights", skip)
    perturb(rig.learner, 0.001)
    with pytest.raises(RunStopped, match=r"limit is 0\.001\. It skipped the update"):
        rig.sync(1)


@pytest.mark.parametrize(
    ("family", "dtype", "stale", "message"),
    [
        ("qwen2", "float32", "lm_head.weight", "kept its old output head"),
        ("qwen2", "bfloat16", "lm_head.weight", "kept its old output head"),
        ("qwen3", "float32", "lm_head.weight", "kept its old output head"),
        ("qwen2", "float32", "model.layers.1.self_attn.v_proj.bias", "skipped the update or a part of it"),
    ],
)
def test_a_stale_tensor_stops_the_run(served, models, monkeypatch, family, dtype, stale, message):
    original = load_file(models[family] / "model.safetensors")
    old, write = original.get(stale, original["model.embed_tokens.weight"]), snapshots.write_tensors
    monkeypatch.setattr(
        snapshots, "write_tensors", lambda folder, tensors: write(folder, (dict(tensors) | {stale: old}).items())
    )
    with pytest.raises(RunStopped, match=message):
        served(family, {"model.dtype": dtype}).sync(0)


def test_an_adapter_that_loads_and_does_nothing_stops_the_run(served, monkeypatch):
    write = snapshots.write_adapter

    def write_misnamed(folder, *arguments, **options):
        write(folder, *arguments, **options)
        path = folder / "adapter_model.safetensors"
        save_file({name.replace("model.layers", "layers"): tensor for name, tensor in load_file(path).items()}, path)

    monkeypatch.setattr(snapshots, "write_adapter", write_misnamed)
    with pytest.raises(RunStopped, match="kept its old weights"):
        served("qwen3", LORA).sync(0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.top_p": 0.9}, "--logprobs-mode=raw_logprobs"),
        ({"rollout.max_episode_tokens": 5000}, "takes 4096 tokens, but rollout.max_episode_tokens needs 5000"),
        ({"model.lora_rank": 12}, "does not take the weights.*room for the LoRA rank"),
    ],
)
def test_a_server_that_does_not_fit_the_run_is_named(served, settings, message):
    with pytest.raises(RunStopped, match=message):
        served("qwen3", settings).sync(0)


@pytest.mark.soak
def test_a_server_with_another_tokenizer_is_refused_as_a_teacher(start_servers):
    urls = start_servers(["qwen3"], {"vllm.args": ["--no-skip-tokenizer-init"]})
    config, tokenizer = resolve({"teacher.url": urls["qwen3"], "rollout.max_episode_tokens": 512}), byte_tokenizer()
    check_teacher(config, tokenizer)
    teacher = ServedTeacher(config, tokenizer, VOCAB + 5, asyncio.run)
    assert (teacher.end_ids, teacher.vocab) == ([IM_END], VOCAB)
    sample = Sample(0, np.array(PROMPT), np.arange(len(PROMPT)) > 0)
    logprobs, endings = teacher.score([sample], [np.array(PROMPT)], [END_OF_TEXT, IM_END])
    assert logprobs.max() < 0 and endings.max() < 0 and endings.shape == (1, 2)
    tokenizer.add_tokens(["<extra>"])
    with pytest.raises(UserError, match="tokenizer differs"):
        check_teacher(config, tokenizer)
