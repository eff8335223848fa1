"""What a base model's card and licence files say, as far as a model that is trained from it must repeat it."""

import contextlib
import functools
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from mtgrpo_jax.model.files import hub
from mtgrpo_jax.model.files.locate import ModelNotFound, locate
from mtgrpo_jax.model.files.source import ModelSource

logger = logging.getLogger(__name__)

CARD = "README.md"
_FILES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "[Nn]otice*", "USE_POLICY*", "USAGE_POLICY*")
_TEXT_SUFFIXES = ("", ".txt", ".md")
# Only values of these forms are taken from another model's card, which may hold its author's local paths.
_METADATA = {
    "license": re.compile(r"[\w.+-]+"),
    "license_name": re.compile(r"[\w.+-]+"),
    "license_link": re.compile(r"https?://[^\s@]+|LICEN[CS]E[\w.-]*"),
    "base_model": re.compile(r"\w[\w.-]*/\w[\w.-]*"),
}
# Llama's licences and Qwen's own ask for a credit and for a notice file, and give the words of both.
_CREDIT = re.compile(r"[“\"](Built with [\w .]+)[”\"]")
_NOTICE = re.compile(r"[“\"]Notice[”\"] text file distributed as a part of such copies: [“\"]([^”\"]+)[”\"]")


@dataclass(frozen=True)
class Licence:
    metadata: dict[str, str]  # a card's `license`, `license_name` and `license_link`
    files: dict[str, bytes]  # to be passed on with the weights
    credit: str  # what the licence wants shown, such as "Built with Llama"
    ancestor: str  # the hub model that the base's own card names as its base


def read_licence(source: ModelSource) -> Licence:
    """Fetches a hub model's card and licence files. If the hub cannot be reached, those in the cache count."""
    if locate(source.name).kind == "hub":
        _download(source.name, source.folder)
    paths = sorted({path for pattern in _FILES for path in source.folder.glob(pattern) if path.is_file()})
    files = {path.name: path.read_bytes() for path in paths if path.suffix.lower() in _TEXT_SUFFIXES}
    text = " ".join(b" ".join(files.values()).decode(errors="replace").split())
    if (notice := _NOTICE.search(text)) and not any(name.lower().startswith("notice") for name in files):
        files["Notice"] = f"{notice[1]}\n".encode()

    metadata = _plain_values(card_metadata(source.folder / CARD))
    ancestor = metadata.pop("base_model", "")
    if found := _CREDIT.search(text):
        credit = found[1]
    else:  # copies of Llama often name its licence and leave out the file
        credit = "Built with Llama" if metadata.get("license", "").startswith("llama3") else ""
    return Licence(metadata=metadata, files=files, credit=credit, ancestor=ancestor)


@functools.cache  # a run exports many times
def _download(name: str, folder: Path) -> None:
    with contextlib.suppress(ModelNotFound):
        hub.download(name, [CARD, *_FILES], commit=folder.name)
    if not (folder / CARD).is_file():
        logger.warning(
            "The card of %s could not be fetched, so exports may lack its licence. Before you publish one, "
            "run `mtgrpo export` where the hub can be reached.", name,
        )  # fmt: skip


def card_metadata(path: Path) -> dict[str, Any]:
    """Returns a card's YAML block, or nothing if it is missing or cannot be read."""
    try:
        return metadata_load(path) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}


def _plain_values(card: dict[str, Any]) -> dict[str, str]:
    values = {}
    for name, form in _METADATA.items():
        value = card.get(name)
        if isinstance(value, list) and len(value) == 1:
            (value,) = value
        if isinstance(value, str) and form.fullmatch(value):
            values[name] = value
    return values
