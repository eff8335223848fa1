"""Removes old checkpoints, but for one that the mirror is still uploading."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from mtgrpo_jax.model.files.locate import checkpoint_folders

_spared: set[Path] = set()


@contextlib.contextmanager
def spared(checkpoint: Path) -> Iterator[None]:
    """Keeps a checkpoint while the body reads it, unless the run needs its disk space."""
    folder = checkpoint.resolve()
    _spared.add(folder)
    try:
        yield
    finally:
        _spared.discard(folder)


def prune_checkpoints(workdir: Path, keep: int) -> None:
    """Also removes what is left of unfinished saves, so none may be under way."""
    for folder in checkpoint_folders(workdir)[keep:]:
        if not (folder.resolve() in _spared and _has_room_to_keep(folder)):
            folder.rename(folder.with_name(f"{folder.name}.removed"))  # so that no half of it looks whole
    for pattern in ("*.removed", "*.orbax-checkpoint-tmp*"):
        for folder in (workdir / "checkpoints").glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)


def _has_room_to_keep(checkpoint: Path) -> bool:
    """Whether the disk holds two more of its size: the next one, and as much again for exports and episodes."""
    disk, size = shutil.disk_usage(checkpoint), sum(path.stat().st_size for path in checkpoint.rglob("*"))
    return disk.free >= 2 * size or not disk.total  # a mounted bucket may report no size
