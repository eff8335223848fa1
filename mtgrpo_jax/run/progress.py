"""How far a run has come, as each checkpoint stores it, and whether new settings may go on from there."""

import contextlib
import dataclasses
import json
import tempfile
import zlib
from datetime import date
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config, ModelConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.rollout.collector import Cursor
from mtgrpo_jax.rollout.curriculum import packed, unpacked
from mtgrpo_jax.run.inputs import Inputs, model_source
from mtgrpo_jax.run.provenance import training_digests
from mtgrpo_jax.tasks import fingerprint
from mtgrpo_jax.tasks.mix import MIX_PREFIX

CHECKPOINT_FORMAT = 2  # 2 added "environment" to the progress, and "streaks" to its place
WEIGHTS = "model.weights"  # in an identity: the fingerprint of the base model's files
TRAINING = "training"  # in an identity: `training_digests`, which a run with steps left may change
_TARGETS = "model.lora_targets"
_UNRECORDED = {"model.quantise": "none", "optim.name": "adamw"}  # in checkpoints from before these settings


@dataclasses.dataclass
class Progress:
    """All randomness is a function of the seed and these numbers, so there is no generator to store."""

    identity: dict[str, Any]  # by setting: what must not change
    began: str = dataclasses.field(default_factory=lambda: date.today().isoformat())  # some templates print the day
    sft_step: int = 0
    sft_position: int = 0
    grpo_step: int = 0
    place: Cursor = dataclasses.field(default_factory=Cursor)
    tools: dict[str, Any] | None = None
    environment: Any = None  # what `Environment.state` gave

    @property
    def number(self) -> int:
        """The name of its checkpoint."""
        return self.sft_step + self.grpo_step

    def __str__(self) -> str:
        return f"GRPO step {self.grpo_step}" if self.grpo_step else f"SFT step {self.sft_step}"

    def record(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"place": self.place._asdict() | {"streaks": packed(self.place.streaks)}}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Progress":
        progress, place = cls(**record), Cursor(**record["place"])
        try:
            streaks = unpacked(record["place"].get("streaks", ""))
        except (ValueError, zlib.error) as error:
            raise Damaged(f"the curriculum's record cannot be read: {error}") from error
        return dataclasses.replace(progress, place=place._replace(streaks=streaks))


def checkpoint_folders(workdir: Path) -> list[Path]:
    """Newest first. A save gets its plain number as a name only once it is complete."""
    folders = (folder for folder in (workdir / "checkpoints").glob("*") if folder.name.isdigit())
    return sorted(folders, key=lambda folder: -int(folder.name))


class NewerFormat(UserError):
    """Not damage, so no older checkpoint may be used in its place."""


class Damaged(UserError):
    """A checkpoint's file is missing, or does not hold what was written."""


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path := folder / "manifest" / "metadata").read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise Damaged(f"{path} cannot be read: {error}") from error
    if not (isinstance(manifest, dict) and "format" in manifest):
        raise Damaged(f"{path} is no manifest")
    if manifest["format"] not in range(1, CHECKPOINT_FORMAT + 1):
        raise NewerFormat(
            f"{folder} has format {manifest['format']}, which this release cannot read. Upgrade mtgrpo_jax."
        )
    return manifest


def newest_progress(workdir: Path) -> Progress | None:
    for folder in checkpoint_folders(workdir):
        try:
            return Progress.from_record(read_manifest(folder)["progress"])
        except NewerFormat:
            raise
        except (UserError, KeyError, TypeError):
            continue  # restoring reports the damage
    return None


def as_trained(source: ModelSource, workdir: Path) -> ModelSource:
    """The model in the form that the work folder's checkpoints have, where releases differ in how they read it."""
    for folder in checkpoint_folders(workdir):
        with contextlib.suppress(UserError, KeyError, TypeError):  # restoring reports the damage
            return source.as_trained(read_manifest(folder)["parts"]["trained"])
    return source


def check_base_weights(identity: dict[str, Any], source: ModelSource) -> None:
    """Refuses other weights than those that a checkpoint was trained on. Older checkpoints do not say which."""
    if identity.get(WEIGHTS) and source.fingerprint() != identity[WEIGHTS]:
        raise UserError(
            f"The checkpoint was trained on other base weights than {identity['model.name']} has now. "
            "Put the earlier ones back, or give that run's export as model.name in another --workdir."
        )


def model_identity(config: Config) -> dict[str, Any]:
    """What gives the trained weights their meaning."""
    model, folder = config.model, Path(config.model.name).expanduser()
    return {
        "model.name": str(folder.resolve()) if folder.is_dir() else model.name,
        "model.lora_rank": model.lora_rank,
        "model.lora_alpha": model.alpha if model.lora_rank else None,
        "model.lora_targets": sorted(model.lora_targets) if model.lora_rank else None,
    }


def start_identity(config: Config) -> dict[str, Any]:
    start = config.model.init_from
    return model_identity(config) | {"model.init_from": start and str(Path(start).expanduser().resolve())}


def identity(inputs: Inputs) -> dict[str, Any]:
    config = inputs.config
    return start_identity(config) | {
        "model.quantise": config.model.quantise,
        "optim.name": config.optim.name,
        "seed": config.seed,
        "data.shuffle": config.data.shuffle,
        "algo.advantage": "gae" if config.algo.advantage == "gae" else "without a value head",
        "algo.kl_coef": "above 0" if config.algo.kl_coef else "0",
        "data.train": inputs.tasks.fingerprint() if inputs.tasks else None,
        "sft.data": fingerprint(inputs.all_conversations) if inputs.all_conversations else None,
        TRAINING: training_digests(inputs),
    }


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The settings of the identity `now` that had other values. LoRA targets count only if the model has them."""
    names = [name for name in now if name in was and was[name] != now[name]]
    if "model.name" not in names and _TARGETS in names and was[_TARGETS] and now[_TARGETS]:
        with contextlib.suppress(UserError):
            if resolved_targets(now | {_TARGETS: was[_TARGETS]}) == resolved_targets(now):
                names.remove(_TARGETS)
    return names


def resolved_targets(identity: dict[str, Any]) -> list[str]:
    """Those of an identity's LoRA targets that its model has."""
    with tempfile.TemporaryDirectory() as scratch:
        source = model_source(Config(model=ModelConfig(name=identity["model.name"])), Path(scratch))
    return sorted(source.architecture.lora_targets(identity[_TARGETS] or ()))


def check_resumable(saved: Progress, wanted: dict[str, Any], sft_steps: int) -> None:
    wanted = _UNRECORDED | wanted
    free = {TRAINING} if saved.grpo_step else {TRAINING, "data.train", "algo.kl_coef"}
    free |= {name for name in ("data.train", "sft.data") if wanted[name] is None}  # that phase is skipped now
    if wanted["algo.kl_coef"] == "0":
        free.add("algo.kl_coef")  # a reference can be dropped, but not made up later
    if saved.grpo_step or sft_steps <= saved.sft_step:
        free.add("sft.data")
    was = _UNRECORDED | saved.identity
    changes = [_change(name, was[name], wanted[name]) for name in differences(was, wanted) if name not in free]
    if saved.grpo_step and sft_steps > saved.sft_step:
        changes.append(f"sft.steps (was {saved.sft_step}, now {sft_steps}, and GRPO has begun)")
    if changes:
        raise UserError(
            f"This work folder has a checkpoint that cannot go on with a change of {', '.join(changes)}. "
            "Undo that, or choose another --workdir; model.init_from starts a new run from this one's weights."
        )


def _change(name: str, was: Any, now: Any) -> str:
    if name == "data.train" and any(str(each).startswith(MIX_PREFIX) for each in (was, now)):
        return "the content, order or weights of the sources in data.mix"
    return f"the content of {name}" if name in ("data.train", "sft.data") else f"{name} (was {was}, now {now})"
