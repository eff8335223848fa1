"""The event loop on which episodes run, and the ways to start work on it."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import logging
import os
import site
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterable
from types import FrameType
from typing import Any, TypeVar

from mtgrpo_jax.errors import RunStopped

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CLOSE_SECONDS = 10
_FINISH_SECONDS = 20
_TICK = 0.25  # seconds between looks at the event loop
_LEAVE_AFTER = 1.0  # seconds for which a user's code may block the loop before a shutdown goes on without it
_WARN_AFTER = 5.0
_LIBRARY_PATIENCE = 300.0  # where no code of the user's is to be seen, as in a slow import
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,  # this package
    os.path.dirname(os.__file__) + os.sep,
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<",  # frozen modules and generated code
)
_ADVICE = "An async reward, hook or tool must not block: write it with plain def, or use asyncio.to_thread."


class BackgroundLoop:
    """Has its own thread, so the caller's stays free for the devices.

    No deadline can pass on a loop that a user's async function blocks, so a second thread watches it. Once one call has
    blocked it for `patience` seconds, whatever was submitted fails with `RunStopped`.
    """

    def __init__(self, patience: float = 60.0) -> None:
        self._loop, self._patience = asyncio.new_event_loop(), patience
        self._futures: set[concurrent.futures.Future[Any]] = set()
        self._is_blocked, self._closed = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="episodes", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="episodes-watchdog", daemon=True).start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Cancelling the future cancels the coroutine."""
        running = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        future: concurrent.futures.Future[T] = concurrent.futures.Future()  # asyncio's own may not be failed by others
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        future.add_done_callback(lambda _: running.done() or running.cancel())
        running.add_done_callback(lambda _: _pass_on(running, future))
        return future

    def finish(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Runs a step of a shutdown, and waits for it unless a user's code blocks the loop or will not be cancelled."""
        self._wait_for(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    def close(self) -> None:
        """A blocked loop is left behind. It ends with the process, or when the call that blocks it returns."""
        self._wait_for(cancelling := self.leave())
        self._closed.set()
        self._thread.join(_CLOSE_SECONDS if cancelling.done() else 0)

    def leave(self) -> concurrent.futures.Future[None]:
        """Has the loop cancel what runs on it and then stop, without waiting for that."""
        cancelling = asyncio.run_coroutine_threadsafe(_cancel_the_rest(), self._loop)
        cancelling.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        return cancelling

    def _wait_for(self, future: concurrent.futures.Future[Any]) -> None:
        for _ in range(round(_FINISH_SECONDS / _TICK)):
            if concurrent.futures.wait([future], _TICK).done:
                future.result()
                return
            if self._is_blocked:
                return

    def _run(self) -> None:
        while True:
            # A task that raises one of these hands it to whoever awaits it, but asyncio also ends the loop with it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
                break
        self._loop.close()

    def _watch(self) -> None:
        """Counts its own ticks and not the time, so that a process that was suspended does not seem blocked."""
        answered, warned = threading.Event(), set[str]()
        answered.set()
        silent, in_one_call, last_call = 0.0, 0.0, None
        while not self._closed.wait(_TICK):
            if answered.is_set():
                answered.clear()
                silent, in_one_call, last_call, self._is_blocked = 0.0, 0.0, None, False
                with contextlib.suppress(RuntimeError):  # the loop has just closed
                    self._loop.call_soon_threadsafe(answered.set)
                continue
            call, place = running_in(self._thread)
            silent, in_one_call, last_call = silent + _TICK, (in_one_call if call is last_call else 0) + _TICK, call
            self._is_blocked = silent >= (_LEAVE_AFTER if call else _FINISH_SECONDS)
            if in_one_call >= (self._patience if call else max(self._patience, _LIBRARY_PATIENCE)):
                self._is_blocked = True
                self._fail(f"{place} has blocked all episodes for {in_one_call:.0f} s. {_ADVICE}")
            elif call and silent >= _WARN_AFTER and call.f_code.co_qualname not in warned:
                warned.add(call.f_code.co_qualname)
                logger.warning("%s is blocking all episodes. %s", place, _ADVICE)

    def _fail(self, message: str) -> None:
        for future in self._futures.copy():
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_exception(RunStopped(message))


def _pass_on(done: concurrent.futures.Future[T], future: concurrent.futures.Future[T]) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError):  # it was cancelled, or has failed
        if done.cancelled():
            if future.cancel():
                future.set_running_or_notify_cancel()
        elif (error := done.exception()) is not None:
            future.set_exception(error)
        else:
            future.set_result(done.result())


def running_in(thread: threading.Thread) -> tuple[FrameType | None, str]:
    """The outermost call of a user's code that the thread is in, if any, and the innermost line of such code."""
    innermost = sys._current_frames().get(thread.ident or 0)
    stack = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    users = [
        frame
        for frame in stack
        if not frame.f_code.co_filename.startswith(_LIBRARIES)
        or (frame.f_back and frame.f_back.f_code is without_blocking.__code__)
    ]
    if not (shown := users or stack):
        return None, "The event loop"
    code = shown[0].f_code
    return users[-1] if users else None, f"{code.co_name}() at {code.co_filename}:{shown[0].f_lineno}"


async def _cancel_the_rest() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CLOSE_SECONDS)


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs them at once. The first error cancels the others, and is raised as it is, outside an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
        return [task.result() for task in tasks]
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    raise first


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class UserCodeAborted(Exception):
    """Stands for its cause: an error of a user's function, such as a CancelledError, that is no `Exception`."""


def is_interruption(error: BaseException) -> bool:
    """Whether an error came into a user's code from outside, by a cancellation or Ctrl-C, and so must pass through."""
    if isinstance(error, asyncio.CancelledError):
        with contextlib.suppress(RuntimeError):  # no loop runs in this thread
            return bool((task := asyncio.current_task()) and task.cancelling())
    on_main_thread = threading.current_thread() is threading.main_thread()
    return isinstance(error, GeneratorExit) or (isinstance(error, KeyboardInterrupt) and on_main_thread)


async def without_blocking(function: Callable[[], Any]) -> Any:
    """Runs a user's function: a plain one in a thread of its own, and an async one on the event loop."""
    try:
        if inspect.iscoroutinefunction(function):
            return await function()
        value, error = await _in_thread(function)
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value
    except BaseException as raised:
        if isinstance(raised, Exception | SystemExit) or is_interruption(raised):
            raise
        raise UserCodeAborted(repr(raised)) from raised


def _in_thread(function: Callable[[], Any]) -> asyncio.Future[tuple[Any, BaseException | None]]:
    # No executor: calls that never return would use up its workers, and the process would wait for them at exit.
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def run() -> None:
        try:
            outcome: tuple[Any, BaseException | None] = (function(), None)
        except BaseException as error:
            outcome = (None, error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if future.cancelled() else future.set_result(outcome))

    threading.Thread(target=run, daemon=True, name="mtgrpo-user-code").start()
    return future
