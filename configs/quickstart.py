"""SmolLM2-135M learns to chain two MCP calls, on a CPU. A short SFT teaches the format, and GRPO the task.

python -m mtgrpo_jax.train --config quickstart
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.model.recompute = False

    config.data.shuffle = False  # keeps each SFT batch an even mix, so that the SFT model has no favourite
    config.env.name = "lookup"
    config.env.turn_rewards = ("found_code",)
    config.env.turn_reward_weights = (0.2,)
    config.rollout.max_turns = 3
    config.rollout.max_turn_tokens = 40
    config.rollout.max_episode_tokens = 512

    config.sft.steps = 16
    config.sft.batch_size = 4
    config.sft.learning_rate = 2e-3

    config.optim.learning_rate = 2e-4
    config.optim.decay = "linear"  # a rate that stays this high can undo what was learnt
    config.train.steps = 20
    config.train.groups_per_step = 6
    config.train.micro_batch_tokens = 1024
    config.checkpoint.every = 5
    return config
