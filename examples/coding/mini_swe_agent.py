"""The same bugs, fixed by mini-swe-agent with its own prompts and shell. It needs: pip install mini-swe-agent"""

from pathlib import Path
from typing import Any

from mtgrpo_jax import default_config

HERE = Path(__file__).parent


def get_config() -> Any:
    config = default_config()
    config.model.name = "Qwen/Qwen3-1.7B"  # there is no SFT here, so the model must call tools already
    config.data.train = HERE / "data/train.jsonl"
    config.data.eval = HERE / "data/validation.jsonl"

    config.env.episode_folder = True
    config.env.agent_command = (
        "env MSWEA_CONFIGURED=true MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True "
        "mini --yolo --exit-immediately --model openai/policy --task=${prompt}"
    )
    config.env.rewards = (f"{HERE}/environment.py:tests_pass",)
    config.rollout.max_turns = 10
    config.rollout.max_episode_tokens = 8192
    return config
