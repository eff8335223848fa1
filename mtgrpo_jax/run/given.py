"""What a program hands over as objects, where a config would name files."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mtgrpo_jax.rollout.environment import Environment


@dataclasses.dataclass(frozen=True)
class Given:
    rows: Mapping[str, Iterable[Any]] = dataclasses.field(default_factory=dict)  # for data.train, data.eval, sft.data
    tools: Sequence[Any] = ()
    rewards: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    environment: Environment | type[Environment] | None = None
    agent: Callable[..., Any] | None = None
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] = ()


NOTHING = Given()
