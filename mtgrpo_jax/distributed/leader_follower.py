"""A run on several hosts.

A command succeeds on all hosts, or fails on all: then they are still in step, and can save. After anything else some
may be stuck in a collective, which no exception reaches. So each then says why and exits on the spot. That loses
nothing: checkpoints are atomic, and child processes are tied to this one.
"""

import contextlib
import json
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Self

from rich.console import Console

from mtgrpo_jax.config import Config, flatten
from mtgrpo_jax.distributed import coordination
from mtgrpo_jax.distributed.cipher import NotAuthentic
from mtgrpo_jax.distributed.coordination import Cause, HostError
from mtgrpo_jax.distributed.hosts import HostGroup, HostRank
from mtgrpo_jax.distributed.link import Link, accept, connect, listen
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.files import make_private_folder
from mtgrpo_jax.system.signals import Interrupted

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 0.2
_PARTING_SECONDS = 2.0
# Settings that may differ between hosts. They are never sent, so neither are the secrets in them.
_HOSTS_OWN = ("data.", "sft.data", "tools.", "env.", "vllm.", "judge.", "teacher.url")


class _Member(HostGroup):
    def __init__(self, rank: HostRank, config: Config, workdir: Path) -> None:
        super().__init__()
        self._rank, self._workdir = rank, workdir
        self._name = f"Host {rank.number} ({socket.gethostname()})"
        settings = flatten({name: getattr(part, "__dict__", part) for name, part in vars(config).items()})
        shared = {name: value for name, value in settings.items() if not name.startswith(_HOSTS_OWN)}
        self._settings = json.loads(json.dumps(shared | {"MTGRPO_NUM_PROCESSES": rank.count}))  # as the link gives it
        self._links: list[Link] = []
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()  # a follower's commands until JAX has started
        self._stopping = threading.Lock()  # taken once, by the first way out
        self._bug: BaseException | None = None
        self._defers_signals = False
        make_private_folder(workdir)

    def command(self, name: str, /, **data: Any) -> contextlib.AbstractContextManager[None]:
        assert coordination.store, "start() comes first"
        if not self._rank.number:
            coordination.store.broadcast([name, data])
        return coordination.store.agreement(all_or_none=True)

    def defer_signals(self) -> None:
        self._defers_signals = True

    def _start_jax(self, address: str, bind_address: str | None = None) -> None:
        import jax
        from jax.experimental import multihost_utils

        try:
            jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
            jax.distributed.initialize(
                address,
                self._rank.count,
                self._rank.number,
                cluster_detection_method="deactivate",  # under Slurm it would give each process a single GPU
                coordinator_bind_address=bind_address,
                heartbeat_timeout_seconds=round(4 * self._rank.timeout) + 100,  # ours come first, and name the host
            )
            multihost_utils.sync_global_devices("joined")  # connects the devices now, while no host lags in compiling
        except Exception as error:
            self._fail(error)
        coordination.store = coordination.Store(self._links[0].cipher, self._describe, self._abort)

    def _watch(self, link: Link, name: str) -> None:
        """Starts one thread that reads the link, and one that shows through it that this host lives."""
        self._links.append(link)
        threading.Thread(target=self._read, args=(link, name), daemon=True).start()
        threading.Thread(target=self._beat, args=(link,), daemon=True).start()

    def _beat(self, link: Link) -> None:
        while not link.finished.wait(_BEAT_SECONDS):
            link.tell("beat", self.signals.received)

    def _read(self, link: Link, name: str) -> None:
        try:
            while (message := link.hear())[0] != "bye":
                kind, *contents = message
                if kind == "command":
                    self._inbox.put(contents)
                elif signal_number := contents[0]:  # a beat that passes a signal on
                    self.signals.received = signal_number
            cause = Cause(*message[1]) if message[1] else None
        except (OSError, EOFError, NotAuthentic) as error:
            silence = f"has been silent for {self._rank.timeout:g} seconds"
            why = silence if isinstance(error, BlockingIOError) else "has died, or lost its connection"
            cause = Cause(f"{name} {why}, so all hosts stop. The same command goes on from the last checkpoint.")
        link.finished.set()
        if cause:
            self._abort(cause)

    def _describe(self, error: BaseException) -> Cause:
        if isinstance(error, HostError):
            return error.cause
        if isinstance(error, Interrupted):  # all hosts pass signals on, so none is named
            return Cause(str(error), error.exit_status)
        if isinstance(error, UserError | OSError):
            return Cause(f"{self._name}: {error}")
        if "RESOURCE_EXHAUSTED" in str(error):  # XLA's errors have no field for their status
            advice = "`mtgrpo plan` with this config lists the settings that would help."
            return Cause(f"{self._name} ran out of device memory. {advice} ({str(error).splitlines()[0][:200]})")
        self._bug = error
        return Cause(f"{self._name} failed with {type(error).__name__}: {error}", bug_on=self._rank.number)

    def _bug_behind(self, cause: Cause) -> BaseException | None:
        """Returns this host's exception if it was the cause. Others merely follow from collectives that broke."""
        return self._bug if cause.bug_on == self._rank.number else None

    def _fail(self, error: BaseException) -> NoReturn:
        if not isinstance(error, UserError):
            time.sleep(_PARTING_SECONDS)  # if a lost host is behind the error, its link says so first
        self._abort(self._describe(error))

    def _abort(self, cause: Cause) -> NoReturn:
        self._stopping.acquire()
        threading.Timer(2 * _PARTING_SECONDS, os._exit, [cause.exit_status]).start()  # even if stderr blocks
        try:
            logger.error("Error: %s", cause.message, exc_info=self._bug_behind(cause))
            Console(stderr=True).show_cursor()  # the progress bar hid it
            self._say_goodbye(cause)
        finally:
            os._exit(cause.exit_status)

    def _say_goodbye(self, cause: Cause | None) -> None:
        """A cause aborts the others. Their answers are awaited, since JAX kills them in silence when host 0 exits."""
        deadline = time.monotonic() + _PARTING_SECONDS
        for link in self._links:
            link.tell("bye", cause)
        for link in self._links:
            link.finished.wait(deadline - time.monotonic())

    def _leave(self) -> None:
        if coordination.store:
            import jax

            coordination.store = None
            jax.distributed.shutdown()  # waits until all hosts are here, so each has stopped its vLLM
        self._stopping.acquire()
        self._say_goodbye(None)
        self.signals.__exit__()


class Leader(_Member):
    def __enter__(self) -> Self:
        awaited = set(range(1, self._rank.count))
        logger.info("Waiting at %s for %d more host(s).", self._rank.coordinator, len(awaited))
        self.signals.__enter__()
        threading.Thread(target=self._abort_on_signal, daemon=True).start()
        with contextlib.closing(accept(self._rank, self._workdir)) as arrivals:
            for link, (number, name, settings) in arrivals:
                link.tell(self._name)
                self._watch(link, name)
                if differences := [key for key, value in self._settings.items() if settings.get(key) != value]:
                    problem = f"{name} differs from host 0 in {', '.join(differences)}."
                    self._abort(Cause(f"{problem} Start all in the same way."))
                if number not in awaited:
                    self._abort(Cause(f"Two hosts have MTGRPO_PROCESS_ID={number}."))
                awaited.remove(number)
                if not awaited:
                    return self
        problem = f"Host {', '.join(map(str, sorted(awaited)))} did not join within {self._rank.timeout:g} seconds."
        advice = f"Check that it runs, reaches {self._rank.coordinator} and shares the work folder."
        self._abort(Cause(f"{problem} {advice}"))

    def __exit__(self, *exception: Any) -> None:
        error = Interrupted(2) if isinstance(exception[1], KeyboardInterrupt) else exception[1]
        cause = self._describe(error) if error else None
        self._send("end", {"cause": cause}, cause)
        self._leave()

    def start(self) -> None:
        with listen(self._rank.host, 0) as free:
            host, port = free.getsockname()[:2]
        address = f"{self._rank.coordinator.rpartition(':')[0]}:{port}"
        self._send("start", {"address": address})
        self._start_jax(address, f"[{host}]:{port}" if ":" in host else f"{host}:{port}")

    def _send(self, name: str, data: dict[str, Any], cause: Cause | None = None) -> None:
        if coordination.store:
            coordination.store.broadcast([name, data], cause)
        else:
            for link in self._links:
                link.tell("command", name, data)

    def _abort_on_signal(self) -> None:
        while not (self._defers_signals or self._stopping.locked()):
            if self.signals.received:
                self._fail(Interrupted(self.signals.received))
            time.sleep(_BEAT_SECONDS)


class Follower(_Member):
    _has_ended = False  # whether the leader has said that the run is over

    def __enter__(self) -> Self:
        self._watch(*connect(self._rank, self._workdir, [self._rank.number, self._name, self._settings]))
        self.signals.__enter__()
        logger.info("%s has joined. Host 0 writes the log, %s.", self._name, self._workdir / "train.log")
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            if not self._has_ended and coordination.store and coordination.store.all_failed:
                self._receive()  # raises the leader's account of the failure
        finally:
            if not self._has_ended:
                self._fail(exception[1] or UserError("it left the run before host 0 did."))
            self._leave()

    def start(self) -> None:
        self._start_jax(self._receive()[1]["address"])

    def follow(self, run: Callable[[str, dict[str, Any]], None]) -> None:
        """Passes the leader's commands to `run` until the run ends. Between them it can wait for ever."""
        while (command := self._receive())[0] != "end":
            try:
                run(*command)
            except Exception:
                if not (coordination.store and coordination.store.all_failed):
                    raise

    def _receive(self) -> tuple[str, dict[str, Any]]:
        name, data = coordination.store.broadcast() if coordination.store else self._inbox.get()
        self._has_ended = name == "end"
        if self._has_ended and data["cause"]:
            cause = Cause(*data["cause"])
            raise self._bug_behind(cause) or HostError(cause)
        return name, data
