"""Ctrl-C, SIGTERM and a closed terminal set a flag, and the run stops at the next point where its state is sound."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self, TextIO

from mtgrpo_jax.errors import RunStopped


class Interrupted(RunStopped):
    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_status = 128 + number


class Signals:
    """A second Ctrl-C ends the process, or a notebook's cell, at once. Schedulers send several SIGTERMs."""

    def __init__(self) -> None:
        self.received = 0  # the number of the last signal, on this host or another
        self._before: dict[int, Any] = {}
        self._outputs = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup the run goes on
                numbers.append(signal.SIGHUP)
            self._before = {number: signal.signal(number, self._note) for number in numbers}
            self._outputs.enter_context(contextlib.redirect_stdout(sys.stdout and _Output(sys.stdout)))
            self._outputs.enter_context(contextlib.redirect_stderr(sys.stderr and _Output(sys.stderr)))
        return self

    def __exit__(self, *_: object) -> None:
        self._outputs.close()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def check(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        if number == signal.SIGINT:
            signal.signal(number, self._before[number] if "ipykernel" in sys.modules else signal.SIG_DFL)


class _Output:
    """stdout or stderr, which drops its text once its terminal or its pipe's reader has gone.

    The error would otherwise come out of any line that logs or prints, also in the middle of a step or a user's tool.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with discarding_if_gone(self._stream):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with discarding_if_gone(self._stream):
            self._stream.flush()


@contextlib.contextmanager
def discarding_if_gone(stream: TextIO) -> Iterator[None]:
    """If the body cannot write to the stream, all that is written to it from then on is discarded."""
    try:
        yield
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
