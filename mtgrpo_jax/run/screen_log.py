"""What `mtgrpo screen` has played so far, so that the same command goes on after a stop."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.old_formats import stored_format
from mtgrpo_jax.run.provenance import TRAINING, Provenance, identity
from mtgrpo_jax.system.files import write_text, writing_to
from mtgrpo_jax.tasks import fingerprint

FORMAT = 1
FILE_NAME = "played.jsonl"

# What a run depends on, but not the episodes of one task. The rest of a run's identity must stay the same.
_ONLY_FOR_TRAINING = (
    *("algo.", "optim.", "sft.", "teacher.", "train.", "model.lora_", "data.shuffle", "data.retire_after"),
    *("rollout.max_prompt_tokens", "rollout.max_staleness"),
)


class TaskScore(NamedTuple):
    row: int  # among the training tasks
    successes: int | None  # None where no rule of success applies
    mean_reward: float
    best_reward: float
    can_teach: bool  # its rewards differ


class ScreenLog:
    """A file whose first line says how the tasks are played. Each further line is a `TaskScore`."""

    def __init__(self, folder: Path, run: Provenance, schemas: Sequence[Any]) -> None:
        self._path = folder / FILE_NAME
        settings = _settings(run, schemas)
        earlier, self.scores = self._read()
        if not self.scores:
            write_text(self._path, json.dumps({"format": FORMAT, "settings": settings}) + "\n")
        elif changes := [name for name in settings | earlier if settings.get(name) != earlier.get(name)]:
            raise UserError(
                f"{folder} has the scores of {len(self.scores):,} tasks that were played in another way. What has "
                f"changed: {', '.join(changes)}. Choose another --output, or remove this one and that folder."
            )

    def add(self, scores: Iterable[TaskScore]) -> None:
        new = {score.row: score for score in scores}
        with writing_to(self._path), self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(score._asdict()) + "\n" for score in new.values())
        self.scores |= new

    def _read(self) -> tuple[dict[str, Any], dict[int, TaskScore]]:
        content = self._path.read_bytes() if self._path.exists() else b""
        whole = content[: content.rfind(b"\n") + 1]
        if not whole:
            return {}, {}
        os.truncate(self._path, len(whole))  # a kill may have left half a line
        try:
            header, *lines = map(json.loads, whole.splitlines())
            stored_format(header, FORMAT, self._path)
            return dict(header["settings"]), {line["row"]: TaskScore(**line) for line in lines}
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UserError(f"{self._path} is damaged. Remove its folder to start again.") from None


def _settings(run: Provenance, schemas: Sequence[Any]) -> dict[str, Any]:
    """All that a task's score depends on, under the names that messages give it. Secrets count only in digests."""
    found = identity(run)
    found |= {"the tasks": found.pop("data.train")} | found.pop(TRAINING)
    found = {name: value for name, value in found.items() if not name.startswith(_ONLY_FOR_TRAINING)}
    found["--samples"] = found.pop("rollout.group_size")
    return found | {
        "algo.advantage": run.config.algo.advantage,
        "the rule of success": run.code["success"],
        "the tools": fingerprint(schemas),
        "the model's files": [_saving_times(name) for name in (run.config.model.name, run.config.model.init_from)],
    }


def _saving_times(name: str) -> list[int]:
    """When the weights in a folder were saved. A run replaces its exports, so the name alone does not tell."""
    found = locate(name)
    if found.checkpoint:
        files = [*found.checkpoint.glob("manifest/*")]
    else:
        files = [*found.path.glob("*.safetensors"), *found.path.glob("adapter/*.safetensors")] if name else []
    return [file.stat().st_mtime_ns for file in sorted(files)]
