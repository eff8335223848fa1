"""A decoder's sizes and options, read from its Hugging Face config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtgrpo_jax.config import DELTA_NET_PROJECTIONS
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.rope_scaling import rope_frequencies, rope_settings

SUPPORTED = ("qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "llama", "gpt_oss")
RECURRENT = "recurrent_layers"  # the stack of DeltaNet layers; the attention layers' is "layers"
_DENSE_MLP = ("gate_proj", "up_proj", "down_proj")
# What transformers assumes where a gpt-oss config says nothing, as far as that differs from the other families.
_GPT_OSS_DEFAULTS: dict[str, Any] = {
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


@dataclass(frozen=True)
class Recurrent:
    """The sizes of Gated DeltaNet, whose layers come `period - 1` at a time before each attention layer."""

    period: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """Of queries, keys and values together, which pass the convolution."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim


@dataclass(frozen=True)
class Architecture:
    vocab: int
    hidden: int
    intermediate: int  # of the MLP, or of one expert
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    rope_frequencies: tuple[float, ...]  # radians per position, for each pair of a head's first channels
    rope_gain: float
    experts: int = 0
    active_experts: int = 0
    normalise_gates: bool = True  # over a token's chosen experts
    clamped_swiglu: tuple[float, float] | None = None  # gpt-oss's gain and limit, with its layout of experts
    mxfp4: bool = False  # the checkpoint's experts
    sinks: bool = False
    windows: tuple[int, ...] = ()  # how many tokens a token sees in each layer, itself included; empty is all
    recurrent: Recurrent | None = None
    gated_attention: bool = False  # q_proj also gives a gate for the output
    norm_offset: float = 0.0  # added to each norm's weight
    shared_expert: int = 0  # the width of an MLP that every token passes beside its experts
    multimodal: bool = False  # the checkpoint holds the decoder as `language_model`, beside a vision tower

    @property
    def attention_layers(self) -> int:
        return self.layers // (self.recurrent.period if self.recurrent else 1)

    @property
    def recurrent_layers(self) -> int:
        return self.layers - self.attention_layers

    def layer_numbers(self, name: str) -> list[int]:
        """The checkpoint's number for each layer in this weight's stack. There are none if it is not stacked."""
        stack, period = name.partition(".")[0], self.recurrent.period if self.recurrent else 1
        return [n for n in range(self.layers) if stack == (RECURRENT if (n + 1) % period else "layers")]

    def lora_targets(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """Those that this model has: a mixture has experts, and the MLP's projections only in a shared expert."""
        absent = set() if self.recurrent else set(DELTA_NET_PROJECTIONS)
        absent |= {"experts"} if not self.experts else set() if self.shared_expert else set(_DENSE_MLP)
        targets = tuple(name for name in wanted if name not in absent)
        if wanted and not targets:
            hint = "Its MLP is a mixture: name experts." if self.experts else "It is no mixture of experts."
            hint = "It has no DeltaNet layers." if wanted[0] in DELTA_NET_PROJECTIONS else hint
            raise UserError(f"model.lora_targets={','.join(wanted)} names nothing in this model. {hint}")
        return targets

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> "Architecture":
        family = config.get("model_type")
        family = family.removesuffix("_text") if family in ("qwen3_5_text", "qwen3_5_moe_text") else family
        if family not in SUPPORTED:
            name = (config.get("architectures") or [family])[0]
            raise UserError(f"The architecture {name} ({family}) is not supported. These are: {', '.join(SUPPORTED)}.")
        method = (config.get("quantization_config") or {}).get("quant_method")
        if config.get("quantization_config") and (family, method) != ("gpt_oss", "mxfp4"):
            raise UserError(f"This checkpoint is quantised ({method}). Name the model that it was made from.")
        hybrid = family.startswith("qwen3_5")
        config = decoder_config(config)
        if config.get("use_sliding_window") or config.get("hidden_act", "silu") != "silu":
            raise UserError(f"{family} is supported with hidden_act=silu and without use_sliding_window only.")
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or (128 if family == "qwen3" else config["hidden_size"] // heads)
        attention_bias = config.get("attention_bias", family == "gpt_oss")
        rotated = int(head_dim * config["partial_rotary_factor"]) if hybrid else head_dim
        frequencies, gain = rope_frequencies(config, rotated)
        return cls(
            vocab=config["vocab_size"],
            hidden=config["hidden_size"],
            intermediate=config["moe_intermediate_size" if family.endswith("_moe") else "intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            tied_head=config.get("tie_word_embeddings", False),
            qkv_bias=family == "qwen2" or attention_bias,
            output_bias=family != "qwen2" and attention_bias,
            mlp_bias=family == "gpt_oss" or (family == "llama" and config.get("mlp_bias", False)),
            qk_norm=family.startswith("qwen3"),
            rope_frequencies=tuple(frequencies.tolist()),
            rope_gain=gain,
            **_mixture(config) if family in ("qwen3_moe", "qwen3_5_moe", "gpt_oss") else {},
            **_hybrid(config) if hybrid else {},
        )


def decoder_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the decoder's settings, with the defaults that transformers has for its family."""
    if config["model_type"] == "gpt_oss":
        return _GPT_OSS_DEFAULTS | {key: value for key, value in config.items() if value is not None}
    return _text_config(config) if config["model_type"].startswith("qwen3_5") else config


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Qwen3.5's decoder settings, with transformers' defaults. The outer config decides whether the head is tied."""
    text = {"head_dim": 256, **config.get("text_config", config), "multimodal": "text_config" in config}
    share = rope_settings(text).get("partial_rotary_factor", text.get("partial_rotary_factor", 0.25))
    return text | {"partial_rotary_factor": share, "tie_word_embeddings": config.get("tie_word_embeddings", False)}


def _hybrid(config: Mapping[str, Any]) -> dict[str, Any]:
    layers, kinds = config["num_hidden_layers"], config.get("layer_types") or []
    period = (
        kinds.index("full_attention") + 1 if "full_attention" in kinds else config.get("full_attention_interval", 4)
    )
    regular = (["linear_attention"] * (period - 1) + ["full_attention"]) * (layers // period)
    if period < 2 or layers % period or (kinds or regular) != regular or config.get("mlp_only_layers"):
        raise UserError(
            "Qwen3.5 is supported with the same number of DeltaNet layers before each attention layer, and one kind "
            "of MLP, as Qwen's own models have them."
        )
    names = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    recurrent = Recurrent(period, *(config[f"linear_{name}"] for name in names))
    return {"recurrent": recurrent, "gated_attention": True, "norm_offset": 1.0, "multimodal": config["multimodal"]}


def _mixture(config: Mapping[str, Any]) -> dict[str, Any]:
    options = {
        "experts": config.get("num_local_experts") or config["num_experts"],
        "active_experts": config["num_experts_per_tok"],
    }
    if "multimodal" in config:  # Qwen3.5
        return options | {"shared_expert": config["shared_expert_intermediate_size"]}
    if config["model_type"] == "qwen3_moe":
        if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
            raise UserError("qwen3_moe is supported with experts in every layer only, as Qwen's own models have them.")
        return options | {"normalise_gates": config.get("norm_topk_prob", False)}
    sliding = (kind == "sliding_attention" for kind in config["layer_types"])
    return options | {
        "clamped_swiglu": (config.get("swiglu_alpha", 1.702), config.get("swiglu_limit", 7.0)),
        "mxfp4": bool(config.get("quantization_config")),
        "sinks": True,
        "windows": tuple(config["sliding_window"] if slides else 2**30 for slides in sliding),
    }
