"""Files and folders that appear whole or not at all."""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mtgrpo_jax.errors import UserError, refuse_url

_PRIVATE_FOLDER, _PRIVATE_FILE = 0o700, 0o600


def cache_folder() -> Path:
    """For what can be made again, and serves all runs of this user."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtgrpo_jax"


def make_private_folder(path: Path) -> None:
    """Makes the folder and its missing parents, for their owner alone. One that exists keeps its permissions."""
    for folder in reversed([path, *path.parents]):
        if not folder.is_dir():
            folder.mkdir(mode=_PRIVATE_FOLDER, exist_ok=True)


def new_folder(parent: Path, chosen: Path | None = None) -> Path:
    """Makes the one that the user chose, unless it is there and empty, or else the next numbered one in `parent`."""
    if chosen:
        refuse_url(chosen, "The output folder")
        if (chosen := chosen.expanduser()).exists() and (chosen.is_file() or any(chosen.iterdir())):
            raise UserError(f"{chosen} is in use. Give a new or empty folder as --output.")
        make_private_folder(chosen)
        return chosen
    make_private_folder(parent)
    folders = (parent / str(number) for number in itertools.count(1))
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := next(folders)).mkdir()
            return folder


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """The system's error for a failed write, as on a full disk, names no file. This adds one."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise
    except Exception as error:
        if not (code := re.search(r"\(os error (\d+)\)", str(error))):  # how tokenizers and safetensors report one
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error


@contextlib.contextmanager
def whole_file(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that gets its name when the block ends without an error.

    `private` is for a file with tasks or episodes that lies outside a private folder.
    """
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing_to(path), open(partial, "wb", opener=_private if private else None) as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    with whole_file(path, private=private) as file:
        file.write(text.encode())


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, _PRIVATE_FILE)


def replace_folder(new: Path, path: Path, keep: Iterable[str] = ()) -> None:
    """The entries named in `keep` move over from the old folder."""
    old = path.with_name(f".{path.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if path.exists():
        path.rename(old)
    new.rename(path)
    for name in keep:
        (old / name).rename(path / name)
    shutil.rmtree(old, ignore_errors=True)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
