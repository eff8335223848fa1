"""Every phase once, on a tiny random model that is made on the spot. It needs no download, and learns nothing useful.

python -m mtgrpo_jax.train --config smoke
"""

from typing import Any

from mtgrpo_jax import Episode, default_config


def letters(episode: Episode) -> float:
    """The share of letters in the first reply. A random model solves no task, but this differs between its episodes."""
    text = episode.turns[0].text
    return sum(map(str.isalpha, text)) / max(len(text), 1)


def get_config() -> Any:
    config = default_config()
    config.model.name = "random:qwen3"
    config.model.lora_rank = 8

    config.env.name = "lookup"
    config.env.rewards = ("exact_match", f"{__file__}:letters")
    config.env.success = "exact_match"
    config.env.turn_rewards = ("found_code",)
    config.rollout.group_size = 4
    config.rollout.max_turns = 3
    config.rollout.max_turn_tokens = 16

    config.sft.steps = 2
    config.sft.batch_size = 2
    config.sft.learning_rate = 1e-3

    config.optim.learning_rate = 1e-3
    config.train.steps = 2
    config.train.groups_per_step = 2
    config.eval.max_tasks = 4
    return config
