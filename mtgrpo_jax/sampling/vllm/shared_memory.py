"""Keeps a snapshot's files in memory, for servers on this host.

Each is an anonymous memory file of this process (memfd), and the snapshot's folder holds a link to it. Only this user
can follow that link, the size of /dev/shm does not count, and the kernel frees the memory however the process ends.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from mtgrpo_jax.system.memory import available_bytes

# Two snapshots are alive at once. A checkpoint on its way to the disk takes about seven times the size of one.
_LARGEST_SHARE = 0.1
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class SharedMemory:
    """The files of removed folders are used again, since writing to new pages takes twice as long."""

    def __init__(self) -> None:
        self._in_use: dict[Path, list[int]] = {}  # file descriptors, by folder
        self._spare: list[int] = []

    def link(self, folder: Path, names: Iterable[str], size: int) -> None:
        """Makes a new folder whose files of these names lie in memory. Without room for `size` bytes, it makes none."""
        if sys.platform != "linux":
            return
        descriptors = self._in_use[folder] = []
        try:
            if not self._spare and size > _LARGEST_SHARE * available_bytes():
                return
            folder.mkdir(parents=True)
            for name in names:
                descriptors.append(self._spare.pop(0) if self._spare else _memory_file())
                (folder / name).symlink_to(Path("/proc/self/fd").resolve() / str(descriptors[-1]))
            subprocess.run(["test", "-r", next(folder.iterdir())], check=True)  # can a child such as vLLM read it?
        except (OSError, subprocess.CalledProcessError):  # some file systems take no links
            shutil.rmtree(folder, ignore_errors=True)
            self._spare += self._in_use.pop(folder)
            self._close_spare()

    def keep_only(self, folders: Collection[Path | None]) -> None:
        for folder in self._in_use.keys() - folders:
            self._spare += self._in_use.pop(folder)

    def close(self) -> None:
        self.keep_only(())
        self._close_spare()

    def _close_spare(self) -> None:
        while self._spare:
            os.close(self._spare.pop())


def _memory_file() -> int:
    """Calls the C library, since the Pythons that uv installs lack `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"mtgrpo-weights", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    os.fchmod(descriptor, 0o600)
    return descriptor
