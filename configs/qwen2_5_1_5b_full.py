"""All weights of Qwen2.5-1.5B, sharded over two GPUs. It has not been run on a GPU.

Hardware: two A100-40s, each shared with a vLLM replica. Planned: 22.6 GiB on each training GPU.

python -m mtgrpo_jax.train --config qwen2_5_1_5b_full

It trains on the lookup tasks. For your own, add
--config.env.name= --config.data.train=tasks.jsonl --config.tools.servers=mcp.json
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "a100-40"
    config.plan.gpus = 2
    config.model.name = "Qwen/Qwen2.5-1.5B-Instruct"
    config.model.lora_rank = 0

    config.env.name = "lookup"
    config.rollout.engine = "vllm"
    config.rollout.max_staleness = 1
    config.vllm.replicas = 2
    config.vllm.memory_share = 0.25

    config.algo.kl_coef = 0.01
    config.optim.learning_rate = 2e-6
    config.optim.warmup_steps = 10
    config.train.steps = 200
    config.train.groups_per_step = 16
    return config
