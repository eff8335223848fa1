"""DeltaNet's convolution and rule through the Triton kernels: on a tree with its gradient, and on a prefill's runs."""

import functools

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.array_types import Array, Float
from mtgrpo_jax.model.kernels.delta_backward import backward
from mtgrpo_jax.model.kernels.delta_convolution import Channels, Taps, convolve, convolve_backward
from mtgrpo_jax.model.kernels.delta_forward import forward
from mtgrpo_jax.model.kernels.delta_schedule import Schedule
from mtgrpo_jax.model.kernels.delta_tiles import Layer
from mtgrpo_jax.model.kernels.launch import padded

Gates = Float[Array, "nodes heads"]
Values = Float[Array, "nodes heads value_dim"]
States = Float[Array, "runs heads key_dim value_dim"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def on_tree(layer: Layer, x: Channels, taps: Taps, g: Gates, log_beta: Gates, plan: Schedule) -> Values:
    return _forward(layer, x, taps, g, log_beta, plan)[0]


def _forward(layer: Layer, x: Channels, taps: Taps, g: Gates, log_beta: Gates, plan: Schedule) -> tuple[Values, tuple]:
    q, k, v = convolve(layer, x, taps, plan)
    out, _, by_chunk = forward(layer, q, k, v, g, log_beta, plan)
    return out, (x, taps, q, k, by_chunk, plan)


def _backward(layer: Layer, saved: tuple, d_out: Values) -> tuple:
    x, taps, q, k, by_chunk, plan = saved
    dq, dk, dv, dg, d_log_beta = backward(layer, q, k, by_chunk, plan, d_out)
    return *convolve_backward(layer, x, taps, plan, dq, dk, dv), dg, d_log_beta, None


on_tree.defvjp(_forward, _backward)


def on_runs(
    layer: Layer, x: Channels, taps: Taps, g: Gates, log_beta: Gates, plan: Schedule, given: States
) -> tuple[Values, States]:
    """Returns the outputs, and the state after each run."""
    q, k, v = convolve(layer, x, taps, plan)
    padding = [(0, padded(size) - size) for size in (layer.value_dim, layer.key_dim)]
    out, states, _ = forward(layer, q, k, v, g, log_beta, plan, jnp.pad(given.mT, [(0, 0), (0, 0), *padding]))
    return out, states.mT[..., : layer.key_dim, : layer.value_dim]
