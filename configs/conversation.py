"""Qwen2.5-1.5B learns to serve a shop's customers by its rules. The customers are scripted, so it needs no keys.

Hardware: one A100-40, shared with vLLM. Planned: 12.5 GiB on each training GPU.
It has not been run on a GPU.

docs/environments.md tells how to add a model as the customer or as a judge.

A model that cannot call tools yet needs sft.steps=40 first. docs/troubleshooting.md tells how to choose the rate then.

python -m mtgrpo_jax.train --config conversation
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "a100-40"
    config.model.name = "Qwen/Qwen2.5-1.5B-Instruct"

    config.env.name = "conversation"
    config.env.rewards = ("resolved", "informed", "consent", "economy", "brevity")
    config.env.reward_weights = (1.0, 0.3, 0.3, 0.1, 0.1)
    config.env.reward_timeout = 300.0  # for a judge, which is tried three times

    config.rollout.engine = "vllm"
    config.rollout.max_turns = 12
    config.rollout.max_calls_per_turn = 4
    config.rollout.max_turn_tokens = 256

    config.optim.warmup_steps = 100
    config.train.steps = 1000
    config.train.groups_per_step = 16
    return config
