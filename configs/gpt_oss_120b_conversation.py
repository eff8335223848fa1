"""gpt-oss-120b with LoRA on attention serves the customers of the recipe conversation. It has not been run on a GPU.

Hardware: eight H100-80s, of which four train and four hold two vLLM replicas. Planned: 43.0 GiB on each training GPU.

python -m mtgrpo_jax.train --config gpt_oss_120b_conversation
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "h100-80"
    config.plan.gpus = 8
    config.model.name = "openai/gpt-oss-120b"
    config.model.lora_rank = 32
    config.model.lora_targets = ("q_proj", "k_proj", "v_proj", "o_proj")

    config.env.name = "conversation"
    config.env.rewards = ("resolved", "informed", "consent", "economy", "brevity")
    config.env.reward_weights = (1.0, 0.3, 0.3, 0.1, 0.1)
    config.env.reward_timeout = 300.0  # for a judge, which is tried three times

    config.rollout.engine = "vllm"
    config.rollout.max_turns = 12
    config.rollout.max_calls_per_turn = 4
    config.rollout.max_turn_tokens = 1024  # it thinks before it answers
    config.rollout.max_episode_tokens = 8192
    config.rollout.max_staleness = 1
    config.vllm.replicas = 2
    config.vllm.tensor_parallel = 2

    config.optim.warmup_steps = 100
    config.train.steps = 1000
    config.train.groups_per_step = 16
    return config
