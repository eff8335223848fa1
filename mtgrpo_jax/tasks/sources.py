"""A source is a file, a pattern, a folder or a data set on the hub. This finds its files and its short name."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath

from mtgrpo_jax.config.source_syntax import HUB_NAME, HUB_PREFIX, format_of, name_and_choice, without_limit
from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.tasks.splits import files_under, matching, mention_mixed_splits, split_files

logger = logging.getLogger(__name__)


def source_files(source: str, *, held_out: bool) -> Iterator[tuple[Path, str]]:
    """Each file, with its name for messages. `held_out` says that the source is for evaluation."""
    path = os.path.expanduser(source)
    name, choice = name_and_choice(path)
    hub = HUB_NAME.fullmatch(name.removeprefix(HUB_PREFIX))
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


def is_pipe(source: str) -> bool:
    """Whether it can be read only once."""
    return Path(os.path.expanduser(without_limit(source)[0])).is_fifo()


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
        logger.warning("The hub cannot be reached, so only the files of %s that are in its cache are read.", repo)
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
