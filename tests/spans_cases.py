"""Random tries of cache slots, and specs with just the sizes that the sampler's attention reads."""

import dataclasses
import itertools

import jax
import numpy as np
from generating import as_if_on_gpu
from published_models import MODELS

from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.model.spec import ModelSpec


def attention_spec(heads=16, kv_heads=8, head_dim=128, windows=(), variant=0):
    architecture = Architecture.from_hf(MODELS["Qwen/Qwen3-0.6B"][0])
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "windows": windows}
    spec = ModelSpec(
        architecture=dataclasses.replace(architecture, **sizes),
        layout=make_layout(resolve().mesh, architecture, jax.devices()[:1]),
        dtype=np.dtype("float32"),
        lora_rank=0,
        lora_alpha=0,
        lora_targets=(),
        recompute=False,
        attention="blockwise",
        cache_kernel=True,
        variants=(("cache", variant),),
    )
    return as_if_on_gpu(spec)


def random_paths(rng, rows, longest_branch):
    """Each path forks anywhere off an earlier one, or is a new root. The slots are scattered."""
    free, paths = iter(rng.permutation(rows * longest_branch)), []
    for _ in range(rows):
        trunk = paths[rng.integers(len(paths))] if paths and rng.random() < 0.85 else []
        trunk = trunk[: rng.integers(len(trunk) + 1)] if rng.random() < 0.5 else trunk[:-1]
        paths.append(np.array([*trunk, *itertools.islice(free, rng.integers(1, longest_branch + 1))], np.int32))
    return paths
