"""The sandbox: a command line for bubblewrap, and the system calls that fail inside it."""

import contextlib
import ctypes
import errno
import functools
import os
import shutil
import socket
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_ALWAYS_REFUSED = (
    *("add_key", "request_key", "keyctl"),  # the kernel's keyrings may hold the user's secrets
    "io_uring_setup",  # it makes sockets that the filter does not see
)
# Limits on memory hold for one process, and root is exempt from the limit on processes: so no second one may start.
_REFUSED_TO_ONE_PROCESS = (
    *("clone", "clone3", "fork", "vfork", "unshare"),
    *("ptrace", "process_vm_writev", "pidfd_getfd"),  # bubblewrap's own process in there has no limits
    *("memfd_create", "memfd_secret", "shmget", "semget", "msgget", "mq_open"),  # memory that no limit counts
    *("socket", "socketpair"),
)
_ALLOW, _FAIL, _MASKED_EQUAL = 0x7FFF0000, 0x00050000 | errno.EPERM, 7  # from seccomp.h
_MOST_LINKS = 40  # in one path, as in Linux


class SandboxError(Exception):
    """The sandbox could not be made, so the program never ran."""


class Launch(NamedTuple):
    command: list[str]
    fds: list[int]  # which the process must inherit


@dataclass(frozen=True)
class Sandbox:
    """An empty file system that shows `readable`, without the parts of it that are in `hidden`.

    /tmp and the folders in `scratch` are the sandbox's own, in memory, and each holds `scratch_mib`.
    With `one_process` there is no /proc or /dev either, and no way to start a process or a thread.
    """

    readable: Collection[Path]
    scratch_mib: int
    hidden: Collection[Path] = ()
    scratch: Collection[Path] = ()
    network: bool = False
    one_process: bool = False

    @contextlib.contextmanager
    def launch(self, command: list[str], cwd: Path, writable: Path | None = None) -> Iterator[Launch]:
        """Gives what runs the command in the sandbox. Start the process inside the block."""
        if not (program := shutil.which("bwrap")):
            raise SandboxError("bubblewrap is not installed (on Debian and Ubuntu: apt-get install bubblewrap)")
        with tempfile.TemporaryFile(buffering=0) as rules:
            rules.write(_system_call_filter(self.one_process))
            rules.seek(0)
            words = [program, "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
            words += ["--hostname", "sandbox", "--seccomp", str(rules.fileno())]
            if self.network:
                words.append("--share-net")
            mounts, sealing = self._layout
            own = ["--bind", str(writable), str(writable)] if writable else []
            if writable and cwd.is_relative_to(writable):  # there, the model may have put a link on the way
                place = ["--chdir", str(cwd)]
            else:
                place = ["--dir", os.path.realpath(cwd), "--chdir", os.path.realpath(cwd)]
            yield Launch([*words, *mounts, *own, *place, *sealing, "--", *command], [rules.fileno()])

    @functools.cached_property
    def _layout(self) -> tuple[list[str], list[str]]:
        """The words that make the file system, and those that then make its empty folders read-only."""
        links: dict[Path, str] = {}
        shown = {real for path in self.readable if os.path.exists(real := _resolved(path, links))}
        hidden = {real for path in self.hidden if os.path.exists(real := Path(os.path.realpath(path)))}
        shown -= hidden
        scratch = {Path("/tmp"), *(_resolved(path, links) for path in self.scratch)} - {Path("/")}
        covered = hidden | scratch

        def is_in_view(path: Path) -> bool:
            """Whether it lies in a folder that is shown, and in no part of that which is covered."""
            nearest = next((parent for parent in path.parents if parent in shown or parent in covered), None)
            return nearest is not None and nearest not in covered

        mounts = {path: ["--ro-bind", path, path] for path in shown if not is_in_view(path)}
        mounts |= {path: ["--symlink", target, path] for path, target in links.items() if not is_in_view(path)}
        sealed = [Path("/")]
        for path in hidden - scratch:
            holds_a_mount = any(path in each.parents for each in shown)
            if path.is_dir() and (is_in_view(path) or holds_a_mount):
                mounts[path] = ["--tmpfs", path]
                sealed.append(path)
            elif is_in_view(path):
                mounts[path] = ["--ro-bind", "/dev/null", path]
        # Otherwise a write to a project or another episode's folder in /tmp would seem to work, and then be lost.
        in_temporary = {Path(*path.parts[:3]) for path in (*shown, *hidden) if Path("/tmp") in path.parents}
        for path in sorted(path for path in in_temporary - mounts.keys() - scratch if path.is_dir()):
            mounts[path] = ["--tmpfs", path]
            sealed.append(path)
        if not self.one_process:
            mounts |= {Path("/proc"): ["--proc", "/proc"], Path("/dev"): ["--dev", "/dev"]}
            scratch.add(Path("/dev/shm"))
            sealed.append(Path("/dev"))
        mounts |= {path: ["--size", str(self.scratch_mib * 2**20), "--tmpfs", path] for path in scratch}
        outermost_first = (str(word) for path in sorted(mounts) for word in mounts[path])
        return list(outermost_first), [word for path in sealed for word in ("--remount-ro", str(path))]


def _resolved(path: Path, links: dict[Path, str]) -> Path:
    """The path without symbolic links. Each link on the way is added to `links`, so that the sandbox has it too."""
    real, ahead, followed = Path("/"), list(path.absolute().parts), 0
    while ahead:
        step = Path(os.path.normpath(real / ahead.pop(0)))
        if os.path.islink(step) and followed < _MOST_LINKS:
            links[step] = os.readlink(step)
            ahead[:0] = Path(links[step]).parts
            followed += 1
        else:
            real = step
    return real


class _Comparison(ctypes.Structure):
    """libseccomp's scmp_arg_cmp."""

    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@functools.cache
def _system_call_filter(one_process: bool) -> bytes:
    """A seccomp program under which the refused system calls fail."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise SandboxError("libseccomp is not installed (on Debian and Ubuntu: apt-get install libseccomp2)") from None
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))

    def refuse(names: Iterable[str], only_if: _Comparison | None = None) -> list[int]:
        numbers = (library.seccomp_syscall_resolve_name(name.encode()) for name in names)
        condition = (1, ctypes.byref(only_if)) if only_if else (0, None)
        return [library.seccomp_rule_add_array(rules, _FAIL, number, *condition) for number in numbers]

    failures = refuse(_ALWAYS_REFUSED)
    if one_process:
        failures += refuse(_REFUSED_TO_ONE_PROCESS)
    else:  # a network namespace leaves sockets to a virtual machine's host open
        failures += refuse(["socket"], _Comparison(0, _MASKED_EQUAL, 0xFFFFFFFF, socket.AF_VSOCK))
    with tempfile.TemporaryFile() as file:
        failures.append(library.seccomp_export_bpf(rules, file.fileno()))
        library.seccomp_release(rules)
        if any(failures):
            raise SandboxError("libseccomp could not make the filter; it may be too old")
        file.seek(0)
        return file.read()
