"""A training run's mirror, from the checks at its start to the last upload. The step never waits for it."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.run.mirror import writer
from mtgrpo_jax.run.mirror.fetching import fetch_for_training, open_store, read_index
from mtgrpo_jax.run.mirror.records import Index, LocalState
from mtgrpo_jax.run.mirror.store import Denied, Missing, StoreError
from mtgrpo_jax.run.mirror.uploading import Cancelled, Overtaken, Uploader
from mtgrpo_jax.run.mirror.writer import TakenOver, Writer
from mtgrpo_jax.run.pruning import prune_checkpoints
from mtgrpo_jax.run.workdir import PARTIAL_MARKER

logger = logging.getLogger(__name__)

# All in seconds.
_POLL = 0.5  # between looks for a new checkpoint
_RECORDS_EVERY, _LOGS_EVERY = 30, 600
_LONGEST_PAUSE = 30  # between tries in an outage
_WARNING_EVERY = 600
_PATIENCE = 20  # how long a run that has stopped waits for a store that fails or is silent
_PARTING = 3  # for the last lines of the log


class Mirror:
    """Call `fetch` before the work folder is read, and train inside `uploading`."""

    def __init__(self, url: str, workdir: Path) -> None:
        self._store = open_store(url, workdir)
        self._workdir = workdir
        self._writer = Writer(self._store, LocalState.load(workdir).writer)
        self._damaged: set[str] = set()
        self._thread: _UploadThread | None = None
        self.name = self._store.name
        self.has_checkpoint = True  # until `fetch` finds that it has none

    def examine(self) -> Index | None:
        """Refuses a prefix with other files or a store that cannot be written, and returns the index of its run."""
        index = read_index(self._store)
        self._store.write(probe := f".mirror/probe-{self._writer.id}", b"")
        self._store.remove(probe)
        return index

    def fetch(self) -> None:
        """Brings the work folder up to date. Until `uploading`, the mirror stays as it is."""
        try:
            self.examine()
            self._writer.refuse_live_run()
            index = read_index(self._store)
        except StoreError as error:
            if isinstance(error, Denied | Missing) or not self._can_go_on_alone():
                raise
            logger.warning(
                "Going on from the work folder: the mirror %s is out of reach (%s).", self.name, error.reason
            )
            return
        self.has_checkpoint = bool(index and index.checkpoints)
        if index:
            self._damaged = fetch_for_training(self._store, self._workdir, index)

    def _can_go_on_alone(self) -> bool:
        state, is_whole = LocalState.load(self._workdir), not (self._workdir / PARTIAL_MARKER).exists()
        return bool(state.url == self.name and state.writer and is_whole and checkpoint_folders(self._workdir))

    @contextlib.contextmanager
    def uploading(self, *, keep: int, resumed_step: int, check_signals: Callable[[], None]) -> Iterator[None]:
        """Uploads while the body runs, and ends once the mirror is current.

        After an error or a signal it uploads what was saved, but does not wait out an outage.
        """
        state = LocalState.load(self._workdir)
        state.url = self.name
        if not self.has_checkpoint:  # a folder that once wrote here has no claim on what this run will store
            state.run = secrets.token_hex(8)
        uploader = Uploader(
            self._store, self._workdir, state, self._writer, keep=keep, resumed_step=resumed_step, damaged=self._damaged
        )
        thread = self._thread = _UploadThread(uploader, self._writer, self.name)
        thread.start()
        try:
            yield
            self._wait_until_current(thread, check_signals)
            prune_checkpoints(self._workdir, keep)  # one may have been spared for its upload
        except Exception:
            self._send_what_was_saved(thread)
            raise

    def check(self, _metrics: Any = None) -> None:
        """Stops the run if another has taken the mirror over. It is a callback of the run."""
        if self._thread and self._thread.taken_over:
            raise self._thread.taken_over

    def close(self) -> None:
        """Sends the log's last lines if that is quick, and tells the store that this run has ended."""
        if thread := self._thread:
            if not thread.failing_since:
                thread.request().wait(_PARTING)
            thread.stop()

    def _wait_until_current(self, thread: "_UploadThread", check_signals: Callable[[], None]) -> None:
        logger.info("Waiting until the mirror %s is current.", self.name)
        is_current = thread.request(compare=True)
        while not is_current.wait(0.1):
            self.check()
            check_signals()

    def _send_what_was_saved(self, thread: "_UploadThread") -> None:
        is_current, began = thread.request(), time.monotonic()
        while not (is_current.wait(0.1) or thread.taken_over):
            last_good = min(self._store.answered_at, thread.failing_since or float("inf"))
            if time.monotonic() - max(began, last_good) > _PATIENCE:
                held = thread.uploader.index.checkpoints if thread.uploader.index else []
                logger.warning(
                    "The mirror %s is behind the work folder, and has %s. The same command uploads the rest.",
                    self.name, f"checkpoint {held[0]}" if held else "no checkpoint that this run knows of",
                )  # fmt: skip
                return
        if is_current.is_set():
            logger.info("The mirror %s is current.", self.name)


class _UploadThread(threading.Thread):
    """Makes a pass over the work folder for each new checkpoint, for each request, and otherwise now and then."""

    def __init__(self, uploader: Uploader, writer: Writer, store_name: str) -> None:
        super().__init__(name="mirror", daemon=True)
        self.uploader = uploader
        self.taken_over: TakenOver | None = None
        self.failing_since: float | None = None
        self._writer = writer
        self._store_name = store_name
        self._requests: list[threading.Event] = []
        self._wake = threading.Event()
        self._must_compare = True
        self._logs_sent_at = self._warned_at = -float("inf")
        self._heart = threading.Thread(target=self._beat, name="mirror heartbeat", daemon=True)

    def request(self, *, compare: bool = False) -> threading.Event:
        """Returns an event that is set once the mirror has all that the work folder holds now."""
        self._must_compare |= compare
        self._requests.append(is_current := threading.Event())
        self._wake.set()
        return is_current

    def stop(self) -> None:
        self.uploader.cancelled.set()
        self._wake.set()
        self._heart.join(_PARTING)

    def start(self) -> None:
        super().start()
        self._heart.start()

    def run(self) -> None:
        while not self.uploader.cancelled.is_set():
            self._wake.clear()
            try:
                self._make_pass()
            except Cancelled:
                return
            except TakenOver as error:
                self._give_up(error)
            except Overtaken:
                continue
            except Exception as error:  # nothing that goes wrong here may end the uploads
                self._pause_after(error)
            else:
                if self.failing_since:
                    logger.info("The mirror %s works again.", self._store_name)
                self.failing_since, self._warned_at = None, -float("inf")
                self._idle()

    def _make_pass(self) -> None:
        requests, began = list(self._requests), time.monotonic()
        if self._must_compare or self._writer.record_was_lost:
            self._must_compare = False
            self.uploader.compare_with_store()
        self.uploader.send_progress()
        with_logs = bool(requests) or began - self._logs_sent_at > _LOGS_EVERY
        self.uploader.send_rest(with_logs=with_logs)
        if with_logs:
            self._logs_sent_at = began
        for is_current in requests:
            self._requests.remove(is_current)
            is_current.set()

    def _idle(self) -> None:
        until = time.monotonic() + _RECORDS_EVERY
        while time.monotonic() < until and self.uploader.newest_checkpoint() == self.uploader.sent_checkpoint:
            if self._wake.wait(_POLL):
                return

    def _pause_after(self, error: Exception) -> None:
        now = time.monotonic()
        self._must_compare = True  # a request that seemed to fail may have been carried out
        self.failing_since = self.failing_since or now
        if now - self._warned_at > _WARNING_EVERY and not self.uploader.cancelled.is_set():
            self._warned_at = now
            reason = error.reason if isinstance(error, StoreError) else str(error).rstrip(".") or repr(error)
            logger.warning("An upload to the mirror %s failed, and will be tried again: %s.", self._store_name, reason)
        self._wake.wait(min(_POLL + (now - self.failing_since) / 4, _LONGEST_PAUSE))

    def _beat(self) -> None:
        """Has a thread of its own, since one upload may take many minutes."""
        is_running = True
        while is_running:
            is_running = not self.uploader.cancelled.wait(writer.BEAT_SECONDS)
            try:
                self._writer.beat(running=is_running)
            except TakenOver as error:
                return self._give_up(error)
            except UserError:
                continue  # the next pass reports it

    def _give_up(self, error: TakenOver) -> None:
        self.taken_over = error
        self.failing_since = time.monotonic()
        self.uploader.cancelled.set()
