"""The objects under a mirror's URL, through fsspec. No other file calls it."""

import contextlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from mtgrpo_jax.errors import UserError, printable
from mtgrpo_jax.system.files import make_private_folder
from mtgrpo_jax.system.masking import Masker, secrets_in, secrets_in_environment, without_url_logins

T = TypeVar("T")

_BLOCK_BYTES = 32 * 2**20  # S3 takes 10,000 blocks for an object
_TRANSFERS = 8
_SETTINGS_OF_STORES = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_")


class StoreError(UserError):
    """A request failed. `reason` is the store's own account, with secrets masked."""

    def __init__(self, store: str, reason: str) -> None:
        super().__init__(f"The mirror {store} cannot be used: {reason}. Check its URL, endpoint and credentials.")
        self.reason = reason


class Missing(StoreError):
    """There is no such object, or no such bucket."""


class Denied(StoreError):
    """The store has answered, and refuses these credentials."""


class Store:
    """Keys are relative to the URL. Each method raises `StoreError`, and may be called from any thread."""

    def __init__(self, url: str) -> None:
        self._url = _checked(url)
        self.name = without_url_logins(self._url)
        self.answered_at = time.monotonic()  # when a request last succeeded
        secrets = [*secrets_in_environment(os.environ)]
        for name, value in os.environ.items():
            secrets += secrets_in(name, value) if name.startswith(_SETTINGS_OF_STORES) else ()
        self._mask = Masker(secrets)
        self._kind = _file_system_class(self._url)
        self._kind.clear_instance_cache()  # an earlier client may have another endpoint or other keys
        # The object stores are fsspec's asynchronous ones. They have no folders, and replace an object at one stroke.
        self._has_folders = not self._kind.async_impl
        self.local_folder = Path(self._kind._strip_protocol(self._url)) if self._url.startswith("file:") else None
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs tracebacks of errors that it also raises

    def read(self, key: str) -> bytes | None:
        with contextlib.suppress(Missing), self._request(key) as (files, path):
            return files.cat_file(path)
        return None

    def write(self, key: str, data: bytes) -> None:
        """A reader gets the old content or the new, and never a part."""
        with self._request(key, writes=True) as (files, path):
            if self._has_folders:
                with self._request(f".mirror/{os.urandom(8).hex()}.partial", writes=True) as (_, partial):
                    files.pipe_file(partial, data)
                    files.mv(partial, path)
            else:
                files.pipe_file(path, data)

    def upload(self, key: str, chunks: Iterable[bytes]) -> None:
        with self._request(key, writes=True) as (files, path):
            file = files.open(path, "wb", block_size=_BLOCK_BYTES)
            try:
                for chunk in chunks:
                    file.write(chunk)
                    self.answered_at = time.monotonic()
            except BaseException:
                for end in (file.discard, file.close):  # a file that stays open is uploaded when it is collected
                    with contextlib.suppress(Exception):
                        end()
                raise
            file.close()

    def download(self, key: str, target: Path) -> None:
        with self._request(key) as (files, path):
            files.get_file(path, str(target))

    def remove(self, key: str) -> None:
        with contextlib.suppress(Missing), self._request(key) as (files, path):
            files.rm_file(path)

    def remove_empty_folders(self, keys: Iterable[str]) -> None:
        """Takes the keys of objects that were removed."""
        folders = {parent.as_posix() for key in keys for parent in Path(key).parents[:-1]}
        for folder in sorted(folders, reverse=True) if self._has_folders else ():
            with contextlib.suppress(StoreError), self._request(folder) as (files, path):
                if not files.ls(path):
                    files.rmdir(path)

    def sizes(self) -> dict[str, int]:
        """Lists every object."""
        with self._request() as (files, root):
            found = files.find(root, detail=True)
            return {path.removeprefix(f"{root}/"): about["size"] for path, about in found.items()}

    def any_visible_key(self) -> str | None:
        """Returns an object outside `.mirror/`. It lists only as much as it must, since a prefix may hold millions."""
        with self._request() as (files, root):
            if root.count("/") and files.isfile(root):
                return root.rpartition("/")[2]
            for folder, inner_folders, inner_files in files.walk(root, detail=True, on_error=_unless_missing):
                if folder == root:
                    inner_folders.pop(".mirror", None)
                if names := [about["name"] for name, about in inner_files.items() if name]:  # "" marks a folder
                    return names[0].removeprefix(f"{root}/")
        return None

    @contextlib.contextmanager
    def _request(self, key: str = "", *, writes: bool = False) -> Iterator[tuple[Any, str]]:
        """Yields a client and the key's path. fsspec reuses a client, in each thread that needs its own."""
        import fsspec

        try:
            files, root = fsspec.url_to_fs(self._url)
            files.invalidate_cache()  # another machine may have written since
            path = f"{root.rstrip('/')}/{key}".rstrip("/")
            if writes and self.local_folder:
                make_private_folder(self.local_folder)
            if writes and self._has_folders:
                files.makedirs(path.rpartition("/")[0], exist_ok=True)
            yield files, path
        except UserError:
            raise
        except FileNotFoundError as error:
            raise Missing(self.name, self._reason(error)) from None
        except Exception as error:  # each store's library has its own classes
            self._kind.clear_instance_cache()  # the next request connects anew, and reads the credentials again
            kind = Denied if isinstance(error, PermissionError) else StoreError
            raise kind(self.name, self._reason(error)) from None
        self.answered_at = time.monotonic()

    def _reason(self, error: Exception) -> str:
        text = (str(error).strip().splitlines() or [type(error).__name__])[0]
        text = re.sub(r"(?<=\S)\?\w+=[^\s\"']*", "", text)  # a URL's query may hold a signature
        return printable(self._mask(without_url_logins(text)))[:300].rstrip(".")


def in_parallel(transfer: Callable[[str], T], names: Sequence[str]) -> dict[str, T]:
    """Returns each name's result. After an error no more are begun, and it is raised once the others have ended."""
    results: dict[str, T] = {}
    failed = threading.Event()

    def attempt(name: str) -> None:
        try:
            if not failed.is_set():
                results[name] = transfer(name)
        except BaseException:
            failed.set()
            raise

    if names:
        with ThreadPool(min(_TRANSFERS, len(names))) as pool:  # unlike an executor's, its threads hold up no exit
            pool.map(attempt, names, chunksize=1)
    return results


def _checked(url: str) -> str:
    """No message repeats the URL, which may hold a secret."""
    url = url.strip()
    if os.path.isabs(url):
        return f"file://{url}"
    if not (found := re.fullmatch(r"([A-Za-z][A-Za-z\d+.-]+)://(.*)", url)) or not found[2].strip("/"):
        raise UserError("--mirror must be a URL such as s3://bucket/runs/first, or an absolute path.")
    if re.search(r":.*@|[?#]", found[2]):
        raise UserError(
            "--mirror takes no password or query, since others can read a command line. Give credentials in the "
            "store's own variables, such as AWS_SECRET_ACCESS_KEY, or as FSSPEC_<SCHEME>_<OPTION>."
        )
    if re.search(r"[*\[]|::", found[2]):
        raise UserError("--mirror names one folder, so its URL cannot hold *, [ or ::.")
    return f"{found[1].lower()}://{found[2].rstrip('/')}"


def _file_system_class(url: str) -> Any:
    scheme = url.partition(":")[0]
    try:
        import fsspec

        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise UserError(
            f"--mirror with {scheme}:// needs a package that is missing ({error}). "
            "For S3 and GCS: pip install 'mtgrpo_jax[mirror]'"
        ) from None
    except ValueError:
        raise UserError(f"--mirror: fsspec has no store named {scheme}://. S3 is s3://, and GCS is gs://.") from None


def _unless_missing(error: Exception) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
