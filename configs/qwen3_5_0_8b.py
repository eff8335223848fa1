"""Qwen3.5-0.8B with LoRA. It needs no vLLM, and has not been run on a GPU.

Hardware: one A100-40, with the embedded sampler. Planned: 23.8 GiB on each training GPU.

python -m mtgrpo_jax.train --config qwen3_5_0_8b

It trains on the lookup tasks. For your own, add
--config.env.name= --config.data.train=tasks.jsonl --config.tools.servers=mcp.json
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "a100-40"
    config.model.name = "Qwen/Qwen3.5-0.8B"
    config.model.lora_rank = 32

    config.env.name = "lookup"

    config.optim.warmup_steps = 10
    config.train.steps = 200
    config.train.groups_per_step = 16
    return config
