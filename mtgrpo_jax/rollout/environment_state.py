"""An environment's own part of a checkpoint."""

import inspect
import json
from typing import Any

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import Environment, overrides
from mtgrpo_jax.rollout.user_calls import blaming

LARGEST_STATE = 64 * 2**20  # characters of JSON


def _has_hook(environment: Environment, name: str, *arguments: Any) -> bool:
    """An environment may use the name for something else, such as `self.state = {}` or `state(episode)`."""
    try:
        inspect.signature(getattr(environment, name)).bind(*arguments)
    except TypeError:
        return False
    return overrides(environment, name)


def saved_state(environment: Environment) -> Any:
    """A copy, which later episodes cannot change while it is written."""
    can_save, can_restore = _has_hook(environment, "state"), _has_hook(environment, "restore", None)
    if can_save != can_restore:
        raise UserError(
            "The environment has only one of state() and restore(state), so a resumed run would lose its state. "
            "Define the other too, or rename the method if it means something else."
        )
    if not can_save:
        return None
    with blaming(environment.state, "The environment's state() failed"):
        state = environment.state()
    try:
        text = json.dumps(state)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"The environment's state() gave something that is not JSON: {error}") from error
    if len(text) > LARGEST_STATE:
        raise UserError(f"The environment's state() gave more than {LARGEST_STATE // 2**20} MiB of JSON.")
    return json.loads(text)


def restore_state(environment: Environment, state: Any) -> None:
    if state is not None:
        with blaming(environment.restore, "The environment's restore() failed"):
            environment.restore(state)
