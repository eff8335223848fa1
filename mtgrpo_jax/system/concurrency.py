"""Event loops in the background, their watchdog, and the threads in which users' plain functions run."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import logging
import math
import os
import site
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

import anyio
import anyio.to_thread

from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.system.signals import Signals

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


@dataclass
class Stall:
    """A time in which an event loop has run no callback. All durations are in seconds."""

    seconds: float = 0.0
    place: str = ""  # the function and line at which the loop's thread is, in the user's code if it is in any
    user_call: FrameType | None = None  # the outermost call of a user's code
    in_one_call: float = 0.0
    frame: FrameType | None = None  # the innermost, in any code
    in_one_frame: float = 0.0  # without the time of imports

    def look_at(self, thread: threading.Thread) -> None:
        """Adds one tick of the watchdog."""
        stack = stack_of(thread.ident)
        users = list(filter(_is_users, stack))
        user_call = users[-1] if users else None
        frame = stack[0] if stack else None
        is_importing = any("importlib" in each.f_code.co_filename for each in stack)

        self.seconds += _TICK
        self.in_one_call = _TICK + (self.in_one_call if user_call is self.user_call else 0)
        self.in_one_frame += _TICK if frame is self.frame and not is_importing else 0
        self.user_call = user_call
        self.frame = frame
        if shown := users[0] if users else frame:
            self.place = f"{shown.f_code.co_name}() at {shown.f_code.co_filename}:{shown.f_lineno}"


def stack_of(thread_id: int | None) -> list[FrameType]:
    """The frames of a thread, innermost first."""
    innermost = sys._current_frames().get(thread_id or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _is_users(frame: FrameType) -> bool:
    is_called_as_users = frame.f_back is not None and frame.f_back.f_code is without_blocking.__code__
    return is_called_as_users or not frame.f_code.co_filename.startswith(_LIBRARIES)


class BackgroundLoop:
    """An event loop with its own thread, so the caller's stays free for the devices.

    No deadline can pass on a loop that a user's async function blocks, so a second thread watches it. Once one call has
    blocked it for `patience` seconds, whatever was submitted fails with `RunStopped`. With a `patience` of None,
    nothing watches it.
    """

    def __init__(self, patience: float | None = 60.0) -> None:
        self._loop = asyncio.new_event_loop()
        self._patience = patience or math.inf
        self._futures: set[concurrent.futures.Future[Any]] = set()
        self._is_blocked = False
        self._warned_of: set[str] = set()  # names of functions
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="episodes", daemon=True)
        self._thread.start()
        if patience:
            threading.Thread(target=self._watch, name="episodes-watchdog", daemon=True).start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Starts the coroutine on this loop. Cancelling the future cancels it."""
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
        """Stops the loop. A blocked one is left behind, and ends with the process or when the blocking call returns."""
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
        """Asks the loop for a sign of life at each tick, and calls `_on_stall` at each tick that finds none.

        It counts ticks and not the time, so that a process that was suspended does not seem blocked.
        """
        answered, stall = threading.Event(), Stall()
        answered.set()
        while not self._closed.wait(_TICK):
            if answered.is_set():
                answered.clear()
                stall, self._is_blocked = Stall(), False
                with contextlib.suppress(RuntimeError):  # the loop has just closed
                    self._loop.call_soon_threadsafe(answered.set)
            else:
                stall.look_at(self._thread)
                self._on_stall(stall)

    def _on_stall(self, stall: Stall) -> None:
        call = stall.user_call
        self._is_blocked = stall.seconds >= (_LEAVE_AFTER if call else _FINISH_SECONDS)
        if stall.in_one_call >= (self._patience if call else max(self._patience, _LIBRARY_PATIENCE)):
            self._is_blocked = True
            self._fail_all(
                RunStopped, f"{stall.place} has blocked all episodes for {stall.in_one_call:.0f} s. {_ADVICE}"
            )
        elif call and stall.seconds >= _WARN_AFTER and call.f_code.co_qualname not in self._warned_of:
            self._warned_of.add(call.f_code.co_qualname)
            logger.warning("%s is blocking all episodes. %s", stall.place, _ADVICE)

    def _fail_all(self, kind: type[Exception], message: str) -> None:
        for future in self._futures.copy():
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_exception(kind(message))


def _pass_on(done: concurrent.futures.Future[T], future: concurrent.futures.Future[T]) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError):  # it was cancelled, or has failed
        if done.cancelled():
            if future.cancel():
                future.set_running_or_notify_cancel()
        elif (error := done.exception()) is not None:
            future.set_exception(error)
        else:
            future.set_result(done.result())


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


def run_until_signal(coroutine: Coroutine[Any, Any, None]) -> None:
    """Like `asyncio.run`. A signal cancels the coroutine, lets it clean up, and then raises `Interrupted`."""

    async def watch(signals: Signals) -> None:
        task = asyncio.create_task(coroutine)
        while not task.done() and not signals.received:
            await asyncio.wait([task], timeout=_TICK)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    with Signals() as signals:
        asyncio.run(watch(signals))
        signals.check()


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
    """Runs a user's function: a plain one in a thread of its own, and an async one on the event loop.

    Of a task group's errors it raises the first, so that a `ToolFault` or `RunStopped` in there is recognised.
    """
    try:
        if inspect.iscoroutinefunction(function):
            return await function()
        value = await in_thread(function)
        return await value if inspect.isawaitable(value) else value
    except BaseException as raised:
        error = raised
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Exception | SystemExit) or is_interruption(error):
        raise error
    raise UserCodeAborted(repr(error)) from error


async def in_thread(function: Callable[[], T]) -> T:
    """Runs a function that may never return. A cancellation abandons its thread, which does not hold up the exit."""
    # With anyio's own limit of 40 threads, calls that hang would leave none for the others.
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(math.inf))
