"""The decoder of Qwen2, Qwen3, Qwen3.5, their mixtures, Llama and gpt-oss. Modules have Hugging Face's names.

A decoder is built without memory: its parameters are shapes with shardings until `bind` gives it weights.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax.ad_checkpoint import checkpoint_name

from mtgrpo_jax.model.array_types import Array, Float, Heads, Hidden, Int
from mtgrpo_jax.model.delta_net import DeltaNet, Recurrence
from mtgrpo_jax.model.experts import Mixture
from mtgrpo_jax.model.kernels import ATTENDED, COSTLY
from mtgrpo_jax.model.linear import Dropout, Linear, Mlp, parameter, project_together
from mtgrpo_jax.model.norm import RmsNorm
from mtgrpo_jax.model.rotary import normalise_and_rotate, rotate
from mtgrpo_jax.model.spec import KEPT_IN_FLOAT32, ModelSpec, Weights

_LAYER_INPUT = "layer input"
MOST_MLP_NODES = 32768  # at once, on a device


class Attend(Protocol):
    """Gives the outputs and the cache. It alone knows which token sees which. Only a model with sinks passes them."""

    def __call__(
        self, q: Heads, k: Heads, v: Heads, cache: Any, layer: Array, sinks: Array | None = None, /
    ) -> tuple[Heads, Any]: ...


class SelfAttention(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        arch = self.architecture = spec.architecture
        queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        with_gates = queries * (2 if arch.gated_attention else 1)
        self.q_proj = Linear(spec, "q_proj", (arch.hidden, with_gates), ("embed", "heads"), bias=arch.qkv_bias)
        self.k_proj = Linear(spec, "k_proj", (arch.hidden, keys), ("embed", "heads"), bias=arch.qkv_bias)
        self.v_proj = Linear(spec, "v_proj", (arch.hidden, keys), ("embed", "heads"), bias=arch.qkv_bias)
        self.o_proj = Linear(spec, "o_proj", (queries, arch.hidden), ("heads", "embed"), bias=arch.output_bias)
        if arch.qk_norm:
            self.q_norm, self.k_norm = RmsNorm(spec, arch.head_dim), RmsNorm(spec, arch.head_dim)
        if arch.sinks:
            self.sinks = parameter(spec, (arch.heads,), (None,))

    def __call__(
        self, x: Hidden, rotation: tuple[Array, Array], attend: Callable[..., Any], dropout: Dropout | None, layer: Any
    ) -> tuple[Hidden, Any]:
        q, k, v, *gate = self.heads(x, rotation, dropout, layer)
        mixed, cache = attend(q, k, v, *[self.sinks[...]] if self.architecture.sinks else [])
        if gate:
            mixed *= jax.nn.sigmoid(gate[0])
        return self.o_proj(mixed.reshape(*x.shape[:2], -1), dropout, layer), cache

    def heads(
        self, x: Hidden, rotation: tuple[Array, Array], dropout: Dropout | None, layer: Any = 0
    ) -> tuple[Heads, ...]:
        """Queries, keys, values and, if attention is gated, the gates."""
        arch = self.architecture
        q, k, v = project_together([self.q_proj, self.k_proj, self.v_proj], x, dropout, layer)
        q = q.reshape(*x.shape[:2], arch.heads, -1)
        k, v = (each.reshape(*x.shape[:2], arch.kv_heads, -1) for each in (k, v))
        q, *gate = jnp.split(q, 2, axis=-1) if arch.gated_attention else [q]
        if not arch.qk_norm:
            return rotate(q, *rotation), rotate(k, *rotation), v, *gate
        return (
            normalise_and_rotate(self.q_norm, q, *rotation),
            normalise_and_rotate(self.k_norm, k, *rotation),
            v,
            *gate,
        )


class Layer(nnx.Module):
    """Holds the weights of all layers of one kind, stacked. `Decoder` scans over them, so one of each is compiled."""

    def __init__(self, spec: ModelSpec, *, recurrent: bool = False) -> None:
        self.spec, self.recurrent = spec, recurrent
        arch = spec.architecture
        count = arch.recurrent_layers if recurrent else arch.attention_layers
        spec = dataclasses.replace(spec, architecture=dataclasses.replace(arch, layers=count))  # sizes the stacks
        self.input_layernorm = RmsNorm(spec, arch.hidden)
        if recurrent:
            self.linear_attn = DeltaNet(spec)
        else:
            self.self_attn = SelfAttention(spec)
        self.post_attention_layernorm = RmsNorm(spec, arch.hidden)
        self.mlp = Mixture(spec) if arch.experts else Mlp(spec)

    def __call__(
        self, x: Hidden, rotation: Any, attend: Any, dropout: Dropout | None, number: Any = 0
    ) -> tuple[Hidden, Any]:
        """A recurrent layer takes its Recurrence and its states in place of `rotation` and `attend`."""
        mixer, scope = (self.linear_attn, "delta_net") if self.recurrent else (self.self_attn, "attention")
        with jax.named_scope(scope):
            mixed, cache = mixer(self.input_layernorm(x), rotation, attend, dropout, number)
            x += mixed
        with jax.named_scope("mlp"):
            return self._through_mlp(x, dropout, number), cache

    def _through_mlp(self, x: Hidden, dropout: Dropout | None, number: Any) -> Hidden:
        """A long tree goes through in pieces, since the MLP's wide results are most of what a layer holds."""

        def through(x: Hidden, dropout: Dropout | None) -> Hidden:
            return x + self.mlp(self.post_attention_layernorm(x), dropout=dropout, layer=number)

        trees, nodes, channels = x.shape
        if (count := _mlp_pieces(self.spec, nodes)) == 1:
            return through(x, dropout)

        # This adds no work: recomputing a layer needs no result of its MLP, which now runs again here instead.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def one_piece(numbered: tuple[Array, Hidden]) -> Hidden:
            return through(numbered[1], dropout.fold(numbered[0]) if dropout else None)

        pieces = self.spec.layout.constrain(x.reshape(trees, count, -1, channels).swapaxes(0, 1), None, "trees")
        return jax.lax.map(one_piece, (jnp.arange(count), pieces)).swapaxes(0, 1).reshape(x.shape)


def _mlp_pieces(spec: ModelSpec, nodes: int) -> int:
    """Returns in how many equal pieces so many nodes pass an MLP. Without recomputation its results stay anyway."""
    least = math.ceil(nodes / MOST_MLP_NODES) if spec.recompute else 1
    return next(count for count in itertools.count(least) if nodes % count == 0)


class TokenTable(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.layout = spec.layout
        shape = (spec.architecture.vocab, spec.architecture.hidden)
        self.weight = parameter(spec, shape, ("vocab", "embed"), stacked=False)

    def __call__(self) -> Float[Array, "vocab channels"]:
        return self.layout.for_use(self.weight[...], "vocab", "embed")


class ValueHead(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.weight = parameter(spec, (spec.architecture.hidden,), (None,), stacked=False)
        self.bias = parameter(spec, (1,), (None,), stacked=False)

    def __call__(self, hidden: Hidden) -> Float[Array, "trees nodes"]:
        return jnp.sum(hidden.astype(jnp.float32) * self.weight[...], axis=-1) + self.bias[...]


class Decoder(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.embed_tokens = TokenTable(spec)
        self.layers = Layer(spec)
        if spec.architecture.recurrent:
            self.recurrent_layers = Layer(spec, recurrent=True)
        self.norm = RmsNorm(spec, spec.architecture.hidden, stacked=False)
        if not spec.architecture.tied_head:
            self.lm_head = TokenTable(spec)
        if spec.value_head:
            self.value_head = ValueHead(spec)

    def head(self) -> Float[Array, "vocab channels"]:
        return self.embed_tokens() if self.spec.architecture.tied_head else self.lm_head()

    def __call__(
        self,
        tokens: Int[Array, "trees nodes"],
        positions: Int[Array, "trees nodes"],
        attend: Attend,
        *,
        cache: Any = None,
        dropout: Dropout | None = None,
        recurrence: Recurrence | None = None,
    ) -> tuple[Hidden, Any]:
        """The final hidden states, and the cache as `attend` left it.

        A model with recurrent layers needs `recurrence`, and its cache is a pair: attention's, and their states.
        """
        spec, arch = self.spec, self.spec.architecture
        angles = positions[..., None, None] * jnp.array(arch.rope_frequencies, jnp.float32)
        rotation = jnp.cos(angles) * arch.rope_gain, jnp.sin(angles) * arch.rope_gain
        x = spec.layout.constrain(self.embed_tokens()[tokens].astype(spec.dtype), "trees")

        def attention_layer(layer: Layer, x: Hidden, cache: Any, number: Array) -> tuple[Hidden, Any]:
            def read(q: Heads, k: Heads, v: Heads, *sinks: Array) -> tuple[Heads, Any]:
                return attend(q, k, v, cache, number, *sinks)

            return layer(x, rotation, read, dropout.fold(number) if dropout else None, number)

        def recurrent_layer(layer: Layer, x: Hidden, states: Any, number: Array) -> tuple[Hidden, Any]:
            return layer(x, recurrence, states, dropout.fold(arch.layers + number) if dropout else None, number)

        body, stack = _scanned(spec, self.layers, attention_layer)
        if not arch.recurrent:
            (x, cache, _), _ = jax.lax.scan(body, (x, cache, jnp.int32(0)), stack)
            return self.norm(x), cache

        before_each = arch.recurrent.period - 1
        # From a loop inside another, XLA's GPU compiler copies kept results twice, and fails on offloaded ones.
        keeps_results = spec.offload_activations or (spec.layout.on_gpu and not spec.recompute)
        unrolled = before_each if keeps_results and spec.layout.gather_weights else 0
        recurrent_body, recurrent_stack = _scanned(spec, self.recurrent_layers, recurrent_layer, unrolled)

        def recurrent_layers(carry: Any, weights: Any) -> Any:
            if not unrolled:
                return jax.lax.scan(recurrent_body, carry, weights)[0]
            for _ in range(unrolled):
                carry = recurrent_body(carry, weights)[0]
            return carry

        def period(carry: Any, weights: Any) -> tuple[Any, None]:
            x, (stored, states), number = carry
            x, states, _ = recurrent_layers((x, states, number * before_each), weights[0])
            (x, stored, number), _ = body((x, stored, number), weights[1])
            return (x, (stored, states), number), None

        by_period = jax.tree.map(lambda weight: weight.reshape(-1, before_each, *weight.shape[1:]), recurrent_stack)
        (x, cache, _), _ = jax.lax.scan(period, (x, cache or (None, None), jnp.int32(0)), (by_period, stack))
        return self.norm(x), cache


def _scanned(
    spec: ModelSpec, layers: Layer, run: Callable[..., tuple[Hidden, Any]], unrolled: int = 0
) -> tuple[Callable, Any]:
    """The body of a scan over a stack of layers, and the weights to scan over.

    With `unrolled`, the body gets the weights of so many layers and picks its own. A slice that its caller took would
    be kept for the backward pass.
    """
    structure, outside, stack = nnx.split(layers, lambda path, _: spec.stays_stacked(".".join(path)), ...)  # type: ignore[misc]

    def sampler_body(carry: tuple[Hidden, Any, Array], _: Any) -> tuple[tuple[Hidden, Any, Array], None]:
        """A layer is one CUDA graph only if XLA cannot tell that its number counts the loop's turns.

        Otherwise it would copy the layer's norm weights out of their stacks, between several graphs.
        """
        x, cache, number = carry
        layer = nnx.merge(structure, outside, jax.tree.map(lambda weight: weight[number], stack))
        return (*run(layer, x, cache, number), jax.lax.optimization_barrier(number + 1)), None

    if spec.reads_stacks:
        return sampler_body, stack

    def body(carry: tuple[Hidden, Any, Array], weights: Any) -> tuple[tuple[Hidden, Any, Array], None]:
        x, cache, number = carry  # a GPU would copy the number out of a scanned range, outside its CUDA graph
        x = checkpoint_name(x, _LAYER_INPUT)
        if unrolled:
            weights = jax.tree.map(lambda weight: weight[number % unrolled], weights)
        return (*run(nnx.merge(structure, outside, weights), x, cache, number), number + 1), None

    # Where a loop's turn has several layers, XLA would otherwise recompute them all before the first backward pass.
    in_order = spec.offload_activations and bool(spec.architecture.recurrent)
    return jax.checkpoint(body, prevent_cse=in_order, policy=_kept_results(spec)), stack


def _kept_results(spec: ModelSpec) -> Callable[..., Any]:
    """Says which of a layer's results wait for the backward pass, and where. The others are computed again."""
    # Even without recomputation only the costly results are kept: autodiff would keep a copy of the weights too.
    costly = [] if spec.recompute else [COSTLY]
    attended = [ATTENDED] if spec.keep_attention or not spec.recompute else []
    if not spec.offload_activations:
        return jax.checkpoint_policies.save_only_these_names(*costly, *attended)
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=costly,
        names_which_can_be_offloaded=[_LAYER_INPUT, *attended],
        offload_src="device",
        offload_dst="pinned_host",
    )


@functools.lru_cache(maxsize=16)
def _abstract(spec: ModelSpec) -> tuple[Any, dict[str, jax.ShapeDtypeStruct]]:
    structure, state = nnx.split(Decoder(spec))
    return structure, traverse_util.flatten_dict(nnx.to_pure_dict(state), sep=".")


def weight_shapes(spec: ModelSpec) -> dict[str, jax.ShapeDtypeStruct]:
    """Each weight's shape, sharding and type. Trained ones are float32: a small step is lost in bfloat16."""
    return {
        name: like.update(dtype=jnp.float32) if spec.trains(name) or name.endswith(KEPT_IN_FLOAT32) else like
        for name, like in _abstract(spec)[1].items()
    }


def bind(spec: ModelSpec, weights: Weights) -> Decoder:
    return nnx.merge(_abstract(spec)[0], traverse_util.unflatten_dict(weights, sep="."))


def like_weights(spec: ModelSpec, arrays: Weights) -> Weights:
    """Shards each array as the weight of its name."""
    shapes = weight_shapes(spec)
    return {name: jax.lax.with_sharding_constraint(array, shapes[name].sharding) for name, array in arrays.items()}


@functools.partial(jax.jit, static_argnames=("spec", "dtype"))
def snapshot(spec: ModelSpec, trained: Weights, dtype: Any) -> Weights:
    """A real copy, which outlives the donation of `trained`. What is used in float32 stays so."""
    types = {name: jnp.promote_types(dtype, spec.compute_type(name)) for name in trained}
    copies = {name: jnp.array(x, types[name], copy=True) for name, x in trained.items()}
    return like_weights(spec, copies)
