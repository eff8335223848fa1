"""How time and memory grow with a step's episodes, their length, the episodes in flight and the steps of a run."""

import asyncio
import statistics
import sys
import time

import numpy as np
import psutil
import pytest
from chat_families import encode
from episode_bench import QWEN, TASK, open_bench
from mcp import Client, StdioServerParameters
from running import REPOSITORY, TWO_TURNS, finish, metrics, start, wait_until
from tiny_models import VOCAB, flat, make_learner

from benchmarks.steps import grpo_step
from mtgrpo_jax import Environment, Episode, Turn
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import EnvConfig, RolloutConfig
from mtgrpo_jax.learn import step
from mtgrpo_jax.learn.losses import Objective, Targets
from mtgrpo_jax.learn.trees import Shape, empty_trees
from mtgrpo_jax.rollout.episodes import EpisodeRunner
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation

CALLS_PER_EPISODE = 3


def groups_of_eight(count):
    rng = np.random.default_rng(0)
    prompts = rng.integers(0, VOCAB, (count, 100)).tolist()
    return [
        [
            Episode(TASK, group, n, [], prompt + own, [0.0] * 200, [Turn(100, 200)], reward=float(n))
            for n, own in enumerate(rng.integers(0, VOCAB, (8, 100)).tolist())
        ]
        for group, prompt in enumerate(prompts)
    ]


@pytest.mark.soak  # like all that compare times, it needs an idle machine
def test_ten_times_the_episodes_cost_at_most_eleven_times_the_time_and_no_larger_program(tiny_model):
    learner = make_learner(tiny_model("qwen3"), {"train.micro_batch_tokens": 1024, "algo.kl_coef": 0})

    def cost(groups):
        times = []
        for _ in range(4):
            began = time.perf_counter()
            grpo_step(learner, groups, 1, 1e-6)
            times.append(time.perf_counter() - began)
        shapes = (batch.trees.tokens.size for batch in learner.passes.pack([e for group in groups for e in group]))
        return statistics.median(times[1:]), max(shapes)

    (few, few_nodes), (many, many_nodes) = cost(groups_of_eight(4)), cost(groups_of_eight(40))
    print(f"\n32 episodes {few:.2f} s, 320 episodes {many:.2f} s: {many / few:.1f} times")
    assert many <= 11 * few
    assert many_nodes <= few_nodes


def test_ten_times_the_episodes_make_at_most_eleven_times_the_work_and_no_larger_program(tiny_model):
    learner = make_learner(tiny_model("qwen3"), {"train.micro_batch_tokens": 1024})
    few, many = ([b.trees.tokens.size for b in learner.passes.pack(flat(groups_of_eight(count)))] for count in (4, 40))
    assert sum(many) <= 11 * sum(few)
    assert max(many) <= max(few)


@pytest.mark.slow
def test_the_steps_memory_is_linear_in_an_episodes_length(tiny_model):
    learner, scratch = make_learner(tiny_model("qwen3"), {"model.lora_rank": 16}), []
    for nodes in (4096, 8192, 16384):
        batch = empty_trees(Shape(nodes), 1), Targets(np.zeros((1, Shape(nodes).targets), np.float32))
        trained, key = learner.state.trained, np.zeros(2, np.uint32)
        program = step.accumulate.lower(
            learner.spec, Objective("sft"), trained, trained, learner.frozen, *batch, 1, key
        )
        scratch.append(program.compile().memory_analysis().temp_size_in_bytes / 2**20)
    print(f"\nMiB at 4k, 8k and 16k tokens: {np.round(scratch, 1)}")
    assert (scratch[2] - scratch[1]) / (scratch[1] - scratch[0]) == pytest.approx(2, rel=0.1)


class InstantSampler:
    def __init__(self):
        call = '<tool_call>\n{"name": "add", "arguments": {"amount": 1}}\n</tool_call>'
        self.call, self.answer, self.turns = *(encode(QWEN, text + QWEN.eos_token) for text in (call, "hello")), {}

    async def generate(self, key, ids, sampling):
        self.turns[key] = self.turns.get(key, 0) + 1
        sampled = self.call if self.turns[key] <= CALLS_PER_EPISODE else self.answer
        return Generation(sampled, [-1.0] * len(sampled), 0)

    def release(self, key):
        del self.turns[key]


async def calls_a_second(episode):
    began = time.perf_counter()
    results = await asyncio.gather(*map(episode, range(1024)))
    return 1024 * CALLS_PER_EPISODE / (time.perf_counter() - began), results


async def bare_client():
    script, room = REPOSITORY / "tests" / "rollout" / "counter_server.py", asyncio.Semaphore(32)
    async with Client(StdioServerParameters(command=sys.executable, args=[str(script)])) as client:

        async def episode(_):
            for _ in range(CALLS_PER_EPISODE):
                async with room:
                    await client.call_tool("add", {"amount": 1})

        return (await calls_a_second(episode))[0]


@pytest.mark.parametrize(
    "timed", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.soak)]
)
def test_the_host_loop_keeps_up_with_1024_episodes_in_flight(tmp_path, timed):
    with open_bench(tmp_path) as bench:
        environment, chat = Environment(), Chat(QWEN, bench.pool.schemas, thinking=False)
        parts = {"environment": environment, "scorer": Scorer(EnvConfig(), environment), "sampler": InstantSampler()}
        runner = EpisodeRunner(RolloutConfig(), chat=chat, pool=bench.pool, **parts)
        ours, episodes = bench.loop.run(calls_a_second(lambda n: runner.run(TASK, EpisodeKey(0, "grpo", 0, n, 0), 1.0)))
        assert all(episode.success for episode in episodes)
        assert bench.total() == 1024 * CALLS_PER_EPISODE
    if timed:
        bare = asyncio.run(bare_client())
        print(f"\n{ours:.0f} calls a second; the bare client makes {bare:.0f}")
        assert ours > min(300, 0.8 * bare)


@pytest.mark.soak
def test_a_run_of_200_steps_stops_compiling_and_its_memory_stays_flat(drawers, tmp_path):
    settings = {"train.steps": 201, "algo.kl_coef": 0.01, "optim.learning_rate": 1e-5, "eval.enabled": False}
    process, mib = start(tmp_path, drawers | settings, TWO_TURNS), []
    for reached in range(65, 190, 10):
        wait_until(lambda reached=reached: time.sleep(0.2) or len(metrics(tmp_path)) >= reached, process, seconds=900)
        mib.append(psutil.Process(process.pid).memory_info().rss / 2**20)
    finish(process)
    compiling = [line["step"] for line in metrics(tmp_path) if line["compile/programs"]]
    risen = np.diff(mib).clip(0).sum()  # memory left from compiling may be returned late, which would hide a leak
    print(f"\nSteps that compiled: {compiling}. MiB: {np.round(mib)}, with rises of {risen:.0f} in all")
    assert max(compiling) <= 51  # the first checkpoint has programs of its own
    assert risen < 0.05 * min(mib)
