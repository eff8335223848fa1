"""Orbax checkpoints: saved atomically in the background, checked on reading, and free of any mesh."""

import json
import logging
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from mtgrpo_jax.config import Config
from mtgrpo_jax.distributed.coordination import gather, on_each_host
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.learn import offload, step
from mtgrpo_jax.learn.step import TrainState
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.old_formats import CHECKPOINT_FORMAT
from mtgrpo_jax.run.progress import Damaged, Progress, read_manifest
from mtgrpo_jax.run.pruning import prune_checkpoints
from mtgrpo_jax.run.workdir import SAVED_MARKER

logger = logging.getLogger(__name__)

# TensorStore's codes for data that is missing or cannot be decoded, and its words for a failed system call.
_BAD_DATA = re.compile(r"\b(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|FAILED_PRECONDITION):")
_SYSTEM_ERROR = re.compile(r"OS error (?!2:)\d+")  # 2 is a missing file
Restored = tuple[Progress, TrainState, Weights | None]  # the last is the reference


class SaveFailed(UserError):
    """Nothing more is saved after it."""


class CheckpointStore:
    def __init__(self, workdir: Path, keep: int) -> None:
        self._workdir = workdir.resolve()
        self._keep = keep
        arrays: Any = {part: _handler() for part in ("trained", "optimiser", "reference")}
        self._saver = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(manifest=ocp.JsonCheckpointHandler(), **arrays)
        )
        self._saving: Path | None = None

    def exist(self) -> bool:
        return bool(checkpoint_folders(self._workdir))

    def save(self, spec: ModelSpec, state: TrainState, reference: Weights | None, progress: Progress) -> None:
        """Returns once the weights are copied to the host. Older checkpoints go only when this one is whole."""
        self.wait()
        parts = {"trained": state.trained, "optimiser": _named(state.optimiser)}
        if reference is not None and progress.grpo_step:
            parts["reference"] = reference
        manifest = {
            "format": CHECKPOINT_FORMAT,
            "progress": progress.record(),
            "dtype": spec.dtype.name,
            "parts": {part: _describe(arrays) for part, arrays in parts.items()},
        }
        parts = jax.tree.map(_safe_from_updates, parts)
        items = {part: ocp.args.PyTreeSave(arrays) for part, arrays in parts.items()}
        self._saving = self._workdir / "checkpoints" / str(progress.number)
        # Asked first, since writes that fail halfway make Orbax's threads print tracebacks.
        disk, needed = shutil.disk_usage(self._workdir), sum(array.nbytes for array in jax.tree.leaves(parts))
        if disk.total and disk.free < needed:
            raise self._failure(OSError(f"No space left for its {needed / 2**20:.0f} MiB"))
        try:
            self._saver.save(self._saving, args=ocp.args.Composite(manifest=ocp.args.JsonSave(manifest), **items))
        except Exception as error:
            raise self._failure(error) from error

    def wait(self) -> None:
        if self._saving is None:
            return self._prune()  # one that was spared for its upload may go by now
        try:
            self._saver.wait_until_finished()
        except Exception as error:
            raise self._failure(error) from error
        self._saving = None
        self._prune()
        (self._workdir / SAVED_MARKER).touch()

    def restore(self, spec: ModelSpec, config: Config) -> Restored:
        """Reads the newest checkpoint that is whole. Damaged newer ones are renamed, not removed."""
        damaged: dict[Path, str] = {}
        for folder in checkpoint_folders(self._workdir):
            try:
                restored = _restore(folder, spec, config)
            except Damaged as error:
                damaged[folder] = _brief(error)
                continue
            gather(None)  # no folder is renamed while another host reads it
            for bad, cause in damaged.items():
                logger.warning("The checkpoint %s is damaged (%s). Going on from %s.", bad, cause, folder.name)
                if jax.process_index() == 0:
                    bad.rename(bad.with_name(f"damaged_{bad.name}_{int(time.time())}"))
            self._prune()
            return restored
        bad, cause = next(iter(damaged.items()))
        raise UserError(f"The checkpoint {bad} is damaged ({cause}), and no older one is whole. Use another --workdir.")

    def _prune(self) -> None:
        if jax.process_index() == 0:
            prune_checkpoints(self._workdir, self._keep)

    def _failure(self, error: Exception) -> SaveFailed:
        folder, self._saving = self._saving, None
        free = shutil.disk_usage(self._workdir).free / 2**20
        self._prune()
        return SaveFailed(
            f"The checkpoint {folder} could not be saved, with {free:.0f} MiB free on its disk: {_brief(error)}. "
            "Earlier checkpoints are untouched, and the same command goes on from the last one."
        )


def checkpoint_size(state: TrainState, reference: Weights | None) -> int:
    """The most bytes that a checkpoint takes on disk: its arrays, and room for its metadata and small files."""
    arrays = sum(array.nbytes for array in jax.tree.leaves([state.trained, state.optimiser, reference]))
    return arrays + arrays // 100 + 2**20


def read_part(folder: Path, part: str, like: dict[str, Any]) -> Weights:
    """Reads a checkpoint's arrays in their saved types, sharded as in `like`. Those that `like` lacks are left out."""
    saved = read_manifest(folder)["parts"][part]
    wanted = {
        name: jax.ShapeDtypeStruct(like[name].shape, jnp.dtype(about["dtype"]), sharding=like[name].sharding)
        for name, about in saved.items()
        if name in like
    }
    how = ocp.checkpoint_utils.construct_restore_args(wanted)
    request = ocp.args.PyTreeRestore(wanted, how, partial_restore=True)

    def read() -> Weights:
        try:  # the bare handler, since a Checkpointer ends with a barrier that a host which has failed would skip
            return _handler().restore(epath.Path(folder.resolve() / part), args=request)
        except (jax.errors.JaxRuntimeError, MemoryError):
            raise
        except Exception as error:
            _silence_abandoned_reads()
            if _is_damage(error):
                raise Damaged(f"{part}: {_brief(error)}") from error
            raise UserError(
                f"{folder / part} could not be read, and stays as it is: {_brief(error.__cause__ or error)}."
            ) from error

    try:
        arrays = on_each_host(read)  # each reads only its own shards
    except UserError as error:
        if any(gather(isinstance(error, Damaged))):
            raise Damaged(str(error)) from error
        raise
    for name, about in _describe(arrays).items():
        if about != saved[name]:
            raise Damaged(f"{part}/{name} does not match its checksum")
    return arrays


def _handler() -> Any:
    """Returns a handler that writes no per-process metadata. Orbax would take SageMaker's marker files for those."""
    arrays = ocp.type_handlers.ArrayHandler(array_metadata_store=None)
    return ocp.PyTreeCheckpointHandler(
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    )


def _is_damage(error: BaseException) -> bool:
    """Whether a read failed because of what the files hold, and not because of a lost mount or a permission, say."""
    if isinstance(error, FileNotFoundError | json.JSONDecodeError | UnicodeError):
        return True
    if _BAD_DATA.search(str(error)):
        return not _SYSTEM_ERROR.search(str(error))
    return error.__cause__ is not None and _is_damage(error.__cause__)


def _silence_abandoned_reads() -> None:
    """When one read fails, Orbax leaves the others waiting, and each raises whenever it is collected."""
    report = sys.unraisablehook

    def hook(lost: Any) -> None:
        module = lost.exc_traceback.tb_frame.f_globals.get("__name__", "") if lost.exc_traceback else ""
        if not module.startswith("orbax."):
            report(lost)

    sys.unraisablehook = hook


def _restore(folder: Path, spec: ModelSpec, config: Config) -> Restored:
    progress = Progress.from_record(read_manifest(folder)["progress"])
    shapes, optimiser = step.state_shapes(spec, config.optim)
    trained, moments = read_part(folder, "trained", shapes), read_part(folder, "optimiser", _named(optimiser))
    if missing := (shapes.keys() - trained.keys()) | (_named(optimiser).keys() - moments.keys()):
        raise UserError(f"{folder} is of another model than model.name has now: it has no {min(missing)}.")
    optimiser = jax.tree.unflatten(jax.tree.structure(optimiser), [moments[name] for name in _named(optimiser)])
    reference = read_part(folder, "reference", shapes) if progress.grpo_step and config.algo.kl_coef else None
    return progress, TrainState(trained, optimiser), reference


def _safe_from_updates(array: jax.Array) -> jax.Array:
    """Copies an array that is in host memory. Orbax would keep its very buffer, which the next update overwrites."""
    if array.sharding.memory_kind == offload.HOST:
        return offload.to_host(offload.to_device(array)).block_until_ready()
    return jnp.copy(array) if next(iter(array.devices())).platform == "cpu" else array


def _named(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def _describe(arrays: Weights) -> dict[str, dict[str, Any]]:
    offloaded = {name for name, array in arrays.items() if array.sharding.memory_kind == offload.HOST}
    sums = jax.device_get(_checksums({name: array for name, array in arrays.items() if name not in offloaded}))
    for name in sorted(offloaded):  # the devices may have room for only one at a time
        sums[name] = jax.device_get(_checksums(offload.to_device(arrays[name])))
    return {name: {"dtype": array.dtype.name, "checksum": int(sums[name])} for name, array in arrays.items()}


@jax.jit
def _checksums(arrays: Any) -> Any:
    """A sum of integers, which wraps round and so is the same in any order and on any mesh."""
    return jax.tree.map(lambda x: x.view(f"uint{8 * x.dtype.itemsize}").sum(dtype=jnp.uint32), arrays)


def _brief(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")
