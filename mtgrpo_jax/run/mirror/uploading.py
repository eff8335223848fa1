"""Makes a mirror equal to its work folder, while the run goes on writing there."""

import contextlib
import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.run.mirror import layout
from mtgrpo_jax.run.mirror.layout import EXPORT, METRICS, SUMMARY, checkpoint_number, part_of
from mtgrpo_jax.run.mirror.records import INDEX, SPARE, Entry, Index, LocalState, read_record, write_record
from mtgrpo_jax.run.mirror.store import Store, in_parallel
from mtgrpo_jax.run.mirror.writer import Writer
from mtgrpo_jax.run.pruning import spared

logger = logging.getLogger(__name__)

Files = dict[str, Entry]


class Overtaken(UserError):
    """The run has replaced a folder that was being read, or has saved a checkpoint that must go first."""


class Cancelled(UserError):
    """The run has ended."""


class Uploader:
    """For one thread. `keep` is `checkpoint.keep`, and `resumed_step` the GRPO step that this process started after.

    `damaged` are parts whose objects could not be fetched, and so are sent again whatever the index says.
    """

    def __init__(
        self,
        store: Store,
        workdir: Path,
        state: LocalState,
        writer: Writer,
        *,
        keep: int,
        resumed_step: int,
        damaged: Collection[str] = (),
    ) -> None:
        self.index: Index | None = None  # as the store has it
        self.sent_checkpoint: str | None = None  # the newest one of the last `send_progress`
        self.cancelled = threading.Event()
        self._store = store
        self._workdir = workdir
        self._state = state
        self._writer = writer
        self._keep = keep
        self._resumed_step: int | None = resumed_step  # None once the index has dropped the later steps
        self._damaged = set(damaged)
        self._files: Files = {}  # the index's entries that still hold
        self._uploaded: Files = {}  # by key: objects that no index lists yet. A pass that failed need not repeat them
        self._garbage: set[str] = set()  # keys to remove once no index needs them
        self._gives_way = False  # whether a new checkpoint cuts an upload off
        self._has_warned_of_disk = False

    def newest_checkpoint(self) -> str | None:
        return next(iter(self._checkpoints()), None)

    def compare_with_store(self) -> None:
        """Learns what the store really holds. It is the only call that lists it."""
        self._writer.beat()
        self._writer.record_was_lost = False
        self._state.writer = self._writer.id
        self._save_state()
        self.index = read_record(self._store, INDEX, Index)
        if not self.index:  # written first, since objects without an index would pass for someone else's
            self._write_index({})
        assert self.index
        sizes = self._store.sizes()
        lost = {part_of(name) for name, entry in self.index.files.items() if sizes.get(entry.key(name)) != entry.size}
        lost |= self._damaged
        self._files = {name: entry for name, entry in self.index.files.items() if part_of(name) not in lost}
        self._uploaded = {key: entry for key, entry in self._uploaded.items() if sizes.get(key) == entry.size}
        self._garbage |= {key for key in sizes if _may_be_left_over(key)}

    def send_progress(self) -> None:
        """Sends the newest checkpoint and all else that resuming needs, and makes them count together.

        The order is the reverse of the run's. The checkpoint is chosen first, so it comes with its steps' metrics and
        episodes, and each line of metrics with its best export. Resuming drops records that are ahead of it.
        """
        self._gives_way = False
        newest = self._checkpoints()[:1]
        with spared(self._workdir / newest[0]) if newest else contextlib.nullcontext():
            files = self._send([METRICS])
            others = [part for part in layout.parts_in(self._workdir) if _is_progress(part)]
            files |= self._send(others)
            try:
                files |= self._send(newest)
            except Overtaken:
                if not self._has_warned_of_disk:
                    logger.warning("The disk had no room to keep %s until it was uploaded. Free some.", newest[0])
                self._has_warned_of_disk = True
                raise
            self._commit(files)
        self.sent_checkpoint = next(iter(newest), None)

    def send_rest(self, *, with_logs: bool) -> None:
        """Sends what resuming can do without. It raises `Overtaken` as soon as there is a new checkpoint."""
        self._gives_way = True
        has_summary = (self._workdir / SUMMARY).is_file()  # asked first, since it is written after the export
        parts = layout.parts_in(self._workdir)
        batches = [[checkpoint] for checkpoint in self._checkpoints()[1:]]
        batches.append([part for part in parts if layout.is_log(part) and with_logs])
        batches.append([EXPORT] * (EXPORT in parts) + [SUMMARY] * has_summary)
        for batch in batches:
            self._check_for_checkpoint()
            if batch:
                self._commit(self._send(batch))
        self._commit(self._send_to_own_names())

    def _checkpoints(self) -> list[str]:
        return [f"checkpoints/{folder.name}" for folder in checkpoint_folders(self._workdir)[: self._keep]]

    def _check_for_checkpoint(self) -> None:
        if self._gives_way and self.newest_checkpoint() != self.sent_checkpoint:
            raise Overtaken

    def _send(self, parts: Sequence[str]) -> Files:
        """Returns the entries of all files in these parts, having uploaded those that changed."""
        files = self._send_files([part for part in parts if not layout.is_folder(part)])
        for folder in filter(layout.is_folder, parts):
            files |= self._send_folder(folder)
        return files

    def _send_files(self, names: Sequence[str]) -> Files:
        files = self._unchanged(names)
        sent = in_parallel(self._upload_if_there, [name for name in names if name not in files])
        return files | {name: entry for name, entry in sent.items() if entry}

    def _send_folder(self, folder: str) -> Files:
        """Raises `Overtaken` unless all its files are of one version. A run renames a folder before it removes it."""
        path = self._workdir / folder
        with contextlib.ExitStack() as stack, _overtaken_if_gone():
            inode = path.stat().st_ino
            names = layout.files_in(self._workdir, folder)
            files = self._unchanged(names)
            due = [name for name in names if name not in files]
            if checkpoint_number(folder) is None:
                # Open files outlast their folder. A checkpoint has too many to open at once, and is `spared` instead.
                opened = {name: stack.enter_context((self._workdir / name).open("rb")) for name in due}
                _check_inode(path, inode)
                return files | in_parallel(lambda name: self._upload(name, opened[name]), due)
            files |= self._send_files(due)
            _check_inode(path, inode)
            return files

    def _unchanged(self, names: Sequence[str]) -> Files:
        """Returns the entries of the files whose content the store has already."""
        files = {}
        for name in names:
            for entry in (self._files.get(name), self._uploaded.get(self._free_key(name))):
                if entry and self._state.matches(name, self._workdir / name, entry):
                    files[name] = entry
                    break
        return files

    def _free_key(self, name: str) -> str:
        """Returns the file's own name, unless the index needs the object there."""
        return SPARE + name if name in self._files and not self._files[name].spare else name

    def _upload_if_there(self, name: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError), (self._workdir / name).open("rb") as file:
            return self._upload(name, file)
        return None  # the run has removed it, or has yet to write it

    def _upload(self, name: str, file: BinaryIO) -> Entry:
        def chunks() -> Iterator[bytes]:
            for chunk in self._state.chunks(name, file):
                if self.cancelled.is_set():
                    raise Cancelled
                self._check_for_checkpoint()
                yield chunk

        key = self._free_key(name)
        self._writer.check()
        self._uploaded.pop(key, None)
        self._garbage.add(key)
        self._store.upload(key, chunks())
        entry = self._uploaded[key] = self._state.entry(name, spare=key != name)
        return entry

    def _send_to_own_names(self) -> Files:
        """Puts files that lie under `SPARE` where other programs look for them. Not every store can copy an object."""
        spare = list(self._unchanged([name for name, entry in self._files.items() if entry.spare]))
        moved = {
            name: entry
            for name, entry in in_parallel(self._upload_if_there, spare).items()
            if entry == self._files[name].model_copy(update={"spare": False})  # else the run has changed it meanwhile
        }
        return self._files | moved

    def _commit(self, sent: Files) -> None:
        """Writes an index in which these files' parts replace their earlier versions. Then removes what it has lost."""
        assert self.index
        parts = set(map(part_of, sent))
        kept = [name for name in self._files if part_of(name) not in parts and not self._is_gone(name)]
        files = self._without_old_checkpoints({name: self._files[name] for name in kept} | sent)
        if files != self.index.files or self.index.run != self._state.run:
            self._garbage |= {key for name, entry in self.index.files.items() for key in (name, entry.key(name))}
            self._write_index(files)
        self._files, self._resumed_step = files, None
        self._damaged -= parts
        self._remove_garbage()

    def _is_gone(self, name: str) -> bool:
        """Whether the run has removed this file. Checkpoints have a rule of their own."""
        step = layout.episodes_step(name)
        is_dropped_step = step is not None and self._resumed_step is not None and step > self._resumed_step
        is_removable = layout.is_removed_by_runs(name) and checkpoint_number(name) is None
        return (is_dropped_step or is_removable) and not (self._workdir / name).exists()

    def _without_old_checkpoints(self, files: Files) -> Files:
        """Keeps the newest ones, but none beyond the work folder's newest once that is here: the run has gone back."""
        numbers = layout.checkpoint_numbers(files)
        if (newest := checkpoint_number(self.newest_checkpoint() or "")) in numbers:
            numbers = numbers[numbers.index(newest) :]
        kept = {None, *numbers[: self._keep]}
        return {name: entry for name, entry in files.items() if checkpoint_number(name) in kept}

    def _write_index(self, files: Files) -> None:
        index = Index(run=self._state.run, files=files)
        self._writer.check()
        write_record(self._store, INDEX, index)
        self.index = index
        self._state.checksums = {
            name: known
            for name, known in self._state.checksums.items()
            if name in files or (self._workdir / name).exists()
        }
        self._save_state()

    def _remove_garbage(self) -> None:
        needed = {key for name, entry in self._files.items() for key in (name, entry.key(name))}
        self._garbage -= needed
        self._uploaded = {
            key: entry
            for key, entry in self._uploaded.items()
            if key not in needed and self._state.matches(name := key.removeprefix(SPARE), self._workdir / name, entry)
        }
        if due := sorted(self._garbage - self._uploaded.keys()):
            self._writer.check()
            in_parallel(self._store.remove, due)
            self._store.remove_empty_folders(due)
            self._garbage.difference_update(due)

    def _save_state(self) -> None:
        with contextlib.suppress(OSError):  # a full disk must not keep the last checkpoint from the mirror
            self._state.save(self._workdir)


def _is_progress(part: str) -> bool:
    return part not in (METRICS, SUMMARY, EXPORT) and checkpoint_number(part) is None and not layout.is_log(part)


def _may_be_left_over(key: str) -> bool:
    """Whether an object that no index lists is from an upload that was cut off, and not one that a user put there."""
    is_ours = layout.is_removed_by_runs(key) or layout.episodes_step(key) is not None
    return key.startswith(SPARE) or (is_ours and bool(part_of(key)))


def _check_inode(folder: Path, inode: int) -> None:
    if folder.stat().st_ino != inode:
        raise FileNotFoundError(folder)


@contextlib.contextmanager
def _overtaken_if_gone() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Overtaken from None
