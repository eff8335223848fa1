"""What the user sees: notices on stderr and in `train.log`, a line for each step, and a progress bar."""

import contextlib
import logging
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from mtgrpo_jax.errors import printable
from mtgrpo_jax.monitor import Monitor
from mtgrpo_jax.monitor.episode_text import transcript

logger = logging.getLogger(__name__)

_PACKAGE = logging.getLogger("mtgrpo_jax")
_CONSOLE = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_QUIET_SECONDS = 60  # between lines about the time left, where there is no terminal for a bar
_HEADLINES = (
    "success_rate",
    "reward/mean",
    "groups/no_signal",
    "loss",
    "grad_norm",
    "kl",
    "teacher/kl",
    "entropy",
    "time/step",
)


class StepLog(Monitor):
    def write(self, line: dict[str, Any], episodes: Sequence[dict[str, Any]]) -> None:
        if episodes:
            logger.debug("%s", transcript(episodes[0]))
        headlines = "  ".join(f"{name} {line[name]:.3g}" for name in _HEADLINES if name in line)
        headlines += "".join(f"  {name} {line[name]}" for name in ("errors", "unscored") if line.get(name))
        logger.info("%s %d: %s", line["phase"], line["step"], headlines)

    def close(self, failed: bool = False) -> None:
        """`log_to` closes the log's file."""


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = printable(self.format(record))
        _CONSOLE.print(f"Warning: {text}" if record.levelno == logging.WARNING else text)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the run itself, once."""


def show_notices(*, debug: bool) -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would report that PyTorch is missing
    _PACKAGE.setLevel(logging.DEBUG if debug else logging.INFO)
    _PACKAGE.handlers, _PACKAGE.propagate = [_Notices()], False
    if not debug:
        logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs tracebacks of errors that it also raises


@contextlib.contextmanager
def log_to(path: Path) -> Iterator[None]:
    handler = _LogFile(path, encoding="utf-8", errors="replace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _PACKAGE.addHandler(handler)
    try:
        yield
    except Exception as error:
        handler.handle(logging.makeLogRecord({"msg": str(error), "levelname": "ERROR"}))
        raise
    finally:
        _PACKAGE.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


def mask_notices(mask: Callable[[str], str]) -> None:
    def hide(record: logging.LogRecord) -> bool:
        record.msg, record.args = mask(record.getMessage()), ()
        return True

    for handler in _PACKAGE.handlers:
        handler.addFilter(hide)


def steps_with_bar(phase: str, done: int, total: int) -> Iterator[int]:
    """The steps after `done`. The time left goes by the median step, which compiling does not disturb."""
    columns = TextColumn(phase), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    seconds, said = [], -float("inf")
    with Progress(*columns, console=_CONSOLE, transient=True, disable=not _CONSOLE.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)
        for step in range(done + 1, total + 1):
            start = time.monotonic()
            yield step
            seconds.append(time.monotonic() - start)
            left = f"{timedelta(seconds=round(statistics.median(seconds[-20:]) * (total - step)))} left"
            bar.update(task, advance=1, description=left)
            if not _CONSOLE.is_terminal and len(seconds) > 2 and start > said + _QUIET_SECONDS and step < total:
                said = start
                logger.info("%s %d/%d, %s", phase, step, total, left)
