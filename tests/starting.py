"""Goes through the first of a run's start-up stages, for tests that need their values and no model."""

import contextlib
from types import SimpleNamespace

from mtgrpo_jax.distributed.hosts import HostGroup
from mtgrpo_jax.run.given import NOTHING
from mtgrpo_jax.run.stage_runner import Scope
from mtgrpo_jax.run.stages import STAGES, new_runner


def started(config, folder, given=NOTHING, until="provenance"):
    """The stages' values as attributes. By default no server starts, and `server_list` is the pool to start."""
    count = [stage.name for stage in STAGES].index(until) + 1
    with contextlib.ExitStack() as stack:
        runner = new_runner(config, folder, stack, given=given, folder=folder, hosts=HostGroup(), gpus=None)
        runner.run(STAGES[:count], Scope.EPISODES)
    return SimpleNamespace(**runner.values)
