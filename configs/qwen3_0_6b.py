"""Qwen3-0.6B with LoRA, sampled by vLLM. It has not been run on a GPU.

Hardware: one A100-40, shared with vLLM. Planned: 15.2 GiB on each training GPU.

With more GPUs, vLLM takes the last. As it stands it trains on the lookup tasks:

    mtgrpo install-vllm
    python -m mtgrpo_jax.train --config qwen3_0_6b

For your own, add --config.env.name= --config.data.train=tasks.jsonl --config.tools.servers=mcp.json
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "a100-40"
    config.model.name = "Qwen/Qwen3-0.6B"
    config.model.lora_rank = 32

    config.env.name = "lookup"
    config.rollout.engine = "vllm"
    config.rollout.max_staleness = 1

    config.optim.warmup_steps = 10
    config.train.steps = 200
    config.train.groups_per_step = 16
    return config
