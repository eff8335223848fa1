"""All weights of Llama-3.2-3B, with 8-bit Adam and the reference in host memory. It has not been run on a GPU.

Hardware: one H100-80, shared with vLLM. Planned: 45.5 GiB on each training GPU.

python -m mtgrpo_jax.train --config llama3_2_3b

It trains on the lookup tasks. For your own, add
--config.env.name= --config.data.train=tasks.jsonl --config.tools.servers=mcp.json
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "h100-80"
    config.model.name = "meta-llama/Llama-3.2-3B-Instruct"  # gated: accept its licence, and set HF_TOKEN
    config.model.lora_rank = 0

    config.env.name = "lookup"
    config.rollout.engine = "vllm"
    config.rollout.max_staleness = 1
    config.vllm.memory_share = 0.25

    config.algo.kl_coef = 0.01
    config.algo.offload_reference = True
    config.optim.name = "adamw_8bit"
    config.optim.learning_rate = 2e-6
    config.optim.warmup_steps = 10
    config.train.steps = 200
    config.train.groups_per_step = 16
    return config
