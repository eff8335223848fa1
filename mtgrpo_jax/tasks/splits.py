"""Which files of a data set make up a subset and split, by the hub's conventions."""

import fnmatch
import logging
import os
import re
from pathlib import Path
from typing import Any

from mtgrpo_jax.config.source_syntax import format_of
from mtgrpo_jax.errors import UserError

logger = logging.getLogger(__name__)

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
    "holdout": "hold[-_ ]?out|held[-_ ]?out",
}
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
_GLOB_PART = re.compile(r"\*\*/|\*\*|\[!?\]?[^\]]*\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def split_files(name: str, folder: Path, files: list[str], choice: list[str], *, held_out: bool) -> list[str]:
    """`choice` is a subset, a split, both or nothing. `folder` holds the data set's README.md, if it has one."""
    files = sorted(file for file in files if format_of(file) and Path(file).name not in _NOT_DATA)
    files = [file for file in files if not re.search(r"/\.|/__[^/]*/", f"/{file}")]  # hidden, or like __MACOSX
    if not files:
        raise UserError(f"{name} has no .jsonl, .json, .parquet, .csv or .tsv files.")
    subsets, default = _subsets(folder / "README.md", files)
    if len(choice) > 2:
        raise UserError(f"Write {name}:subset:split, with nothing after it.")
    names_subset = len(choice) == 2 or (choice and (choice[0] in subsets or default is None))
    subset, *split = choice if names_subset else [default, *choice]
    if subset not in subsets:
        problem = f"has no subset {subset}" if subset else "has several subsets"
        raise UserError(f"{name} {problem}. Write {name}:SUBSET:SPLIT, with one of {', '.join(subsets)}.")
    splits = subsets[subset]
    name = f"{name}:{subset}" if names_subset else name
    if not splits:
        raise UserError(f"The files of {name} are missing.")
    wanted = split[0] if split else next(iter(splits)) if len(splits) == 1 else None if held_out else "train"
    # A split that is called `train_sft` or `dev` also answers to its usual name, unless two splits would.
    found = [wanted] if wanted in splits else [each for each in splits if _splits_named(each) == [wanted]]
    if len(found) != 1:
        problem = f"has no split {split[0]}" if split else "has several splits"
        raise UserError(f"{name} {problem}. Write {name}:SPLIT, with one of {', '.join(splits)}.")
    if not split and len(splits) > 1:
        logger.warning("%s has the splits %s; %s is used.", name, ", ".join(splits), found[0])
    chosen = splits[str(found[0])]
    if isinstance(splits, _GuessedSplits):
        splits.check(name, str(found[0]))
    if not chosen:
        raise UserError(f"The files of {name}:{found[0]} are missing.")
    if len({format_of(file) for file in chosen}) > 1:  # often the same rows twice
        raise UserError(f"{name} has files in several formats: {', '.join(chosen[:6])}. Name a file or a pattern.")
    return chosen


def _subsets(card: Path, files: list[str]) -> tuple[dict[str, dict[str, list[str]]], str | None]:
    """Files by subset and split, as the card's `configs` list them, and the default subset."""
    if not card.is_file():
        return {"default": _GuessedSplits(files)}, "default"
    from huggingface_hub import metadata_load  # slow to import
    from yaml import YAMLError

    try:
        configs = (metadata_load(card) or {}).get("configs") or [{}]
        subsets = {str(config.get("config_name", "default")): _splits(config, files) for config in configs}
    except (YAMLError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{card}: its list of configs cannot be read ({error}). Name a file or a pattern.") from None
    defaults = [
        subset
        for subset, config in zip(subsets, configs, strict=False)
        if config.get("default") or subset == "default" or len(subsets) == 1
    ]
    return subsets, next(iter(defaults), None)


def _splits(config: dict[str, Any], files: list[str]) -> dict[str, list[str]]:
    folder = f"{config['data_dir'].rstrip('/')}/" if config.get("data_dir") else ""
    listed = config.get("data_files")
    if not listed:
        return _GuessedSplits([file for file in files if file.startswith(folder)], folder)
    if isinstance(listed, list) and isinstance(listed[0], dict):
        listed = {entry["split"]: entry["path"] for entry in listed}
    elif not isinstance(listed, dict):
        listed = {"train": listed}
    return {
        str(split): matching(files, [folder + path for path in ([paths] if isinstance(paths, str) else paths)])
        for split, paths in listed.items()
    }


class _GuessedSplits(dict[str, list[str]]):
    """Files by split where no card lists them. `folder` is a start of their paths that says nothing.

    As in `datasets`, a shard's name (`data/SPLIT-00000-of-00001.parquet`) comes first, then a word in a folder's name,
    then one in the file's name. A split takes only the files that name it in the best of those ways.
    """

    def __init__(self, files: list[str], folder: str = "") -> None:
        self._files = files
        evidence = {file: _evidence(file.removeprefix(folder)) for file in files}
        for rank in range(3):
            taken = set(self)
            for file, (file_rank, splits) in evidence.items():
                for split in splits:
                    if file_rank == rank and split not in taken:
                        self.setdefault(split, []).append(file)
        self._in_doubt = {file: splits for file, (_, splits) in evidence.items() if len(splits) > 1}
        in_folders = [file for file, (rank, _) in evidence.items() if rank == 1]
        in_names = _splits_named(" ".join(Path(file).name for file in in_folders))
        if len({tuple(evidence[file][1]) for file in in_folders}) == 1 and "train" in in_names and len(in_names) > 1:
            self._in_doubt |= dict.fromkeys(in_folders, in_names)  # eval/train.jsonl and eval/test.jsonl
        unnamed = [file for file, (_, splits) in evidence.items() if not splits]
        if unnamed and all(_splits_named(split) not in ([], ["train"]) for split in self):
            self["train"] = unnamed
        for split in [*filter(self.__contains__, _SPLIT_WORDS), *sorted(self.keys() - _SPLIT_WORDS.keys())]:
            self[split] = self.pop(split)  # in the order in which messages list them

    def check(self, name: str, split: str) -> None:
        for file in self[split]:
            if file in self._in_doubt:
                raise UserError(
                    f"{name}: {file} could belong to {' or '.join(self._in_doubt[file])}. "
                    "Name a file or a pattern, or rename it."
                )
        if stray := sorted(set(self._files).difference(*self.values())):
            logger.warning("%s: files that are in no split are not read: %s.", name, ", ".join(stray[:6]))


def _evidence(file: str) -> tuple[int, list[str]]:
    """The best way in which a path names splits, from 0 to 2, and those splits."""
    if shard := _SHARD.fullmatch(file):
        return 0, [shard[1]]
    folders, _, name = file.rpartition("/")
    in_folders = _splits_named(folders)
    return (1, in_folders) if in_folders else (2, _splits_named(name))


def _splits_named(text: str) -> list[str]:
    named = [
        split for split, words in _SPLIT_WORDS.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", text.lower())
    ]
    return named[:1] if named[1:] == ["holdout"] and named[0] != "train" else named  # heldout_test is a test


def mention_mixed_splits(pattern: str, files: list[str]) -> None:
    """A pattern is read as it is written, but is seldom meant to take both training and held-out files."""
    shared = os.path.commonpath(files) if files else ""
    named = {split for file in files for split in _evidence(file.removeprefix(shared).lstrip("/"))[1]}
    if "train" in named and len(named) > 1:
        logger.warning("%s joins files of the splits %s.", pattern, ", ".join(sorted(named)))


def matching(files: list[str], patterns: list[str]) -> list[str]:
    """`*` stays within a folder, and `**` does not."""
    regexes = [
        "".join(_WILDCARDS.get(part) or fnmatch.translate(part)[:-2] for part in _GLOB_PART.findall(pattern))
        for pattern in (pattern.removeprefix("./") for pattern in patterns)
    ]
    return [file for file in files if any(re.fullmatch(regex, file) for regex in regexes)]
