"""Rotary positions: their frequencies, how many a model has, and stretching them with YaRN.

Each function takes the decoder's part of a Hugging Face config, as `architecture.decoder_config` gives it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mtgrpo_jax.errors import UserError

# Qwen3's configs give 8,192 positions more than it was trained on. Qwen's own YaRN settings start from the latter.
_QWEN3_POSITIONS, _QWEN3_TRAINED_LENGTH = 40_960, 32_768


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns them in the form of transformers 5, whichever of its forms the config has."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    older_type = rope.pop("type", None)
    rope["rope_type"] = rope.get("rope_type") or older_type or "default"
    rope["rope_theta"] = rope.get("rope_theta") or config.get("rope_theta", 10_000.0)
    return rope


def _scaling(config: Mapping[str, Any]) -> tuple[int, float]:
    """Returns the length that the model was trained on before any scaling, and the factor that scales it."""
    rope, positions = rope_settings(config), config.get("max_position_embeddings", 0)
    if rope["rope_type"] == "default":
        is_qwen3 = config.get("model_type") in ("qwen3", "qwen3_moe") and positions == _QWEN3_POSITIONS
        return _QWEN3_TRAINED_LENGTH if is_qwen3 else positions, 1.0
    length = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
    return length, rope.get("factor") or config["max_position_embeddings"] / length


def rope_frequencies(config: Mapping[str, Any], head_dim: int) -> tuple[np.ndarray, float]:
    """Returns the radians per position for each pair of channels, and the gain on queries and keys."""
    rope = rope_settings(config)
    kind, theta = rope["rope_type"], rope["rope_theta"]
    base = 1 / np.float32(theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    if kind == "default":
        return base, 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise UserError(f"The rope scaling {kind} is not supported. These are: linear, llama3, yarn.")
    trained_length, factor = _scaling(config)
    kept: Any = 0.0  # of each frequency, the share that is not slowed down
    gain = 1.0
    if kind == "llama3":
        rotations = trained_length * base / (2 * math.pi)
        kept = np.clip(
            (rotations - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
        )
    if kind == "yarn":
        first, last = (
            head_dim * math.log(trained_length / (2 * math.pi * rotations)) / (2 * math.log(theta))
            for rotations in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        kept = 1 - np.clip((np.arange(head_dim // 2) - first) / (last - first or 1e-3), 0, 1)
        growth = 0.1 * math.log(max(factor, 1))
        over, under = rope.get("mscale"), rope.get("mscale_all_dim")
        gain = rope.get("attention_factor") or (
            (1 + over * growth) / (1 + under * growth) if over and under else 1 + growth
        )
    return base * kept + base / factor * (1 - kept), gain


def most_positions(config: Mapping[str, Any]) -> float:
    """Returns how many tokens the model can read. Without a limit in its config, that is infinite."""
    if not (positions := config.get("max_position_embeddings")):
        return math.inf
    length, factor = _scaling(config)
    return max(positions, int(length * factor))


def yarn_factor_for(config: Mapping[str, Any], tokens: int) -> int | None:
    """Returns the least whole factor that gives so many positions, or None if YaRN cannot stretch this model."""
    if rope_settings(config)["rope_type"] not in ("default", "yarn"):
        return None
    return math.ceil(tokens / _scaling(config)[0])


def yarn_settings(config: Mapping[str, Any], factor: float) -> dict[str, Any]:
    """Returns the entries that stretch the model to `factor` times the length that it was trained on.

    There are none if it has that factor already, as the export of a stretched run does.
    """
    rope, (length, own_factor) = rope_settings(config), _scaling(config)
    if (kind := rope["rope_type"]) not in ("default", "yarn"):
        raise UserError(f"model.yarn_factor cannot stretch a model that has the rope scaling {kind}. Unset it.")
    if not length:
        raise UserError("model.yarn_factor needs max_position_embeddings in the model's config.json.")
    if factor < own_factor:
        raise UserError(
            f"model.yarn_factor={factor:g} would shrink this model, which has YaRN with a factor of {own_factor:g} "
            f"over {length} positions. Unset it, or give a larger one."
        )
    if factor == own_factor:
        return {}
    rope |= {"rope_type": "yarn", "factor": float(factor), "original_max_position_embeddings": length}
    if "partial_rotary_factor" in config:
        rope["partial_rotary_factor"] = config["partial_rotary_factor"]
    return {"rope_parameters": rope, "max_position_embeddings": int(length * factor)}
