"""Qwen3.5-4B with LoRA, sampled by vLLM. It has not been run on a GPU.

Hardware: one H100-80, shared with vLLM. Planned: 27.0 GiB on each training GPU.

python -m mtgrpo_jax.train --config qwen3_5_4b

It trains on the lookup tasks. For your own, add
--config.env.name= --config.data.train=tasks.jsonl --config.tools.servers=mcp.json
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "h100-80"
    config.model.name = "Qwen/Qwen3.5-4B"
    config.model.lora_rank = 32

    config.env.name = "lookup"
    config.rollout.engine = "vllm"
    config.rollout.max_staleness = 1

    config.optim.warmup_steps = 10
    config.train.steps = 200
    config.train.groups_per_step = 16
    return config
