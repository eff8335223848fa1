"""gpt-oss-20b with LoRA on attention. Its experts stay in MXFP4. It has not been run on a GPU.

Hardware: one H100-80, shared with vLLM. Planned: 32.1 GiB on each training GPU.

python -m mtgrpo_jax.train --config gpt_oss_20b

It trains on the lookup tasks. For your own, add
--config.env.name= --config.data.train=tasks.jsonl --config.tools.servers=mcp.json
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "h100-80"
    config.model.name = "openai/gpt-oss-20b"
    config.model.lora_rank = 32
    config.model.lora_targets = ("q_proj", "k_proj", "v_proj", "o_proj")

    config.env.name = "lookup"
    config.rollout.engine = "vllm"
    config.rollout.max_turn_tokens = 1024  # it thinks before it answers
    config.rollout.max_staleness = 1
    config.vllm.memory_share = 0.4

    config.optim.warmup_steps = 10
    config.train.steps = 200
    config.train.groups_per_step = 16
    return config
