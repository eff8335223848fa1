import asyncio
import contextlib
import dataclasses
import functools
import json
import shutil
import time

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from tiny_models import VOCAB, build_model, flat, make_learner
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.steps import grpo_step
from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.config import resolve
from mtgrpo_jax.learn.passes import logprobs
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling
from mtgrpo_jax.sampling.vllm.client import Client
from mtgrpo_jax.sampling.vllm.engine import VllmEngine
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.launch import plan_serving, server_command, server_environment
from mtgrpo_jax.sampling.vllm.process import ServerProcess
from mtgrpo_jax.sampling.vllm.sync_check import Policy
from mtgrpo_jax.system.concurrency import BackgroundLoop

SETTINGS = {"rollout.engine": "vllm", "rollout.max_episode_tokens": 4096, "rollout.temperature": 0.8}

# vLLM picks GPU kernels for the experts of any server that takes adapters. This lets it keep the CPU's, and skips the
# repacking that a GPU does not need, so that the rest of a GPU's route can run here.
ADAPTERS_ON_A_CPU = """
import types
from dataclasses import replace
import mtgrpo_worker
from mtgrpo_adapters import Adapters
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

select = method.select_unquantized_moe_backend
method.select_unquantized_moe_backend = lambda moe_config: select(replace(moe_config, is_lora_enabled=False))
mtgrpo_worker.current_platform = types.SimpleNamespace(is_cpu=lambda: False)
"""


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """In shapes that vLLM serves. The Qwen2 has a tied head and biases, and the Qwen3 neither."""
    changes = {
        "qwen2": {"hidden_size": 128},
        "qwen3": {"attention_bias": False},
        "qwen3_moe": {},
        "gpt_oss": {"swiglu_limit": 7.0},
    }
    folders = {family: build_model(tmp_path_factory.mktemp(family), family, **changes[family]) for family in changes}
    return folders | {"mxfp4": packed_twin(folders["gpt_oss"], tmp_path_factory.mktemp("mxfp4"))}


def packed_twin(plain, packed):
    """Gives both folders the same new experts: random MXFP4, and what transformers unpacks that to."""
    shutil.copytree(plain, packed, dirs_exist_ok=True)
    rng, tensors = np.random.default_rng(0), load_file(plain / "model.safetensors")
    twin = {name: tensor for name, tensor in tensors.items() if not name.endswith("_proj")}
    for name in sorted(tensors.keys() - twin.keys()):
        count, inputs, outputs = tensors[name].shape
        blocks = twin[f"{name}_blocks"] = rng.integers(0, 256, (count, outputs, inputs // 32, 16), np.uint8)
        scales = twin[f"{name}_scales"] = rng.integers(120, 124, blocks.shape[:-1], np.uint8)
        tensors[name] = convert_moe_packed_tensors(*map(torch.tensor, (blocks, scales)), dtype=torch.float32).numpy()
    for folder, contents in ((plain, tensors), (packed, twin)):
        save_file(contents, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))
    return packed


@pytest.fixture(scope="module")
def start_servers(models, tmp_path_factory):
    """Gives the URL of a real vLLM for each model. They are started as a run does it, but take adapters too."""
    with contextlib.ExitStack() as stack:

        def start(families, settings=(), python_path=""):
            config, processes, urls = resolve(SETTINGS | {"rollout.max_staleness": 1} | dict(settings)), {}, {}
            environment = server_environment(config, SidecarGpus(), 0)
            environment["PYTHONPATH"] += python_path and f":{python_path}"
            for family in families:
                source = find_model(str(models[family]))
                serving = dataclasses.replace(plan_serving(config, SidecarGpus(), source.architecture), adapter_rank=8)
                command = server_command(config, source, serving, SidecarGpus())
                log = tmp_path_factory.mktemp("server") / "vllm.log"
                processes[family] = ServerProcess(command, environment, log)
                urls[family] = processes[family].start()
                stack.callback(processes[family].stop)
            deadline = time.monotonic() + 600
            for family, process in processes.items():
                while not asyncio.run(Client(urls[family], 10).is_healthy()):
                    assert process.status is None and time.monotonic() < deadline, process.cause()
                    time.sleep(0.5)
            return urls

        yield start


@pytest.fixture(scope="module")
def servers(start_servers):
    return start_servers(["qwen2", "qwen3"])


@pytest.fixture
def adapters_on_a_cpu(tmp_path):
    """Settings for the server of a mixture, which also needs `tmp_path` as its `python_path`."""
    (tmp_path / "adapters_on_a_cpu.py").write_text(ADAPTERS_ON_A_CPU)
    return {"vllm.args": ["--worker-extension-cls=adapters_on_a_cpu.Adapters"]}


@pytest.fixture
def loop():
    with contextlib.closing(BackgroundLoop()) as loop:
        yield loop


def policy(learner):
    return Policy(learner.config.model.name, learner.spec, functools.partial(logprobs, budget=learner.passes.budget))


@dataclasses.dataclass
class Rig:
    """A learner and its engine."""

    learner: object
    engine: VllmEngine
    loop: BackgroundLoop

    def sync(self, version):
        return self.engine.load(self.learner.weights, version)

    def begin(self, ids, *, group=0, number=0, tokens=8, temperature=0.8, stop_ids=()):
        sampling = Sampling(tokens, temperature, 1.0, frozenset(stop_ids))
        return self.loop.submit(self.engine.sampler.generate(EpisodeKey(0, "grpo", 1, group, number), ids, sampling))

    def generate(self, ids, **options):
        return self.begin(ids, **options).result(120)

    def follow_large_updates(self, count):
        """Syncs, samples and trains that many times after the first, and returns each step's `sampler_gap/mean`."""
        gaps, shared = [], np.random.default_rng(0).integers(VOCAB, size=80).tolist()  # two cache blocks
        for version in range(count + 1):
            assert self.sync(version)["sync/gap"] < 1e-3
            prompts = [[*shared, group] for group in range(2)]
            begun = [[self.begin(ids, group=group, number=n) for n in range(4)] for group, ids in enumerate(prompts)]
            assert {future.result(120).version for future in flat(begun)} == {version}
            groups = [
                [self.episode(prompts[group], future.result(), group, n) for n, future in enumerate(futures)]
                for group, futures in enumerate(begun)
            ]
            for episode in flat(groups):
                episode.reward = float(episode.index % 2)

            gaps.append(grpo_step(self.learner, groups, version + 1, 5e-3)["sampler_gap/mean"])
            sampled = [episode.logprobs[at] for episode in flat(groups) for at in episode.sampled_positions]
            assert np.abs(self.learner.logprobs(flat(groups), 0.8) - sampled).mean() > 0.05, "the update was large"
        return gaps

    def begin_another_run(self, settings):
        """On the same server, whose start takes longer than all the rest."""
        self.learner = make_learner(self.learner.config.model.name, SETTINGS | settings)
        self.engine._policy, self.engine._check.limit = policy(self.learner), 0.0

    @staticmethod
    def episode(prompt, generation, group=0, index=0):
        ids = prompt + generation.ids
        logprobs = [0.0] * len(prompt) + generation.logprobs
        turns = [Turn(len(prompt), len(ids))]
        return Episode(Task(str(group), []), group, index, token_ids=ids, logprobs=logprobs, turns=turns)


@pytest.fixture
def rig(models, loop, tmp_path):
    """`rig("qwen3", settings)` makes one, and closes it after the test."""
    with contextlib.ExitStack() as stack:

        def make(family, settings=(), **options):
            learner = make_learner(models[family], SETTINGS | dict(settings))
            source = find_model(str(models[family])).stretched(learner.config.model.yarn_factor)
            engine = VllmEngine(
                learner.config, source, tmp_path, loop, gpus=SidecarGpus(), policy=policy(learner), **options
            )
            return Rig(learner, stack.enter_context(contextlib.closing(engine)), loop)

        yield make
