"""AdamW and its schedule. The rate stays outside the state, so a resumed run may change it."""

import math
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from mtgrpo_jax.config import OptimConfig
from mtgrpo_jax.learn.adam_8bit import scale_by_adam_8bit
from mtgrpo_jax.learn.offload import HOST
from mtgrpo_jax.model.spec import Weights, is_value_head


def direction(config: OptimConfig) -> optax.GradientTransformation:
    """From a clipped gradient to the step that a rate of 1 would subtract."""
    adam = scale_by_adam_8bit if config.name == "adamw_8bit" else optax.scale_by_adam
    return optax.chain(
        adam(config.beta1, config.beta2, config.epsilon),
        optax.add_decayed_weights(config.weight_decay, mask=_matrices),
    )


def _matrices(weights: Weights) -> dict[str, bool]:
    return {
        name: not (name.endswith(("norm.weight", "bias", ".sinks", ".A_log")) or is_value_head(name))
        for name in weights
    }


def state_shardings(config: OptimConfig, trained: Any, replicated: jax.sharding.Sharding) -> Any:
    """Returns the state's shardings. A moment lies like its weight, and so do its scales on the axes that they keep."""

    def sharding(path: Any, leaf: Any) -> jax.sharding.Sharding:
        if not leaf.ndim:
            return replicated
        like = trained[path[-1].key].sharding
        spec = PartitionSpec(*(axes if size > 1 else None for size, axes in zip(leaf.shape, like.spec, strict=False)))
        return NamedSharding(like.mesh, spec, memory_kind=HOST if config.offload else like.memory_kind)

    return jax.tree.map_with_path(sharding, jax.eval_shape(direction(config).init, trained))


def part_of(state: Any, name: str) -> Any:
    """Returns the optimiser's state as it would be if `name` were the only weight."""
    return jax.tree.map(lambda x: {name: x[name]} if _by_name(x) else x, state, is_leaf=_by_name)


def joined(parts: list[Any]) -> Any:
    """The inverse of `part_of`. All parts have counted the same steps."""
    return jax.tree.map(
        lambda *xs: {name: x[name] for x in xs for name in x} if _by_name(xs[0]) else xs[0], *parts, is_leaf=_by_name
    )


def _by_name(node: Any) -> bool:
    return isinstance(node, dict)


def learning_rate(step: int, *, peak: float, warmup: int, total: int, decay: str) -> float:
    """The rate of `step`, counted from 1. No step has the rate 0."""
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / max(total - warmup, 1)
    return peak * {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[decay]
