"""Lets only one run write to a mirror. Stores have no locks, so that run shows by a heartbeat that it lives."""

import logging
import secrets
import socket
import threading
import time

from mtgrpo_jax.errors import RunStopped, UserError, printable
from mtgrpo_jax.run.mirror.records import WRITER, Heartbeat, read_record, write_record
from mtgrpo_jax.run.mirror.store import Store

logger = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
_MISSED_BEATS = 3


class TakenOver(RunStopped):
    def __init__(self, store: Store, other: Heartbeat) -> None:
        super().__init__(
            f"Another run, on {printable(other.host)}, now writes to the mirror {store.name}, so this one stops. "
            "To keep both, go on with another --mirror."
        )


class Writer:
    """`earlier` is the process that last mirrored this work folder. The folder's lock proves that it has ended."""

    def __init__(self, store: Store, earlier: str) -> None:
        self.id = secrets.token_hex(8)
        self.record_was_lost = False  # then the store may have lost more
        self._store = store
        self._earlier = earlier
        self._last_of_other: Heartbeat | None = None
        self._count = 0
        self._beating = threading.Lock()

    def refuse_live_run(self) -> None:
        """Watches the heartbeat of a run that has not said that it ended."""
        last = self._last_of_other = self._read()
        if not last or not last.running or last.writer == self._earlier:
            return
        logger.info("Checking that the run on %s has ended.", printable(last.host))
        for _ in range(3 * _MISSED_BEATS):
            time.sleep(BEAT_SECONDS / 3)
            if (now := self._read()) and now != last and now.running:
                raise UserError(
                    f"Another run, on {printable(now.host)}, is using the mirror {self._store.name}. "
                    "Stop it, or choose another --mirror."
                )
            self._last_of_other = now

    def check(self) -> None:
        """Raises `TakenOver` if another run has started, as it may while this one is paused or cut off."""
        if not (found := self._read()):
            self.record_was_lost |= bool(self._count)
        elif found.writer not in (self.id, self._earlier) and found != self._last_of_other:
            raise TakenOver(self._store, found)

    def beat(self, *, running: bool = True) -> None:
        with self._beating:
            self.check()
            beat = Heartbeat(writer=self.id, host=socket.gethostname(), count=self._count, running=running)
            write_record(self._store, WRITER, beat)
            self._count += 1

    def _read(self) -> Heartbeat | None:
        return read_record(self._store, WRITER, Heartbeat)
