"""The quickstart, with its episodes played by the agent in agent.py.

pip install openai-agents
python -m mtgrpo_jax.train --config examples/lookup_agent/config.py --workdir runs/lookup_agent
"""

import runpy
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


def get_config() -> Any:
    config = runpy.run_path(str(HERE.parents[1] / "configs" / "quickstart.py"))["get_config"]()
    config.env.agent = f"{HERE / 'adapter.py'}:play"
    return config
