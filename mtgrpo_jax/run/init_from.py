"""`model.init_from`: starting a new run from an earlier run's weights or from a PEFT adapter."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files.load import check_adapter, load_adapter
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.run.checkpoints import read_part
from mtgrpo_jax.run.model_names import check_base
from mtgrpo_jax.run.progress import (
    Damaged,
    checkpoint_folders,
    differences,
    model_identity,
    read_manifest,
    resolved_targets,
)
from mtgrpo_jax.system.files import read_json

logger = logging.getLogger(__name__)


def find_start(config: Config, targets: Sequence[str] | None = None) -> Path:
    """The adapter's or checkpoint's folder, once it is known to fit the settings.

    `targets` are `spec.lora_targets`: those of `model.lora_targets` that name something in this architecture.
    """
    path, ours = Path(config.model.init_from).expanduser(), model_identity(config)
    for folder in (path, path / "adapter"):
        if (folder / "adapter_config.json").is_file():
            targets = resolved_targets(ours) if targets is None else targets
            check_adapter(folder, rank=config.model.lora_rank, alpha=ours["model.lora_alpha"], targets=targets)
            base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
            if folder.name == "adapter" and str(folder.resolve().parent) == ours["model.name"] != base:
                raise UserError(f"model.name is an export that has {folder} merged in. Unset model.init_from.")
            if base and base != ours["model.name"]:
                logger.warning(
                    "The adapter %s was trained on %s, but model.name is %s.", folder, base, config.model.name
                )
            return folder
    for folder in (path, *checkpoint_folders(path)):
        if (folder / "manifest").is_dir():
            theirs = read_manifest(folder)["progress"]["identity"]
            if needed := [f"{name}={theirs[name]}" for name in differences(theirs, ours)]:
                raise UserError(
                    f"model.init_from: {folder} was trained with {', '.join(needed)}. "
                    "Use the same, or give that run's export folder as model.name instead."
                )
            check_base(folder, theirs, config.seed)
            if (was := theirs.get("model.quantise", "none")) != config.model.quantise:
                logger.warning("%s was trained with model.quantise=%s, so on a slightly different base.", folder, was)
            return folder
    hint = " Give a whole model as model.name." if (path / "config.json").is_file() else ""
    raise UserError(f"model.init_from: {path} holds no checkpoint and no PEFT adapter.{hint}")


def start_weights(folder: Path, spec: ModelSpec) -> Weights:
    if (folder / "adapter_config.json").is_file():
        return load_adapter(spec, folder)
    try:
        weights = read_part(folder, "trained", weight_shapes(spec))
    except Damaged as error:
        raise UserError(f"model.init_from: {folder} is damaged: {error}") from error
    if "embed_tokens.weight" in weights and not spec.architecture.tied_head:
        weights.setdefault("lm_head.weight", weights["embed_tokens.weight"].copy())  # that run had tied them
    return weights
