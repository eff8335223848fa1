"""Episodes that the user's own agent plays."""

from collections.abc import Callable
from typing import Any

from mtgrpo_jax.config import EnvConfig
from mtgrpo_jax.errors import Report, refuse


def find_agent(config: EnvConfig, given: Callable[..., Any] | None = None, report: Report = refuse) -> Any:
    return None
