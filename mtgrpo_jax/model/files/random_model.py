"""A tiny model with random weights and a byte tokenizer, for trying a setup with no download."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from mtgrpo_jax.model.architecture import RECURRENT, Architecture, Recurrent
from mtgrpo_jax.model.files.locate import RANDOM_PREFIX, ModelNotFound

_CLASSES = {
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
    "llama": "Llama",
    "gpt_oss": "GptOss",
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "qwen3_5": _DELTA_NET | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": _DELTA_NET | _EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64},
    "gpt_oss": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 32,
        "rms_norm_eps": 1e-5,  # vLLM takes no other
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
        },
    },
}
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


def write_random_model(folder: Path, family: str, *, seed: int) -> None:
    if family not in _CLASSES:
        known = ", ".join(RANDOM_PREFIX + each for each in _CLASSES)
        raise ModelNotFound(f"{RANDOM_PREFIX}{family} is unknown. Use one of: {known}.")
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    config = {
        "architectures": [_CLASSES[family] + "ForCausalLM"],
        "model_type": family,
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2 if family == "qwen2" else 4,  # vLLM takes Qwen2's head size from these
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": family == "qwen2",
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "dtype": "float32",
    } | _OPTIONS.get(family, {})
    save_file(_tensors(Architecture.from_hf(config), seed), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def byte_tokenizer() -> Any:
    """One token for each byte, and Qwen's tags."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokens.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens.decoder = decoders.ByteLevel()
    tokens.add_special_tokens(_SPECIAL)
    tokens.add_tokens(_TAGS)
    return PreTrainedTokenizerFast(tokenizer_object=tokens, eos_token="<|im_end|>", pad_token="<|endoftext|>")


def _mlp_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    experts, hidden, inner = arch.experts, arch.hidden, arch.intermediate
    if arch.clamped_swiglu:
        return {
            "mlp.router.weight": (experts, hidden),
            "mlp.router.bias": (experts,),
            "mlp.experts.gate_up_proj": (experts, hidden, 2 * inner),
            "mlp.experts.gate_up_proj_bias": (experts, 2 * inner),
            "mlp.experts.down_proj": (experts, inner, hidden),
            "mlp.experts.down_proj_bias": (experts, hidden),
        }
    shapes: dict[str, tuple[int, ...]] = {"mlp.gate.weight": (experts, hidden)} if experts else {}
    widths = {f"mlp.experts.{n}": inner for n in range(experts)} or {"mlp": inner}
    if arch.shared_expert:
        widths["mlp.shared_expert"], shapes["mlp.shared_expert_gate.weight"] = arch.shared_expert, (1, hidden)
    for mlp, width in widths.items():
        shapes |= {f"{mlp}.{name}_proj.weight": (width, hidden) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj.weight"] = (hidden, width)
    return shapes


def _delta_net_shapes(sizes: Recurrent, hidden: int) -> dict[str, tuple[int, ...]]:
    values = sizes.heads * sizes.value_dim
    outputs = {"qkv": sizes.channels, "z": values, "a": sizes.heads, "b": sizes.heads}
    return {
        **{f"linear_attn.in_proj_{name}.weight": (size, hidden) for name, size in outputs.items()},
        "linear_attn.conv1d.weight": (sizes.channels, 1, sizes.conv_width),
        "linear_attn.A_log": (sizes.heads,),
        "linear_attn.dt_bias": (sizes.heads,),
        "linear_attn.norm.weight": (sizes.value_dim,),
        "linear_attn.out_proj.weight": (hidden, values),
    }


def _tensors(arch: Architecture, seed: int) -> dict[str, np.ndarray]:
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (arch.hidden,),
        "post_attention_layernorm.weight": (arch.hidden,),
        "self_attn.o_proj.weight": (arch.hidden, queries),
    } | _mlp_shapes(arch)
    if arch.sinks:
        layer |= {"self_attn.sinks": (arch.heads,), "self_attn.o_proj.bias": (arch.hidden,)}
    for letter, size in (("q", queries * (2 if arch.gated_attention else 1)), ("k", keys), ("v", keys)):
        layer[f"self_attn.{letter}_proj.weight"] = (size, arch.hidden)
        if arch.qkv_bias:
            layer[f"self_attn.{letter}_proj.bias"] = (size,)
    if arch.qk_norm:
        layer |= dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (arch.head_dim,))
    layers = dict.fromkeys(arch.layer_numbers("layers"), layer)
    if arch.recurrent:
        rest = {name: shape for name, shape in layer.items() if not name.startswith("self_attn.")}
        layers |= dict.fromkeys(arch.layer_numbers(RECURRENT), rest | _delta_net_shapes(arch.recurrent, arch.hidden))
    shapes = {f"model.layers.{n}.{name}": shape for n, each in layers.items() for name, shape in each.items()}
    shapes |= {"model.embed_tokens.weight": (arch.vocab, arch.hidden), "model.norm.weight": (arch.hidden,)}
    if not arch.tied_head:
        shapes["lm_head.weight"] = (arch.vocab, arch.hidden)
    rng = np.random.default_rng(seed)
    return {name: rng.normal(usual_value(arch, name), 0.05, shape).astype(np.float32) for name, shape in shapes.items()}


def usual_value(arch: Architecture, name: str) -> float:
    """The mean of a random weight. Norms then multiply by 1, and a recurrent state fades over about fifty tokens."""
    if name.endswith("norm.weight"):
        return 1.0 if name.endswith("linear_attn.norm.weight") else 1 - arch.norm_offset
    return -4.0 if name.endswith(".dt_bias") else 0.0
