"""The files of a draft: the training tasks, the held-out ones, the rubric, and a config that joins them."""

import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.run.drafting.conversation import WrittenTask
from mtgrpo_jax.run.workdir import nearest_existing
from mtgrpo_jax.system.files import make_private_folder, whole_file, write_text
from mtgrpo_jax.tasks.json_rows import json_line

_CONFIG = '''\
"""Trains on drafted tasks, with a judge's score as the reward. Change it as you like."""

from pathlib import Path

from mtgrpo_jax import default_config

HERE = Path(__file__).parent


def get_config():
    config = default_config()
{settings}
    return config
'''


class DraftFiles(NamedTuple):
    train: Path
    held_out: Path
    rubric: Path
    config: Path


def draft_files(output: Path) -> DraftFiles:
    """In the folder `output`, or beside it if it names the file of training tasks. None may exist yet."""
    if output.suffix.lower() == ".jsonl":
        endings = ("_test.jsonl", "_rubric.md", "_config.py")
        files = DraftFiles(output, *(output.with_name(output.stem + ending) for ending in endings))
    elif output.suffix and not output.is_dir():
        raise UserError(f"--output must name a folder or a .jsonl file, not {output}.")
    else:
        files = DraftFiles(*(output / name for name in ("train.jsonl", "test.jsonl", "rubric.md", "config.py")))
    if taken := next((path for path in files if path.exists()), None):
        raise UserError(f"{taken} exists. Remove it, or choose another --output.")
    parent = nearest_existing(files.train)
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"{files.train} cannot be written, because of {parent}. Choose another --output.")
    return files


def write_tasks(files: DraftFiles, tasks: Sequence[WrittenTask], model: str, held_out: float, seed: int) -> int:
    """Holds out that share at random, and returns how many it is. Of two or more tasks, each file gets at least one."""
    count = min(max(round(held_out * len(tasks)), 1), len(tasks) - 1) if held_out else 0
    chosen = set(random.Random(seed).sample(range(len(tasks)), count))
    lines: dict[Path, list[bytes]] = {}
    for position, task in enumerate(tasks):
        row = {
            "id": f"draft-{position + 1}",
            "prompt": task.prompt,
            "expected_tools": task.tools,
            "draft_answer": task.answer or None,
            "model_written": True,
            "written_by": model,
        }
        lines.setdefault(files.held_out if position in chosen else files.train, []).append(json_line(row))
    make_private_folder(files.train.parent)
    for path, own in lines.items():
        with whole_file(path, private=True) as file:
            file.writelines(own)
    return count


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    """A `Path` among the values is written relative to the config, so that the files may move together."""

    def as_code(value: Any) -> str:
        if isinstance(value, Path):
            return f"str(HERE / {os.path.relpath(value.parent.resolve() / value.name, path.resolve().parent)!r})"
        return repr(tuple(value) if isinstance(value, list) else value)

    lines = (f"    config.{name} = {as_code(value)}" for name, value in settings.items())
    write_text(path, _CONFIG.format(settings="\n".join(lines)))
