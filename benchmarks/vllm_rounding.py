"""How much of a small update vLLM keeps in bfloat16: `python -m benchmarks.vllm_rounding WORKDIR`.

A model is trained at 5e-6 on a one-token task: for 25 steps with LoRA, and for one with all weights. An update's
effect is its change to the log-probs of the tokens that the base sampled on held-out prompts. The share that is kept
is the slope of a server's effect against the trainer's in float32.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import time
from collections.abc import AsyncIterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from mtgrpo_jax import Episode, Task, Trainer, Turn
from mtgrpo_jax.config import Config, resolve
from mtgrpo_jax.learn.passes import logprobs
from mtgrpo_jax.model.files.export import model_tensors, write_adapter, write_tensors
from mtgrpo_jax.model.files.load import load_adapter, load_weights
from mtgrpo_jax.model.files.source import ModelSource, find_model
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.model.spec import ModelSpec, Weights, is_adapter
from mtgrpo_jax.sampling.vllm.client import Client
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.launch import plan_serving, server_command, server_environment
from mtgrpo_jax.sampling.vllm.process import ServerProcess

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUTES = ["adapter", "merged", "whole", "undithered"]
SETTINGS = {"rollout.max_turn_tokens": 1, "rollout.max_episode_tokens": 256, "model.dtype": "float32"}
TRAINING = {"env.success": "letter", "optim.learning_rate": 5e-6, "algo.kl_coef": 0, "eval.export_best": False}


def letter(episode: Episode) -> bool:
    """Whether the reply starts with a capital from the first half of the alphabet."""
    return episode.turns[0].text[:1].isupper() and episode.turns[0].text < "N"


def train(workdir: Path) -> list[list[int]]:
    """Returns the held-out sequences, each with the token that the base sampled."""
    tasks, held_out = ([f"Say {n}" for n in numbers] for numbers in (range(10, 99), range(100, 356)))
    runs = {
        "lora": {"train.steps": 25, "eval.enabled": False},
        "all": {"train.steps": 1, "eval.enabled": False, "model.lora_rank": 0},
        "base": {"train.steps": 0},
    }
    for name, more in runs.items():
        if not (workdir / name / "summary.json").exists():
            settings, folder = SETTINGS | TRAINING | more, workdir / name
            trainer = Trainer(MODEL, tasks, eval_tasks=held_out, rewards=[letter], settings=settings, workdir=folder)
            trainer.train().close()
    lines = (workdir / "base" / "eval" / "step_000000.jsonl").read_text().splitlines()
    return [json.loads(line)["token_ids"] for line in lines]


def trainers_logprobs(spec: ModelSpec, weights: Weights, sequences: list[list[int]]) -> np.ndarray:
    episodes = [
        Episode(Task("", []), 0, number, token_ids=ids, turns=[Turn(len(ids) - 1, len(ids))])
        for number, ids in enumerate(sequences)
    ]
    return logprobs(spec, weights, episodes, 1.0, budget=1024)


@contextlib.asynccontextmanager
async def server(config: Config, source: ModelSource, log: Path, *, stock: bool) -> AsyncIterator[Client]:
    serving = dataclasses.replace(plan_serving(config, SidecarGpus()), dtype="bfloat16", adapter_rank=16)
    command = server_command(config, source, serving, SidecarGpus())
    if stock:
        command = [word.replace('"float32"', '"model"') for word in command if "worker-extension" not in word]
    process = ServerProcess(command, server_environment(config, SidecarGpus(), 0), log)
    try:
        client = Client(process.start(), 600)
        while not await client.is_healthy():
            assert process.status is None, process.cause()
            await asyncio.sleep(1)
        yield client
    finally:
        process.stop()


async def measure(workdir: Path, sequences: list[list[int]], chosen: list[str], *, stock: bool) -> None:
    config, source = resolve(SETTINGS | {"model.name": MODEL}), find_model(MODEL)
    spec = make_spec(config.model, source.architecture, make_layout(config.mesh, source.architecture))
    whole_spec = dataclasses.replace(spec, lora_rank=0, lora_targets=())
    adapted = load_weights(spec, source.weight_files(), seed=0) | load_adapter(spec, workdir / "lora/export/adapter")
    base = {name: weight for name, weight in adapted.items() if not is_adapter(name)}
    trained = load_weights(whole_spec, [workdir / "all/export/model.safetensors"], seed=0)
    exact_base = trainers_logprobs(whole_spec, base, sequences)
    lora_effect = trainers_logprobs(spec, adapted, sequences) - exact_base
    whole_effect = trainers_logprobs(whole_spec, trained, sequences) - exact_base
    print(f"Effects in float32 (root mean square): LoRA {rms(lora_effect):.3f}, all weights {rms(whole_effect):.3f}")

    async def served(client: Client, route: str, own_spec: ModelSpec, weights: Weights) -> np.ndarray:
        folder, began = workdir / "snapshots" / route, time.perf_counter()
        await client.pause()
        if route == "adapter":
            write_adapter(folder, own_spec, weights, base_name=MODEL)
            await client.load_adapter(route, folder)
        else:
            tensors = dict(model_tensors(dataclasses.replace(own_spec, dtype=jnp.dtype("bfloat16")), weights))
            write_tensors(folder, (tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}).items())
            await client.load_weights(folder)
        await client.resume()
        print(f"{route}: the sync took {time.perf_counter() - began:.2f} s")
        model = route if route == "adapter" else "policy"
        return np.ravel(await asyncio.gather(*(client.next_logprobs(model, ids[:-1], ids[-1:]) for ids in sequences)))

    # A run in bfloat16 starts from dithered weights, so the same update goes on those.
    start = load_weights(dataclasses.replace(whole_spec, dtype=jnp.dtype("bfloat16")), source.weight_files(), seed=0)
    dithered = {name: start[name] + (trained[name] - base[name]) for name in base}
    routes = {
        "adapter": (spec, adapted, lora_effect),
        "merged": (spec, adapted, lora_effect),
        "whole": (whole_spec, dithered, whole_effect),
        "undithered": (whole_spec, trained, whole_effect),
    }
    async with server(config, source, workdir / "vllm.log", stock=stock) as client:
        served_base = await served(client, "base", whole_spec, base)
        print(f"base: a mean gap of {np.abs(served_base - exact_base).mean():.4f} from float32")
        for route in chosen:
            own_spec, weights, exact = routes[route]
            effect = await served(client, route, own_spec, weights) - served_base
            print_kept_share(route, effect, exact)


def print_kept_share(name: str, effect: np.ndarray, exact: np.ndarray) -> None:
    share = effect @ exact / (exact @ exact)
    error = rms(effect - share * exact) / np.linalg.norm(exact)
    print(f"{name}: keeps {share:.1%} with a standard error of {error:.1%}")


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--stock", action="store_true", help="a server without our extension and a float32 head")
    arguments = parser.parse_args()
    folder = arguments.workdir.resolve()
    asyncio.run(measure(folder, train(folder), arguments.routes, stock=arguments.stock))
