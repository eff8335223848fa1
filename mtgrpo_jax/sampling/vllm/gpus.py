"""Divides a host's GPUs, or their memory, between JAX and vLLM."""

import logging
import os
from dataclasses import dataclass
from typing import NamedTuple

from mtgrpo_jax.config import VllmConfig
from mtgrpo_jax.distributed.coordination import gpus_are_taken
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.dtype import AMPERE
from mtgrpo_jax.sampling.vllm.hardware import lowest_capability, visible_gpus
from mtgrpo_jax.sampling.vllm.install import find_python, is_cpu_build

logger = logging.getLogger(__name__)

USABLE = 0.9  # of a GPU's memory; CUDA contexts and NCCL take theirs from the rest
SHARED = 0.3  # vLLM's share of a GPU that JAX trains on too
JAX_DEFAULT = 0.75
JAX_FRACTION = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX refuses both at once


@dataclass(frozen=True)
class SidecarGpus:
    names: tuple[str, ...] = ()  # replica after replica; none on a CPU
    memory_share: float = 0.0
    capability: float = AMPERE  # the compute capability of the oldest


class Division(NamedTuple):
    trainers: int  # devices
    jax_share: float  # of each one's memory
    vllm_share: float  # of each of vLLM's GPUs; 0 if it has none
    shared: bool


def division(config: VllmConfig, count: int, jax_share: float | None = None) -> Division:
    """The rule for a host with `count` GPUs, which a run and its memory plan both follow. `jax_share` is the user's."""
    taken = len(_sidecar_indexes(config, count))
    if not config.share_gpus and taken < count:
        return Division(count - taken, jax_share or JAX_DEFAULT, config.memory_share or USABLE, shared=False)
    share = config.memory_share or SHARED
    if (left := round(USABLE - share, 4)) <= 0:
        raise UserError(f"vllm.memory_share={share} leaves nothing to train in on a shared GPU. Try {SHARED}.")
    return Division(count, min(jax_share or left, left), share, shared=True)


def divide_gpus(config: VllmConfig) -> SidecarGpus:
    """Keeps JAX away from what vLLM takes, by setting variables. So call it before JAX starts a backend."""
    if config.urls:
        return SidecarGpus()
    python, visible = find_python(config.python), visible_gpus()
    if not visible or is_cpu_build(python):
        if config.gpus:
            why = "vLLM's build is for CPUs" if visible else "no NVIDIA GPU is visible"
            raise UserError(f"vllm.gpus is set, but {why}.")
        if visible:
            logger.warning("vLLM samples on the CPU. `mtgrpo install-vllm` installs the build for GPUs.")
        return SidecarGpus()
    taken = tuple(visible[index] for index in _sidecar_indexes(config, len(visible)))
    _, left, share, shared = division(config, len(visible))
    variables = {}
    if shared:
        name, given = jax_fraction()
        if not (given or 0) <= left:
            raise UserError(f"{name}={given} does not fit beside vllm.memory_share={share}. Unset it, or use {left}.")
        variables[name] = str(given or left)
    trainers = visible if shared else [name for name in visible if name not in taken]
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(trainers)
    if gpus_are_taken() and any(os.environ.get(name) != value for name, value in variables.items()):
        raise UserError(
            "JAX has already started in this process, so it can no longer leave GPUs or memory to vLLM. "
            "Use a new process in which nothing calls JAX before training, or set rollout.engine=jax."
        )
    os.environ.update(variables)
    logger.info("vLLM takes %.0f%% of GPU %s; JAX trains on GPU %s.", 100 * share, ",".join(taken), ",".join(trainers))
    return SidecarGpus(taken, share, lowest_capability(taken))


def _sidecar_indexes(config: VllmConfig, count: int) -> list[int]:
    needed = config.replicas * config.tensor_parallel
    wanted = f"vllm.replicas={config.replicas} times vllm.tensor_parallel={config.tensor_parallel}"
    wanted += f" needs {needed} GPU(s)"
    if needed > count:
        raise UserError(f"{wanted}, but this host shows {count}.")
    indexes = list(config.gpus or range(count - needed, count))
    if len(indexes) != needed or len(set(indexes)) != needed:
        raise UserError(f"{wanted}, each named once, but vllm.gpus is {','.join(map(str, indexes))}.")
    if max(indexes) >= count:
        raise UserError(f"vllm.gpus names GPU {max(indexes)}, but those that this host shows are 0 to {count - 1}.")
    return indexes


def jax_fraction() -> tuple[str, float | None]:
    """The variable that sets JAX's share of a GPU's memory, and its value."""
    name = next(filter(os.environ.get, JAX_FRACTION), JAX_FRACTION[0])
    try:
        return name, float(os.environ.get(name) or 0) or None
    except ValueError:
        raise UserError(f"{name} must be a number such as 0.9, not {os.environ[name]!r}.") from None
