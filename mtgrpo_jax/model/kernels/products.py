"""Matrix products, and sums of products in the form that each platform's compiler does well."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

_COMPILER_OPTIONS = {
    # XLA would generate and time Triton kernels for each product, which takes a card minutes for each bucket of shapes.
    # `product_onto` relies on cuBLAS too.
    "xla_gpu_enable_triton_gemm": False,
    # The memory plan chooses what to recompute. This pass counts offloaded arrays as if they were on the device.
    "xla_disable_hlo_passes": "rematerialization",
}
# `jax.jit` for a program with matrix products.
jit_with_cublas: Any = functools.partial(jax.jit, compiler_options=_COMPILER_OPTIONS)


def product(subscripts: str, left: jax.Array, right: jax.Array, out: Any = None) -> jax.Array:
    """An einsum in which float32 means float32: a GPU would round the inputs to 10 bits by default."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=out)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def float32_product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """A product with a float32 result, whose gradient is rounded to the operands' type, as PyTorch rounds it.

    Autodiff would keep the gradient in float32, and the backward products would run at half the speed.
    """
    return product(subscripts, left, right, jnp.float32)


def _float32_product_backward(subscripts: str, operands: tuple[jax.Array, jax.Array], d_result: jax.Array) -> tuple:
    _, pull = jax.vjp(functools.partial(product, subscripts), *operands)
    return pull(d_result.astype(operands[0].dtype))


float32_product.defvjp(
    lambda subscripts, *operands: (float32_product(subscripts, *operands), operands), _float32_product_backward
)


@jax.custom_jvp
def product_onto(term: jax.Array, x: jax.Array, frozen: jax.Array) -> jax.Array:
    """`term + x @ frozen`, rounded once. The matrix gets no gradient.

    A product that has been rounded to bfloat16 does not change when a term of under 0.2% is added, and a young LoRA
    adapter's is that small.
    """

    def with_cublas() -> jax.Array:
        # XLA makes the sum one cuBLAS call, which adds in its float32 accumulator and writes no float32 array.
        # Without the barrier it may join this product with another of the same `x`, and add `term` after rounding.
        own_x, own_term = jax.lax.optimization_barrier((x, term))
        return product("...i,io->...o", own_x, frozen) + own_term

    def in_float32() -> jax.Array:
        return (product("...i,io->...o", x, frozen, jnp.float32) + term).astype(x.dtype)

    return jax.lax.platform_dependent(cuda=with_cublas, default=in_float32)


@product_onto.defjvp
def _product_onto_jvp(inputs: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    d_term, d_x, _ = tangents
    return product_onto(*inputs), product("...i,io->...o", d_x, inputs[2]) + d_term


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
