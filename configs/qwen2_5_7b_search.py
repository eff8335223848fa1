"""All weights of Qwen2.5-7B learn to search, as in the recipe search. It has not been run on a GPU.

Hardware: eight H100-80s, of which four train and four hold a vLLM replica each. Planned: 52.9 GiB on each training GPU.

mtgrpo index psgs_w100.tsv.gz
python -m mtgrpo_jax.train --config qwen2_5_7b_search
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "h100-80"
    config.plan.gpus = 8
    config.model.name = "Qwen/Qwen2.5-7B-Instruct"
    config.model.lora_rank = 0
    config.data.train = "mandarjoshi/trivia_qa:rc.nocontext:train"
    config.data.eval = "mandarjoshi/trivia_qa:rc.nocontext:validation"

    config.env.name = "search"
    config.env.rewards = ("exact_match", "answer_format")
    config.env.reward_weights = (1.0, 0.4)
    config.env.turn_rewards = ("calls_worked", "found_answer")
    config.env.turn_reward_weights = (0.2, 0.5)

    config.rollout.engine = "vllm"
    config.rollout.max_turns = 4
    config.rollout.max_calls_per_turn = 1  # or a volley of searches would earn found_answer more often than a good one
    config.rollout.max_turn_tokens = 256
    config.rollout.max_staleness = 1
    config.vllm.replicas = 4

    config.algo.advantage = "turn"
    config.optim.learning_rate = 1e-6
    config.optim.warmup_steps = 100
    config.train.steps = 600
    config.train.groups_per_step = 64
    return config
