"""From the name of a base model, checkpoint, adapter or export to the settings that load it."""

import logging
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.adapter_files import read_adapter
from mtgrpo_jax.model.files.adapter_overrides import adapters_yarn_factor
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.run.progress import newest_progress, read_manifest
from mtgrpo_jax.run.provenance import WEIGHTS, check_base_weights, differences, start_identity

logger = logging.getLogger(__name__)

BASE = "base"
HELP = (
    "a hub name, export, PEFT adapter, checkpoint or work folder, or `base` for what the config starts from; "
    "default: the work folder's newest checkpoint if it continues the config's model, else base"
)


def usual_model(config: Config, workdir: Path) -> str:
    """Returns the work folder, or `BASE` if it has no checkpoint of the model that the settings name."""
    if not (saved := newest_progress(workdir)):
        return BASE
    if others := differences(saved.identity, start_identity(config)):
        logger.warning(
            "%s was trained with another %s, so it is passed over. To use it: --model %s", workdir, others[0], workdir
        )
    return BASE if others else str(workdir)


def with_model(config: Config, name: str) -> Config:
    """Returns a config that loads the named model. A bad name is refused now, before any other model is scored."""
    if name == BASE:
        return config
    settings = _settings_for(name)
    if config.model.yarn_factor != 1:  # a model may be tried on longer episodes than it was trained on
        settings.pop("model.yarn_factor", None)
    return changed(config, settings)


def _settings_for(name: str) -> dict[str, Any]:
    found = locate(name)
    if found.checkpoint:
        return _checkpoint_settings(found.checkpoint)
    if found.kind == "work folder":
        raise UserError(f"--model: the run in {name} has no checkpoint yet.")
    if found.adapter and found.kind == "adapter":
        return _adapter_settings(found.adapter)  # on the config's model: the adapter may name another machine's folder
    if found.adapter and found.kind == "model":
        return _adapter_settings(found.adapter) | {"model.name": name}  # transformers loads both too
    if found.kind != "random":
        find_model(name)
    settings = {"model.name": name, "model.init_from": ""}
    if found.kind == "export":
        settings["model.quantise"] = "none"  # its adapter was merged into the quantised base
    return settings


def check_base(checkpoint: Path, identity: dict[str, Any], seed: int) -> None:
    """Refuses a checkpoint whose model.name now gives other weights than it was trained on.

    It downloads no weights. A run has done that before it reads model.init_from, and so checks a hub model then.
    """
    name = identity["model.name"]
    if locate(name).kind == "random":
        if identity["model.lora_rank"] and identity["seed"] != seed:
            raise UserError(f"{checkpoint} was trained on the {name} that seed={identity['seed']} makes. Use the same.")
    elif WEIGHTS in identity and (source := find_model(name)).has_weights:
        check_base_weights(identity, source)


def _checkpoint_settings(folder: Path) -> dict[str, Any]:
    trained = read_manifest(folder)["progress"]["identity"]
    check_base(folder, trained, trained["seed"])
    names = ["model.name", "model.quantise", "model.yarn_factor", "model.lora_rank", "model.lora_alpha"]
    if locate(trained["model.name"]).kind == "random":
        names.append("seed")  # which makes such a model
    targets = tuple(trained["model.lora_targets"] or ())
    return {name: trained[name] for name in names} | {"model.lora_targets": targets, "model.init_from": str(folder)}


def _adapter_settings(folder: Path) -> dict[str, Any]:
    rank, alpha, targets = read_adapter(folder)
    lora = {"model.lora_rank": rank, "model.lora_alpha": alpha, "model.lora_targets": tuple(targets)}
    return lora | {"model.init_from": str(folder), "model.yarn_factor": adapters_yarn_factor(folder)}
