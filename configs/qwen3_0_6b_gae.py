"""All weights of Qwen3-0.6B, with a value head and GAE. It needs no vLLM, and has not been run on a GPU.

Hardware: one A100-40, with the embedded sampler. Planned: 25.0 GiB on each training GPU.

python -m mtgrpo_jax.train --config qwen3_0_6b_gae

It trains on the lookup tasks. For your own, add
--config.env.name= --config.data.train=tasks.jsonl --config.tools.servers=mcp.json
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "a100-40"
    config.model.name = "Qwen/Qwen3-0.6B"
    config.model.lora_rank = 0

    config.env.name = "lookup"
    config.env.turn_rewards = ("found_code",)
    config.env.turn_reward_weights = (0.2,)

    config.algo.advantage = "gae"
    config.algo.discount_per = "turn"
    config.algo.critic_warmup = 10
    config.algo.kl_coef = 0.01

    config.optim.learning_rate = 2e-6
    config.optim.warmup_steps = 10
    config.train.steps = 200
    config.train.groups_per_step = 16
    return config
