"""What is in an episode's folder: how it is filled and measured, and what is unsafe to touch from outside.

A model's commands may leave anything there. All functions but `survey` need those commands to be paused or over.
"""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from mtgrpo_jax.errors import UserError

Files = Mapping[str, bytes] | Path  # each file's content by its path, or a folder to copy

_SMALLEST = 4096  # bytes that each file or folder counts as, so that their number is bounded too
_DEEPEST, _LONGEST_PATH, _LONGEST_NAME = 100, 2048, 255  # folders; bytes; bytes


class TooLarge(Exception):
    """The message completes the sentence "The folder ..."."""


def checked_files(given: Mapping[Any, Any]) -> dict[str, bytes]:
    """Raises `UserError` unless these are texts or bytes, each at a path that stays inside a folder."""
    files = {}
    for name, content in given.items():
        path = PurePosixPath(name if isinstance(name, str) else "")
        if path.is_absolute() or ".." in path.parts:
            raise UserError(f"the path {name!r:.80} leads outside the episode's folder")
        if not _is_usable(path):
            raise UserError(f"{name!r:.80} is not a path that a file can have")
        if not isinstance(content, str | bytes):
            raise UserError(f"the content of {name!r:.80} is {type(content).__name__}, not text")
        files[str(path)] = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents}
    if both := folders & files.keys():
        raise UserError(f"{min(both)!r:.80} is both a file and a folder")
    return files


def _is_usable(path: PurePosixPath) -> bool:
    if not str(path).isprintable() or not 0 < len(path.parts) <= _DEEPEST or len(str(path).encode()) > _LONGEST_PATH:
        return False
    return all(len(part.encode()) <= _LONGEST_NAME for part in path.parts)


def size_of(files: Mapping[str, bytes]) -> int:
    return sum(max(len(content), _SMALLEST) for content in files.values())


def fill(folder: Path, files: Files) -> None:
    if isinstance(files, Path):
        shutil.copytree(files, folder, symlinks=True, copy_function=_copy_writable, dirs_exist_ok=True)
        survey(folder, float("inf"), unlock=True)
        return
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        if content.startswith(b"#!"):
            (folder / name).chmod(0o755)


def _copy_writable(source: str, target: str) -> None:
    """The original may be on a read-only disk or in a cache."""
    shutil.copy2(source, target)
    os.chmod(target, os.stat(target).st_mode | stat.S_IWUSR)


@dataclass
class Survey:
    size: int = 0
    links: list[Path] = field(default_factory=list)
    special: list[Path] = field(default_factory=list)  # FIFOs and sockets, which block or fail when they are opened


def survey(folder: Path, limit: float, *, unlock: bool = False) -> Survey:
    """Goes through the folder without following links. Raises `TooLarge` as soon as it is beyond a limit.

    `unlock` gives the owner back the right to read each file and to change each folder.
    """
    found, ahead = Survey(), [(str(folder), 0)]
    while ahead:
        path, depth = ahead.pop()
        if depth > _DEEPEST or len(os.fsencode(path)) > _LONGEST_PATH + len(bytes(folder)):
            raise TooLarge(f"has a path of more than {_DEEPEST} folders or {_LONGEST_PATH} bytes")
        if unlock:
            _allow(path, os.lstat(path), stat.S_IRWXU)
        for entry, status in _entries(path):
            found.size += max(status.st_size, status.st_blocks * 512, _SMALLEST)
            if found.size > limit:
                raise TooLarge(f"holds more than env.episode_folder_mib={limit / 2**20:.0f} MiB")
            if stat.S_ISDIR(status.st_mode):
                ahead.append((entry, depth + 1))
            elif stat.S_ISLNK(status.st_mode):
                found.links.append(Path(entry))
            elif not stat.S_ISREG(status.st_mode):
                found.special.append(Path(entry))
            elif unlock:
                _allow(entry, status, stat.S_IRUSR)
    return found


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Leaves out what a running command removes or replaces meanwhile."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                yield entry.path, entry.stat(follow_symlinks=False)


def _allow(path: str, status: os.stat_result, rights: int) -> None:
    if status.st_mode & rights != rights:
        os.chmod(path, status.st_mode | rights)


def unsafe_links(folder: Path, links: list[Path]) -> list[Path]:
    """Those that lead outside the folder or nowhere, or by which a walk through it could go round in a circle."""
    targets = {}
    for link in links:
        with contextlib.suppress(OSError, RecursionError):
            os.stat(link)  # it fails on a chain of links that is too long to open
            targets[link] = Path(os.path.realpath(link, strict=True))
    inside = {link: target for link, target in targets.items() if target.is_relative_to(folder)}
    hold_a_folders_link = {parent for link, target in inside.items() if target.is_dir() for parent in link.parents}
    safe = {link for link, to in inside.items() if to.is_file() or (to.is_dir() and to not in hold_a_folders_link)}
    return [link for link in links if link not in safe]


class Shelf:
    """A place outside an episode's folder, in which some of its entries wait until they are put back."""

    def __init__(self, place: Path) -> None:
        self._place = place
        self._numbers = itertools.count()

    def take(self, path: Path) -> Path:
        """Moves the entry here, and returns where it is."""
        self._place.mkdir(exist_ok=True)
        return path.rename(self._place / str(next(self._numbers)))

    @staticmethod
    def put_back(taken: Mapping[Path, Path]) -> dict[Path, Path]:
        """Moves each entry to its old path, and returns those whose path is taken or is no longer in a real folder."""
        left = {}
        for path, shelved in taken.items():
            if is_real_folder(path.parent) and not os.path.lexists(path):
                shelved.rename(path)
            else:
                left[path] = shelved
        return left


def is_real_folder(path: Path) -> bool:
    """Whether it is a folder, and no link is on the way to it."""
    return os.path.isdir(path) and os.path.realpath(path) == str(path)


class AddedFiles:
    """Files that are in a folder for one command. What is in their way waits on the shelf."""

    def __init__(self, folder: Path, files: Mapping[str, bytes], shelf: Shelf) -> None:
        self._shelf = shelf
        self._paths = [folder / name for name in files]
        self._displaced: dict[Path, Path] = {}
        self._new_folders = sorted(
            {parent for path in self._paths for parent in path.parents if not is_real_folder(parent)}
        )
        for path in (*self._new_folders, *self._paths):
            if os.path.lexists(path):
                self._displaced[path] = shelf.take(path)
        fill(folder, files)

    def remove(self) -> None:
        for path in self._paths:
            if is_real_folder(path.parent) and os.path.lexists(path):
                self._shelf.take(path)  # it may have become a folder, and the shelf is removed with the episode's
        for folder in filter(is_real_folder, reversed(self._new_folders)):
            if not any(folder.iterdir()):
                folder.rmdir()
        self._shelf.put_back(self._displaced)
