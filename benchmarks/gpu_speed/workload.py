"""The models and the batches that are timed, at full size and for --small."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.agent_batch import agent_episodes
from benchmarks.gpu_cases import CASES, QWEN3_0_6B
from mtgrpo_jax.config import Config, resolve
from mtgrpo_jax.episode import Episode, Task, Turn
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.model.tuning import tuned_variants
from mtgrpo_jax.plan.plan import settled_config

MODELS = {"0.6b": QWEN3_0_6B, "4b": CASES["qwen3_4b"].model}
TINY = QWEN3_0_6B | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the least that vLLM takes on a CPU
}
ROW_TOKENS = 16384
_SHRINK = 32  # what --small divides all lengths by


def hf_config(model: str, small: bool) -> dict[str, Any]:
    return TINY if small else MODELS[model]


def batch(name: str, vocab: int, small: bool) -> list[list[Episode]]:
    """The agent batch, or one row in which every token but the first is trained on."""
    if name == "agent":
        return agent_episodes(vocab=vocab, groups=2, size=4, shrink=_SHRINK) if small else agent_episodes(vocab=vocab)
    ids = np.random.default_rng(0).integers(0, vocab, ROW_TOKENS // (_SHRINK if small else 1)).tolist()
    return [[Episode(Task("", []), token_ids=ids, logprobs=[0.0] * len(ids), turns=[Turn(1, len(ids))])]]


def prompts(rows: int, vocab: int, small: bool, seed: int) -> list[list[int]]:
    """The first prompts of an agent batch, in groups of eight."""
    groups = agent_episodes(
        seed, groups=max(1, rows // (128 if small else 8)), vocab=vocab, shrink=_SHRINK if small else 1
    )
    return [episode.token_ids[: episode.turns[0].start] for group in groups for episode in group]


def decoding_rounds(small: bool) -> tuple[int, int]:
    """How many rounds there are, of which the first compiles, and how many tokens each row decodes in one."""
    return (2, 2) if small else (4, 256)


def update_settings(episodes: list[Episode]) -> dict[str, Any]:
    """No reference model, and no sampler on the card: the other sides have neither."""
    longest = max(len(episode.token_ids) for episode in episodes)
    return {"algo.kl_coef": 0, "train.steps": 0, "eval.enabled": False, "rollout.max_episode_tokens": longest}


def settle(model: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[Config, ModelSpec]:
    """The defaults on one device, with what the memory plan and the tuning choose."""
    architecture, devices = Architecture.from_hf(model), jax.devices()[:1]
    config = settled_config(resolve(settings), architecture, devices)
    layout = make_layout(config.mesh, architecture, devices)
    variants = tuned_variants(make_spec(config.model, architecture, layout), samples=config.embeds_sampler)
    return config, make_spec(config.model, architecture, layout, variants=variants)


def device_weights(spec: ModelSpec) -> Weights:
    """Like `gpu_cases.random_weights`, but made on the device: the host would take a minute for the 4B."""
    shapes = weight_shapes(spec)

    def make(key: jax.Array) -> Weights:
        weights = {}
        for own, (name, like) in zip(jax.random.split(key, len(shapes)), shapes.items(), strict=True):
            bound = 3**0.5 * (0.002 if "lora_B" in name else 0.02)
            values = jax.random.uniform(own, like.shape, jnp.float32, -bound, bound)
            weights[name] = (values + ("norm" in name)).astype(like.dtype)
        return weights

    shardings = {name: like.sharding for name, like in shapes.items()}
    return jax.block_until_ready(jax.jit(make, out_shardings=shardings)(jax.random.key(0)))
