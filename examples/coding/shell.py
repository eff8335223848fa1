"""SmolLM2-135M learns to fix bugs with a shell. Run make_data.py first."""

from pathlib import Path
from typing import Any

from mtgrpo_jax import default_config

HERE = Path(__file__).parent


def get_config() -> Any:
    config = default_config()
    config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.model.recompute = False
    config.data.train = HERE / "data/train.jsonl"
    config.data.eval = HERE / "data/validation.jsonl"

    config.env.name = f"{HERE}/environment.py:WithShell"
    config.env.episode_folder = True
    config.env.system_prompt = "Read the file, then fix it."
    config.env.rewards = (f"{HERE}/environment.py:tests_pass",)
    config.rollout.max_turns = 3
    config.rollout.max_turn_tokens = 64
    config.rollout.max_episode_tokens = 512

    config.sft.data = HERE / "data/shell_demonstrations.jsonl"
    config.sft.steps = 32
    config.sft.batch_size = 4
    config.sft.learning_rate = 2e-3

    config.optim.learning_rate = 3e-4
    config.optim.decay = "linear"
    config.train.steps = 24
    config.train.groups_per_step = 6
    config.train.micro_batch_tokens = 1024
    config.checkpoint.every = 6
    return config
