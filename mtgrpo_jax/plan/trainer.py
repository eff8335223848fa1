"""What the trainer holds on each device at the peak of a step. All but the activations is counted from real shapes."""

import math
from typing import Any, NamedTuple

import jax

from mtgrpo_jax.config import Config
from mtgrpo_jax.learn import pairs
from mtgrpo_jax.learn.step import state_shapes
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.spec import ModelSpec
from mtgrpo_jax.plan.activations import activation_bytes, forward_bytes, largest_shape, offloaded_bytes

GIB = 2**30


class TrainerBytes(NamedTuple):
    weights: int
    gradients: int
    optimiser: int
    reference: int
    activations: int


class TeacherBytes(NamedTuple):
    weights: int = 0
    working: int = 0


def shard_bytes(shapes: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def trainer_bytes(config: Config, spec: ModelSpec) -> tuple[TrainerBytes, int]:
    """What a device holds, and what it offloads to its host. Moments come back into room that gradients leave."""
    state, algo = state_shapes(spec, config.optim), config.algo
    shape = largest_shape(config, spec)
    trained, moments = shard_bytes(state.trained), shard_bytes(state.optimiser)
    reference = trained if algo.reference == "average" else in_compute_type(spec, trained)
    if not (algo.kl_coef and config.train.runs):
        reference = 0
    at_once = 2 if pairs.room(spec.layout, config.train.budget) else 1
    held = TrainerBytes(
        weights=shard_bytes(weight_shapes(spec)),
        gradients=2 * trained * at_once,  # the sum so far, and the micro-batch's own
        optimiser=0 if config.optim.offload else moments,
        reference=0 if algo.offload_reference else reference,
        activations=activation_bytes(spec, shape),
    )
    return held, moments - held.optimiser + reference - held.reference + offloaded_bytes(spec, shape)


def teacher_bytes(config: Config, spec: ModelSpec, trainer: TrainerBytes) -> TeacherBytes:
    """It scores before the update, so of its working memory only what exceeds gradients and activations counts."""
    working = forward_bytes(spec, largest_shape(config, spec)) - trainer.gradients - trainer.activations
    return TeacherBytes(shard_bytes(weight_shapes(spec)), max(0, working))


def in_compute_type(spec: ModelSpec, float32_bytes: int) -> int:
    return float32_bytes // 4 * spec.dtype.itemsize
