"""Rotary position embeddings, alone and after the RMSNorm of each head."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from mtgrpo_jax.model.array_types import Array, Heads
from mtgrpo_jax.model.kernels import COSTLY
from mtgrpo_jax.model.norm import RmsNorm, inverse_rms


def rotate(x: Heads, cos: Array, sin: Array) -> Heads:
    """Channels beyond those that have a frequency stay as they are."""
    half = cos.shape[-1]
    first, second, *rest = jnp.split(x.astype(jnp.float32), [half, 2 * half] if 2 * half < x.shape[-1] else 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=-1).astype(x.dtype)


def normalise_and_rotate(norm: RmsNorm, x: Heads, cos: Array, sin: Array) -> Heads:
    if not norm.spec.layout.on_gpu:
        return rotate(norm(x), cos, sin)
    return _in_one_pass(norm.spec.architecture.norm_eps, x, norm.gains(), cos, sin)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_one_pass(eps: float, x: Heads, gains: Array, cos: Array, sin: Array) -> Heads:
    """Left to autodiff, a GPU would write the normalised heads in float32, and go through them five times backwards."""
    return rotate(x * inverse_rms(eps, x) * gains, cos, sin).astype(x.dtype)


def _forward(eps: float, x: Heads, gains: Array, cos: Array, sin: Array) -> tuple[Heads, tuple[Array, ...]]:
    scale = checkpoint_name(jax.lax.optimization_barrier(inverse_rms(eps, x)), COSTLY)
    out = rotate(x * scale * gains, cos, sin).astype(x.dtype)
    return out, (x, gains, cos, sin, scale, out)


def _backward(eps: float, saved: tuple[Array, ...], d_out: Heads) -> tuple[Array | None, ...]:
    x, gains, cos, sin, scale, out = saved
    d_out, unit = d_out.astype(jnp.float32), x * scale
    d_normalised = rotate(d_out, cos, -sin)
    # This equals the mean of `d_normalised * gains * unit`, and needs no rotation.
    along_x = jax.lax.optimization_barrier(jnp.mean(d_out * out, axis=-1, keepdims=True))
    dx = scale * (d_normalised * gains - unit * along_x)
    return dx.astype(x.dtype), jnp.sum(d_normalised * unit, axis=(0, 1, 2)), None, None


_in_one_pass.defvjp(_forward, _backward)
