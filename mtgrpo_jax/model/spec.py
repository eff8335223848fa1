"""Everything about a model but its weights. It is hashable, so jitted functions take it as a static argument."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from mtgrpo_jax.model.architecture import RECURRENT, Architecture
from mtgrpo_jax.model.sharding import Layout

# By dotted path in the decoder, such as "layers.mlp.up_proj.weight". Layers are stacked along a first axis.
Weights = dict[str, jax.Array]
Variants = tuple[tuple[str, int], ...]  # kernels, each with the number of its tiling

NO_MATRICES = ("norm.weight", ".sinks", ".A_log", ".dt_bias", "conv1d.weight")  # the endings of their names
KEPT_IN_FLOAT32 = ("linear_attn.A_log", "linear_attn.norm.weight")  # as in Qwen3.5's published checkpoints


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    layout: Layout
    dtype: Any
    lora_rank: int
    lora_alpha: float
    lora_targets: tuple[str, ...]
    recompute: bool
    attention: str  # a key of `attention.BACKENDS`
    value_head: bool = False
    quantise: str = "none"
    keep_attention: bool = False  # the tree kernel's output, so that recomputing a layer does not run it again
    cache_kernel: bool = False  # for the sampler's attention
    product_kernel: bool = False  # for experts, and for the sampler's projections
    delta_kernel: bool = False  # for Qwen3.5's recurrent layers, in training and in the sampler
    chain_kernel: bool = False  # cuDNN, for the large trees that are one chain
    offload_activations: bool = False  # each layer's input waits in host memory for the backward pass
    variants: Variants = ()  # the kernels for which another tiling than the first was faster

    def variant(self, kernel: str) -> int:
        """Which of this kernel's tilings to use."""
        return dict(self.variants).get(kernel, 0)

    @property
    def capability(self) -> int:
        return self.layout.capability

    @property
    def reads_stacks(self) -> bool:
        """Whether projections read a layer's matrices where they lie, as the sampler's do with the kernel."""
        return self.product_kernel and not self.layout.gather_weights

    def stays_stacked(self, name: str) -> bool:
        """Whether this weight stays outside the scan over layers, which would copy each layer's part of it."""
        if self.reads_stacks:
            return is_projection(f"layers.{name}")
        return is_expert(f".{name}") and not self.trains(name)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    def storage(self, *, experts: bool) -> str:
        """How a projection's matrix is packed. MXFP4 experts stay as they come, unless they are trained."""
        return "mxfp4" if experts and self.architecture.mxfp4 and self.lora_rank else self.quantise

    @property
    def merges_cheaply(self) -> bool:
        """Otherwise the merged model is several times the size of what is in memory, or rewrites every expert."""
        return self.storage(experts=True) == "none" and "experts" not in self.lora_targets

    def compute_type(self, name: str) -> Any:
        """The type in which this weight is used and exported. While it is trained, it is held in float32."""
        return jnp.dtype(jnp.float32) if name.endswith(KEPT_IN_FLOAT32) or is_value_head(name) else self.dtype

    def trains(self, name: str) -> bool:
        return not self.lora_rank or is_adapter(name) or is_value_head(name)

    def split(self, weights: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The trained and the frozen weights."""
        trained = {name: weight for name, weight in weights.items() if self.trains(name)}
        return trained, {name: weight for name, weight in weights.items() if name not in trained}


def is_stacked(name: str) -> bool:
    return name.startswith(("layers.", f"{RECURRENT}."))


def is_projection(name: str) -> bool:
    """Whether this is a part of a layer's matrix product: the matrix, its packing, its bias or its adapter."""
    return is_stacked(name) and not name.endswith((*NO_MATRICES, "shared_expert_gate.weight"))


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


def is_expert(name: str) -> bool:
    return ".experts." in name


def is_value_head(name: str) -> bool:
    return name.startswith("value_head.")
