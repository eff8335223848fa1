"""Finds a model's files by hub name or folder. Nothing here loads JAX, so mistakes are named early."""

import functools
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model import rope_scaling
from mtgrpo_jax.model.architecture import Architecture, decoder_config
from mtgrpo_jax.model.files import hub, quantised_files
from mtgrpo_jax.model.files.fingerprint import fingerprint
from mtgrpo_jax.model.files.locate import RANDOM_PREFIX, Location, ModelNotFound, locate
from mtgrpo_jax.model.files.random_model import write_random_model
from mtgrpo_jax.model.files.tensor_files import EMBEDDING, HEAD, has_own_head, stored_tensors
from mtgrpo_jax.system.files import read_json, writing_to

logger = logging.getLogger(__name__)

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
_NEEDED_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    _INDEX,
    *quantised_files.DECLARING_FILES,
)


@dataclass(frozen=True)
class ModelSource:
    """A model whose small files are at hand. Its weights are fetched when first asked for."""

    name: str
    folder: Path
    hf_config: dict[str, Any]
    architecture: Architecture
    hf_overrides: dict[str, Any] = field(default_factory=dict)  # where hf_config differs from the folder's config.json

    @property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.is_file() else {}

    @property
    def text_config(self) -> dict[str, Any]:
        """The decoder's part of `hf_config`."""
        return self.hf_config.get("text_config", self.hf_config)

    @property
    def rope_config(self) -> dict[str, Any]:
        return rope_scaling.rope_settings(self.text_config)

    @property
    def positions(self) -> float:
        """How many tokens it can read."""
        return rope_scaling.most_positions(decoder_config(self.hf_config))

    def check_positions(self, tokens: int) -> None:
        """Refuses longer episodes than the model was made for. It would give no error, but worse text."""
        if tokens <= (most := self.positions):
            return
        factor = rope_scaling.yarn_factor_for(decoder_config(self.hf_config), tokens)
        stretch = f", or stretch them with model.yarn_factor={factor}" if factor else ""
        raise UserError(
            f"rollout.max_episode_tokens={tokens} is more than this model's {most} positions. "
            f"Set it to {most} or less{stretch}."
        )

    def stretched(self, factor: float) -> "ModelSource":
        """Returns the model with `model.yarn_factor` in its config, from which vLLM and the export take it too."""
        if factor == 1 or not (overrides := rope_scaling.yarn_settings(decoder_config(self.hf_config), factor)):
            return self
        text = self.text_config | overrides
        if "rope_parameters" not in self.text_config or self.text_config.get("rope_scaling"):
            text["rope_scaling"] = text.pop("rope_parameters")  # transformers 4 knows only this name
        hf_config = text
        if "text_config" in self.hf_config:
            hf_config, overrides = self.hf_config | {"text_config": text}, {"text_config": overrides}
        architecture = Architecture.from_hf(hf_config)
        return replace(self, hf_config=hf_config, architecture=architecture, hf_overrides=self.hf_overrides | overrides)

    @property
    def stop_ids(self) -> list[int]:
        ids = self.generation_config.get("eos_token_id", self.text_config.get("eos_token_id"))
        ids = [ids] if isinstance(ids, int) else ids or []
        # Qwen3.5's configs name <|endoftext|> for every model. Only the tokenizer tells a chat model from a base.
        eos = self.tokenizer().eos_token_id if self.architecture.recurrent else None
        return ids if eos is None or eos in ids else [*ids, eos]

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

    @property
    def has_weights(self) -> bool:
        """Whether they are on this machine already."""
        return all(path.is_file() for path in _weight_paths(self.folder))

    def weight_files(self) -> list[Path]:
        """Downloads them if need be, and refuses weights that are not what the config describes."""
        on_hub = locate(self.name).kind == "hub"
        if on_hub and not self.has_weights:
            hub.download_file(self.name, _SINGLE_FILE, self.folder.name)  # if it exists, an index does not count
            if shards := sorted(set(_weight_map(self.folder).values())):
                hub.download(self.name, shards, commit=self.folder.name)
        for path in (files := _weight_paths(self.folder)):
            if not path.is_file():
                raise UserError(f"The model {self.name} has no {path.name}. Weights must be in the safetensors format.")
        quantised_files.check_tensors(tensors := stored_tensors(files))
        # Memory has been planned for a tied head by now. A folder's head is compared before that, in find_model.
        if on_hub and self.architecture.tied_head and has_own_head(tensors):
            raise UserError(
                f"{self.name} has tie_word_embeddings, but stores an {HEAD} that differs from its embedding. "
                f"To train it untied, as transformers loads it, give the download in place of the name: {self.folder}"
            )
        return files

    def fingerprint(self) -> str:
        """Changes with the weights, and not when they are copied, saved again or divided among other files."""
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        stored = stored_tensors(self.weight_files())
        tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(".inv_freq")}  # never read
        if HEAD in tensors and not has_own_head(tensors):  # a tied table is saved under either name, or both
            tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
        return fingerprint(tensors)


def model_source(config: Config, workdir: Path, *, write: bool = True) -> ModelSource:
    """Returns the model of `model.name`. A random one is written into `workdir`, unless `write` is false."""
    name = config.model.name
    if locate(name).kind != "random":
        return find_model(name).stretched(config.model.yarn_factor)
    folder = (workdir / "random_model").resolve()
    if write:
        with writing_to(folder):
            write_random_model(folder, name.removeprefix(RANDOM_PREFIX), seed=config.seed)
    return find_model(str(folder)).stretched(config.model.yarn_factor)


def find_model(name: str) -> ModelSource:
    """Returns the whole model in that folder or on the hub."""
    if not name:
        raise UserError("model.name is not set. Give a hub name, such as Qwen/Qwen3-0.6B, or a folder.")
    found = locate(name)
    name, folder = found.name, _model_folder(found)
    hf_config = read_json(folder / "config.json")
    try:
        architecture = Architecture.from_hf(hf_config)
    except KeyError as error:
        raise UserError(f"{folder / 'config.json'} lacks {error}.") from error
    declaring = (folder / file for file in quantised_files.DECLARING_FILES)
    quantised_files.check_declarations(hf_config, {path.name: read_json(path) for path in declaring if path.is_file()})
    quantised_files.check_names(_weight_map(folder))
    if found.adapter and found.kind == "model":
        logger.warning("%s also holds a PEFT adapter, which is used only if it is given as model.init_from.", name)
    if not (architecture.tied_head and found.kind != "hub" and _stores_own_head(folder)):
        return ModelSource(name, folder, hf_config, architecture)
    logger.warning(
        "%s has tie_word_embeddings, but stores an %s that differs from its embedding. "
        "It is loaded untied, as transformers loads it.", name, HEAD,
    )  # fmt: skip
    untied = {"tie_word_embeddings": False}
    return ModelSource(name, folder, hf_config | untied, Architecture.from_hf(hf_config | untied), untied)


def _model_folder(found: Location) -> Path:
    """Fetches a hub model's small files, and refuses whatever is no whole model."""
    if found.kind in ("model", "export"):
        return Path(found.name)
    if found.kind == "hub":
        return hub.download(found.name, _NEEDED_FILES, if_online=[*TOKENIZER_FILES, "*processor_config.json"])
    if found.kind == "missing":
        raise ModelNotFound(f"there is no folder {found.name}.")
    if found.kind in ("checkpoint", "work folder"):
        raise ModelNotFound(f"{found.name} is a {found.kind}. Give that run's export/, or pass it as model.init_from.")
    if found.adapter == found.path:
        raise ModelNotFound(f"{found.name} has no whole model. It is an adapter: pass it as model.init_from.")
    hint = " It holds only an adapter. For a whole model, run: mtgrpo export --merge WORKDIR" if found.adapter else ""
    raise ModelNotFound(f"{found.name} has no config.json.{hint}")


def _stores_own_head(folder: Path) -> bool:
    try:
        quantised_files.check_tensors(tensors := stored_tensors(_weight_paths(folder)))
    except UserError:
        return False  # planning needs no weights, and weight_files names what is wrong with them
    return has_own_head(tensors)


def _weight_paths(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(set(_weight_map(folder).values())) or [_SINGLE_FILE]]


def _weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's file. As in transformers, the index counts only if there is no single file."""
    if (folder / _SINGLE_FILE).is_file() or not (folder / _INDEX).is_file():
        return {}
    index = read_json(folder / _INDEX)
    if not (isinstance(index, dict) and isinstance(index.get("weight_map"), dict)):
        raise UserError(f"{folder / _INDEX} lacks 'weight_map'.")
    return index["weight_map"]
