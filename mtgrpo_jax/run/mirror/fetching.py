"""Brings a work folder up to date from its mirror, wholly for training, or as far as another command needs."""

import logging
import os
from collections.abc import Callable, Collection
from pathlib import Path

from filelock import FileLock

from mtgrpo_jax.errors import UserError, printable
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.run.mirror import layout
from mtgrpo_jax.run.mirror.records import INDEX, WRITER, Entry, Heartbeat, Index, LocalState, read_record, stamp_of
from mtgrpo_jax.run.mirror.store import Missing, Store, in_parallel
from mtgrpo_jax.run.workdir import PARTIAL_MARKER, check_own_files, check_writable, locked
from mtgrpo_jax.system.files import make_private_folder

logger = logging.getLogger(__name__)

NEWEST = "the newest checkpoint"  # stands for its part

_ATTEMPTS = 10  # a live run may replace files while they are fetched
Choice = Callable[[Index], list[str]]  # the names to fetch


def open_store(url: str, workdir: Path) -> Store:
    store = Store(url)
    if store.local_folder:
        ours, theirs = workdir.resolve(), store.local_folder.resolve()
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            raise UserError(f"The mirror {store.name} and the work folder {workdir} must lie outside each other.")
    return store


def read_index(store: Store) -> Index | None:
    """Returns None for an empty prefix, and refuses one with other files."""
    if index := read_record(store, INDEX, Index):
        return index
    if (other := store.any_visible_key()) not in (None, INDEX):
        raise UserError(
            f"{store.name} is not the mirror of a run, and holds other files, such as {printable(str(other))}. "
            "Choose an empty prefix as --mirror."
        )
    return read_record(store, INDEX, Index) if other else None  # a run has just made it


def fetch_for_training(store: Store, workdir: Path, index: Index) -> set[str]:
    """Returns the parts that it left out as damaged. Each of several hosts calls it, and the first does the work."""

    def choose(index: Index) -> list[str]:
        # A run without a checkpoint starts anew, but gets no tool call back.
        return [name for name in index.files if index.checkpoints or name == "tool_calls.json"]

    return _update(store, workdir, index, choose, is_whole=True)


def fetch_models(url: str, workdir: Path, models: Collection[str]) -> None:
    """Fetches those of the named models that are the work folder, or a checkpoint or export in it."""
    paths = [Path(name).expanduser().resolve() for name in models]
    wanted = [NEWEST] * (workdir.resolve() in paths)
    for name in models:
        folder, part = layout.split_path(Path(name).expanduser())
        if part and folder.resolve() == workdir.resolve():
            wanted.append(part)
    fetch_for_reading(url, workdir, wanted)
    (workdir / "checkpoints").mkdir(exist_ok=True)  # by which an export is known to lie in a run, and gets its settings


def fetch_for_reading(url: str, workdir: Path, wanted: Collection[str]) -> None:
    """Fetches the run's settings and metrics, and the `wanted` files or folders, of which one may be `NEWEST`."""

    def choose(index: Index) -> list[str]:
        newest = [f"checkpoints/{number}" for number in index.checkpoints[:1] if NEWEST in wanted]
        starts = tuple(f"{name}/" for name in (*wanted, *newest, "random_model"))
        names = [name for name in index.files if "/" not in name or f"{name}/".startswith(starts)]
        return [name for name in names if name.split("/")[2:3] not in (["optimiser"], ["reference"])]

    store = open_store(url, workdir)
    if not (index := read_index(store)):
        raise UserError(f"The mirror {store.name} holds no run.")
    for number in map(layout.checkpoint_number, wanted):
        if number not in (None, *index.checkpoints) and not (workdir / "checkpoints" / str(number)).is_dir():
            held = ", ".join(map(str, reversed(index.checkpoints))) or "none"
            raise UserError(f"The mirror {store.name} has no checkpoint {number}. It has: {held}.")
    _update(store, workdir, index, choose, is_whole=False, wanted=wanted)


def _update(
    store: Store, workdir: Path, index: Index, choose: Choice, *, is_whole: bool, wanted: Collection[str] = ()
) -> set[str]:
    check_writable(workdir)
    make_private_folder(workdir)
    with FileLock(workdir / ".mirror.lock"):
        state = LocalState.load(workdir)
        if not _is_behind(store, workdir, index, state):
            return set()
        with locked(workdir):
            damaged = _Download(store, workdir, state).all_of(index, choose, wanted)
            if is_whole:
                (workdir / PARTIAL_MARKER).unlink(missing_ok=True)
            return damaged


def _is_behind(store: Store, workdir: Path, index: Index, state: LocalState) -> bool:
    """Whether the mirror has more of the run than the work folder. It refuses a folder with another run."""
    last_beat = read_record(store, WRITER, Heartbeat)
    wrote_last = bool(last_beat and last_beat.writer == state.writer)
    ours = max((int(folder.name) for folder in checkpoint_folders(workdir)), default=0)
    theirs = max(index.checkpoints, default=0)
    if index.run != state.run and not wrote_last:
        if ours:
            raise UserError(
                f"The mirror {store.name} holds another run than {workdir}. "
                "Choose an empty prefix as --mirror, or an empty --workdir to go on with the mirror's run."
            )
        check_own_files(workdir)
    return (workdir / PARTIAL_MARKER).exists() or theirs > ours or (theirs == ours and not wrote_last)


class _Download:
    def __init__(self, store: Store, workdir: Path, state: LocalState) -> None:
        self._store = store
        self._workdir = workdir
        self._state = state

    def all_of(self, index: Index, choose: Choice, wanted: Collection[str]) -> set[str]:
        """Fetches the chosen files, and returns the parts that it left out as damaged.

        A checkpoint that the mirror has dropped may be the last copy. So it stays until another has arrived whole,
        and for as long as it is `wanted`.
        """
        here = [int(folder.name) for folder in checkpoint_folders(self._workdir)]
        only_here = [f"checkpoints/{number}" for number in here if number not in index.checkpoints]
        for _ in range(_ATTEMPTS):
            names = choose(index)
            failed = self._fetch(index, names, spared=only_here)
            newer = (failed and read_index(self._store)) or index
            if all(newer.files.get(name) == index.files[name] for name in failed):
                damaged = self._drop_damaged(names, failed)
                if layout.checkpoint_numbers(names):
                    self._remove_outdated(index, spared=set(only_here) & set(wanted))
                return damaged
            index = newer
        raise UserError(f"The run at {self._store.name} replaces its files faster than they are fetched. Try again.")

    def _fetch(self, index: Index, names: list[str], spared: Collection[str]) -> list[str]:
        """Returns the names whose objects are missing, or have another content."""
        state, workdir = self._state, self._workdir
        due = [name for name in names if not state.matches(name, workdir / name, index.files[name])]
        due.sort(key=lambda name: index.files[name].size)  # a live run replaces its small files soonest
        if due:
            size = sum(index.files[name].size for name in due)
            logger.info("Fetching %s MiB from the mirror %s.", f"{size / 2**20:,.1f}", self._store.name)
            (workdir / PARTIAL_MARKER).touch()
        state.url, state.run = self._store.name, index.run
        state.save(workdir)
        self._remove_outdated(index, spared)
        self._remove_replaced_exports(index, due)
        try:
            arrived = in_parallel(lambda name: self._fetch_file(name, index.files[name]), due)
        finally:
            state.model_copy(update={"checksums": dict(state.checksums)}).save(workdir)  # after Ctrl-C threads go on
        failed = [name for name in due if not arrived[name]]
        for name in failed:
            self._remove_empty_folders(name)
        return failed

    def _fetch_file(self, name: str, entry: Entry) -> bool:
        path = self._workdir / name
        partial = path.with_name(f".{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._store.download(entry.key(name), partial)
            if is_whole := self._state.matches(name, partial, entry):
                os.replace(partial, path)
            return is_whole
        except Missing:
            return False
        finally:
            partial.unlink(missing_ok=True)

    def _remove_outdated(self, index: Index, spared: Collection[str]) -> None:
        """Removes the files that the mirror has dropped, unless they were changed here or their part is `spared`."""
        dropped = [name for name in self._state.checksums if name not in index.files]
        for name in [name for name in dropped if layout.part_of(name) not in spared]:
            stamp, _ = self._state.checksums.pop(name)
            if (path := self._workdir / name).is_file() and stamp_of(path.stat()) == stamp:
                self._remove(name)

    def _remove_replaced_exports(self, index: Index, due: list[str]) -> None:
        """Removes the old files of each export that gets new weights, so that it never holds two models' at once.

        That includes a merged model from `mtgrpo export`, which would be loaded in place of a newer adapter.
        """
        for export in {str(layout.part_of(name)) for name in due if name.endswith(".safetensors")}:
            for name in layout.files_in(self._workdir, export):
                if name in due or (layout.is_of_whole_model(name) and name not in index.files):
                    self._remove(name)

    def _drop_damaged(self, names: list[str], failed: list[str]) -> set[str]:
        damaged = {str(layout.part_of(name)) for name in failed}
        checkpoints = {layout.part_of(name) for name in names if layout.checkpoint_number(name) is not None}
        for name in names:
            if layout.part_of(name) in damaged and layout.is_folder(str(layout.part_of(name))):
                self._remove(name)
        if checkpoints and checkpoints <= damaged:
            raise UserError(
                f"The mirror {self._store.name} is damaged: files of {', '.join(sorted(map(str, checkpoints)))} are "
                "missing or have been changed."
            )
        if damaged:
            listed = ", ".join(sorted(damaged)[:5]) + f" and {len(damaged) - 5} more" * (len(damaged) > 5)
            logger.warning("Left out, since it is missing or damaged in the mirror: %s.", listed)
        return damaged

    def _remove(self, name: str) -> None:
        (self._workdir / name).unlink(missing_ok=True)
        self._remove_empty_folders(name)

    def _remove_empty_folders(self, name: str) -> None:
        """Removes those that a file would lie in. A checkpoint's empty folder would pass for a damaged checkpoint."""
        for parent in Path(name).parents[:-1]:
            folder = self._workdir / parent
            if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()
