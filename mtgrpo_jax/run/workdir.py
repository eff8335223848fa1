"""The work folder: whether a run may use it, and its lock."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mtgrpo_jax.errors import URL_AS_MIRROR, UserError, refuse_url
from mtgrpo_jax.system.files import make_private_folder, read_json

SAVED_MARKER = ".has_checkpoints"  # an empty file, which stays if checkpoints/ is removed
PARTIAL_MARKER = ".partly_fetched"  # an empty file, while the folder has only some of a mirror's files

# What a run replaces or removes.
_OUTPUTS = ("config.json", "summary.json", "metrics.jsonl", "checkpoints", "episodes", "eval", "export", "export_best")


def check_usable(workdir: Path) -> None:
    refuse_url(workdir, "The work folder", remedy=URL_AS_MIRROR)
    if (workdir / PARTIAL_MARKER).exists():
        raise UserError(
            f"{workdir} holds only a part of a mirrored run. Give that run's --mirror, which fetches the rest, or "
            "choose another --workdir."
        )
    check_own_files(workdir)


def check_own_files(workdir: Path) -> None:
    """Refuses a folder in which a run would replace files that are not its own, or results that it cannot resume."""
    if any(path.parent.name.isdigit() for path in workdir.glob("checkpoints/*/manifest")):
        return
    config, summary = (_object_in(workdir / name) for name in ("config.json", "summary.json"))
    is_our_config = {"format", "model", "algo"} <= config.keys()
    if not (is_our_config and (workdir / "train.log").is_file()):
        paths = (workdir / name for name in _OUTPUTS if not (name == "config.json" and is_our_config))
        if found := [path.name for path in paths if path.is_file() or any(path.glob("*"))]:
            raise UserError(
                f"{workdir} is not the work folder of a run, and training there would replace its "
                f"{', '.join(found)}. Choose another --workdir."
            )
        return
    # A run that was killed before its first checkpoint was whole starts anew. One that is further on once had one.
    every = config.get("checkpoint", {}).get("every")
    is_past_a_checkpoint = bool(every) and (workdir / "episodes" / f"step_{2 * every + 1:06d}.jsonl").exists()
    is_past_a_checkpoint |= (workdir / SAVED_MARKER).exists() and not any(workdir.glob("checkpoints/*"))
    if summary.get("sft_steps") or summary.get("grpo_steps") or is_past_a_checkpoint:
        raise UserError(
            f"{workdir} holds a run's results but none of its checkpoints, so training there would start anew and "
            "replace them. Choose another --workdir, or put checkpoints/ back."
        )


def check_writable(workdir: Path) -> None:
    if not ((found := nearest_existing(workdir)).is_dir() and os.access(found, os.W_OK)):
        raise UserError(f"The work folder {workdir} cannot be written, because of {found}. Choose another --workdir.")


def nearest_existing(path: Path) -> Path:
    """The path itself, or the deepest of its parents that exists."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.exists(each))


def _object_in(path: Path) -> dict[str, Any]:
    with contextlib.suppress(UserError):
        if isinstance(found := read_json(path), dict):
            return found
    return {}


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """The system holds the lock, so a killed run leaves none behind."""
    make_private_folder(workdir)
    try:
        held = FileLock(workdir / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another run is using {workdir}. Stop it, or choose another --workdir.") from None
    with held:
        yield
