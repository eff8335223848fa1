"""An estimate of what the step holds for a micro-batch, besides weights and gradients. Sizes are bytes on one device.

What each layer saves stays for the whole backward pass. Beside it the head and then one layer at a time are at work.
"""

import math

import jax

from mtgrpo_jax.config import Config
from mtgrpo_jax.learn.trees import Buckets, Shape, padded_row
from mtgrpo_jax.model.attention import backend, device_heads
from mtgrpo_jax.model.chunks import CHUNK
from mtgrpo_jax.model.decoder import MOST_MLP_NODES, weight_shapes
from mtgrpo_jax.model.logprobs import chunk_size
from mtgrpo_jax.model.spec import ModelSpec

_FLOAT32 = 4
_LAYERS_IN_TRANSIT = 2  # whose offloaded results are on the device at once


def largest_shape(config: Config, spec: ModelSpec) -> Shape:
    """The largest tree that packing can make: a full budget, or the longest episode alone."""
    longest = config.rollout.max_episode_tokens
    row_length = padded_row(longest - 1) if backend(spec).rows else 0
    buckets = Buckets(
        config.train.budget, row_length, chunks=bool(spec.architecture.recurrent), context=spec.layout.context
    )
    full = buckets.sizes[-1]
    return buckets.roomiest(full if longest <= full else -(-longest // buckets.stride) * buckets.stride)


def activation_bytes(spec: ModelSpec, shape: Shape) -> int:
    return int(_saved(spec, shape) + _table_gradients(spec) + _transposed_weights(spec) + _working(spec, shape))


def offloaded_bytes(spec: ModelSpec, shape: Shape) -> int:
    """What waits on the host. A CPU has no other memory to send it to."""
    return int(_inputs_and_attention(spec, shape)) if spec.offload_activations and spec.layout.on_gpu else 0


def forward_bytes(spec: ModelSpec, shape: Shape) -> int:
    """A bound for a pass without a gradient, which saves nothing from one layer to the next."""
    return int(_transposed_weights(spec) + _working(spec, shape))


def _working(spec: ModelSpec, shape: Shape) -> float:
    layer = max(_attention(spec, shape), _delta_net(spec, shape)) + _mlp(spec, shape) + _layer_weights(spec)
    return max(_head(spec, shape), layer)


def _saved(spec: ModelSpec, shape: Shape) -> float:
    offloaded = offloaded_bytes(spec, shape)
    in_transit = offloaded / spec.architecture.layers * _LAYERS_IN_TRANSIT
    return _inputs_and_attention(spec, shape) - offloaded + in_transit + _projections(spec, shape)


def _inputs_and_attention(spec: ModelSpec, shape: Shape) -> float:
    """Each layer's input, and attention's output if it is kept."""
    arch, (queries, _, _) = spec.architecture, _widths(spec)
    channels: float = arch.layers * arch.hidden
    if backend(spec).keeps_output(spec):  # with a float32 log-sum-exp for each head
        channels += arch.attention_layers * queries * (1 + _FLOAT32 / spec.dtype.itemsize / arch.head_dim)
    return _nodes(spec, shape) * channels * spec.dtype.itemsize


def _projections(spec: ModelSpec, shape: Shape) -> float:
    """Their results are saved only without recomputation."""
    if spec.recompute:
        return 0
    arch, (queries, keys, inner) = spec.architecture, _widths(spec)
    channels = arch.layers * (arch.hidden + 2 * inner * (not arch.experts) + 2 * _shared_expert(spec))
    channels += arch.attention_layers * (queries + _gates(spec) + 2 * keys)
    channels += arch.recurrent_layers * _delta_net_width(spec)
    channels += arch.layers * len(spec.lora_targets) * spec.lora_rank
    return _nodes(spec, shape) * channels * spec.dtype.itemsize


def _head(spec: ModelSpec, shape: Shape) -> float:
    """A chunk's logits and their gradient, the final states and theirs, and the head in the form that is multiplied."""
    arch, nodes = spec.architecture, _nodes(spec, shape)
    logits = chunk_size(spec, nodes) * arch.vocab / spec.layout.mesh.shape["tensor"]
    copies = 2 if not spec.lora_rank else 1 if _weight_shards(spec) > 1 else 0  # cast or gathered, and its gradient
    return logits * _FLOAT32 + (logits + 3 * nodes * arch.hidden + copies * _table(spec)) * spec.dtype.itemsize


def _table_gradients(spec: ModelSpec) -> float:
    """A device sums those of the embedding and the head whole, and only then keeps its shard."""
    if spec.lora_rank or _weight_shards(spec) == 1:
        return 0
    return (1 if spec.architecture.tied_head else 2) * _table(spec) * _FLOAT32


def _transposed_weights(spec: ModelSpec) -> float:
    """A stack that fsdp splits along its last axis is copied with that axis in front, to be gathered."""
    if _weight_shards(spec) == 1:
        return 0
    stacks = (x for x in weight_shapes(spec).values() if x.ndim > 2)
    split_last = (x for x in stacks if {"fsdp", "context"} & set(jax.tree.leaves(x.sharding.spec[x.ndim - 1 :])))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in split_last)


def _attention(spec: ModelSpec, shape: Shape) -> float:
    """Queries, keys, values and outputs with their gradients, in rows if the back end needs those, and its scratch.

    Devices that split a tree exchange its parts, and each attends over all of it with some of the heads.
    """
    (heads, kv_heads), tokens = device_heads(spec), shape.rows * shape.row_length or shape.nodes
    values = tokens * 4 * (heads + kv_heads) * spec.architecture.head_dim + _nodes(spec, shape) * 3 * _gates(spec)
    return values * spec.dtype.itemsize + backend(spec).scratch(spec, shape.nodes) * heads


def _delta_net(spec: ModelSpec, shape: Shape) -> float:
    """The delta rule, the projections' results with their gradients, and the hidden states around the layer."""
    if not spec.architecture.recurrent:
        return 0
    channels = 3 * _delta_net_width(spec) + 8 * spec.architecture.hidden
    rule = delta_rule_bytes(spec, shape.chunks) / spec.layout.context
    return rule + _nodes(spec, shape) * channels * spec.dtype.itemsize


def delta_rule_bytes(spec: ModelSpec, chunks: int) -> int:
    """With its gradient. A head's chunk has states, squares of its tokens, and rows of keys or values."""
    if not (sizes := spec.architecture.recurrent):
        return 0
    state = sizes.key_dim * sizes.value_dim
    if spec.delta_kernel:
        narrow, floats = state + CHUNK * sizes.value_dim + CHUNK**2, state + 5 * CHUNK
    else:
        narrow, floats = 0, 3 * state + 8 * CHUNK**2 + 5 * CHUNK * (sizes.key_dim + sizes.value_dim)
    for_each_head = narrow * spec.dtype.itemsize + floats * _FLOAT32
    return chunks * for_each_head * sizes.heads // spec.layout.mesh.shape["tensor"]


def _mlp(spec: ModelSpec, shape: Shape) -> float:
    """The states around it and, if it is dense, gate, up and their product, with their gradients."""
    arch, (_, _, inner), nodes = spec.architecture, _widths(spec), _nodes(spec, shape)
    around = nodes * 4 * arch.hidden * spec.dtype.itemsize
    if spec.recompute:  # a longer tree goes through in pieces
        nodes = min(nodes, MOST_MLP_NODES)
    if not arch.experts:
        return around + nodes * 5 * inner * spec.dtype.itemsize
    # Experts get the tokens of all the devices that share them out, and sum in float32.
    around += nodes * _weight_shards(spec) * arch.hidden * 2 * (_FLOAT32 + spec.dtype.itemsize)
    around += nodes * 5 * _shared_expert(spec) * spec.dtype.itemsize
    return around + 2 * expert_rows_bytes(spec, nodes)


def expert_rows_bytes(spec: ModelSpec, tokens: int) -> int:
    """The kernel has a row for each pair of a token and an expert, at each stage. The plain form has only a block."""
    arch, pairs = spec.architecture, tokens * spec.architecture.active_experts
    return pairs * (arch.hidden + 3 * arch.intermediate) * spec.dtype.itemsize * spec.product_kernel


def _layer_weights(spec: ModelSpec) -> float:
    """One layer's matrices, or one expert's, sliced from the stack and gathered or unpacked; and their gradients."""
    queries, keys, inner = _widths(spec)
    mixer = max(2 * queries + _gates(spec) + 2 * keys, _delta_net_width(spec))
    weights = spec.architecture.hidden * (mixer + 3 * inner + 3 * _shared_expert(spec))
    return weights * spec.dtype.itemsize * (1 if spec.lora_rank else 2)


def _nodes(spec: ModelSpec, shape: Shape) -> int:
    """A device's part of a tree."""
    return shape.nodes // spec.layout.context


def _weight_shards(spec: ModelSpec) -> int:
    """The devices that gather a weight before they use it."""
    return spec.layout.mesh.shape["fsdp"] * spec.layout.context


def _widths(spec: ModelSpec) -> tuple[float, float, float]:
    """A device's channels of queries, of keys and inside the MLP."""
    arch, tensor = spec.architecture, spec.layout.mesh.shape["tensor"]
    return arch.heads * arch.head_dim / tensor, arch.kv_heads * arch.head_dim / tensor, arch.intermediate / tensor


def _gates(spec: ModelSpec) -> float:
    return _widths(spec)[0] * spec.architecture.gated_attention


def _shared_expert(spec: ModelSpec) -> float:
    return spec.architecture.shared_expert / spec.layout.mesh.shape["tensor"]


def _delta_net_width(spec: ModelSpec) -> float:
    """A device's channels of DeltaNet's queries, keys, values and gates."""
    sizes = spec.architecture.recurrent
    return (sizes.channels + sizes.heads * sizes.value_dim) / spec.layout.mesh.shape["tensor"] if sizes else 0


def _table(spec: ModelSpec) -> float:
    return spec.architecture.vocab * spec.architecture.hidden / spec.layout.mesh.shape["tensor"]
