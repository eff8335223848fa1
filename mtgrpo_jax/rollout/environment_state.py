"""An environment's own part of a checkpoint."""

import json
import logging
from typing import Any

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import Environment, overrides
from mtgrpo_jax.rollout.user_calls import blaming

logger = logging.getLogger(__name__)

LARGEST_STATE = 64 * 2**20  # characters of JSON


def _has_hook(environment: Environment, name: str) -> bool:
    """An environment may have data of its own under the name, such as `self.state = {}`."""
    return overrides(environment, name) and callable(getattr(environment, name))


def warn_of_a_missing_hook(environment: Environment) -> None:
    if _has_hook(environment, "state") != _has_hook(environment, "restore"):
        logger.warning("The environment has only one of state() and restore(), so checkpoints keep nothing for it.")


def saved_state(environment: Environment) -> Any:
    """A copy, which later episodes cannot change while it is written."""
    if not (_has_hook(environment, "state") and _has_hook(environment, "restore")):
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
