"""What `make gpu-check` tries: the sizes of its models, the settings of each case, and random weights for them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files.random_model import usual_value
from mtgrpo_jax.model.spec import ModelSpec, Weights

QWEN3_0_6B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
QWEN3_4B = QWEN3_0_6B | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
}
_QWEN3_5_0_8B = {
    "model_type": "qwen3_5",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
}
QWEN3_5_4B = _QWEN3_5_0_8B | {
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
}
# The mixtures have the widths of Qwen3.5-35B-A3B, Qwen3-30B-A3B and gpt-oss-20b, but four layers.
_QWEN3_5_MOE = _QWEN3_5_0_8B | {
    "model_type": "qwen3_5_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": False,
}
_QWEN3_MOE = QWEN3_0_6B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "quantization_config": {"quant_method": "mxfp4"},
}
_SHRUNK = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "head_dim": 16,
    "moe_intermediate_size": 64,
    "num_experts": 16,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}
_SHRUNK_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "shared_expert_intermediate_size": 64,
}


def shrunk(model: dict[str, Any]) -> dict[str, Any]:
    return model | _SHRUNK | (_SHRUNK_DELTA_NET if "linear_num_key_heads" in model else {})


class Case(NamedTuple):
    about: str
    model: dict[str, Any]
    settings: dict[str, Any]
    checks: tuple[str, ...]  # methods of `Check`
    published: str = ""  # by prime-rl's benchmarks: the trainer alone on one H100, one row of 16,384, recomputation


_ALL_WEIGHTS = {"model.lora_rank": 0}
CASES = {
    "dense": Case(
        "Qwen3-0.6B, LoRA 16",
        QWEN3_0_6B,
        {},
        ("step", "kernel", "rounding", "triton", "routes", "sampler"),
        "13,340 tokens/s, 5.1 GiB",
    ),
    "all_weights": Case("Qwen3-0.6B, all weights", QWEN3_0_6B, _ALL_WEIGHTS, ("step",), "11,900 tokens/s, 12.5 GiB"),
    "qwen3_4b": Case("Qwen3-4B, LoRA 16", QWEN3_4B, {}, ("step",), "6,230 tokens/s, 23.3 GiB"),
    **{
        kind: Case(
            f"Qwen3-0.6B in {kind}, LoRA 16",
            QWEN3_0_6B,
            {"model.quantise": kind},
            ("shared_step", "packing", "triton", "routes", "sampler"),
        )
        for kind in ("nf4", "int8")
    },
    "adam_8bit": Case(
        "Qwen3-0.6B, all weights, 8-bit Adam",
        QWEN3_0_6B,
        _ALL_WEIGHTS | {"optim.name": "adamw_8bit"},
        ("shared_step", "optimiser"),
    ),
    "offload": Case(
        "Qwen3-0.6B, all weights, Adam's moments and the reference in host memory",
        QWEN3_0_6B,
        _ALL_WEIGHTS
        | {"optim.offload": True, "model.offload_activations": True}
        | {"algo.kl_coef": 0.01, "algo.offload_reference": True},
        ("shared_step", "offload", "optimiser"),
    ),
    "qwen3_moe": Case(
        "Qwen3-30B-A3B cut short, LoRA 16 on attention and experts",
        _QWEN3_MOE,
        {"model.lora_targets": ("q_proj", "k_proj", "v_proj", "o_proj", "experts")},
        ("shared_step", "triton", "routes", "sampler"),
    ),
    "qwen3_5": Case("Qwen3.5-0.8B, LoRA 16", _QWEN3_5_0_8B, {}, ("shared_step", "triton", "routes", "sampler")),
    "qwen3_5_moe": Case(
        "Qwen3.5-35B-A3B cut short, LoRA 16 on all but the routed experts",
        _QWEN3_5_MOE,
        {},
        ("shared_step", "triton", "routes", "sampler"),
    ),
    "gpt_oss": Case(
        "gpt-oss-20b cut short, experts in MXFP4, LoRA 16 on attention",
        _GPT_OSS,
        {},
        ("shared_step", "triton", "routes", "sampler"),
    ),
}


def random_weights(spec: ModelSpec) -> Weights:
    """Made on the host, so that they add nothing to a GPU's peak. Matrices have a deviation of about 0.02."""
    rng = np.random.default_rng(0)

    def make(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if name.endswith(".codes"):
            return rng.integers(0, 256, like.shape, np.uint8)
        if name.endswith(".scales"):  # MXFP4's are exponents, from 127
            return rng.integers(119, 121, like.shape) if like.dtype == np.uint8 else rng.uniform(0.03, 0.05, like.shape)
        noise = rng.standard_normal(like.shape, np.float32) * (0.002 if "lora_B" in name else 0.02)
        return noise + usual_value(spec.architecture, name)

    shapes = weight_shapes(spec).items()
    return {name: jax.device_put(make(name, like).astype(like.dtype), like.sharding) for name, like in shapes}
