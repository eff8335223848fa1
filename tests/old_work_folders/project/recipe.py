"""The run that each release trained. It sets neither the learning rate nor the KL weight."""

from mtgrpo_jax import default_config


def letters(episode):
    """The share of letters in the reply, which differs between the episodes of a random model."""
    text = episode.turns[0].text
    return sum(map(str.isalpha, text)) / max(len(text), 1)


def get_config():
    config = default_config()
    config.model.name = "model"
    config.data.train = "train.csv"
    config.data.eval = "test.csv"
    config.env.rewards = ("exact_match", "recipe.py:letters")
    config.env.success = "exact_match"
    config.rollout.group_size = 3
    config.rollout.max_turn_tokens = 8
    config.train.groups_per_step = 2
    return config
