"""Projections and the norm with hand-written gradients, which are faster on a CPU."""

import jax

from mtgrpo_jax.model.array_types import Array, Hidden
from mtgrpo_jax.model.kernels.products import column_dot, product, row_dot

MERGED_FROM = 512  # tokens; with fewer, adding an adapter to its matrix costs more than adding its result to theirs


def _plain(x: Hidden, weight: Array) -> Hidden:
    return product("tni,io->tno", x, weight)


def _trained_backward(saved: tuple[Hidden, Array], dy: Hidden) -> tuple[Hidden, Array]:
    """A CPU has to transpose one operand of a weight's gradient. Autodiff picks `dy`; this picks the narrower."""
    x, weight = saved
    narrow, wide = (x, dy) if x.shape[-1] <= dy.shape[-1] else (dy, x)
    d_weight = product("itn,tno->io", jax.lax.optimization_barrier(narrow.transpose(2, 0, 1)), wide)
    return product("tno,io->tni", dy, weight), d_weight if narrow is x else jax.lax.optimization_barrier(d_weight).T


trained_product = jax.custom_vjp(_plain)
trained_product.defvjp(lambda *inputs: (_plain(*inputs), inputs), _trained_backward)


@jax.custom_vjp
def low_rank(x: Hidden, down: Array, up: Array) -> Hidden:
    return product("tnr,ro->tno", product("tni,ir->tnr", x, down), up)


@jax.custom_vjp
def merged(x: Hidden, frozen: Array, down: Array, up: Array) -> Hidden:
    """For float32 only: in bfloat16 the sum would round a small adapter away."""
    return product("tni,io->tno", x, frozen + product("ir,ro->io", down, up))


def _adapter_gradients(x: Hidden, down: Array, up: Array, dy: Hidden) -> tuple[Hidden, Array, Array]:
    """Transposes the rank-sized operands. Autodiff would transpose the wide ones, at more cost than the products."""
    thin, d_thin = product("tni,ir->tnr", x, down), product("tno,ro->tnr", dy, up)
    turned, d_turned = jax.lax.optimization_barrier((thin.transpose(2, 0, 1), d_thin.transpose(2, 0, 1)))
    d_down = jax.lax.optimization_barrier(product("rtn,tni->ri", d_turned, x)).T
    return d_thin, d_down, product("rtn,tno->ro", turned, dy)


def _low_rank_backward(saved: tuple[Hidden, Array, Array], dy: Hidden) -> tuple[Array, ...]:
    d_thin, *d_adapter = _adapter_gradients(*saved, dy)
    return product("tnr,ir->tni", d_thin, saved[1]), *d_adapter


def _merged_backward(saved: tuple[Hidden, Array, Array, Array], dy: Hidden) -> tuple[Array | None, ...]:
    x, frozen, down, up = saved
    dx = product("tno,io->tni", dy, frozen + product("ir,ro->io", down, up))
    return dx, None, *_adapter_gradients(x, down, up, dy)[1:]


low_rank.defvjp(lambda *inputs: (low_rank(*inputs), inputs), _low_rank_backward)
merged.defvjp(lambda *inputs: (merged(*inputs), inputs), _merged_backward)


def _normalise(eps: float, x: Array, weight: Array) -> tuple[Array, tuple[Array, ...]]:
    scale = jax.lax.rsqrt(row_dot(x, x)[..., None] / x.shape[-1] + eps)
    return x * scale * weight, (x, scale, weight)


def _normalise_backward(eps: float, saved: tuple[Array, ...], dy: Array) -> tuple[Array, Array]:
    """Written out, so that its sums are those of `products`."""
    x, scale, weight = saved
    d_unit = dy * weight
    dx = scale * (d_unit - x * (scale**2 * row_dot(d_unit, x)[..., None] / x.shape[-1]))
    return dx, column_dot(dy, x * scale)


normalised = jax.custom_vjp(lambda *arguments: _normalise(*arguments)[0], nondiff_argnums=(0,))
normalised.defvjp(_normalise, _normalise_backward)
