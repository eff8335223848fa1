"""Removes episodes' folders: whatever a model has left in them, and also after this process has been killed."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "mtgrpo-episodes-"
# These two cope with any depth and follow no link inside. rm alone stops at a folder that its owner may not change.
_REMOVE = 'rm -rf -- "$@" || { chmod -R u+rwx -- "$@"; rm -rf -- "$@"; }'
# Its input ends when this process does. The episodes' programs take a moment longer, and may write until then.
_REMOVE_AT_THE_END = f'trap "" HUP INT TERM; read -r _ || {{ {_REMOVE}; sleep 3; }}; {_REMOVE}'
_SEARCH_PATH = {"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath}


def remove(*paths: Path) -> None:
    command = ["/bin/sh", "-c", _REMOVE, "sh", *map(str, paths)]
    subprocess.run(command, stderr=subprocess.DEVNULL, env=_SEARCH_PATH, start_new_session=True, check=False)


@contextlib.contextmanager
def temporary_root() -> Iterator[Path]:
    """A new private folder for a run's episode folders. It is locked while in use, so later runs can tell."""
    temporary = Path(tempfile.gettempdir()).resolve()
    _remove_abandoned(temporary)
    unlocked = Path(tempfile.mkdtemp(prefix="mtgrpo-new-", dir=temporary))
    with _locked(unlocked):
        root = unlocked.rename(temporary / unlocked.name.replace("mtgrpo-new-", _PREFIX))
        keeper = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVE_AT_THE_END, "sh", str(root)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=_SEARCH_PATH,
            start_new_session=True,
        )
        try:
            yield root
        finally:
            keeper.communicate(b"\n")


def _remove_abandoned(temporary: Path) -> None:
    """Removes what is left of runs that were killed together with their keeper, as by a job scheduler."""
    for root in temporary.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(root):
            if root.lstat().st_uid == os.getuid():
                remove(root)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
