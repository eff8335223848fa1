"""`model.init_from`: starting a new run from an earlier run's weights or from a PEFT adapter."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files.adapter_overrides import adapters_yarn_factor
from mtgrpo_jax.model.files.load import check_adapter, load_adapter
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.run.checkpoints import read_part
from mtgrpo_jax.run.model_names import check_base
from mtgrpo_jax.run.progress import Damaged, read_manifest
from mtgrpo_jax.run.provenance import differences, model_identity

logger = logging.getLogger(__name__)


def find_start(config: Config, targets: Sequence[str]) -> Path:
    """Returns the folder of the adapter or checkpoint, once it is known to fit the settings.

    `targets` are those of `model.lora_targets` that the model has.
    """
    found = locate(config.model.init_from)
    if found.adapter:
        _check_adapter_fits(found.adapter, found.adapter_base, config, targets)
        return found.adapter
    if found.checkpoint:
        _check_checkpoint_fits(found.checkpoint, config)
        return found.checkpoint
    hint = " Give a whole model as model.name." if found.kind == "model" else ""
    raise UserError(f"model.init_from: {found.path} holds no checkpoint and no PEFT adapter.{hint}")


def _check_adapter_fits(folder: Path, base: str, config: Config, targets: Sequence[str]) -> None:
    ours = model_identity(config)
    check_adapter(folder, rank=config.model.lora_rank, alpha=ours["model.lora_alpha"], targets=targets)
    _check_stretch(folder, adapters_yarn_factor(folder), config)
    if base == ours["model.name"]:
        return
    if folder.name == "adapter" and str(folder.resolve().parent) == ours["model.name"]:
        raise UserError(f"model.name is an export that has {folder} merged in. Unset model.init_from.")
    if base:
        logger.warning("The adapter %s was trained on %s, but model.name is %s.", folder, base, config.model.name)


def _check_checkpoint_fits(folder: Path, config: Config) -> None:
    theirs = read_manifest(folder)["progress"]["identity"]
    if needed := [f"{name}={theirs[name]}" for name in differences(theirs, model_identity(config))]:
        raise UserError(
            f"model.init_from: {folder} was trained with {', '.join(needed)}. "
            "Use the same, or give that run's export folder as model.name instead."
        )
    check_base(folder, theirs, config.seed)
    _check_stretch(folder, theirs["model.yarn_factor"], config)
    if (was := theirs["model.quantise"]) != config.model.quantise:
        logger.warning("%s was trained with model.quantise=%s, so on a slightly different base.", folder, was)


def _check_stretch(folder: Path, trained_with: float, config: Config) -> None:
    """A later stage may stretch the model by another factor. One that names none has most likely forgotten it."""
    if trained_with != 1 and config.model.yarn_factor == 1:
        raise UserError(f"model.init_from: {folder} was trained with model.yarn_factor={trained_with:g}. Set that too.")


def start_weights(folder: Path, spec: ModelSpec) -> Weights:
    """Loads the weights in a folder that `find_start` returned."""
    if locate(str(folder)).adapter:
        return load_adapter(spec, folder)
    try:
        weights = read_part(folder, "trained", weight_shapes(spec))
    except Damaged as error:
        raise UserError(f"model.init_from: {folder} is damaged: {error}") from error
    if "embed_tokens.weight" in weights and not spec.architecture.tied_head:
        weights.setdefault("lm_head.weight", weights["embed_tokens.weight"].copy())  # that run had tied them
    return weights
