"""How far a run has come, as each checkpoint's manifest stores it. Nothing here loads JAX."""

import contextlib
import dataclasses
import json
import zlib
from datetime import date
from pathlib import Path
from typing import Any

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.old_formats import upgrade_manifest
from mtgrpo_jax.rollout.collector import Cursor
from mtgrpo_jax.rollout.curriculum import packed, unpacked


class Damaged(UserError):
    """A checkpoint's file is missing, or does not hold what was written."""


@dataclasses.dataclass
class Progress:
    """All randomness is a function of the seed and these numbers, so there is no generator to store."""

    identity: dict[str, Any]  # what the run was trained on: see provenance.py
    began: str = dataclasses.field(default_factory=lambda: date.today().isoformat())  # some templates print the day
    sft_step: int = 0
    sft_position: int = 0
    grpo_step: int = 0
    cursor: Cursor = dataclasses.field(default_factory=Cursor)  # stored as "place"
    tools: dict[str, Any] | None = None
    environment: Any = None  # what `Environment.state` gave

    @property
    def number(self) -> int:
        """The name of its checkpoint."""
        return self.sft_step + self.grpo_step

    def __str__(self) -> str:
        return f"GRPO step {self.grpo_step}" if self.grpo_step else f"SFT step {self.sft_step}"

    def record(self) -> dict[str, Any]:
        record = dataclasses.asdict(self)
        record["place"] = record.pop("cursor")._asdict() | {"streaks": packed(self.cursor.streaks)}
        return record

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Progress":
        fields = dict(record)
        cursor = fields.pop("place")
        try:
            streaks = unpacked(cursor["streaks"])
        except (ValueError, zlib.error) as error:
            raise Damaged(f"the curriculum's record cannot be read: {error}") from error
        return cls(**fields, cursor=Cursor(**cursor | {"streaks": streaks}))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Returns the checkpoint's manifest in today's format."""
    path = checkpoint / "manifest" / "metadata"
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise Damaged(f"{path} cannot be read: {error}") from error
    if isinstance(manifest, dict) and "format" in manifest:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return upgrade_manifest(manifest, checkpoint)
    raise Damaged(f"{path} is no manifest")


def newest_progress(workdir: Path) -> Progress | None:
    for folder in checkpoint_folders(workdir):
        with contextlib.suppress(Damaged, KeyError, TypeError):  # restoring reports the damage
            return Progress.from_record(read_manifest(folder)["progress"])
    return None
