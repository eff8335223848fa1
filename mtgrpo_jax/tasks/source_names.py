"""The short names of sources, as tasks, episodes and metrics carry them."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from mtgrpo_jax.config.source_syntax import HUB_PREFIX, format_of, name_and_choice, without_limit
from mtgrpo_jax.errors import UserError


def source_names(sources: Iterable[str]) -> dict[str, str]:
    """Each source's stem, with as little else as tells it from the others. A file gets one name, whatever its [:N].

    a/sums.jsonl and b/sums.jsonl are a/sums and b/sums. Where no folder differs, the last part stays as it is written:
    sums.csv and sums.jsonl, or gsm8k:main:train and gsm8k:main:test.
    """
    paths = {source: os.path.normpath(without_limit(source)[0].removeprefix(HUB_PREFIX)) for source in sources}
    stems = {path: _stems(path) for path in paths.values()}
    names = {}
    for path, own in stems.items():
        others = [other for other in stems.values() if other != own]
        count = next(n for n in range(1, len(own) + 2) if all(other[-n:] != own[-n:] for other in others))
        has_twin = len(others) + 1 < len(stems)
        names[path] = "/".join([*own[-count:-1], PurePath(path).name if has_twin else own[-1]])
    found = list(names.values())
    return {source: names[path] if found.count(names[path]) == 1 else path for source, path in paths.items()}


def by_name(setting: str, sources: Iterable[str], names: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for source in sources:
        if (first := found.setdefault(names[source], source)) != source:
            raise UserError(f"{setting} names one source twice: {first} and {source}.")
    return found


def _stems(path: str) -> list[str]:
    """Its folders and its stem, without a pattern's wildcards and without a revision on the hub."""
    name, _ = name_and_choice(path)
    parts = name.split("/")
    if format_of(name):
        parts[-1] = PurePath(re.sub(r"(?i)\.gz$", "", parts[-1])).stem
    if not os.path.exists(name):
        parts = [re.sub(r"^[*?]+[-_.]*|[-_.]*[*?]+|@.*", "", part) for part in parts]
    return [part for part in parts if part] or [path]
