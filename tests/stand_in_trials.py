"""Trials that fail as a compiler does. The trial process imports them by name."""

import os
import resource
import sys
import time

import jax


def only_dies(*arguments):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def dies(spec, last_words):
    print("a compiler's own output, with no end of line", end="")
    yield spec.architecture.head_dim, spec.layout.mesh.size
    print(last_words, file=sys.stderr, flush=True)
    only_dies()


def visible_gpus(spec):
    yield jax.config.values["jax_cuda_visible_devices"]


def hangs(spec):
    time.sleep(3600)
    yield
