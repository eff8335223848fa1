"""From the name of a base model, checkpoint, adapter or export to the settings that load it."""

import logging
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.adapter_files import read_adapter
from mtgrpo_jax.model.files.random_model import PREFIX
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.run.progress import (
    WEIGHTS,
    check_base_weights,
    checkpoint_folders,
    differences,
    newest_progress,
    read_manifest,
    start_identity,
)

logger = logging.getLogger(__name__)

BASE = "base"
HELP = (
    "a hub name, export, PEFT adapter, checkpoint or work folder, or `base` for what the config starts from; "
    "default: the work folder's newest checkpoint if it continues the config's model, else base"
)


def usual_model(config: Config, workdir: Path) -> str:
    """The work folder's, unless the settings name another model than the one that was trained there."""
    if not (saved := newest_progress(workdir)):
        return BASE
    if others := differences(saved.identity, start_identity(config)):
        logger.warning(
            "%s was trained with another %s, so it is passed over. To use it: --model %s", workdir, others[0], workdir
        )
    return BASE if others else str(workdir)


def with_model(config: Config, name: str) -> Config:
    return config if name == BASE else changed(config, _settings(Path(name).expanduser(), name))


def holds_model(folder: Path) -> bool:
    """Whether it has a whole model, and not only an adapter."""
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def _settings(path: Path, name: str) -> dict[str, Any]:
    for folder in (path, *checkpoint_folders(path)):
        if (folder / "manifest").is_dir():
            return _of_checkpoint(folder)
    if (path / "metrics.jsonl").is_file():
        raise UserError(f"--model: the run in {name} has no checkpoint yet.")
    if (path / "adapter_config.json").is_file():
        return _of_adapter(path) | ({"model.name": name} if holds_model(path) else {})  # transformers loads both too
    if not (path / "config.json").is_file() and (path / "adapter" / "adapter_config.json").is_file():
        return _of_adapter(path / "adapter")
    if not name.startswith(PREFIX):
        find_model(name)  # now, and not after the models before it have been scored
    is_export = (path / "adapter").is_dir()  # which was merged into its base as that was quantised
    return {"model.name": name, "model.init_from": ""} | ({"model.quantise": "none"} if is_export else {})


def check_base(checkpoint: Path, identity: dict[str, Any], seed: int) -> None:
    """Refuses a checkpoint whose model.name now gives other weights than it was trained on.

    It downloads no weights. A run has done that before it reads model.init_from, and so checks a hub model then.
    """
    name = identity["model.name"]
    if name.startswith(PREFIX):
        if identity["model.lora_rank"] and identity["seed"] != seed:
            raise UserError(f"{checkpoint} was trained on the {name} that seed={identity['seed']} makes. Use the same.")
    elif WEIGHTS in identity and (source := find_model(name)).has_weights:
        check_base_weights(identity, source)


def _of_checkpoint(folder: Path) -> dict[str, Any]:
    trained = read_manifest(folder)["progress"]["identity"]
    check_base(folder, trained, trained["seed"])  # now, and not after the models before it have been scored
    settings = {name: trained[name] for name in ("model.name", "model.lora_rank", "model.lora_alpha")}
    if trained["model.name"].startswith(PREFIX):
        settings["seed"] = trained["seed"]  # which makes such a model
    return settings | {
        "model.lora_targets": tuple(trained["model.lora_targets"] or ()),
        "model.quantise": trained.get("model.quantise", "none"),
        "model.init_from": str(folder),
    }


def _of_adapter(folder: Path) -> dict[str, Any]:
    """On the config's model.name: the base that an adapter names may be a folder of another machine."""
    rank, alpha, targets = read_adapter(folder)
    lora = {"model.lora_rank": rank, "model.lora_alpha": alpha, "model.lora_targets": tuple(targets)}
    return lora | {"model.init_from": str(folder)}
