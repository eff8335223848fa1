"""A mixture of experts that drops no token, at a cost that follows the active experts.

Each expert stays whole on one device of `fsdp` x `context` x `tensor`. Tokens come to it, since they are far smaller.
A device sorts its tokens by expert. A kernel then multiplies them all at once (`grouped_experts.py`), or the plain form
here goes through as many blocks of them as there are. An expert that no token chose is neither read nor unpacked.
`jax.lax.ragged_dot` would multiply every token by every expert.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

from mtgrpo_jax.model.array_types import Array, Float, Int
from mtgrpo_jax.model.kernels import COSTLY
from mtgrpo_jax.model.kernels.products import product, row_dot
from mtgrpo_jax.model.linear import (
    Dropout,
    Hidden,
    Mlp,
    Projection,
    in_compute_type,
    parameter,
    project,
    project_from_stack,
)
from mtgrpo_jax.model.spec import ModelSpec

Tokens = Float[Array, "tokens channels"]
Gates = Float[Array, "tokens active"]
Parts = dict[tuple[str, str], Array]  # by projection and part, such as ("down_proj", "bias")


class Router(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec, arch = spec, spec.architecture
        self.weight = parameter(spec, (arch.hidden, arch.experts), ("embed",))
        self.bias = parameter(spec, (arch.experts,), ()) if arch.mlp_bias else None

    def __call__(self, x: Hidden, layer: Any = 0) -> tuple[Array, Array]:
        """Each token's gates, and the experts that they belong to."""
        spec, arch = self.spec, self.spec.architecture
        weight = spec.layout.for_use(self.weight[...].astype(x.dtype), "embed")
        if spec.reads_stacks:
            logits = project_from_stack(spec, "none", {"weight": weight}, ("embed", None), x, layer, jnp.float32)
        else:
            logits = product("tnc,ce->tne", x, weight, jnp.float32)
        if self.bias is not None:
            logits += self.bias[layer if spec.reads_stacks else ...]
        logits = spec.layout.constrain(logits, "trees")
        best, chosen = _by_tree(spec, lambda logits: tuple(jax.lax.top_k(logits, arch.active_experts)), logits)
        return jnp.exp(best - jax.nn.logsumexp(best if arch.normalise_gates else logits, -1, keepdims=True)), chosen


def _by_tree(spec: ModelSpec, function: Any, x: Array) -> Any:
    """On each device's own trees: the compiler would gather all of them for a top-k."""
    trees = spec.layout.sharding(x.shape, ("trees",)).spec
    return jax.shard_map(function, mesh=spec.layout.mesh, in_specs=trees, out_specs=trees, check_vma=False)(x)


class Experts(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        arch = spec.architecture
        projection = functools.partial(Projection, spec, "experts", axes=("experts", None, None), bias=arch.mlp_bias)
        self.gate_up_proj = projection((arch.experts, arch.hidden, 2 * arch.intermediate))
        self.down_proj = projection((arch.experts, arch.intermediate, arch.hidden))


class SharedGate(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.weight = parameter(spec, (spec.architecture.hidden, 1), ())

    def __call__(self, x: Hidden) -> Hidden:
        return jax.nn.sigmoid(row_dot(x, jnp.broadcast_to(self.weight[:, 0], x.shape)))[..., None].astype(x.dtype)


class Mixture(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.experts = spec, Experts(spec)
        self.router_name = "router" if spec.architecture.clamped_swiglu else "gate"
        setattr(self, self.router_name, Router(spec))
        if width := spec.architecture.shared_expert:
            self.shared_expert, self.shared_expert_gate = Mlp(spec, width), SharedGate(spec)

    def __call__(self, x: Hidden, layer: Array | int, dropout: Dropout | None = None) -> Hidden:
        routed = self._routed(x, layer)
        if not self.spec.architecture.shared_expert:
            return routed
        return routed + self.shared_expert_gate(x) * self.shared_expert(x, dropout, layer)

    def _routed(self, x: Hidden, layer: Array | int) -> Hidden:
        """`trained` parts are this layer's. `frozen` ones are still stacked."""
        spec, layout = self.spec, self.spec.layout
        gates, chosen = getattr(self, self.router_name)(x, layer)
        parts: Parts = dict((path, value[...]) for path, value in nnx.to_flat_state(nnx.state(self.experts)))  # type: ignore[misc]  # noqa: C402
        trained = {path: array for path, array in parts.items() if not spec.stays_stacked(".".join(("experts", *path)))}
        frozen = {path: array for path, array in parts.items() if path not in trained}

        holders = layout.sharding((spec.architecture.experts,), ("experts",)).spec[0]
        trees = layout.sharding(x.shape, ("trees",)).spec[0]
        trees = tuple(axis for axis in trees or () if axis not in (holders or ())) or None

        def local(x: Hidden, gates: Array, chosen: Array, layer: Array, trained: Parts, frozen: Parts) -> Array:
            held = spec.architecture.experts // (jax.lax.axis_size(holders) if holders else 1)
            chosen -= jax.lax.axis_index(holders) * held if holders else 0
            if spec.product_kernel:
                from mtgrpo_jax.model.grouped_experts import mix

                return mix(spec, functools.partial(_activation, spec), x, gates, chosen, trained, frozen, layer, held)[
                    None
                ]
            flat, gates, chosen = (array.reshape(-1, array.shape[-1]) for array in (x, gates, chosen))
            shares = _mix(spec, flat, gates, trained, frozen, layer, _Schedule.of(chosen, held))
            return shares.reshape(1, *x.shape)

        specs = P(trees), P(trees), P(trees), P(), P(holders), P(None, holders)
        sharded = jax.shard_map(local, mesh=layout.mesh, in_specs=specs, out_specs=P(holders, trees), check_vma=False)
        shares = sharded(x, gates, chosen, jnp.asarray(layer), trained, frozen)
        return checkpoint_name(layout.constrain(shares.sum(0), "trees").astype(x.dtype), COSTLY)


class _Schedule(NamedTuple):
    """The (token, expert) pairs of this device, sorted by expert. A pair is an index into the flattened gates."""

    pairs: Int[Array, " pairs"]
    counts: Int[Array, " experts"]

    @classmethod
    def of(cls, chosen: Int[Array, "tokens active"], held: int) -> "_Schedule":
        experts = jnp.where((chosen >= 0) & (chosen < held), chosen, held).ravel()
        return cls(jnp.argsort(experts), jnp.bincount(experts, length=held + 1)[:held])

    def size(self, spec: ModelSpec) -> int:
        """Of a block: up to half an expert's even share, which keeps padding under about a quarter."""
        half = len(self.pairs) // (2 * spec.architecture.experts)
        least, most = (128, 2048) if spec.layout.on_gpu else (8, 256)
        return min(max(least, 1 << half.bit_length() >> 1), most)

    def each_block(self, spec: ModelSpec, step: Any, start: Any) -> Any:
        """Folds `step(expert, pairs, carry)` over the blocks. Pairs that pad a block are out of range."""
        size = self.size(spec)
        blocks = -(-self.counts // size)
        first_pair, first_block = jnp.cumsum(self.counts) - self.counts, jnp.cumsum(blocks) - blocks

        def block(number: Array, carry: Any) -> Any:
            expert = jnp.sum(first_block <= number) - 1
            places = (number - first_block[expert]) * size + jnp.arange(size)
            pairs = jnp.where(places < self.counts[expert], self.pairs[first_pair[expert] + places], len(self.pairs))
            return step(expert, pairs, carry)

        return jax.lax.fori_loop(0, blocks.sum(), block, start)


def _expert(spec: ModelSpec, frozen: Parts, trained: Parts, x: Tokens, gates: Array) -> Tokens:
    def through(projection: str, x: Array) -> Array:
        parts = {
            part: in_compute_type(spec, part, array)
            for (name, part), array in (frozen | trained).items()
            if name == projection
        }
        return project(spec, spec.storage(experts=True), parts, x[None])[0]

    return through("down_proj", _activation(spec, through("gate_up_proj", x))) * gates[:, None]


def _activation(spec: ModelSpec, both: Array) -> Array:
    if clamped := spec.architecture.clamped_swiglu:
        gain, limit = clamped
        gate, up = jnp.unstack(both.reshape(len(both), -1, 2), axis=-1)
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(gain * gate) * (jnp.clip(up, -limit, limit) + 1)
    gate, up = jnp.split(both, 2, axis=-1)
    return jax.nn.silu(gate) * up


def _block_inputs(inputs: tuple, expert: Array, pairs: Array) -> tuple[Array, tuple[Parts, Parts, Tokens, Array]]:
    """A block's tokens, and the arguments of `_expert` for it."""
    x, gates, trained, frozen, layer, _ = inputs
    tokens = pairs // gates.shape[1]
    return tokens, (
        {path: array[layer, expert] for path, array in frozen.items()},
        {path: array[expert] for path, array in trained.items()},
        x.at[tokens].get(mode="fill", fill_value=0),
        gates.ravel().at[pairs].get(mode="fill", fill_value=0),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(
    spec: ModelSpec, x: Tokens, gates: Gates, trained: Parts, frozen: Parts, layer: Array, schedule: _Schedule
) -> Tokens:
    """What this device's experts add to each token, in float32. Autodiff cannot reverse a loop of unknown length."""

    def step(expert: Array, pairs: Array, out: Tokens) -> Tokens:
        tokens, arguments = _block_inputs((x, gates, trained, frozen, layer, schedule), expert, pairs)
        return out.at[tokens].add(_expert(spec, *arguments), mode="drop")

    return schedule.each_block(spec, step, jnp.zeros(x.shape, jnp.float32))


def _mix_backward(spec: ModelSpec, inputs: tuple, d_out: Tokens) -> tuple:
    x, gates, trained, _, _, schedule = inputs

    def step(expert: Array, pairs: Array, sums: tuple[Tokens, Array, Parts]) -> tuple[Tokens, Array, Parts]:
        tokens, (frozen, *arguments) = _block_inputs(inputs, expert, pairs)
        _, pull = jax.vjp(functools.partial(_expert, spec, frozen), *arguments)
        d_trained, d_x, d_gates = pull(d_out.at[tokens].get(mode="fill", fill_value=0))
        return (
            sums[0].at[tokens].add(d_x, mode="drop"),
            sums[1].at[pairs].add(d_gates, mode="drop"),
            {path: total.at[expert].add(d_trained[path]) for path, total in sums[2].items()},
        )

    zeros = jnp.zeros(x.shape, jnp.float32), jnp.zeros(gates.size, jnp.float32), jax.tree.map(jnp.zeros_like, trained)
    d_x, d_gates, d_trained = schedule.each_block(spec, step, zeros)
    return d_x.astype(x.dtype), d_gates.reshape(gates.shape), d_trained, None, None, None


_mix.defvjp(lambda spec, *inputs: (_mix(spec, *inputs), inputs), _mix_backward)
