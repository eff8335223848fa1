"""The same bugs, with MCP's reference filesystem server beside the shell. It needs Node.js."""

import runpy
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent


def get_config() -> Any:
    config = runpy.run_path(str(HERE / "shell.py"))["get_config"]()
    config.tools.servers = HERE / "mcp.json"
    config.tools.include = ("read_text_file", "edit_file", "bash")
    config.tools.max_sessions = 32
    config.sft.data = HERE / "data/filesystem_demonstrations.jsonl"
    config.rollout.max_turns = 4
    config.rollout.max_turn_tokens = 96
    config.rollout.max_episode_tokens = 2048
    config.train.micro_batch_tokens = 2048
    return config
