"""Two ways to round to bfloat16 that keep a small update on average.

Rounding to the nearest undoes every change of under 0.2 to 0.4% to a bfloat16 weight, which is most of what GRPO
learns. A bfloat16 is the upper half of a float32, so both ways put random bits into the lower half. The seeds are
fixed, and the result does not depend on the mesh.
"""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np


def seed_of(name: str, layer: int = 0) -> np.ndarray:
    return np.array([zlib.crc32(name.encode()), layer], np.uint32)


def stochastic_bfloat16(values: jax.Array, seed: jax.Array) -> jax.Array:
    """Rounds float32 values up or down, with the odds that make each right on average."""
    upper = (jax.lax.bitcast_convert_type(values, jnp.uint32) + _noise(seed, values.shape)) >> 16
    return jax.lax.bitcast_convert_type(upper.astype(jnp.uint16), jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="sharding", donate_argnames="weights")
def dithered(weights: jax.Array, seed: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    """Moves each float32 weight that is exactly a bfloat16 to a random value that still rounds to that bfloat16.

    The model in bfloat16 is unchanged. But an update of a tenth of the spacing now moves a tenth of the weights to
    their next bfloat16, where it would have moved none.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.uint32)
    shifted = bits + jnp.maximum(_noise(seed, weights.shape), 1) - 0x8000  # by less than half a spacing, either way
    on_grid = (bits & 0xFFFF == 0) & (weights != 0)
    moved = jnp.where(on_grid, jax.lax.bitcast_convert_type(shifted, jnp.float32), weights)
    return jax.lax.with_sharding_constraint(moved, sharding)


def _noise(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform below 2 ** 16."""
    return jax.random.bits(jax.random.wrap_key_data(seed, impl="threefry2x32"), shape, jnp.uint32) >> 16
