"""Which of a work folder's files are mirrored, and which of them belong together.

A part is a file, or a folder that counts only as a whole, such as `checkpoints/12`. Names are relative, with slashes.
Only what training writes is mirrored, since a work folder may also hold a user's own files, and secrets among them.
"""

import re
from collections.abc import Iterable
from pathlib import Path

METRICS, SUMMARY, EXPORT = "metrics.jsonl", "summary.json", "export"

_FOLDER = re.compile(r"checkpoints/[0-9]+|export|export_best|earlier_best/[0-9]+|random_model")
_IN_FOLDER = re.compile(f"({_FOLDER.pattern})/")
_EPISODES = re.compile(r"(?:episodes|eval)/step_([0-9]+)\.jsonl")
_LOG = re.compile(r"tensorboard/.+|servers/[^/]+\.log(\.1)?|vllm/[^/]+\.log")
_RECORD = re.compile(
    r"(config|config_until_[0-9]+|summary|eval_scoring|tool_calls|tilings|wandb/run)\.json|metrics\.jsonl|train\.log"
)
_REMOVED_BY_RUNS = re.compile(r"checkpoints/.+|config_until_.+|summary\.json|tensorboard/events\..+")
_WHOLE_MODEL = re.compile(r"(export|export_best)/(model(-[0-9]+)?\.safetensors(\.index\.json)?|config\.json)")
# Where the parts above may lie.
_PLACES = (
    *("*", "checkpoints/*", "earlier_best/*", "episodes/*", "eval/*"),
    *("tensorboard/**/*", "servers/*", "vllm/*.log", "wandb/run.json"),
)


def part_of(name: str) -> str | None:
    """Returns the part that a file belongs to, or None if it is not mirrored.

    That includes hidden files, which are unfinished ones, and each name that would lead out of the work folder.
    """
    if any(not word or word.startswith(".") for word in name.split("/")):
        return None
    if "\\" in name or not name.isprintable() or ".sagemaker-upload" in name:
        return None
    if folder := _IN_FOLDER.match(name):
        return folder[1]
    return name if any(pattern.fullmatch(name) for pattern in (_RECORD, _EPISODES, _LOG)) else None


def is_folder(part: str) -> bool:
    return bool(_FOLDER.fullmatch(part))


def is_log(part: str) -> bool:
    """Whether it may be large, grows all the time, and is not needed for resuming."""
    return bool(_LOG.fullmatch(part))


def is_removed_by_runs(name: str) -> bool:
    """Whether a run removes such files. Others stay in the mirror if a user removes them to free the disk."""
    return bool(_REMOVED_BY_RUNS.fullmatch(name))


def is_of_whole_model(name: str) -> bool:
    """Whether it is one of the files by which an export is loaded as a whole model, and not as an adapter."""
    return bool(_WHOLE_MODEL.fullmatch(name))


def checkpoint_number(name: str) -> int | None:
    """Takes a checkpoint, or a file in one."""
    found = re.match(r"checkpoints/([0-9]+)(/|$)", name)
    return int(found[1]) if found else None


def checkpoint_numbers(names: Iterable[str]) -> list[int]:
    """Returns the checkpoints that these files are in, newest first."""
    return sorted({number for number in map(checkpoint_number, names) if number is not None}, reverse=True)


def episodes_step(name: str) -> int | None:
    found = _EPISODES.fullmatch(name)
    return int(found[1]) if found else None


def parts_in(workdir: Path) -> list[str]:
    paths = {path.relative_to(workdir).as_posix(): path for place in _PLACES for path in workdir.glob(place)}
    folders = [name for name, path in paths.items() if is_folder(name) and path.is_dir()]
    return sorted(folders + [name for name, path in paths.items() if part_of(name) == name and path.is_file()])


def files_in(workdir: Path, folder: str) -> list[str]:
    names = (path.relative_to(workdir).as_posix() for path in (workdir / folder).rglob("*") if path.is_file())
    return sorted(filter(part_of, names))


def split_path(path: Path) -> tuple[Path, str | None]:
    """Returns the work folder that a path is or lies in, and its part: for `a/export/adapter`, `a` and `export`."""
    inner = path.parent if path.name == "adapter" else path
    for workdir in inner.parents[:2]:
        if is_folder(part := inner.relative_to(workdir).as_posix()):
            return workdir, part
    return path, None
