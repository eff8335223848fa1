"""Runs commands in the tests' own process, which has imported JAX and compiled most programs already."""

import contextlib
import io
import logging
from unittest import mock

import jax
from running import command

from mtgrpo_jax.cli import main
from mtgrpo_jax.plan.machine import Machine


@contextlib.contextmanager
def one_device():
    """A run takes only the first of the tests' eight devices, which is several times faster."""
    with (
        mock.patch.object(jax, "local_device_count", return_value=1),
        mock.patch.object(Machine, "mesh_devices", return_value=jax.devices()[:1]),
    ):
        yield


def mtgrpo(*arguments, status=0):
    """Returns what the command printed to stderr, once it has ended with that status."""
    logger, printed = logging.getLogger("mtgrpo_jax"), io.StringIO()
    with (
        mock.patch.multiple(logger, handlers=list(logger.handlers), propagate=logger.propagate),
        contextlib.redirect_stderr(printed),
        one_device(),
    ):
        try:
            ended_with = main(list(map(str, arguments)))
        except SystemExit as stop:
            ended_with = stop.code
    assert ended_with == status, printed.getvalue()
    return printed.getvalue()


def train(workdir, settings=(), config="smoke", *, status=0):
    """As `running.train`."""
    return mtgrpo("train", *command(workdir, settings, config)[3:], status=status)
