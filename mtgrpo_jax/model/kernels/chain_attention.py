"""Attention on a tree that is one chain, by cuDNN's causal kernel. It takes seven products where ours take nine.

Padding comes after the chain, so no real token sees it, and the kernel needs no lengths.
"""

import functools
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from mtgrpo_jax.model.array_types import Heads
from mtgrpo_jax.model.kernels import ATTENDED


def _causal(implementation: Any, q: Heads, k: Heads, v: Heads) -> Heads:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)


def _forward(implementation: Any, q: Heads, k: Heads, v: Heads) -> tuple[Heads, Any]:
    """Names the output and what JAX saves for the backward pass, so that recomputing a layer can skip the kernel."""
    arrays, structure = jax.tree.flatten(jax.vjp(functools.partial(_causal, implementation), q, k, v))
    named = {id(x): x for x in (q, k, v)}  # these are cheap to compute again
    for x in arrays:
        if id(x) not in named:  # the output stands there twice, and is kept once
            named[id(x)] = checkpoint_name(jax.lax.optimization_barrier(x), ATTENDED)
    return jax.tree.unflatten(structure, [named[id(x)] for x in arrays])


chain_attention = jax.custom_vjp(_causal, nondiff_argnums=(0,))
chain_attention.defvjp(_forward, lambda implementation, backward, d_out: backward(d_out))
