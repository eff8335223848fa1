"""What a mirror stores about itself: its index, who writes to it, and what the work folder knows of it."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self, TypeVar

import pydantic

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.old_formats import stored_format
from mtgrpo_jax.run.mirror.layout import checkpoint_numbers, part_of
from mtgrpo_jax.run.mirror.store import Store
from mtgrpo_jax.system.files import write_text

FORMAT = 1
INDEX, WRITER, SPARE = "mirror.json", ".mirror/writer.json", ".mirror/spare/"
_STATE = ".mirror.json"
_CHUNK_BYTES = 4 * 2**20

Stamp = tuple[int, int, int]  # a file's size, time of change and inode


class Record(pydantic.BaseModel):
    format: int = FORMAT


R = TypeVar("R", bound=Record)


class Entry(pydantic.BaseModel, frozen=True):
    """`spare` says that the file lies under `SPARE`, since its own name held the version before."""

    size: int
    crc32: int
    spare: bool = False

    def key(self, name: str) -> str:
        return SPARE + name if self.spare else name


class Index(Record):
    run: str  # a random id, which the work folder has too
    files: dict[str, Entry]

    @pydantic.field_validator("files")
    @classmethod
    def _only_files_of_a_run(cls, files: dict[str, Entry]) -> dict[str, Entry]:
        if others := [name for name in files if not part_of(name)]:
            raise ValueError(f"{others[0]!r:.100} is not a file of a run")
        return files

    @property
    def checkpoints(self) -> list[int]:
        """Newest first."""
        return checkpoint_numbers(self.files)


class Heartbeat(Record):
    writer: str  # a random id of the process
    host: str
    count: int
    running: bool


class LocalState(Record):
    """Kept in the work folder. It remembers checksums, so that a file which has not changed is not read again."""

    url: str = ""
    run: str = ""
    writer: str = ""  # the last process that mirrored this folder
    checksums: dict[str, tuple[Stamp, int]] = {}

    @classmethod
    def load(cls, workdir: Path) -> Self:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _parsed(cls, (workdir / _STATE).read_bytes(), workdir / _STATE)
        return cls()

    def save(self, workdir: Path) -> None:
        write_text(workdir / _STATE, self.model_dump_json())

    def matches(self, name: str, path: Path, entry: Entry | None) -> bool:
        """Whether the file at `path` has the entry's content. `name` is what it is remembered as."""
        try:
            stamp = stamp_of(path.stat())
            if entry is None or stamp[0] != entry.size:
                return False
            if name not in self.checksums or self.checksums[name][0] != stamp:
                with path.open("rb") as file:
                    for _ in self.chunks(name, file):
                        pass
        except FileNotFoundError:
            return False
        return self.entry(name) == Entry(size=entry.size, crc32=entry.crc32)

    def chunks(self, name: str, file: BinaryIO) -> Iterator[bytes]:
        """Reads as much as the file holds now, though it may grow, and at the end remembers the checksum of that."""
        size, changed_at, inode = stamp_of(os.fstat(file.fileno()))
        checksum = 0
        while chunk := file.read(min(_CHUNK_BYTES, size - file.tell())):
            checksum = zlib.crc32(chunk, checksum)
            yield chunk
        self.checksums[name] = ((file.tell(), changed_at, inode), checksum)

    def entry(self, name: str, *, spare: bool = False) -> Entry:
        """Describes the file as it was last read."""
        (size, _, _), checksum = self.checksums[name]
        return Entry(size=size, crc32=checksum, spare=spare)


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ino


def read_record(store: Store, key: str, kind: type[R]) -> R | None:
    data = store.read(key)
    return None if data is None else _parsed(kind, data, f"{store.name}/{key}")


def write_record(store: Store, key: str, record: Record) -> None:
    store.write(key, record.model_dump_json().encode())


def _parsed(kind: type[R], data: bytes, where: object) -> R:
    try:
        record = json.loads(data)
        stored_format(record, FORMAT, where)
        return kind.model_validate(record)
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"]
    except (ValueError, AttributeError, RecursionError):
        cause = "it is not a JSON object"
    raise UserError(f"{where} is damaged, or is not a mirror's record: {cause}.")
