"""Refuses an installation in which JAX would not use this machine's GPUs, or would load the wrong CUDA libraries."""

import os
from importlib import metadata

import jax

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.sampling.vllm.hardware import visible_gpus

# CUDA 12's and CUDA 13's wheels of these install files of the same names.
_CLASHING = ("nvidia-cudnn", "nvidia-nccl")
_INSTALL = "install the extra cuda13 with NVIDIA driver 580 or later, and otherwise the extra cuda"


def check_cuda() -> None:
    """This starts JAX, so call it once vLLM has been given its GPUs."""
    if _cpu_was_asked_for() or not visible_gpus():
        return
    for library in _CLASHING:
        if _folders(f"{library}-cu12") & _folders(f"{library}-cu13"):
            raise UserError(
                f"{library}-cu12 and {library}-cu13 are both installed here, and one has overwritten the other's "
                f"files. PyTorch from PyPI brings CUDA 13's. Make a new environment, and {_INSTALL}, without PyTorch."
            )
    if jax.default_backend() == "cpu":
        raise UserError(
            f"This host has NVIDIA GPUs, but JAX sees only the CPU. To use them, {_INSTALL}. "
            "To train on the CPU, set JAX_PLATFORMS=cpu."
        )


def _cpu_was_asked_for() -> bool:
    platforms = jax.config.jax_platforms or os.environ.get("JAX_PLATFORM_NAME", "")  # type: ignore[attr-defined]
    return platforms.partition(",")[0] == "cpu"


def _folders(package: str) -> set[str]:
    return {str(found.locate_file("")) for found in metadata.distributions(name=package)}
