"""Qwen2.5-1.5B with LoRA on a 4-bit base. It has not been run on a GPU.

Hardware: one A100-40, shared with vLLM. Planned: 11.1 GiB on each training GPU.

python -m mtgrpo_jax.train --config qwen2_5_1_5b_nf4

It trains on the lookup tasks. For your own, add
--config.env.name= --config.data.train=tasks.jsonl --config.tools.servers=mcp.json
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "a100-40"
    config.model.name = "Qwen/Qwen2.5-1.5B-Instruct"
    config.model.quantise = "nf4"
    config.model.lora_rank = 32

    config.env.name = "lookup"
    config.rollout.engine = "vllm"
    config.rollout.max_staleness = 1

    config.optim.warmup_steps = 10
    config.train.steps = 200
    config.train.groups_per_step = 16
    return config
