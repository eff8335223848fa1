"""DeltaNet in a sampler: its states on the devices, and how a prefill and a step of decoding advance them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from mtgrpo_jax.model import delta_net
from mtgrpo_jax.model.array_types import Array, Bool, Float, Int
from mtgrpo_jax.model.delta_net import Inputs, Recurrence, kernel_layer, rule_inputs, sizes_of, take, tensor_bundles
from mtgrpo_jax.model.kernels.delta_rule import one_token
from mtgrpo_jax.model.kernels.delta_schedule import CHUNK, row_order, run_schedule
from mtgrpo_jax.model.spec import ModelSpec

_NONE = jnp.iinfo(jnp.int32).max


class States(NamedTuple):
    matrices: Float[Array, "layers states heads key_dim value_dim"]
    recent: Float[Array, "layers states tokens channels"]  # the convolution's last inputs by bundle, the newest first


class Moves(NamedTuple):
    """The state that each run or row reads, and the one that it writes. Out of range stands for none.

    In decoding, a row's target is its own source, or else a state that no row reads.
    """

    sources: Int[Array, " rows"]
    targets: Int[Array, " rows"]


def state_shapes(spec: ModelSpec, count: int) -> States:
    sizes, front = sizes_of(spec), (spec.architecture.recurrent_layers, count)
    heads = "heads" if tensor_bundles(spec) > 1 else None
    matrices = (*front, sizes.heads, sizes.key_dim, sizes.value_dim)
    recent = (*front, sizes.conv_width - 1, sizes.channels)
    shaped: Any = jax.ShapeDtypeStruct
    return States(
        shaped(matrices, jnp.float32, sharding=spec.layout.sharding(matrices, (None, None, heads))),
        shaped(recent, spec.dtype, sharding=spec.layout.sharding(recent, (None, None, None, heads))),
    )


def decoding_recurrence(moves: Moves, live: Bool[Array, " rows"]) -> Recurrence:
    """One token for each row. A row that has stopped reads and writes no state."""
    moves = Moves(*(jnp.where(live, states, _NONE) for states in moves))
    return functools.partial(_on_own_bundle, _decode, (moves, row_order(*moves, live)))


def prefill_recurrence(moves: Moves, counts: Int[Array, " runs"], tokens: int) -> Recurrence:
    """Runs of `counts` tokens, one after the other."""
    counts = counts[: len(moves.sources)]
    return functools.partial(_on_own_bundle, _prefill, (moves, counts, run_schedule(counts, tokens)))


def _on_own_bundle(
    advance: Callable, tables: tuple, spec: ModelSpec, inputs: Inputs, states: States, layer: Array
) -> tuple[Array, States]:
    """Each device calls `advance` with its bundle of the inputs and of the states."""

    def local(inputs: Inputs, states: States, layer: Array, tables: tuple) -> tuple[Array, States]:
        own = Inputs(*(array.reshape(-1, array.shape[-1]) for array in inputs))
        out, states = advance(spec, own, states, layer, *tables)
        return out[None], states

    stored = jax.tree.map(lambda like: like.sharding.spec, state_shapes(spec, 1))
    by_token = P(None, None, stored.matrices[2])
    specs = Inputs(x=by_token, taps=P(None, by_token[2]), g=by_token, log_beta=by_token), stored, P(), P()  # type: ignore[arg-type]
    sharded = jax.shard_map(local, mesh=spec.layout.mesh, in_specs=specs, out_specs=(by_token, stored), check_vma=False)
    return sharded(delta_net.in_bundles(spec, inputs, tensor_bundles(spec)), states, layer, tables)


def _read(stored: Array, layer: Array, moves: Moves) -> Array:
    return stored.at[layer, moves.sources].get(mode="fill", fill_value=0)


def _written(states: States, layer: Array, moves: Moves, new: States) -> States:
    return jax.tree.map(lambda stored, own: stored.at[layer, moves.targets].set(own, mode="drop"), states, new)


def _decode(
    spec: ModelSpec, inputs: Inputs, states: States, layer: Array, moves: Moves, order: Array
) -> tuple[Array, States]:
    if spec.delta_kernel:
        from mtgrpo_jax.model.kernels import delta_decode

        out, *changed = delta_decode.decode(kernel_layer(spec, inputs, "delta_decode"), inputs, order, layer, *states)
        return out, States(*changed)
    history = jnp.concatenate([inputs.x[:, None], _read(states.recent, layer, moves)], axis=1)
    token = rule_inputs(spec, inputs, list(jnp.unstack(history, axis=1)))
    out, matrices = one_token(*token, _read(states.matrices, layer, moves))
    return out, _written(states, layer, moves, States(matrices=matrices, recent=history[:, :-1]))


def _prefill(
    spec: ModelSpec, inputs: Inputs, states: States, layer: Array, moves: Moves, counts: Array, plan: Any
) -> tuple[Array, States]:
    """The convolution's stored inputs are put after the new ones, as the ancestors of each run's first token."""
    (tokens, channels), kept = inputs.x.shape, states.recent.shape[2]
    x = jnp.concatenate([inputs.x, _read(states.recent, layer, moves).reshape(-1, channels)])
    token, lag, ends = jnp.arange(tokens), jnp.arange(kept + 1)[:, None], jnp.cumsum(counts)
    run = _run_of(ends - counts, token)
    before_run = (ends - counts)[run] - (token - lag)
    ancestors = jnp.where(before_run > 0, tokens + run * kept + before_run - 1, token - lag)
    given, last = _read(states.matrices, layer, moves), jnp.maximum(ends - 1, 0)
    if spec.delta_kernel:
        from mtgrpo_jax.model.kernels import delta_chunks

        plan = plan._replace(ancestors=ancestors)
        out, matrices = delta_chunks.on_runs(kernel_layer(spec, inputs), *inputs._replace(x=x), plan, given)
    else:
        out, matrices = _plain_runs(rule_inputs(spec, inputs, [x[above] for above in ancestors]), counts, given, last)
    return out, _written(states, layer, moves, States(matrices=matrices, recent=x[ancestors[:-1, last].T]))


def _plain_runs(inputs: delta_net.RuleInputs, counts: Array, given: Array, last: Array) -> tuple[Array, Array]:
    """Each run begins a chunk. Returns the outputs, and the states after the `last` tokens."""
    tokens, runs, per_run = len(inputs.g), len(counts), -(-counts // CHUNK)
    first_token, first_chunk = jnp.cumsum(counts) - counts, jnp.cumsum(per_run) - per_run
    token, chunk = jnp.arange(tokens), jnp.arange(tokens // CHUNK + runs)
    token_run, chunk_run = _run_of(first_token, token), _run_of(first_chunk, chunk)
    within = ((chunk - first_chunk[chunk_run]) * CHUNK)[:, None] + jnp.arange(CHUNK)
    nodes = jnp.where(within < counts[chunk_run, None], first_token[chunk_run, None] + within, tokens)
    places = first_chunk[token_run] * CHUNK + token - first_token[token_run]
    links = jnp.where(within[:, 0] == 0, -1, chunk * CHUNK - 1)
    sees = jnp.broadcast_to(jnp.tri(CHUNK, dtype=bool), (len(chunk), CHUNK, CHUNK))
    by_chunk = take(given, jnp.where(links < 0, chunk_run, runs))
    return delta_net.in_chunks(inputs, nodes, places, sees, links, by_chunk, places[last])


def _run_of(firsts: Array, numbers: Array) -> Array:
    return jnp.searchsorted(firsts, numbers, side="right", method="compare_all") - 1
