"""The files behind a source: a file, a pattern, a folder, or a data set on the hub."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.tasks.files import format_of
from mtgrpo_jax.tasks.splits import files_under, matching, mention_mixed_splits, split_files

_log = logging.getLogger(__name__)

HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/]+))?(/(?P<pattern>.+))?")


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
    hub = _HUB_NAME.fullmatch(name.removeprefix(HUB_PREFIX))
    return bool(format_of(name) or (hub and not hub["pattern"]) or is_local(text))


def source_files(source: str, *, held_out: bool) -> Iterator[tuple[Path, str]]:
    """Each file, with its name for messages. `held_out` says that the source is for evaluation."""
    path = os.path.expanduser(source)
    name, choice = name_and_choice(path)
    hub = _HUB_NAME.fullmatch(name.removeprefix(HUB_PREFIX))
    looks_like_a_path = format_of(name) or os.path.isdir(os.path.dirname(name))
    if os.path.isdir(name):
        for file in split_files(name, Path(name), files_under(Path(name)), choice, held_out=held_out):
            yield Path(name, file), os.path.join(name, file)
    elif os.path.exists(path):
        yield Path(path), source
    elif matches := sorted(glob.glob(path, recursive=True)):
        mention_mixed_splits(source, matches)
        yield from ((Path(match), match) for match in matches if not os.path.isdir(match))
    elif hub and (name.startswith(HUB_PREFIX) or not (hub["pattern"] or looks_like_a_path)):
        yield from hub_files(hub["repo"], hub["revision"], hub["pattern"], choice, held_out=held_out)
    else:
        close = did_you_mean(path, glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*")))
        hint = "" if format_of(path) else " A data set on the hub is written owner/name or owner/name:subset:split."
        raise UserError(f"There is no file {source}.{close or hint}")


def hub_files(
    repo: str, revision: str | None, pattern: str | None, choice: list[str], *, held_out: bool
) -> Iterator[tuple[Path, str]]:
    """Files of one commit, through the hub's cache. Each is downloaded only when it is about to be read."""
    from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download, snapshot_download  # slow to import

    card = [] if pattern else ["README.md"]  # which says what the splits are
    with _hub_errors(repo):
        folder = Path(snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=card))
    commit = folder.name
    try:
        files = [file.path for file in get_cached_repo_tree(repo, repo_type="dataset", revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        _log.warning("The hub cannot be reached, so only the files of %s that are in its cache are read.", repo)
        files = files_under(folder)
    if not pattern:
        files = split_files(repo, folder, files, choice, held_out=held_out)
    elif not (files := matching(sorted(files), [pattern])):
        raise UserError(f"{repo} has no file {pattern}.")
    else:
        mention_mixed_splits(f"{repo}/{pattern}", files)
    for file in files:
        with _hub_errors(repo, file):
            path = hf_hub_download(repo, file, repo_type="dataset", revision=commit)
        yield Path(path), f"{repo}/{file}"


@contextlib.contextmanager
def _hub_errors(repo: str, file: str = "") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise UserError(f"The data set {repo} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(f"There is no file or hub data set {repo}. A private one needs HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"The data set {repo} has no such revision.") from None
    except errors.LocalEntryNotFoundError:
        if file:
            raise UserError(f"The hub cannot be reached, and its cache lacks {file} of {repo}.") from None
        raise UserError(f"There is no file {repo}, the hub cannot be reached, and its cache lacks that data.") from None
    except Exception as error:  # a lost connection or a full disk
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"The data set {repo} cannot be downloaded: {type(error).__name__}: {cause}") from None
