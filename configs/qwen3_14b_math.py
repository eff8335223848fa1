"""Qwen3-14B with LoRA on a 4-bit base learns mathematics, as in the recipe math. It has not been run on a GPU.

Hardware: one H100-80, shared with vLLM. Planned: 21.0 GiB on each training GPU.

python -m mtgrpo_jax.train --config qwen3_14b_math
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "h100-80"
    config.model.name = "Qwen/Qwen3-14B"
    config.model.quantise = "nf4"
    config.model.lora_rank = 32
    config.data.train = "open-r1/DAPO-Math-17k-Processed:en:train"
    config.data.eval = "openai/gsm8k:main:test"

    config.env.name = "math"
    config.env.rewards = (
        "match_format_exactly",
        "match_format_approximately",
        "check_answer",
        "check_numbers",
        "format_compliance",
    )
    config.env.reward_weights = (1.0, 1.0, 1.0, 1.0, 0.0)  # the last is only logged

    config.rollout.engine = "vllm"
    config.rollout.max_turns = 1
    config.rollout.max_prompt_tokens = 1024
    config.rollout.max_turn_tokens = 3072
    config.vllm.memory_share = 0.6  # it holds the model in bfloat16

    config.sft.epochs = 2
    config.optim.warmup_steps = 100
    config.train.steps = 1000
    config.eval.every = 100
    return config
