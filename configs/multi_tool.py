"""Qwen2.5-1.5B learns to chain market data, web search, Python and Slack, on offline stand-ins that need no keys.

Hardware: one A100-40, shared with vLLM. Planned: 12.5 GiB on each training GPU.
It has not been run on a GPU.

It needs bubblewrap. docs/environments.md tells how to use the makers' servers instead.

A model that cannot call tools yet needs sft.steps=40 first. docs/troubleshooting.md tells how to choose the rate then.

python -m mtgrpo_jax.train --config multi_tool
"""

from typing import Any

from mtgrpo_jax import default_config


def get_config() -> Any:
    config = default_config()
    config.plan.gpu = "a100-40"
    config.model.name = "Qwen/Qwen2.5-1.5B-Instruct"

    config.env.name = "multi_tool"
    config.env.rewards = ("expected_tools", "completed")
    config.tools.include = ("quote", "statements", "call_api", "tavily_search", "run_python", "slack_send_message")
    # With its server's name, so that this never allows posts to a real Slack.
    config.tools.allow = ("stand_in.slack_send_message",)
    config.tools.max_result_chars = 4000

    config.rollout.engine = "vllm"
    config.rollout.max_turns = 7
    config.rollout.max_calls_per_turn = 4
    config.rollout.max_prompt_tokens = 4096  # the makers' schemas are far longer than the stand-ins'
    config.rollout.max_turn_tokens = 256
    config.rollout.max_episode_tokens = 8192

    config.optim.warmup_steps = 100
    config.train.steps = 1000
    config.train.groups_per_step = 16
    return config
