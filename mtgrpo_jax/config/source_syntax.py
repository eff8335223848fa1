"""How a setting names a source of tasks: a file, a pattern, a folder or a hub data set, with its split and limit."""

import glob
import os
import re
from pathlib import PurePath

HUB_PREFIX = "hf://datasets/"
HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/]+))?(/(?P<pattern>.+))?")
_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}


def format_of(name: str) -> str | None:
    return _FORMATS.get(PurePath(name.lower().removesuffix(".gz")).suffix)


def without_limit(source: str) -> tuple[str, int | None]:
    """The two parts of `SOURCE[:N]`."""
    first = re.fullmatch(r"(.+)\[:(\d{1,15})\]", source)
    return (first[1], int(first[2])) if first else (source, None)


def name_and_choice(source: str) -> tuple[str, list[str]]:
    """The parts of `NAME:subset:split`. A file's own name may hold colons."""
    name, *choice = [source] if os.path.exists(os.path.expanduser(source)) else re.split(r":(?!//)", source)
    return name, choice


def is_local(source: str) -> bool:
    """Whether it names files of this machine."""
    path = os.path.expanduser(without_limit(source)[0])
    name, choice = name_and_choice(path)
    is_folder = os.path.isdir(name) and "," not in "".join(choice)  # data:test,other.jsonl is two sources
    return is_folder or os.path.exists(path) or any(glob.iglob(path, recursive=True))


def looks_like_a_source(text: str) -> bool:
    name, _ = name_and_choice(without_limit(text)[0])
    hub = HUB_NAME.fullmatch(name.removeprefix(HUB_PREFIX))
    return bool(format_of(name) or (hub and not hub["pattern"]) or is_local(text))
