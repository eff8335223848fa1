"""Starts a process for each host, shows their output, passes signals on, and ends the rest when one has ended."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from variables import CHECKOUT, Refusal, import_path, python

PORT = 29400  # where the first host listens, unless it is given another
_POLL = 0.1  # seconds, as below
_OWN_ACCORD = 10  # for the rest to stop by themselves, as they do once they have all joined
_STUCK = 15
_SAVING = 300
_SSH_FAILED = 255


@dataclass
class Host:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    hidden: dict[str, str] = field(default_factory=dict)  # variables that a dry run must not print
    ssh: Sequence[str] = ()

    def starter(self) -> list[str]:
        tether = str(CHECKOUT / "launch" / "tether.py")
        return [*self.ssh, "exec " + shlex.join([python(), tether])] if self.ssh else [sys.executable, tether]

    def describe(self) -> str:
        """As a shell command that does the same."""
        notes = [f"in {os.getcwd()!r}", *[f"through {shlex.join(self.ssh)}"] * bool(self.ssh)]
        notes += [f"with your {name}" for name in self.hidden]
        return f"# {self.name}: {', '.join(notes)}\n{_shell_line(self.command, self.variables)}"


def _shell_line(command: list[str], variables: dict[str, str]) -> str:
    assignments = [f"{name}={value}" for name, value in (import_path() | variables).items()]
    return shlex.join(["env", *assignments, *command])


def replace_process(command: list[str], variables: dict[str, str], *, dry_run: bool, advice: str = "") -> None:
    """Becomes the command, which so gets all signals itself. `advice` is for a program that cannot be run."""
    if dry_run:
        print(_shell_line(command, variables))
        return
    try:
        os.execvpe(command[0], command, os.environ | import_path() | variables)
    except OSError as error:
        raise Refusal(f"{command[0]} cannot be run: {error.strerror}. {advice}".rstrip()) from error


def place(coordinator: str, count: int, number: int) -> dict[str, str]:
    """The variables that make a process one of several."""
    if count == 1:
        return {}
    variables = {"MTGRPO_COORDINATOR": coordinator, "MTGRPO_NUM_PROCESSES": count, "MTGRPO_PROCESS_ID": number}
    if timeout := os.environ.get("MTGRPO_HOST_TIMEOUT"):
        variables["MTGRPO_HOST_TIMEOUT"] = timeout
    return {name: str(value) for name, value in variables.items()}


def launch(hosts: Sequence[Host], *, dry_run: bool) -> tuple[int, str]:
    """The run's exit status, and the first error that a host printed."""
    if dry_run:
        print(*(host.describe() for host in hosts), sep="\n")
        return 0, ""
    errors: list[str] = []
    running = [_Running(host, errors) for host in hosts]

    def tell_all(number: int, *_: object) -> None:
        for each in running:
            each.tell(str(int(signal.SIGTERM if number == signal.SIGHUP else number)))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
            signal.signal(number, tell_all)
    while set(_statuses(running)) == {None}:
        time.sleep(_POLL)
    _wait(running, _OWN_ACCORD if any(_statuses(running)) else _SAVING)
    worst = max(_as_shell(status or 0) for status in _statuses(running))  # what follows is this launcher's doing
    tell_all(signal.SIGTERM)
    _wait(running, _SAVING if worst == _SSH_FAILED else _STUCK)  # if only ssh broke, all hosts are there to save
    tell_all(signal.SIGKILL)
    _wait(running, _OWN_ACCORD)
    for each in running:
        each.finish()
    for each in running if worst and len(running) > 1 else []:
        _say(f"{each.name} ended with status {_as_shell(each.process.returncode)}.")
    return worst, next(iter(errors), "")


class _Running:
    def __init__(self, host: Host, errors: list[str]) -> None:
        self.name, self._errors = host.name, errors
        try:  # in a session of its own, so that a Ctrl-C arrives once, through this launcher
            self.process = subprocess.Popen(
                host.starter(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            raise Refusal(f"{error.filename} cannot be run: {error.strerror}.") from error
        self._relay = threading.Thread(target=self._show, daemon=True)
        self._relay.start()
        variables = import_path() | host.hidden | host.variables
        self.tell(json.dumps({"command": host.command, "folder": os.getcwd(), "variables": variables}))

    def tell(self, line: str) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # it has ended
            self.process.stdin.write(f"{line}\n".encode())

    def finish(self) -> None:
        self.process.kill()
        self.process.wait()
        self._relay.join(_OWN_ACCORD)

    def _show(self) -> None:
        for raw in self.process.stdout or ():
            line = raw.decode(errors="replace").rstrip()
            if line.startswith("Error: "):
                self._errors.append(line.removeprefix("Error: "))
            _say(f"[{self.name}] {line}")


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # the terminal is gone, and the hosts are still saving
        os.write(2, f"{line}\n".encode())


def _as_shell(status: int) -> int:
    return status if status >= 0 else 128 - status


def _statuses(running: list[_Running]) -> list[int | None]:
    return [each.process.poll() for each in running]


def _wait(running: list[_Running], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while None in _statuses(running) and time.monotonic() < deadline:
        time.sleep(_POLL)
