"""Everything about a model but its weights. It is hashable, so jitted functions take it as a static argument."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from mtgrpo_jax.config import ModelConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.kernels import COSTLY as COSTLY
from mtgrpo_jax.model.kernels.products import product as product
from mtgrpo_jax.model.sharding import Layout

# By dotted path in the decoder, such as "layers.mlp.up_proj.weight". Layers are stacked along a first axis.
Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    layout: Layout
    dtype: Any
    lora_rank: int
    lora_alpha: float
    lora_targets: tuple[str, ...]
    recompute: bool
    attention: str  # "blockwise" on the tree, or the kernel for rows: "cudnn", or "xla" to test that route anywhere
    value_head: bool = False
    quantise: str = "none"
    keep_attention: bool = False  # the tree kernel's output, so that recomputing a layer does not run it again

    @classmethod
    def from_config(
        cls, config: ModelConfig, architecture: Architecture, layout: Layout, *, value_head: bool = False
    ) -> "ModelSpec":
        ampere = layout.on_gpu and float(getattr(layout.mesh.devices.flat[0], "compute_capability", 8)) >= 8
        dtype = config.dtype if config.dtype != "auto" else "bfloat16" if ampere else "float32"
        cudnn_fits = ampere and dtype == "bfloat16" and architecture.head_dim in range(8, 129, 8)
        if architecture.sinks:
            if config.attention == "cudnn":
                raise UserError("model.attention=cudnn has no attention sinks, which this model needs. Use auto.")
            cudnn_fits = False
        if config.attention == "cudnn" and not cudnn_fits:
            raise UserError("model.attention=cudnn needs an A100 or later, bfloat16 and heads of at most 128 channels.")
        return cls(
            architecture=architecture,
            layout=layout,
            dtype=jnp.dtype(dtype),
            lora_rank=config.lora_rank,
            lora_alpha=config.alpha,
            lora_targets=architecture.lora_targets(config.lora_targets) if config.lora_rank else (),
            recompute=config.recompute,
            attention="cudnn" if cudnn_fits and config.attention != "blockwise" else "blockwise",
            value_head=value_head,
            quantise=config.quantise,
            keep_attention=config.keep_attention is not False,
        )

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

    def trains(self, name: str) -> bool:
        return not self.lora_rank or is_adapter(name) or is_value_head(name)

    def split(self, weights: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The trained and the frozen weights."""
        trained = {name: weight for name, weight in weights.items() if self.trains(name)}
        return trained, {name: weight for name, weight in weights.items() if name not in trained}


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


def is_expert(name: str) -> bool:
    return ".experts." in name


def is_value_head(name: str) -> bool:
    return name.startswith("value_head.")
