"""Where installed programs keep their files: in the system, or wherever pip, uv, conda or npm put them."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))

# Not all of /usr and /etc: projects live in /usr/src, and keys in /etc.
_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "include")
_SYSTEM = ("usr/share", "usr/local/share", "usr/local/go", "etc/alternatives", "etc/ld.so.cache", "etc/localtime")
_SETTINGS = ("passwd", "group", "hosts", "nsswitch.conf", "resolv.conf", "services", "os-release", "mime.types")
_FOR_LANGUAGES = ("python3*", "java*", "perl", "R", "fonts", "terminfo")
_CERTIFICATES = ("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "pki/ca-trust", "pki/tls/certs")
_PROGRAM_FOLDERS = ("bin", "sbin", ".bin", "shims")


def system_paths() -> Iterator[Path]:
    yield from (Path(root, part) for root in ("/", "/usr", "/usr/local") for part in _PARTS)
    yield from (Path("/", path) for path in _SYSTEM)
    for pattern in (*_SETTINGS, *_FOR_LANGUAGES, *_CERTIFICATES):
        yield from Path("/etc").glob(pattern)


def on_search_path(search_path: str) -> Iterator[Path]:
    """The files of the programs on a PATH. A folder there with another name than `bin` may be a whole project."""
    for folder in map(Path, search_path.split(os.pathsep)):
        if not (folder.is_absolute() and folder.name in _PROGRAM_FOLDERS and os.access(folder, os.R_OK | os.X_OK)):
            continue
        yield from installation_of(folder / "any")
        if folder.is_dir() and folder.resolve() not in (Path("/usr/bin"), Path("/usr/sbin")):
            links = (entry for entry in folder.iterdir() if entry.is_symlink() and os.path.isfile(entry))
            elsewhere = {target.parent: target for target in map(Path.resolve, links)}  # as pipx and uv tool make them
            for target in elsewhere.values():
                yield from installation_of(target)


def installation_of(program: Path) -> list[Path]:
    """The files and folders that were installed with the program, or none if it lies in no installation."""
    if "node_modules" in program.parts:
        return [Path(*program.parts[: program.parts.index("node_modules") + 1])]
    prefix = program.parent.parent
    if program.parent.name == "shims":  # of pyenv or asdf, which keep all versions beside them
        return [prefix]
    if program.parent.name not in _PROGRAM_FOLDERS:
        return []
    paths = [prefix / part for part in _PARTS]
    if prefix.name == ".cargo":
        paths.append(prefix.with_name(".rustup"))
    is_virtual = os.path.isfile(prefix / "pyvenv.cfg")
    if is_virtual or os.path.isdir(prefix / "conda-meta"):  # elsewhere, as in ~/.local, `share` holds the user's data
        paths += [prefix / "pyvenv.cfg", prefix / "share", prefix / "ssl", *prefix.glob("*-conda-*")]
    if is_virtual and (base := (prefix / "bin/python").resolve()).parent.parent != prefix.resolve():
        paths += installation_of(base)
    return paths


def editable_projects(libraries: Path) -> Iterator[Path]:
    """The folders from which a Python with this `lib` imports the packages of `pip install -e`."""
    for note in libraries.glob("python*/site-packages/*.dist-info/direct_url.json"):
        origin = json.loads(note.read_bytes())
        if origin.get("dir_info", {}).get("editable"):
            project = Path(unquote(urlsplit(origin["url"]).path))
            yield from (project, project / "src")
