"""Float32 log-probs of chosen ids, a chunk at a time, so that the logits of a whole batch never exist."""

import functools
import math

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.array_types import Array, Float, Int
from mtgrpo_jax.model.kernels.products import float32_product, row_dot
from mtgrpo_jax.model.spec import ModelSpec

Pair = tuple[Array, Array]


def chunk_size(spec: ModelSpec, edges: int) -> int:
    return math.gcd(edges, 1024 if spec.layout.on_gpu else 128)


def token_logprobs(
    spec: ModelSpec,
    head: Float[Array, "vocab channels"],
    hidden: Float[Array, "trees edges channels"],
    ids: Int[Array, "trees edges"],
    *,
    used: Int[Array, ""],
    temperature: Array | float,
    entropy_gradient: bool,
) -> Pair:
    """log_softmax(logits / temperature) at `ids`, and the entropy. Chunks after the first `used` edges are skipped."""
    trees, edges = ids.shape
    size = chunk_size(spec, edges)
    # A head for each tree costs nothing, and lets devices sum its gradient once instead of once a chunk.
    heads = spec.layout.constrain(jnp.broadcast_to(head, (trees, *head.shape)), "trees", "vocab")
    hidden, ids = (x.reshape(trees, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, ids))
    chunks = _chunks if entropy_gradient or spec.trains("lm_head.weight") else _chunks_with_slopes
    results = chunks(spec, entropy_gradient, heads, hidden, ids, -(-used // size), jnp.float32(temperature))
    logprobs, entropy = (x.swapaxes(0, 1).reshape(trees, edges) for x in results)
    return logprobs, entropy


def _logits(spec: ModelSpec, temperature: Array, heads: Array, hidden: Array) -> Array:
    logits = float32_product("tec,tvc->tev", hidden, heads) / temperature
    return spec.layout.constrain(logits, "trees", None, "vocab")


def _softmax(logits: Array, ids: Array) -> tuple[Array, Array, Array]:
    """The log-probs of `ids`, the entropy, and the log-sum-exp."""
    peak = logits.max(-1)
    shifted = logits - peak[..., None]
    masses = jnp.exp(shifted)
    total = masses.sum(-1)
    chosen = jnp.take_along_axis(logits, ids[..., None], axis=-1)[..., 0] - peak
    return chosen - jnp.log(total), jnp.log(total) - row_dot(masses, shifted) / total, peak + jnp.log(total)


def _d_logits(logits: Array, ids: Array, log_total: Array, d_chosen: Array, entropy: Pair | None = None) -> Array:
    """Written out, since autodiff would sum over the vocabulary again. `entropy` is its value and its gradient."""
    logprobs, pull = logits - log_total[..., None], d_chosen[..., None]
    own = jnp.where(ids[..., None] == jnp.arange(logits.shape[-1]), pull, 0)
    if entropy:
        pull += entropy[1][..., None] * (logprobs + entropy[0][..., None])
    return own - jnp.exp(logprobs) * pull


def _forward(spec: ModelSpec, entropy_gradient: bool, *arguments: Array) -> tuple[Pair, tuple[Array, ...]]:
    heads, hidden, ids, count, temperature = arguments
    heads = heads.astype(hidden.dtype)

    def step(n: Array, results: tuple[Array, ...]) -> tuple[Array, ...]:
        chunks = _softmax(_logits(spec, temperature, heads, hidden[n]), ids[n])
        return tuple(whole.at[n].set(chunk) for whole, chunk in zip(results, chunks, strict=True))

    logprobs, entropy, log_total = jax.lax.fori_loop(0, count, step, (jnp.zeros(ids.shape, jnp.float32),) * 3)
    return (logprobs, entropy), (*arguments, entropy, log_total)


def _backward(spec: ModelSpec, entropy_gradient: bool, saved: tuple[Array, ...], d_results: Pair) -> tuple:
    heads, hidden, ids, count, temperature, entropy, log_total = saved
    narrow = heads.astype(hidden.dtype)

    def step(n: Array, gradients: Pair) -> Pair:
        logits, pull = jax.vjp(functools.partial(_logits, spec, temperature), narrow, hidden[n])
        bonus = (entropy[n], d_results[1][n]) if entropy_gradient else None
        d_heads, d_hidden = pull(_d_logits(logits, ids[n], log_total[n], d_results[0][n], bonus))
        return gradients[0] + d_heads.astype(heads.dtype), gradients[1].at[n].set(d_hidden)

    # When the head is frozen, the compiler drops its half of this loop.
    d_heads = spec.layout.constrain(jnp.zeros_like(heads), "trees", "vocab")
    return (*jax.lax.fori_loop(0, count, step, (d_heads, jnp.zeros_like(hidden))), None, None, None)


def _forward_with_slopes(spec: ModelSpec, entropy_gradient: bool, *arguments: Array) -> tuple[Pair, Array]:
    """Under a frozen head a log-prob's gradient is one vector. Taking it now saves computing the logits again."""
    heads, hidden, ids, count, temperature = arguments
    heads = heads.astype(hidden.dtype)

    def step(n: Array, results: tuple[Array, ...]) -> tuple[Array, ...]:
        logits, pull = jax.vjp(functools.partial(_logits, spec, temperature, heads), hidden[n])
        *pair, log_total = _softmax(logits, ids[n])
        slopes = pull(_d_logits(logits, ids[n], log_total, jnp.ones_like(log_total)))
        return tuple(whole.at[n].set(chunk) for whole, chunk in zip(results, (*pair, *slopes), strict=True))

    zeros = jnp.zeros(ids.shape, jnp.float32)
    logprobs, entropy, slopes = jax.lax.fori_loop(0, count, step, (zeros, zeros, jnp.zeros_like(hidden)))
    return (logprobs, entropy), slopes


def _backward_from_slopes(spec: ModelSpec, entropy_gradient: bool, slopes: Array, d_results: Pair) -> tuple:
    return None, (slopes * d_results[0][..., None]).astype(slopes.dtype), None, None, None


def _results(
    spec: ModelSpec, entropy_gradient: bool, heads: Array, hidden: Array, ids: Array, count: Array, temperature: Array
) -> Pair:
    return _forward(spec, entropy_gradient, heads, hidden, ids, count, temperature)[0]


_chunks, _chunks_with_slopes = (jax.custom_vjp(_results, nondiff_argnums=(0, 1)) for _ in range(2))
_chunks.defvjp(_forward, _backward)
_chunks_with_slopes.defvjp(_forward_with_slopes, _backward_from_slopes)
