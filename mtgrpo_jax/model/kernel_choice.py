"""Chooses a model's attention back end and its other kernels. On a GPU that is at hand, each is checked first."""

import dataclasses
import functools
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from mtgrpo_jax.config import ModelConfig
from mtgrpo_jax.distributed.coordination import gather
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.attention import device_heads
from mtgrpo_jax.model.checks import CHECKS, TRIALS, check_arguments
from mtgrpo_jax.model.checks.comparison import tolerance
from mtgrpo_jax.model.dtype import compute_dtype
from mtgrpo_jax.model.sharding import Layout
from mtgrpo_jax.model.spec import ModelSpec, Variants
from mtgrpo_jax.model.trial_process import alone, run_apart

logger = logging.getLogger(__name__)

_WIDEST_HEAD = 256
_OLDEST_PYTHON = (3, 12)
_HOPPER = 90  # the newest compute capability for which the tests compile every kernel
_CHECK_SECONDS = 900
_OF_CUDNN = ("cudnn", "chain")


def make_spec(
    config: ModelConfig,
    architecture: Architecture,
    layout: Layout,
    *,
    value_head: bool = False,
    variants: Variants = (),
) -> ModelSpec:
    """Returns the spec for these settings and devices. On a GPU it tries each kernel, and takes those that work."""
    plain = ModelSpec(
        architecture=architecture,
        layout=layout,
        dtype=jnp.dtype(compute_dtype(config.dtype, layout.capability / 10)),
        lora_rank=config.lora_rank,
        lora_alpha=config.alpha,
        lora_targets=architecture.lora_targets(config.lora_targets) if config.lora_rank else (),
        recompute=config.recompute is not False,
        attention="blockwise",
        value_head=value_head,
        quantise=config.quantise,
        keep_attention=config.keep_attention is not False,
        offload_activations=bool(config.offload_activations),
    )
    spec = _with_kernels(plain, config)
    return dataclasses.replace(spec, variants=_working_variants(spec, variants))


def _working_variants(spec: ModelSpec, variants: Variants) -> Variants:
    """Tuning tries a tiling in one use of its kernel. One that fails in another gives way to the usual tiling."""
    working: Variants = ()
    for kernel, names in TRIALS.items():
        own = tuple((name, variant) for name, variant in variants if name in names)
        if own and _works(dataclasses.replace(spec, variants=own), kernel, "the usual tiling and not the tuned one"):
            working += own
    return working


def _with_kernels(spec: ModelSpec, config: ModelConfig) -> ModelSpec:
    """`spec` has the plain forms."""
    if config.attention == "cudnn" and (obstacle := _cudnn_obstacle(spec) or _failure(spec, "cudnn")):
        raise UserError(f"model.attention=cudnn cannot be used: {obstacle}")
    if config.attention == "triton" and (obstacle := _triton_obstacle(spec) or _failure(spec, "tree")):
        raise UserError(f"model.attention=triton cannot be used: {obstacle}")
    wants_triton = config.kernels and (spec.layout.on_gpu or config.attention == "triton")
    obstacle = _triton_obstacle(spec) if wants_triton else ""
    has_triton = wants_triton and not obstacle
    attention = _best_attention(spec, has_triton) if config.attention == "auto" else config.attention
    if obstacle:
        _notice(
            f"No Triton kernel is used, so attention is {attention} and decoding and experts are slower: {obstacle}"
        )
    wants_chains = config.attention == "auto" and attention == "triton" and not _cudnn_obstacle(spec)
    return dataclasses.replace(
        spec,
        attention=attention,
        chain_kernel=wants_chains and _works(spec, "chain", "the tree kernel for trees that share nothing"),
        delta_kernel=has_triton and suits_delta_kernel(spec) and _works(spec, "delta", "the plain delta rule"),
        cache_kernel=has_triton and _works(spec, "cache", "plain attention in the sampler"),
        product_kernel=has_triton and _works(spec, "product", "plain products for experts and in the sampler"),
    )


def suits_delta_kernel(spec: ModelSpec) -> bool:
    """In float32 its tiles would not fit a card's registers."""
    return spec.architecture.recurrent is not None and (spec.dtype == "bfloat16" or not spec.layout.on_gpu)


def _best_attention(spec: ModelSpec, has_triton: bool) -> str:
    tree_failure = _failure(spec, "tree") if has_triton else ""
    if has_triton and not tree_failure:
        return "triton"
    attention = "cudnn" if not _cudnn_obstacle(spec) and _works(spec, "cudnn", "blockwise attention") else "blockwise"
    if tree_failure:
        _notice(f"Using {attention} attention, because {tree_failure}")
    return attention


def _works(spec: ModelSpec, kernel: str, instead: str) -> bool:
    if failure := _failure(spec, kernel):
        _notice(f"Using {instead}, because {failure}")
    return not failure


def kernels_in_use(spec: ModelSpec) -> list[str]:
    """Keys of `CHECKS`, those of the update first."""
    used = {
        "tree": spec.attention == "triton",
        "cudnn": spec.attention == "cudnn",
        "chain": spec.chain_kernel,
        "delta": spec.delta_kernel,
        "cache": spec.cache_kernel,
        "product": spec.product_kernel,
    }
    return [kernel for kernel, is_used in used.items() if is_used]


def check_hosts_agree(spec: ModelSpec) -> None:
    """Hosts with different programs would wait for each other for ever. All must call this together."""
    kernels = gather(kernels_in_use(spec))
    if others := [host for host, own in enumerate(kernels) if own != kernels[0]]:
        raise UserError(
            f"Hosts 0 and {others[0]} can use different kernels, and a warning in the log of one says why. "
            "Give them the same GPUs and packages, or set model.kernels=false."
        )


def _cudnn_obstacle(spec: ModelSpec) -> str:
    if spec.architecture.sinks:
        return "it has no attention sinks, which this model needs. Use auto."
    if spec.capability < 80 or spec.dtype != "bfloat16" or spec.architecture.head_dim not in range(8, 129, 8):
        return "it needs an A100 or later, bfloat16 and heads of at most 128 channels."
    return ""


def _triton_obstacle(spec: ModelSpec) -> str:
    if spec.architecture.head_dim > _WIDEST_HEAD and spec.layout.on_gpu:
        return f"the kernels take heads of at most {_WIDEST_HEAD} channels."
    if spec.layout.on_gpu and spec.capability < 80:
        return "the kernels need a GPU of compute capability 8.0 or later, such as an A100 or an H100."
    if spec.layout.on_gpu and _gpu_at_hand(spec) is None:  # a plan, or a compilation for another machine
        return ""
    if sys.version_info < _OLDEST_PYTHON:
        return "the kernels need Python 3.12 or later."
    if not all(map(importlib.util.find_spec, ("triton", "jax_triton"))):
        return "the kernels need triton and jax-triton, which the extra `kernels` installs."
    if not spec.layout.on_gpu and (os.environ.get("TRITON_INTERPRET") != "1" or spec.dtype != "float32"):
        return "without a GPU the kernels run only in Triton's interpreter, with TRITON_INTERPRET=1 and in float32."
    return ""


def _gpu_at_hand(spec: ModelSpec) -> jax.Device | None:
    mine = (device for device in spec.layout.mesh.devices.flat if device in jax.local_devices())
    return next((device for device in mine if device.platform != "cpu"), None)


def as_kernels_see_it(spec: ModelSpec) -> ModelSpec | None:
    """Returns the spec on one GPU of this host, if there is one.

    A plan tries many settings. Those that no kernel sees are reset, so that they cause no further check.
    """
    if (device := _gpu_at_hand(spec)) is None:
        return None
    return dataclasses.replace(
        spec,
        layout=alone(device, spec.layout.mesh.axis_names),
        recompute=True,
        keep_attention=True,
        offload_activations=False,
        lora_rank=0,
        lora_alpha=0,
        lora_targets=(),
        quantise="none",
    )


def _failure(spec: ModelSpec, kernel: str) -> str:
    """Says why the kernel cannot be used on the GPU at hand, if that is so."""
    if (seen := as_kernels_see_it(spec)) is None:
        return ""
    if kernel in ("tree", *_OF_CUDNN):  # the number of heads on a device decides how their work is shared out
        heads, kv_heads = device_heads(spec)
        seen = dataclasses.replace(
            seen, architecture=dataclasses.replace(seen.architecture, heads=heads, kv_heads=kv_heads)
        )
    cases = tuple(check_arguments(spec, kernel))
    if spec.capability > _HOPPER and kernel not in _OF_CUDNN:
        return _checked_apart(seen, kernel, cases)
    return next(_failures(seen, kernel, cases), "")


def _failures(spec: ModelSpec, kernel: str, cases: tuple[tuple, ...]) -> Iterator[str]:
    return filter(None, (_checked(spec, kernel, *case) for case in cases))


@functools.cache
def _checked_apart(spec: ModelSpec, kernel: str, cases: tuple[tuple, ...]) -> str:
    """On a card that it does not know, LLVM ends the process."""
    failures, ending = run_apart(_failures, spec, kernel, cases, seconds=_CHECK_SECONDS)
    return next(iter(failures), ending and f"the {kernel} kernel did not compile for this GPU ({ending}).")


@functools.cache
def _checked(spec: ModelSpec, kernel: str, *case: Any) -> str:
    try:
        error = CHECKS[kernel](spec, *case)
    except Exception as failure:  # Triton, its assembler and the driver each raise their own kinds
        logger.debug("The %s kernel's check failed.", kernel, exc_info=True)
        return f"the {kernel} kernel did not run on this GPU ({type(failure).__name__}: {str(failure).strip()[-300:]})."
    if not error < tolerance(spec):
        return f"the {kernel} kernel is wrong on this GPU: it differs from the plain form by a relative {error:.2g}."
    return ""


@functools.cache
def _notice(text: str) -> None:
    logger.warning("%s", text)
