"""Gated DeltaNet, the recurrent layer of Qwen3.5, and how it runs on a tree.

Its heads are split over the devices in *bundles*. A bundle has some key heads and the value heads that share them, so
a device convolves its own bundle and runs the rule on it, with no need of another's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

from mtgrpo_jax.model import context
from mtgrpo_jax.model.architecture import Recurrent
from mtgrpo_jax.model.array_types import Array, Float, Hidden, Int
from mtgrpo_jax.model.chunks import Chunks
from mtgrpo_jax.model.kernels.delta_rule import delta_rule
from mtgrpo_jax.model.kernels.delta_schedule import CHUNK as CHUNK
from mtgrpo_jax.model.kernels.delta_schedule import Schedule, tree_schedule
from mtgrpo_jax.model.linear import Dropout, Linear, parameter, project_together
from mtgrpo_jax.model.norm import RmsNorm, normalised
from mtgrpo_jax.model.spec import ModelSpec


class Inputs(NamedTuple):
    """Of the convolution and the rule. For one bundle of one tree, the leading axes are left out."""

    x: Float[Array, "*trees nodes channels"]  # queries, keys and values, side by side
    taps: Float[Array, "lags channels"]  # for the node itself, for its parent and so on
    g: Float[Array, "*trees nodes heads"]
    log_beta: Float[Array, "*trees nodes heads"]


class RuleInputs(NamedTuple):
    q: Float[Array, "nodes heads key_dim"]
    k: Float[Array, "nodes heads key_dim"]
    v: Float[Array, "nodes heads value_dim"]
    g: Float[Array, "nodes heads"]
    beta: Float[Array, "nodes heads"]


# Knows which token follows which, as `Attend` knows who sees whom. With (spec, inputs, a sampler's states, layer) it
# returns the outputs by head, and the states.
Recurrence = Callable[[ModelSpec, Inputs, Any, Array], tuple[Array, Any]]


class Convolution(nnx.Module):
    def __init__(self, spec: ModelSpec, channels: int, width: int) -> None:
        self.weight = parameter(spec, (width, 1, channels), ())

    def taps(self) -> Float[Array, "lags channels"]:
        return self.weight[...].astype(jnp.float32)[::-1, 0]


class DeltaNet(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec, hidden, sizes = spec, spec.architecture.hidden, sizes_of(spec)
        values = sizes.heads * sizes.value_dim
        inward = functools.partial(Linear, spec, axes=("embed", "heads"), bias=False)
        self.in_proj_qkv = inward("in_proj_qkv", (hidden, sizes.channels))
        self.in_proj_z = inward("in_proj_z", (hidden, values))
        self.in_proj_b = inward("in_proj_b", (hidden, sizes.heads))
        self.in_proj_a = inward("in_proj_a", (hidden, sizes.heads))
        self.conv1d = Convolution(spec, sizes.channels, sizes.conv_width)
        self.A_log, self.dt_bias = parameter(spec, (sizes.heads,), ()), parameter(spec, (sizes.heads,), ())
        self.norm = RmsNorm(spec, sizes.value_dim, offset=0.0)
        self.out_proj = Linear(spec, "out_proj", (values, hidden), ("heads", "embed"), bias=False)

    def __call__(
        self, x: Hidden, recurrence: Recurrence, states: Any, dropout: Dropout | None, layer: Array
    ) -> tuple[Hidden, Any]:
        projections = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
        qkv, z, b, a = project_together(projections, x, dropout, layer)
        step = jax.nn.softplus(a.astype(jnp.float32) + self.dt_bias[...])
        inputs = Inputs(
            x=qkv,
            taps=self.conv1d.taps(),
            g=-jnp.exp(self.A_log[...].astype(jnp.float32)) * step,
            log_beta=jax.nn.log_sigmoid(b.astype(jnp.float32)),
        )
        out, states = recurrence(self.spec, inputs, states, layer)
        gated = self.norm(out.astype(jnp.float32)).reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        return self.out_proj(gated.astype(x.dtype), dropout, layer), states


def sizes_of(spec: ModelSpec) -> Recurrent:
    assert spec.architecture.recurrent is not None
    return spec.architecture.recurrent


def tensor_bundles(spec: ModelSpec) -> int:
    """Where `mesh.tensor` does not divide the key heads, each of its devices computes them all."""
    devices = spec.layout.mesh.shape["tensor"]
    return 1 if sizes_of(spec).key_heads % devices else devices


def in_bundles(spec: ModelSpec, inputs: Inputs, bundles: int) -> Inputs:
    """Splits the last axis of each array into [bundles, its part]."""
    keys = sizes_of(spec).key_heads * sizes_of(spec).key_dim

    def split(array: Array) -> Array:
        return array.reshape(*array.shape[:-1], bundles, -1)

    def regrouped(array: Array) -> Array:
        if bundles == 1:
            return split(array)
        return jnp.concatenate([split(part) for part in jnp.split(array, [keys, 2 * keys], axis=-1)], axis=-1)

    return Inputs(
        x=regrouped(inputs.x), taps=regrouped(inputs.taps), g=split(inputs.g), log_beta=split(inputs.log_beta)
    )


def kernel_layer(spec: ModelSpec, inputs: Inputs, name: str = "delta") -> Any:
    """Describes this bundle to the Triton kernels. `name` is the one under which they are tuned."""
    from mtgrpo_jax.model.kernels.delta_tiles import Layer

    sizes, heads = sizes_of(spec), inputs.g.shape[-1]
    return Layer(
        capability=spec.capability,
        variant=spec.variant(name),
        dtype=inputs.x.dtype,
        heads=heads,
        key_heads=heads * sizes.key_heads // sizes.heads,
        key_dim=sizes.key_dim,
        value_dim=sizes.value_dim,
        conv_width=sizes.conv_width,
    )


def take(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, axis=0, mode="fill", fill_value=0)


def ancestors(parents: Int[Array, " nodes"], count: int) -> Int[Array, "count nodes"]:
    """Returns each node itself, its parent and so on. Above a root they are out of range."""
    found = [jnp.arange(len(parents))]
    for _ in range(count - 1):
        found.append(jnp.take(parents, found[-1], mode="fill", fill_value=len(parents)))
    return jnp.stack(found)


def rule_inputs(spec: ModelSpec, inputs: Inputs, history: list[Array]) -> RuleInputs:
    """The plain form of the convolution and the norms. `history` has x at each node, at its parent and so on."""
    sizes, heads = sizes_of(spec), inputs.g.shape[-1]
    size, sharing = sizes.key_dim, sizes.heads // sizes.key_heads
    keys = heads // sharing * size
    convolved = jax.nn.silu(sum(tap * x for tap, x in zip(inputs.taps, history, strict=True)))
    q, k, v = jnp.split(convolved, [keys, 2 * keys], axis=-1)

    def scaled_to(length: float, x: Array) -> Array:
        """Each key head with that L2 norm, repeated for the value heads that share it."""
        x = normalised(spec, 1e-6 / size, x.reshape(len(x), -1, size), jnp.full(size, length * size**-0.5))
        return jnp.repeat(x, sharing, axis=1)

    v = v.reshape(len(v), heads, -1)
    return RuleInputs(q=scaled_to(size**-0.5, q), k=scaled_to(1.0, k), v=v, g=inputs.g, beta=jnp.exp(inputs.log_beta))


def in_chunks(inputs: RuleInputs, nodes: Array, places: Array, *arguments: Any) -> tuple[Array, Any]:
    """`delta_rule` for one tree, with inputs and outputs by node. `arguments` are its own from `sees` on."""
    q, k, v, g, beta = (take(x, nodes).swapaxes(1, 2) for x in inputs)
    out, states = delta_rule(q, k, v, g, beta, *arguments)
    return take(out.swapaxes(1, 2).reshape(-1, *inputs.v.shape[1:]), places), states


def tree_recurrence(spec: ModelSpec, chunks: Chunks, subtree_end: Int[Array, "trees nodes"]) -> Recurrence:
    layout, sizes = spec.layout, sizes_of(spec)
    context_bundles = math.gcd(sizes.key_heads // tensor_bundles(spec), layout.context)
    whole = layout.sharding(subtree_end.shape, ("whole_trees",)).spec
    schedules = jax.vmap(functools.partial(_schedule, sizes.conv_width))(chunks, subtree_end)

    def local(inputs: Inputs, *trees: Any) -> Array:
        x, g, log_beta = (context.to_whole_trees(each)[:, :, 0] for each in (inputs.x, inputs.g, inputs.log_beta))
        taps, outs = context.own_heads(inputs.taps, axis=1)[:, 0], []
        for n in range(len(x)):
            tree = jax.tree.map(lambda array, n=n: array[n], trees)
            outs.append(_on_tree(spec, Inputs(x=x[n], taps=taps, g=g[n], log_beta=log_beta[n]), *tree))
        return context.to_parts(jnp.stack(outs)[:, :, None], context_bundles)

    def run(spec: ModelSpec, inputs: Inputs, states: None, layer: Array) -> tuple[Array, None]:
        inputs = in_bundles(spec, inputs, tensor_bundles(spec) * context_bundles)
        by_node = layout.sharding(inputs.g.shape, ("trees", None, "heads")).spec
        specs = Inputs(x=by_node, taps=P(None, by_node[2]), g=by_node, log_beta=by_node), whole, whole  # type: ignore[arg-type]
        sharded = jax.shard_map(local, mesh=layout.mesh, in_specs=specs, out_specs=by_node, check_vma=False)
        out = sharded(inputs, chunks, schedules)
        return out.reshape(*out.shape[:2], sizes.heads, sizes.value_dim), None

    return run


def _schedule(conv_width: int, chunks: Chunks, subtree_end: Array) -> Schedule:
    nodes, links, places, parents = chunks
    sees = (nodes[:, None, :] <= nodes[:, :, None]) & (nodes[:, :, None] < take(subtree_end, nodes)[:, None, :])
    return tree_schedule(nodes, links, places, ancestors(parents, conv_width), subtree_end, sees)


def _on_tree(spec: ModelSpec, inputs: Inputs, chunks: Chunks, plan: Schedule) -> Array:
    if spec.delta_kernel:
        from mtgrpo_jax.model.kernels import delta_chunks

        return delta_chunks.on_tree(kernel_layer(spec, inputs), *inputs, plan)
    history = [inputs.x, *(take(inputs.x, above) for above in plan.ancestors[1:])]
    return in_chunks(rule_inputs(spec, inputs, history), chunks.nodes, chunks.places, plan.sees, chunks.links)[0]
