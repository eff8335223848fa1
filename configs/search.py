"""Qwen2.5-1.5B learns to search Wikipedia and answer TriviaQA, with turn-level credit.

Hardware: one A100-40, shared with vLLM. Planned: 12.5 GiB on each training GPU.
It has not been run on a GPU.

A model that cannot call tools yet needs sft.epochs=1 first. Go by turn_rewards/found_answer: GRPO gains little on
questions whose search misses the answer, and more results or longer passages make those rarer. With few questions, try
two passes, groups of 16 and rollout.temperature=1.2.

mtgrpo index psgs_w100.tsv.gz
python -m mtgrpo_jax.train --config search
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "a100-40"
    config.model.name = "Qwen/Qwen2.5-1.5B-Instruct"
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

    config.algo.advantage = "turn"
    config.optim.warmup_steps = 100
    config.train.steps = 600
    config.train.groups_per_step = 16
    return config
