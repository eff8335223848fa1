"""Measurements that go wrong, for the worker of `benchmarks.gpu_speed`."""

import os
import time

from mtgrpo_jax.errors import UserError


def behave(how, *, small):
    yield {"process": os.getpid(), "share": os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]}
    if how == "raise":
        raise ValueError("no\ngood")
    if how == "refuse":
        raise UserError("Not here.")
    if how == "die":
        os._exit(7)
    if how == "hang":
        time.sleep(600)
    yield {"finished": True}
