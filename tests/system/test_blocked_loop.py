"""A user's async function that blocks the event loop is named, and keeps no run from ending."""

import asyncio
import contextlib
import sys
import threading
import time

import pytest

from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.rollout.user_calls import call
from mtgrpo_jax.system import concurrency
from mtgrpo_jax.system.concurrency import BackgroundLoop


@pytest.fixture
def release(monkeypatch):
    """Shortens the watchdog's times. What waits for this event blocks until the test is over."""
    for name, seconds in {"_TICK": 0.01, "_LEAVE_AFTER": 0.05, "_WARN_AFTER": 0.05}.items():
        monkeypatch.setattr(concurrency, name, seconds)
    yield (event := threading.Event())
    event.set()


async def judge(release):
    release.wait(60)


async def judges_in_tasks(release):
    await asyncio.gather(judge(release))


@pytest.mark.parametrize("function", [judge, judges_in_tasks])
def test_the_blocking_line_is_named_and_then_the_run_stops(release, caplog, function):
    place = rf"judge\(\) at .*test_blocked_loop.py:{judge.__code__.co_firstlineno + 1}"
    with contextlib.closing(BackgroundLoop(patience=0.2)) as loop:
        with pytest.raises(RunStopped, match=f"^{place} has blocked all episodes.* plain def"):
            loop.submit(call(function, release, what="")).result(30)
        with pytest.raises(RunStopped, match=place):
            loop.submit(asyncio.sleep(0)).result(30)
    assert ["judge() at" in said for said in caplog.messages] == [True]


def test_a_shutdown_does_not_wait_for_a_blocked_loop_which_cleans_up_later(release):
    loop, cleaned = BackgroundLoop(), threading.Event()

    async def clean():
        cleaned.set()

    loop.submit(call(judge, release, what=""))
    loop.finish(clean())
    loop.close()
    assert not cleaned.is_set()
    release.set()
    assert cleaned.wait(30)


def test_a_shutdown_does_not_wait_for_ever_for_code_that_refuses_to_be_cancelled(release, monkeypatch):
    monkeypatch.setattr(concurrency, "_FINISH_SECONDS", 0.1)

    async def retries():
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)
        ended.set()

    ended = threading.Event()
    with contextlib.closing(BackgroundLoop()) as loop:
        loop.finish(retries())
        assert not ended.is_set()
        release.set()
        assert ended.wait(30)


def test_many_calls_that_each_block_briefly_do_not_stop_the_run(release):
    async def brief():
        time.sleep(0.02)
        return 1

    async def many():
        return sum(await asyncio.gather(*(call(brief, what="") for _ in range(30))))

    with contextlib.closing(BackgroundLoop(patience=0.3)) as loop:
        assert loop.submit(many()).result(30) == 30


def test_plain_functions_that_hang_leave_threads_for_the_others(release):
    async def main():
        hung = [asyncio.create_task(call(release.wait, what="")) for _ in range(50)]  # anyio's own limit is 40
        await asyncio.sleep(0)
        is_daemon = await call(lambda: threading.current_thread().daemon, what="")
        await concurrency.cancel_all(hung)
        return is_daemon

    with contextlib.closing(BackgroundLoop()) as loop:
        assert loop.submit(main()).result(30)


def test_an_exit_in_a_users_own_task_does_not_end_the_loop():
    async def leaves():
        sys.exit("no key")

    async def reward():
        await asyncio.create_task(leaves())

    with contextlib.closing(BackgroundLoop()) as loop, pytest.raises(UserError, match="SystemExit: no key"):
        loop.submit(call(reward, what="The reward failed")).result(30)


def test_cancelling_the_future_cancels_the_users_function():
    began, cancelled = threading.Event(), threading.Event()

    async def waits():
        began.set()
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    with contextlib.closing(BackgroundLoop()) as loop:
        future = loop.submit(call(waits, what=""))
        assert began.wait(30) and future.cancel() and cancelled.wait(30)
