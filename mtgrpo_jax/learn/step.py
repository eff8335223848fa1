"""The step: pure jitted functions of weights, trees and targets, for SFT and GRPO alike."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mtgrpo_jax.config import OptimConfig
from mtgrpo_jax.learn import offload, optimiser
from mtgrpo_jax.learn.losses import Objective, Predictions, Targets, target_losses
from mtgrpo_jax.learn.trees import Trees
from mtgrpo_jax.model import context
from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.attention import training_attention
from mtgrpo_jax.model.decoder import Dropout, bind, like_weights, weight_shapes
from mtgrpo_jax.model.delta_net import tree_recurrence
from mtgrpo_jax.model.kernels.products import jit_with_cublas
from mtgrpo_jax.model.logprobs import token_logprobs
from mtgrpo_jax.model.spec import ModelSpec, Weights, is_value_head


class TrainState(NamedTuple):
    trained: Weights
    optimiser: Any


def _forward(
    spec: ModelSpec, objective: Objective, weights: Weights, trees: Trees, temperature: Array, key: Array | None
) -> Predictions:
    decoder, layout = bind(spec, weights), spec.layout
    dropout = Dropout(objective.dropout, key) if objective.dropout and key is not None else None
    attend = training_attention(spec, trees.visibility, trees.positions)
    recurrence = trees.chunks and tree_recurrence(spec, trees.chunks, trees.visibility.subtree_end)
    tokens, positions = context.in_parts(layout, trees.tokens), context.in_parts(layout, trees.positions)
    hidden, _ = decoder(tokens, positions, attend, dropout=dropout, recurrence=recurrence)
    if objective.only_value_head:
        hidden = jax.lax.stop_gradient(hidden)
    hidden = context.take_nodes(layout, hidden, context.dealt(layout, trees.edge_nodes))
    with jax.named_scope("head"):
        logprobs, entropy = token_logprobs(
            spec,
            decoder.head(),
            hidden,
            context.in_parts(layout, context.dealt(layout, trees.edge_ids)),
            used=-(-trees.edge_count.max() // layout.context),
            temperature=temperature,
            entropy_gradient=objective.entropy_coef > 0,
        )
    values = decoder.value_head(hidden) if spec.value_head else jnp.zeros_like(logprobs)

    def per_target(by_part: Array) -> Array:
        take = jax.vmap(lambda per_edge, edges: per_edge[edges])
        return layout.constrain(take(context.collected(layout, by_part), trees.target_edges), "whole_trees", "targets")

    return Predictions(per_target(logprobs), per_target(entropy), per_target(values))


@functools.partial(jit_with_cublas, static_argnames="spec")
def predict(spec: ModelSpec, weights: Weights, trees: Trees, temperature: Array) -> Predictions:
    """The forward pass alone: old log-probs, the reference's, and values."""
    return _forward(spec, Objective("sft"), weights, trees, temperature, None)


@functools.partial(jit_with_cublas, static_argnames=("spec", "objective"), donate_argnames="gradient")
def accumulate(
    spec: ModelSpec,
    objective: Objective,
    gradient: Weights,
    trained: Weights,
    frozen: Weights,
    trees: Trees,
    targets: Targets,
    temperature: Array,
    key: Array,
) -> tuple[Weights, dict[str, Array]]:
    """Adds a micro-batch's gradient. Its metrics are sums over targets, and `loss` is its share of the loss."""

    def loss(trained: Weights) -> tuple[Array, dict[str, Array]]:
        new = _forward(spec, objective, trained | frozen, trees, temperature, key)
        losses, metrics = target_losses(objective, new, targets, trees.target_episodes)
        sums = {name: jnp.sum(x, dtype=jnp.float32, where=targets.weight > 0) for name, x in metrics.items()}
        return jnp.sum(losses * targets.weight), sums

    (share, sums), own = jax.value_and_grad(loss, has_aux=True)(trained)
    return like_weights(spec, jax.tree.map(jnp.add, gradient, own)), sums | {"loss": share}


@functools.partial(jax.jit, donate_argnames="gradient")
def add_gradients(gradient: Weights, other: Weights) -> Weights:
    return jax.tree.map(jnp.add, gradient, other)


@functools.partial(jax.jit, static_argnames=("spec", "config"), donate_argnames="state")
def apply(
    spec: ModelSpec, config: OptimConfig, state: TrainState, gradient: Weights, rate: Array, value_rate: Array
) -> tuple[TrainState, Array]:
    """One AdamW update, and the gradient's norm before clipping. A gradient that is not finite changes nothing."""
    norm = optax.tree.norm(gradient)
    if config.max_grad_norm:
        gradient = optax.tree.scale(config.max_grad_norm / jnp.maximum(norm, config.max_grad_norm), gradient)
    shardings = state_shardings(spec, config)
    parts: list[TrainState] = []
    for name in state.trained:
        old, home = (optimiser.part_of(tree, name) for tree in (state, shardings))
        if config.offload:
            if parts:  # one tensor's moments come to the device only when the last one's have left
                old, parts[-1] = jax.lax.optimization_barrier((old, parts[-1]))
            old = jax.device_put(old, jax.tree.map(offload.on_device, home))
        steps, moments = optimiser.direction(config).update({name: gradient[name]}, old.optimiser, old.trained)
        weight = old.trained[name] - (value_rate if is_value_head(name) else rate) * steps[name]  # type: ignore[index, call-overload]
        new = optax.tree.where(jnp.isfinite(norm), TrainState({name: weight}, moments), old)
        new = jax.lax.with_sharding_constraint(new, jax.tree.map(offload.on_device, home))
        parts.append(jax.device_put(new, home) if config.offload else new)
    return optimiser.joined(parts), norm


@functools.partial(jax.jit, static_argnames="spec")
def zero_gradient(spec: ModelSpec) -> Weights:
    trained, _ = spec.split(weight_shapes(spec))
    return like_weights(spec, {name: jnp.zeros(like.shape, like.dtype) for name, like in trained.items()})


def new_state(spec: ModelSpec, config: OptimConfig, trained: Weights) -> TrainState:
    init = jax.jit(optimiser.direction(config).init, out_shardings=state_shardings(spec, config).optimiser)
    return TrainState(trained, init(trained))


def state_shardings(spec: ModelSpec, config: OptimConfig) -> TrainState:
    trained, _ = spec.split(weight_shapes(spec))
    moments = optimiser.state_shardings(config, trained, spec.layout.replicated)
    return TrainState({name: like.sharding for name, like in trained.items()}, moments)


def state_shapes(spec: ModelSpec, config: OptimConfig) -> TrainState:
    """The state without memory: each array's shape, type and sharding."""
    trained, _ = spec.split(weight_shapes(spec))
    return jax.tree.map(
        lambda like, sharding: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
        TrainState(trained, jax.eval_shape(optimiser.direction(config).init, trained)),
        state_shardings(spec, config),
    )


@functools.partial(jax.jit, static_argnames="spec", donate_argnames="reference")
def blend(spec: ModelSpec, reference: Weights, trained: Weights, share: Array) -> Weights:
    return like_weights(spec, optax.incremental_update(trained, reference, share))  # type: ignore[arg-type]
