"""The cases of `kernel_compile.py` for DeltaNet's kernels, with the heads of Qwen3.5-4B."""

import functools

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.kernels import delta_chunks, delta_decode, delta_schedule, delta_tiles

NODES, CHUNKS, CHANNELS = 16384, 289, 8192


def delta(capability, variant):
    layer = delta_tiles.Layer(capability, variant, jnp.bfloat16, 32, 16, 128, 128, 4)
    ints, sees = functools.partial(jnp.zeros, dtype=jnp.int32), jnp.ones((CHUNKS, 64, 64), bool)
    x, taps, gates = jnp.zeros((NODES, CHANNELS), jnp.bfloat16), jnp.zeros((4, CHANNELS)), jnp.zeros((NODES, 32))
    tree = ints((CHUNKS, 64)), ints(CHUNKS), ints(NODES), ints((4, NODES)), ints(NODES), sees
    plan = delta_schedule.tree_schedule(*tree)
    out, pull = jax.vjp(lambda x: delta_chunks.on_tree(layer, x, taps, gates, gates, plan), x)
    pull(out)
    matrices, recent = jnp.zeros((24, 96, 32, 128, 128)), jnp.zeros((24, 96, 3, CHANNELS), jnp.bfloat16)
    delta_chunks.on_runs(layer, x, taps, gates, gates, plan, matrices[0])
    delta_decode.decode(layer, (x[:64], taps, gates[:64], gates[:64]), ints((64, 4)), ints(()), matrices, recent)


DELTA_CASES = {f"delta variant {variant}": functools.partial(delta, variant=variant) for variant in range(3)}
