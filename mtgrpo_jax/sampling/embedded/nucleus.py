"""Finds the ids that `top_p` allows, without sorting the vocabulary."""

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.array_types import Array, Float, UInt32

_BITS = 4  # of the threshold, that one pass over the logits settles


def nucleus(logits: Float[Array, "rows vocab"], top_p: Float[Array, " rows"]) -> Float[Array, "rows vocab"]:
    """Keeps the most likely ids until they hold `top_p`, and any that tie with the last. The others get -inf.

    The threshold is the largest float32 whose logits and those above it hold `top_p`. It is searched for by its bits,
    from the highest down, so it is exact.
    """
    peak = logits.max(axis=-1, keepdims=True)
    needed = top_p * jnp.exp(logits - peak).sum(axis=-1)

    def settle(number: Array, rank: Array) -> Array:
        unit = jnp.uint32(1) << (32 - _BITS * (number + 1)).astype(jnp.uint32)
        masses = jnp.exp(logits - peak)
        held = [jnp.where(logits >= _of_rank(rank + digit * unit), masses, 0) for digit in range(1, 2**_BITS)]
        # One reduction of them all reads the logits once.
        sums = jax.lax.reduce(held, [jnp.float32(0)] * len(held), lambda a, b: jax.tree.map(jnp.add, a, b), [1])
        return rank + unit * jnp.sum(jnp.stack(sums) >= needed, axis=0, dtype=jnp.uint32)

    threshold = _of_rank(jax.lax.fori_loop(0, 32 // _BITS, settle, jnp.zeros(len(logits), jnp.uint32)))
    return jnp.where((logits < threshold) & (top_p < 1)[:, None], -jnp.inf, logits)


def _of_rank(rank: UInt32[Array, " rows"]) -> Float[Array, "rows 1"]:
    """The float32 that has this rank among all, in rising order."""
    sign = jnp.uint32(2**31)
    return jax.lax.bitcast_convert_type(jnp.where(rank >= sign, rank - sign, ~rank), jnp.float32)[:, None]
