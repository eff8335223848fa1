"""An estimate of what the step holds for a micro-batch, besides weights and gradients. Sizes are bytes on one device.

What each layer saves stays for the whole backward pass. Beside it the head and then one layer at a time are at work.
"""

from mtgrpo_jax.config import Config
from mtgrpo_jax.learn.trees import Buckets, Shape, padded_row
from mtgrpo_jax.model.attention import backend
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.delta_net import CHUNK
from mtgrpo_jax.model.logprobs import chunk_size
from mtgrpo_jax.model.spec import ModelSpec

_FLOAT32 = 4


def largest_shape(config: Config, spec: ModelSpec) -> Shape:
    """The largest tree that packing can make: a full budget, or the longest episode alone."""
    longest = config.rollout.max_episode_tokens
    row_length = padded_row(longest - 1) if backend(spec).rows else 0
    buckets = Buckets(config.train.budget, row_length, chunks=bool(spec.architecture.recurrent))
    full = buckets.sizes[-1]
    return buckets.roomiest(full if longest <= full else -(-longest // buckets.stride) * buckets.stride)


def activation_bytes(spec: ModelSpec, shape: Shape) -> int:
    return int(_saved(spec, shape) + _table_gradients(spec) + _transposed_weights(spec) + _working(spec, shape))


def forward_bytes(spec: ModelSpec, shape: Shape) -> int:
    """A bound for a pass without a gradient, which saves nothing from one layer to the next."""
    return int(_transposed_weights(spec) + _working(spec, shape))


def _working(spec: ModelSpec, shape: Shape) -> float:
    layer = max(_attention(spec, shape) + _mlp(spec, shape), _delta_net(spec, shape)) + _layer_weights(spec)
    return max(_head(spec, shape), layer)


def _saved(spec: ModelSpec, shape: Shape) -> float:
    """Each layer's input, attention's output if it is kept and, without recomputation, the projections' results."""
    arch, (queries, keys, inner) = spec.architecture, _widths(spec)
    channels: float = arch.layers * arch.hidden
    if not spec.recompute:
        channels += arch.layers * (arch.hidden + 2 * inner * (not arch.experts) + 2 * _shared_expert(spec))
        channels += arch.attention_layers * (queries + _gates(spec) + 2 * keys)
        channels += arch.recurrent_layers * _delta_net_width(spec)
    if backend(spec).keeps_output(spec):  # with a float32 log-sum-exp for each head
        channels += arch.attention_layers * queries * (1 + _FLOAT32 / spec.dtype.itemsize / arch.head_dim)
    return shape.nodes * channels * spec.dtype.itemsize


def _head(spec: ModelSpec, shape: Shape) -> float:
    """A chunk's logits and their gradient, the final states and theirs, and the head in the form that is multiplied."""
    arch, mesh = spec.architecture, spec.layout.mesh.shape
    logits = chunk_size(spec, shape.nodes) * arch.vocab / mesh["tensor"]
    copies = 2 if not spec.lora_rank else 1 if mesh["fsdp"] > 1 else 0  # cast or gathered, and a chunk's gradient
    return logits * _FLOAT32 + (logits + 3 * shape.nodes * arch.hidden + copies * _table(spec)) * spec.dtype.itemsize


def _table_gradients(spec: ModelSpec) -> float:
    """A device sums those of the embedding and the head whole, and only then keeps its shard."""
    if spec.lora_rank or spec.layout.mesh.shape["fsdp"] == 1:
        return 0
    return (1 if spec.architecture.tied_head else 2) * _table(spec) * _FLOAT32


def _transposed_weights(spec: ModelSpec) -> float:
    """A stack that fsdp splits along its last axis is copied with that axis in front, to be gathered."""
    fsdp = spec.layout.mesh.shape["fsdp"]
    stacks = [x for x in weight_shapes(spec).values() if x.ndim > 2 and x.sharding.spec[x.ndim - 1 :] == ("fsdp",)]
    return sum(x.size * x.dtype.itemsize for x in stacks) / fsdp / spec.layout.mesh.shape["tensor"] if fsdp > 1 else 0


def _attention(spec: ModelSpec, shape: Shape) -> float:
    """Queries, keys, values and outputs with their gradients, in rows if the back end needs those, and its scratch."""
    (queries, keys, _), tokens = _widths(spec), shape.rows * shape.row_length or shape.nodes
    scratch = backend(spec).scratch(spec, shape.nodes) * queries / spec.architecture.head_dim
    return (tokens * 4 * (queries + keys) + shape.nodes * 3 * _gates(spec)) * spec.dtype.itemsize + scratch


def _delta_net(spec: ModelSpec, shape: Shape) -> float:
    """The delta rule, the projections' results with their gradients, and the hidden states around the layer."""
    if not spec.architecture.recurrent:
        return 0
    channels = 3 * _delta_net_width(spec) + 8 * spec.architecture.hidden
    return delta_rule_bytes(spec, shape.chunks) + shape.nodes * channels * spec.dtype.itemsize


def delta_rule_bytes(spec: ModelSpec, chunks: int) -> int:
    """With its gradient. A head's chunk has states, squares of its tokens, and rows of keys or values, in float32."""
    if not (sizes := spec.architecture.recurrent):
        return 0
    floats = 3 * sizes.key_dim * sizes.value_dim + 8 * CHUNK**2 + 5 * CHUNK * (sizes.key_dim + sizes.value_dim)
    return chunks * floats * _FLOAT32 * sizes.heads // spec.layout.mesh.shape["tensor"]


def _mlp(spec: ModelSpec, shape: Shape) -> float:
    """The states around it and, if it is dense, gate, up and their product, with their gradients."""
    arch, (_, _, inner) = spec.architecture, _widths(spec)
    around = shape.nodes * 4 * arch.hidden * spec.dtype.itemsize
    if not arch.experts:
        return around + shape.nodes * 5 * inner * spec.dtype.itemsize
    # Experts get the tokens of all the devices that share them out, and sum in float32.
    around += shape.nodes * spec.layout.mesh.shape["fsdp"] * arch.hidden * 2 * (_FLOAT32 + spec.dtype.itemsize)
    around += shape.nodes * 5 * _shared_expert(spec) * spec.dtype.itemsize
    return around + 2 * expert_rows_bytes(spec, shape.nodes)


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
