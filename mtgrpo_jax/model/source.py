"""Finds a model's files by hub name or folder. Nothing here loads JAX, so mistakes are named early."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.architecture import Architecture


@dataclass(frozen=True)
class ModelSource:
    """A model whose small files are at hand. Its weights are fetched when first asked for."""

    name: str
    folder: Path
    hf_config: dict[str, Any]
    architecture: Architecture

    @property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.is_file() else {}

    @property
    def stop_ids(self) -> list[int]:
        ids = self.generation_config.get("eos_token_id", self.hf_config.get("eos_token_id"))
        return [ids] if isinstance(ids, int) else ids or []

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not any((self.folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise UserError(f"The model {self.name} has no tokenizer.json. Save its tokenizer beside its weights.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder)
        except Exception as error:
            raise UserError(f"The tokenizer of {self.name} does not load: {error}") from error
        tokenizer.name_or_path = self.name  # messages give it, and the hub's cache folder would say less
        return tokenizer

    def weight_files(self) -> list[Path]:
        index = self.folder / "model.safetensors.index.json"
        names = sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else ["model.safetensors"]
        folder = self.folder
        if not Path(self.name).is_dir() and not all((folder / name).is_file() for name in names):
            folder = _download(self.name, names, commit=folder.name)
        for name in names:
            if not (folder / name).is_file():
                raise UserError(f"The model {self.name} has no {name}. Weights must be in the safetensors format.")
        return [folder / name for name in names]


def find_model(name: str) -> ModelSource:
    if not name:
        raise UserError("model.name is not set. Give a hub name, such as Qwen/Qwen3-0.6B, or a folder.")
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder := folder.resolve())
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"model.name: there is no folder {name}.")
    else:
        folder = _download(name, ["*.json", "*.jinja", "merges.txt", "tokenizer.model"])
    if not (folder / "config.json").is_file():
        hint = " It is an adapter: pass it as model.init_from." if (folder / "adapter_config.json").is_file() else ""
        if (folder / "adapter" / "adapter_config.json").is_file():
            hint = " It holds only an adapter. For a whole model, run: mtgrpo export --merge WORKDIR"
        raise UserError(f"model.name: {name} has no config.json.{hint}")
    hf_config = read_json(folder / "config.json")
    try:
        return ModelSource(name, folder, hf_config, Architecture.from_hf(hf_config))
    except KeyError as error:
        raise UserError(f"{folder / 'config.json'} lacks {error}.") from error


def _download(name: str, patterns: list[str], commit: str = "") -> Path:
    """All of a model's files come from the commit that gave its config.json, which names their folder in the cache."""
    try:
        commit = commit or Path(hf_hub_download(name, "config.json")).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises OSError, ValueError and its HTTP library's own errors
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"model.name: {name} is not a folder, and the hub does not give it: {cause}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
