"""Holds disk space for the next checkpoint, so that a run can still save when its disk fills up."""

import ctypes
import errno
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

_MARGIN = 64 * 2**20  # bytes that must be free beyond the checkpoint's, where no space can be held


class DiskReserve:
    """The space is held by a file without a name, so a killed run leaves nothing behind and no backup copies it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self.size = 0  # bytes held

    def has_free(self, size: int) -> bool:
        disk = shutil.disk_usage(self._folder)
        return disk.free >= size or not disk.total  # a mounted bucket may report no size

    def hold(self, size: int) -> bool:
        """Returns whether there is room for `size` bytes. Some file systems cannot hold it, and are only asked."""
        self.release()
        if not self.has_free(size):
            return False
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            _allocate(self._file, size)
        except OSError as error:
            self.release()
            return error.errno not in (errno.ENOSPC, errno.EDQUOT) and self.has_free(size + _MARGIN)
        self.size = size
        return True

    def release(self) -> None:
        if self._file:
            self._file.close()
        self._file, self.size = None, 0


def _allocate(file: IO[bytes], size: int) -> None:
    """Linux's own call. `os.posix_fallocate` would write to every block where it is missing, which takes minutes."""
    if sys.platform != "linux":
        raise OSError(errno.EOPNOTSUPP, "fallocate")
    if ctypes.CDLL(None, use_errno=True).fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        raise OSError(ctypes.get_errno(), "fallocate")
