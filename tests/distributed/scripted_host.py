"""A host whose worker only injects faults: `scripted_host.py WORKDIR FAULT HOST`. The rest is the real thing."""

import os
import subprocess
import sys
import time
from pathlib import Path

from mtgrpo_jax import UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.distributed import coordination
from mtgrpo_jax.distributed.coordination import gather, on_each_host
from mtgrpo_jax.distributed.hosts import host_rank
from mtgrpo_jax.distributed.leader_follower import Follower, Leader
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.monitor.console import show_notices
from mtgrpo_jax.system.supervisor import tied

workdir, fault, faulty = sys.argv[1:]
rank = host_rank()
is_faulty = faulty in (str(rank.number), "all")
coordination._AGREE_SECONDS = 1.0


def say(text):
    print(text, flush=True)


def strike(name, kind=UserError):
    if fault == name and is_faulty:
        raise kind(f"The {name} is broken.")


def step(task):
    with hosts.command("step", task=task):
        say(f"step on {task}")
        strike("step")
        strike("middle")
        strike("way")
        if fault == "bug" and is_faulty:
            return 1 / 0
        if fault == "stall" and not is_faulty:
            from jax.experimental import multihost_utils

            multihost_utils.sync_global_devices("which one host never reaches")
        while fault in ("middle", "bug", "stall", "endless"):
            hosts.check_signals() if fault == "endless" else None
            time.sleep(0.05)
        on_each_host(lambda: strike("sidecar", RunStopped) or strike("reader", ValueError))
        say(f"gathered {gather({'host': rank.number})}")


def restore():
    """One host finds damage at once, and the others take longer to read than it would wait after any other failure."""
    with hosts.command("restore"):
        try:
            on_each_host(lambda: strike("checkpoint", UserError) or time.sleep(2 * coordination._AGREE_SECONDS))
        except Exception as error:
            say(f"fell back after {type(error).__name__}: {error}")


def make_samples(count):
    import numpy as np

    random = np.random.default_rng(0)
    return [
        {"ids": random.integers(2**31, size=4096, dtype=np.int32), "more": [n, {"mask": np.ones((2, n % 3), bool)}]}
        for n in range(count)
    ] + [{"rate": np.float32(0.1), "text": "é\n\ud800", "logprob": -np.inf, "nothing": None}]


def update(samples):
    """It yields inside the command, as an update does between micro-batches."""
    with hosts.command("update", samples=samples):
        import numpy as np

        expected = make_samples(len(samples) - 1)
        for got, wanted in zip(samples[:-1], expected, strict=False):
            assert got["ids"].dtype == np.int32 and np.array_equal(got["ids"], wanted["ids"])
        assert repr([sample["more"] for sample in samples[:9]]) == repr([sample["more"] for sample in expected[:9]])
        assert repr(samples[-1]) == repr(expected[-1])
        say(f"got {sum(sample['ids'].nbytes for sample in samples[:-1]) >> 20} MiB")
        hosts.check_signals()
        yield


def save():
    with hosts.command("save"):
        say("saved")


def count_keys():
    with hosts.command("count_keys"):
        gather(None)
        if not rank.number:
            from jax._src.distributed import global_state

            stored = global_state.client.key_value_dir_get_bytes("mtgrpo")
            say(f"stored: {len(stored)} keys, {sum(len(value) for _, value in stored)} bytes")
            assert not any(b"gather" in value for _, value in stored), "the store holds a value in the open"


def shorten_the_services_timeouts():
    import jax

    initialize, short = jax.distributed.initialize, {"heartbeat_timeout_seconds": 5, "shutdown_timeout_seconds": 5}
    jax.distributed.initialize = lambda *arguments, **options: initialize(*arguments, **options | short)


def start():
    shorten_the_services_timeouts() if fault == "long waits" else None
    hosts.start()
    on_each_host(lambda: time.sleep(1.5 * rank.timeout if fault == "long waits" and is_faulty else 0))
    on_each_host(lambda: strike("build"))


def lead():
    strike("check")
    if fault == "slow start":
        say("checking")
        time.sleep(600)
    start()
    hosts.defer_signals()
    restore() if fault == "checkpoint" else None
    list(update(make_samples(int(os.environ.get("SAMPLES", 10)))))
    if fault == "idle":
        say("sampling")
        while True:
            time.sleep(0.05)
            hosts.signals.check()
    time.sleep(1.5 * rank.timeout if fault == "long waits" else 0)
    try:
        step("t1")
    except UserError as error:
        say(f"caught {type(error).__name__}")
        save()
        raise
    count_keys()


def follow():
    strike("check")
    start()
    hosts.follow(lambda name, data: list(globals()[name](**data) or ()))


show_notices(debug=False)
subprocess.Popen(tied(["sleep", "600"]))  # as an MCP server or vLLM is started
config = resolve({"seed": int(os.environ.get("SEED", 0))})
try:
    with (Follower if rank.number else Leader)(rank, config, Path(workdir)) as hosts:
        follow() if rank.number else lead()
except UserError as error:
    say(f"Error: {error}")
    sys.exit(getattr(error, "exit_status", 1))
