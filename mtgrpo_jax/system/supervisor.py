"""Ties a child process, and all that it starts, to the life of this one.

`tied` puts this file, run as a script, between the two. It needs only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection, Iterable

_POLL = 0.1  # seconds
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LINUX = sys.platform == "linux"


def tied(command: list[str], grace: float = 2.0) -> list[str]:
    """`command` under a supervisor, for the calling process to start directly (not through a shell).

    The command keeps the supervisor's streams, folder and environment, and gives it its exit status (128 + n for
    signal n). Both are in a session of their own, which a terminal's Ctrl-C does not reach. When the caller dies in
    any way, the command ends or the supervisor gets SIGTERM, all that is left gets SIGTERM, and SIGKILL `grace`
    seconds later. So stop it with `terminate()`, not `kill()`.
    """
    return [sys.executable, "-I", "-S", os.path.abspath(__file__), str(os.getpid()), str(grace), *command]


def _supervise(parent: int, grace: float, command: list[str]) -> int:
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stops.append(number))
    with contextlib.suppress(PermissionError):  # already a leader
        os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, so even a daemon can be found
    child = os.fork()
    if not child:
        _become(command)
    for stream in (0, 1):  # our copies would hide the end of a pipe from its other side
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    statuses: dict[int, int] = {}
    while _reap(child, statuses) and not statuses and not stops and os.getppid() == parent:
        time.sleep(_POLL)
    if _reap(child, statuses) or not _LINUX:  # only on Linux are all that is left our children
        _signal_all(signal.SIGTERM)
    deadline = time.monotonic() + grace
    while _reap(child, statuses):
        if time.monotonic() > deadline:
            _signal_all(signal.SIGKILL)
        time.sleep(_POLL / 5)
    code = os.waitstatus_to_exitcode(statuses[child])
    return code if code >= 0 else 128 - code


def _become(command: list[str]) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case the supervisor itself is killed
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def _prctl(option: int, value: int) -> None:
    if _LINUX:
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _reap(child: int, statuses: dict[int, int]) -> bool:
    """Collects ended children, noting the status of `child`, and says whether any still run."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                statuses[child] = ended[1]
    except ChildProcessError:
        return False
    return True


def _signal_all(number: int) -> None:
    if not _LINUX:  # no /proc, so only the process group is known; SIGKILL ends the supervisor too
        os.killpg(0, number)
        return
    signal_each(descendants([os.getpid()]), number)


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def descendants(ancestors: Collection[int]) -> dict[int, str]:
    """Each process below these, parents first, with the letter of its state. Outside Linux there are none."""
    children: dict[int, list[int]] = {}
    states = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if _LINUX and ancestors else ())):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            state, parent = stat.read().rpartition(b")")[2].split()[:2]
            children.setdefault(int(parent), []).append(pid)
            states[pid] = state.decode()
    family = [child for pid in ancestors for child in children.pop(pid, [])]
    for pid in family:
        family.extend(children.pop(pid, []))
    return {pid: states[pid] for pid in family}


if __name__ == "__main__":
    sys.exit(_supervise(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
