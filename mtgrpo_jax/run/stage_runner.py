"""Goes through start-up stages, and hands each one the values of earlier ones."""

import enum
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from mtgrpo_jax.errors import Problems, UserError

T = TypeVar("T")


class Scope(enum.IntEnum):
    """Which commands need a stage. A command takes the stages of its own scope and of the ones before it."""

    MODEL = 1  # needs only the settings and the model's config.json: `plan`, and every host but the first
    EPISODES = 2  # needs the tasks, the tools or the user's code: `eval`, `collect`, `screen` and `serve`
    TRAINING = 3  # `train` and `doctor`


class Stage(NamedTuple):
    """The function's name is the name of its value, and its parameters name the values that it needs."""

    function: Callable[..., Any]
    scope: Scope

    @property
    def name(self) -> str:
        return self.function.__name__


class StageRunner:
    """`values` starts with what the command gives. A value that is given takes the place of its stage."""

    def __init__(self, **values: Any) -> None:
        self.values = values
        self.problems = Problems()
        self.failed: list[str] = []
        self.skipped: list[str] = []

    def call(self, function: Callable[..., T]) -> T:
        """Calls it with the values that its parameters name."""
        return function(**{name: self.values[name] for name in inspect.signature(function).parameters})

    def run(self, stages: Iterable[Stage], scope: Scope) -> None:
        """Stops at the first error."""
        for stage in self._to_do(stages, scope):
            self.values[stage.name] = self.call(stage.function)

    def examine(self, stages: Iterable[Stage], scope: Scope) -> None:
        """Adds each error to `problems`, and skips only the stages that need a failed one."""
        for stage in self._to_do(stages, scope):
            if {*self.failed, *self.skipped} & inspect.signature(stage.function).parameters.keys():
                self.skipped.append(stage.name)
                continue
            try:
                self.values[stage.name] = self.call(stage.function)
            except (UserError, ImportError, OSError, RuntimeError) as error:  # JAX raises the last without devices
                self.problems.add(error if isinstance(error, UserError) else str(error))
                self.failed.append(stage.name)

    def _to_do(self, stages: Iterable[Stage], scope: Scope) -> list[Stage]:
        return [stage for stage in stages if stage.scope <= scope and stage.name not in self.values]
