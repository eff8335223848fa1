"""Matrix products, and sums of products in the form that each platform's compiler does well."""

from typing import Any

import jax
import jax.numpy as jnp


def product(subscripts: str, left: jax.Array, right: jax.Array, out: Any = None) -> jax.Array:
    """An einsum in which float32 means float32: a GPU would round the inputs to 10 bits by default."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=out)


def row_dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """`sum(left * right, -1)` in float32. XLA's code for that fusion takes a CPU 40 times as long as an einsum."""
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jax.lax.platform_dependent(
        cpu=lambda: product("...c,...c->...", left, right), default=lambda: jnp.sum(left * right, axis=-1)
    )


def column_dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """The same over all axes but the last."""
    terms, axes = left * right, "abcd"[: left.ndim - 1]
    return jax.lax.platform_dependent(
        cpu=lambda: product(f"{axes},{axes}z->z", jnp.ones(terms.shape[:-1]), terms),
        default=lambda: terms.sum(range(len(axes))),
    )
