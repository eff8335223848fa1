"""Context parallelism: the devices on `context` each hold one part of a tree's nodes.

The decoder takes each part as if it were a tree, so all that works token by token is split as a batch is. What mixes
tokens trades its part of the nodes for a part of the heads, works on whole trees, and trades back (DeepSpeed Ulysses).
With two devices, a tree of 6 nodes and 4 heads:

    in the layers     device 0: nodes 0-2, heads 0-3     device 1: nodes 3-5, heads 0-3
    in attention      device 0: nodes 0-5, heads 0-1     device 1: nodes 0-5, heads 2-3

So the devices have equal work on any tree, and no kernel knows of the split.
"""

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.array_types import Array, Float, Int
from mtgrpo_jax.model.sharding import Layout


def in_parts(layout: Layout, per_node: Array) -> Array:
    """From [trees, nodes] to [trees * context, nodes / context]."""
    return layout.constrain(per_node.reshape(len(per_node) * layout.context, -1), "trees")


def to_whole_trees(x: Array) -> Array:
    """Inside a `shard_map`: from [1, nodes / context, heads, ...] to [1, nodes, heads / context, ...].

    Heads of zeros are added where the devices do not divide them.
    """
    devices = jax.lax.axis_size("context")
    if devices == 1:
        return x
    return jax.lax.all_to_all(padded_to_multiple(x, 2, devices), "context", split_axis=2, concat_axis=1, tiled=True)


def to_parts(x: Array, heads: int) -> Array:
    """The inverse of `to_whole_trees`, for an array that had so many heads."""
    if jax.lax.axis_size("context") == 1:
        return x
    return jax.lax.all_to_all(x, "context", split_axis=1, concat_axis=2, tiled=True)[:, :, :heads]


def own_heads(per_head: Array, axis: int = 0) -> Array:
    """Inside a `shard_map`: of an array with all heads, those that `to_whole_trees` gives to this device."""
    devices = jax.lax.axis_size("context")
    if devices == 1:
        return per_head
    per_head = padded_to_multiple(per_head, axis, devices)
    count = per_head.shape[axis] // devices
    return jax.lax.dynamic_slice_in_dim(per_head, jax.lax.axis_index("context") * count, count, axis)


def padded_to_multiple(x: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths)


def dealt(layout: Layout, per_edge: Array) -> Array:
    """Gives each part every `context`-th edge. Real edges come before the padding, so each part gets as many."""
    trees, edges = per_edge.shape
    by_part = per_edge.reshape(trees, -1, layout.context).swapaxes(1, 2)
    return by_part.reshape(trees, edges)


def collected(layout: Layout, by_part: Array) -> Array:
    """The inverse of `in_parts` after `dealt`."""
    by_part = layout.constrain(by_part.reshape(-1, layout.context, by_part.shape[1]), "whole_trees")
    return by_part.swapaxes(1, 2).reshape(len(by_part), -1)


def take_nodes(
    layout: Layout, hidden: Float[Array, "parts nodes channels"], nodes: Int[Array, "trees edges"]
) -> Float[Array, "parts edges channels"]:
    """The states of these nodes, in parts. A node may lie on any device, and no device holds all the states."""

    take = jax.vmap(lambda states, own: states[own])
    if layout.context == 1:
        return take(hidden, nodes)

    def local(hidden: Array, nodes: Array) -> Array:
        return to_parts(take(to_whole_trees(hidden), nodes), hidden.shape[2])

    parts, trees = layout.sharding(hidden.shape, ("trees",)).spec, layout.sharding(nodes.shape, ("whole_trees",)).spec
    sharded = jax.shard_map(local, mesh=layout.mesh, in_specs=(parts, trees), out_specs=parts, check_vma=False)
    return sharded(hidden, nodes)
