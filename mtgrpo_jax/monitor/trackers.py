"""The trackers that the environment asks for. Each gets a process of its own, and no step waits for it.

A thread would not do: Weave's exit handler waits for a server that does not answer, `weave.init` replaces the user's
own client, and both clients patch `sys.stdout`. So the run's process imports neither.
"""

import contextlib
import importlib.util
import json
import logging
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, NamedTuple

from mtgrpo_jax.episode import Episode
from mtgrpo_jax.monitor.episode_text import each_text, shortened, shown_episodes
from mtgrpo_jax.monitor.tracker_process import CHECK_LOGIN, NO_LOGIN
from mtgrpo_jax.system.masking import Masker, secrets_in
from mtgrpo_jax.system.signals import Interrupted, Signals
from mtgrpo_jax.system.supervisor import tied

logger = logging.getLogger(__name__)

PATIENCE = 60.0  # seconds without an answer before a warning
LAST_WAIT = 30.0  # seconds for the last uploads
HURRIED_WAIT = 5.0  # the same after Ctrl-C, SIGTERM or an error
BACKLOG = 64 * 2**20  # bytes that may wait for one tracker

_CREDENTIALS = ("WANDB_API_KEY", "WANDB_BASE_URL", "WF_TRACE_SERVER_URL", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_NO_KEY = "there is no W&B key. Set WANDB_API_KEY, run `wandb login` or "


class Tracker(NamedTuple):
    name: str
    project_pattern: str
    project_hint: str
    is_disabled: Callable[[], bool]
    login_hint: str


# By package. `PACKAGE_PROJECT` turns one on, and `monitor/PACKAGE_client.py` has its `Client` and `can_log_in`.
TRACKERS = {
    "wandb": Tracker(
        name="W&B",
        project_pattern=r"[^/\\#?%:]{1,128}",
        project_hint="a name without / \\ # ? % or :, and WANDB_ENTITY to the team",
        is_disabled=lambda: os.environ.get("WANDB_MODE") == "disabled",
        login_hint=_NO_KEY + "set WANDB_MODE=offline",
    ),
    "weave": Tracker(
        name="Weave",
        project_pattern=r"[^/]+(/[^/]+)?",
        project_hint="PROJECT or ENTITY/PROJECT",
        is_disabled=lambda: os.environ.get("WEAVE_DISABLED", "").lower() in ("1", "true", "yes", "on"),
        login_hint=_NO_KEY + "unset WEAVE_PROJECT",
    ),
}
NAMES = {package: tracker.name for package, tracker in TRACKERS.items()}


def wanted() -> list[str]:
    return [package for package, tracker in TRACKERS.items() if project(package) and not tracker.is_disabled()]


def project(package: str) -> str:
    return os.environ.get(f"{package.upper()}_PROJECT", "").strip()


def problems() -> list[str]:
    """Returns what would keep each wanted tracker from starting, with its fix. It uses no network."""
    return [problem for package in wanted() for problem in _setup_problems(package) or _login_problems(package)]


def _setup_problems(package: str) -> list[str]:
    tracker = TRACKERS[package]
    variable = f"{package.upper()}_PROJECT"
    found = []
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:  # a folder of old runs named wandb/ passes for a package without origin
        found.append(f"{variable} is set, but {package} is not installed. Run: pip install 'mtgrpo_jax[{package}]'")
    if not re.fullmatch(tracker.project_pattern, project(package)):
        found.append(f"{variable} is not a project's name. Set it to {tracker.project_hint}.")
    return found


def _login_problems(package: str) -> list[str]:
    """Asks the tracker's own client, in a process of its own."""
    check = subprocess.run(_command(package, CHECK_LOGIN), env=_environment(), stdin=DEVNULL, capture_output=True)
    if check.returncode == NO_LOGIN:
        return [f"{package.upper()}_PROJECT is set, but {TRACKERS[package].login_hint}."]
    if check.returncode:  # its error is not shown, since it may quote a key
        return [f"{package} fails to load or to read its key. Try `import {package}` in Python, and `wandb login`."]
    return []


def _command(*arguments: str) -> list[str]:
    return tied([sys.executable, "-P", "-m", "mtgrpo_jax.monitor.tracker_process", *arguments], grace=1.0)


def _environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


class Trackers:
    """Passes each step on to the trackers' processes. No fault of theirs makes a method raise."""

    def __init__(self, workdir: Path, *, resumed: bool, mask: Callable[[str], str] = str) -> None:
        given = ((name, value) for name, value in os.environ.items() if name.upper() in _CREDENTIALS)
        own = Masker(secret for name, value in given for secret in secrets_in(name, value))
        self._mask = lambda text: own(mask(text))
        self._handled = sys.exception()  # a run that starts inside an `except` block has not failed
        self._feeds: list[_Feed] = []
        run = {"workdir": str(workdir.resolve()), "resumed": resumed, "pid": os.getpid(), "config": {}}
        with contextlib.suppress(OSError, ValueError):
            run["config"] = json.loads((workdir / "config.json").read_bytes())  # its secrets are masked
        for package in wanted():
            if found := _setup_problems(package):
                logger.warning("The run goes on without %s. %s", NAMES[package], " ".join(found))
                continue
            try:
                self._feeds.append(_Feed(package, self._mask, run | {"project": project(package)}))
            except OSError as error:
                logger.warning("%s could not start, and the run goes on without it: %s", NAMES[package], error)

    def write(self, line: dict[str, Any], episodes: Sequence[Episode]) -> None:
        for feed in self._feeds:
            shown = shown_episodes(feed.package, line["phase"], episodes)
            feed.put({"line": line, "episodes": each_text(shown, lambda text: shortened(self._mask(text)))})

    def close(self) -> None:
        """While an exception passes, the run counts as failed and the wait is short. Ctrl-C ends the wait."""
        feeds, self._feeds = self._feeds, []
        if not feeds:
            return
        failed = sys.exception() not in (None, self._handled)
        start, limit = time.monotonic(), HURRIED_WAIT if failed else LAST_WAIT
        with Signals() as signals:
            for feed in feeds:
                feed.finish(failed)
            with contextlib.suppress(Interrupted):
                while any(feed.is_alive() for feed in feeds) and time.monotonic() < start + limit:
                    signals.check()
                    time.sleep(0.02)
            for feed in feeds:
                feed.stop(time.monotonic() - start)
            if not failed:
                signals.check()


class _Feed(threading.Thread):
    """Hands one tracker's process a line of JSON at a time from a bounded queue, and reads its answer to each."""

    def __init__(self, package: str, mask: Callable[[str], str], run: dict[str, Any]) -> None:
        super().__init__(name=f"{package} feed", daemon=True)
        self.package, self._mask = package, mask
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._queued = self._sent = 0  # bytes; each has one thread that writes it
        self._asked: float | None = None
        self._unwarned = threading.Lock()  # taken by the one warning
        self._scratch = tempfile.TemporaryDirectory(prefix="mtgrpo-", ignore_cleanup_errors=True)
        env = _environment() | {"TMPDIR": self._scratch.name}
        self._process = subprocess.Popen(_command(package), env=env, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True)
        self.start()
        self.put(run)

    def put(self, message: dict[str, Any]) -> None:
        if (asked := self._asked) and time.monotonic() > asked + PATIENCE:
            self._warn(f"has not answered for {PATIENCE:g} s. The run goes on; check the network")
        if self._queued - self._sent > BACKLOG:
            self._warn("does not keep up, so it misses steps. The run goes on")
        elif self.is_alive():
            line = json.dumps(message, default=str)
            self._queued += len(line)
            self._lines.put(line)

    def finish(self, failed: bool) -> None:
        self._lines.put(json.dumps({"failed": failed}))
        self._lines.put(None)

    def stop(self, waited: float) -> None:
        if self.is_alive():
            self._warn(f"had not finished after {waited:.0f} s and was stopped, so it may lack the last steps")
            self._process.terminate()
            self.join(timeout=3)

    def run(self) -> None:
        with contextlib.suppress(OSError), self._scratch, self._process as process:  # closing a broken pipe raises
            assert process.stdin and process.stdout
            try:
                for line in iter(self._lines.get, None):
                    self._asked = time.monotonic()
                    print(line, file=process.stdin, flush=True)
                    answer = json.loads(process.stdout.readline())
                    self._asked, self._sent = None, self._sent + len(line)
                    if "error" in answer:
                        return self._warn("failed, and the run goes on without it", answer["error"])
                    if answer["upload_errors"]:
                        self._warn("may miss some steps, and the run goes on", answer["upload_errors"])
                    if "address" in answer:
                        logger.info("%s: %s", NAMES[self.package], self._mask(answer["address"]))
            except (OSError, ValueError):
                self._warn("has ended unexpectedly, and the run goes on without it")
            finally:
                process.terminate()

    def _warn(self, what: str, cause: str = "") -> None:
        if self._unwarned.acquire(blocking=False):
            cause = " ".join(self._mask(cause).split())[:400]
            logger.warning("%s %s%s", NAMES[self.package], what, f": {cause}" if cause else ".")
