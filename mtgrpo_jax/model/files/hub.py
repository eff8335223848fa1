"""Downloads a model's files from the Hugging Face hub, and says why if the hub refuses."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from huggingface_hub import get_token, hf_hub_download, is_offline_mode, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from mtgrpo_jax.errors import printable
from mtgrpo_jax.model.files.locate import ModelNotFound


def download(name: str, patterns: Sequence[str], commit: str = "", *, if_online: Sequence[str] = ()) -> Path:
    """Fetches the files that match, and returns their folder. With HF_HUB_OFFLINE those of `if_online` may be missing.

    All of a model's files come from the commit that gave its config.json, which names their folder in the cache.
    """
    wanted = list(patterns) if is_offline_mode() else [*patterns, *if_online]
    with _explained(name):
        commit = commit or Path(hf_hub_download(name, "config.json")).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=wanted))


def download_file(name: str, file: str, commit: str) -> None:
    """Fetches one file, or nothing if the model has no such file."""
    with _explained(name):
        try:
            hf_hub_download(name, file, revision=commit)
        except Exception as error:
            answer = _answer(error)
            if answer is None or answer.response.status_code != 404 or isinstance(answer, RepositoryNotFoundError):
                raise


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises OSError, ValueError and its HTTP library's own errors
        raise ModelNotFound(f"{name} is not a folder, and the hub does not give it: {_cause(error)}") from error


def _answer(error: BaseException) -> HfHubHTTPError | None:
    """Returns the hub's HTTP error, which the client may have wrapped in one about its cache."""
    return next((each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)), None)


def _cause(error: BaseException) -> str:
    if (answer := _answer(error)) is None:
        root = error.__cause__ or error
        return str(root).strip().partition("\n")[0] or type(root).__name__
    status = answer.response.status_code
    cause = f"{status}, {printable(answer.server_message or answer.response.reason_phrase)[:300].rstrip('.')}."
    if isinstance(answer, GatedRepoError):
        cause += " The model is gated: ask for access on its page, or accept its licence there."
    elif isinstance(answer, RepositoryNotFoundError) or (status == 401 and not get_token()):
        cause += " No model has that name, or it is private."
    elif status not in (401, 403):
        return f"{cause} The file was {answer.response.url.path.rpartition('/')[2]}." if status == 404 else cause
    if get_token():
        return f"{cause} The token in HF_TOKEN, or from `hf auth login`, has expired or may not read it."
    return f"{cause} No token was sent: set HF_TOKEN, or run `hf auth login`."
