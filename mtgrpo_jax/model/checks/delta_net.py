"""The check of DeltaNet's kernels: on a tree with its gradients, in a prefill and in decoding."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.checks import comparison
from mtgrpo_jax.model.checks.example_tree import LENGTHS, NODES, example_tree
from mtgrpo_jax.model.chunks import Chunks, cut_into_chunks, empty_chunks
from mtgrpo_jax.model.delta_net import Inputs, sizes_of, tree_recurrence
from mtgrpo_jax.model.delta_states import Moves, States, decoding_recurrence, prefill_recurrence
from mtgrpo_jax.model.kernels.delta_schedule import CHUNK
from mtgrpo_jax.model.spec import ModelSpec

_STATES = 6  # which stands for none
_RUNS, _RUN_TOKENS = np.array([130, 2, 64, 0]), 200
_RUN_MOVES = Moves(*np.array([[0, _STATES, 1, _STATES], [0, 2, 3, _STATES]]))
_ROW_MOVES = Moves(*np.array([[0, 0, 2, 3, 0], [4, 0, 2, 3, 5]]))  # three rows read the state that one overwrites
_LIVE = np.array([True, True, True, False, True])
_TRIAL_NODES, _TRIAL_ROWS = 8192, 64


def delta_error(spec: ModelSpec) -> float:
    ends, depths, _ = example_tree(spec)
    on_tree = functools.partial(_on_tree, _chunks(depths[: sum(LENGTHS)], NODES), ends)
    states = [comparison.random_array(spec, *shape) for shape in _state_shapes(spec, 2, _STATES)]

    def error(function: Callable, inputs: tuple, gradients: bool) -> float:
        kernel, plain = (dataclasses.replace(spec, delta_kernel=used) for used in (True, False))
        forms = functools.partial(function, kernel), functools.partial(function, plain)
        return comparison.relative_error(spec, *forms, inputs, gradients)

    random = functools.partial(comparison.random_array, spec)
    in_training = error(on_tree, _random_inputs(spec, random, NODES), gradients=True)
    in_sampler = error(_in_sampler, (*_random_inputs(spec, random, _RUN_TOKENS), *states), gradients=False)
    return float(np.maximum(in_training, in_sampler))


def _chunks(depths: np.ndarray, nodes: int) -> Chunks:
    chunks = empty_chunks(1, nodes, nodes // CHUNK + 3)
    cut_into_chunks(depths, Chunks(*(array[0] for array in chunks)))
    return chunks


def _state_shapes(spec: ModelSpec, layers: int, count: int) -> list[tuple[int, ...]]:
    sizes = sizes_of(spec)
    return [
        (layers, count, sizes.heads, sizes.key_dim, sizes.value_dim),
        (layers, count, sizes.conv_width - 1, sizes.channels),
    ]


def _random_inputs(spec: ModelSpec, random: Callable[..., Any], nodes: int) -> tuple[Any, ...]:
    sizes = sizes_of(spec)
    return random(1, nodes, sizes.channels), random(sizes.conv_width, sizes.channels), random(2, 1, nodes, sizes.heads)


def _inputs(x: Array, taps: Array, gates: Array) -> Inputs:
    """The decay is slow, so that a wrong state shows many chunks later."""
    a, b = gates.astype(jnp.float32)
    return Inputs(x=x, taps=taps.astype(jnp.float32), g=-0.02 * jax.nn.softplus(a), log_beta=jax.nn.log_sigmoid(b))


def _on_tree(chunks: Chunks, ends: Any, spec: ModelSpec, *arrays: Array) -> Array:
    return tree_recurrence(spec, chunks, ends[None])(spec, _inputs(*arrays), None, jnp.int32(0))[0]


def _in_sampler(spec: ModelSpec, x: Array, taps: Array, gates: Array, matrices: Array, recent: Array) -> tuple:
    """A prefill, and then a step of decoding."""
    states, layer, rows = States(matrices.astype(jnp.float32), recent), jnp.int32(1), len(_LIVE)
    prefill = prefill_recurrence(_RUN_MOVES, jnp.array(_RUNS), _RUN_TOKENS)
    prefilled, states = prefill(spec, _inputs(x, taps, gates), states, layer)
    step = decoding_recurrence(_ROW_MOVES, jnp.array(_LIVE))
    decoded, states = step(spec, _inputs(x[:, :rows], taps, gates[:, :, :rows]), states, layer)
    return prefilled[:, : _RUNS.sum()], decoded, states


def _on_device(spec: ModelSpec, *shape: int) -> Array:
    values = jax.random.normal(jax.random.key(len(shape)), shape, spec.dtype)
    return jax.device_put(values, spec.layout.replicated)


def _training_trial(spec: ModelSpec) -> tuple[Callable, tuple]:
    """One unbranched tree, forward and backward."""
    chunks, ends = _chunks(np.arange(_TRIAL_NODES), _TRIAL_NODES), np.full(_TRIAL_NODES, _TRIAL_NODES, np.int32)

    def run(x: Array, taps: Array, gates: Array) -> tuple:
        out, pull = jax.vjp(
            lambda x: _on_tree(chunks, ends, dataclasses.replace(spec, delta_kernel=True), x, taps, gates), x
        )
        return out, pull(out)

    return run, _random_inputs(spec, functools.partial(_on_device, spec), _TRIAL_NODES)


def _decoding_trial(spec: ModelSpec) -> tuple[Callable, tuple]:
    """Many steps in one call, so that they outweigh the copy of the states with which it begins."""
    random = functools.partial(_on_device, spec)
    matrices, recent = (random(*shape) for shape in _state_shapes(spec, 1, _TRIAL_ROWS))

    def run(states: States, *arrays: Array) -> Array:
        rows = jnp.arange(_TRIAL_ROWS)
        advance = decoding_recurrence(Moves(sources=rows, targets=rows), jnp.ones(_TRIAL_ROWS, bool))

        def step(states: States, _: None) -> tuple[States, Array]:
            out, states = advance(dataclasses.replace(spec, delta_kernel=True), _inputs(*arrays), states, jnp.int32(0))
            return states, out

        return jax.lax.scan(step, states, length=16)[1]

    return run, (States(matrices.astype(jnp.float32), recent), *_random_inputs(spec, random, _TRIAL_ROWS))


TRIALS: dict[str, Callable[[ModelSpec], tuple[Callable, tuple]]] = {
    "delta": _training_trial,
    "delta_decode": _decoding_trial,
}
