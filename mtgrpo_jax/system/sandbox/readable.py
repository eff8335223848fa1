"""What a command may read in the sandbox: installed programs, the paths that it names, and what its scripts use.

A project's folder also holds tasks, hidden tests and keys, so the sandbox shows none of it without such a reason.
"""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from mtgrpo_jax.system.masking import name_words
from mtgrpo_jax.system.sandbox.installations import editable_projects, installation_of, on_search_path, system_paths

SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_LONGEST_SCRIPT = 2**20  # bytes that are searched
_MOST_MODULES = 2000  # of one package, that are searched for imports
_PRIVATE_WORD = re.compile(r"hidden|(test|solution|answer|reward|secret|credential|key)s?|pem")
_PYTHON_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+\.*(\w+)|(?:from[ \t]+\.+[ \t]+)?import[ \t]+([\w., ]+))", re.M)
_JAVASCRIPT_IMPORT = re.compile(r"""(?:from|import|require)\s*\(?["'](\.\.?/[^"'\n\0]{1,200})["']""")
_QUOTED_NAME = re.compile(r"""(?<=["'/])[\w.-]+""")
_PATH_IN_TEXT = re.compile(r"""[^\s"'=;,()<>|&]+""")


def is_among_keys(path: Path) -> bool:
    """Whether it is the home folder, holds that, or lies where programs keep logins, such as ~/.ssh and ~/.aws."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    in_dot_folder = home in path.parents and path.relative_to(home).parts[0].startswith(".")
    return home.is_relative_to(path) or in_dot_folder or path.name.startswith(".env")


class ReadablePaths:
    """Collects `shown`, and the parts of it that stay `hidden`. `private` paths hide all in them but programs."""

    def __init__(self, private: Collection[Path], variables: Mapping[str, str]) -> None:
        self.shown = set(system_paths())
        self._private = {Path(os.path.realpath(path)) for path in private}
        self._private_by_name: set[Path] = set()
        self._search_path = variables.get("PATH", os.defpath)
        self._import_folders = _folders_in(variables.get("PYTHONPATH", ""))
        self._installed(list(on_search_path(self._search_path)))
        libraries = _folders_in(variables.get("LD_LIBRARY_PATH", "")) + _folders_in(variables.get("NODE_PATH", ""))
        self.shown.update(path for path in libraries if path.name in ("lib", "lib64", "node_modules"))
        self.shown.update(folder for folder in self._import_folders if any(folder.glob("*.dist-info")))

    @property
    def hidden(self) -> set[Path]:
        return self._private | (self._private_by_name - self.shown)

    def add_command(self, command: Sequence[str], cwd: Path | None) -> None:
        """Adds what the user's command needs. Without `cwd`, its relative paths are in the episode's folder."""
        for before, word in itertools.pairwise(["", *command]):
            if before == "-m":
                self._module(word.partition(".")[0], [cwd] if cwd else [])
            # A word may be a path with spaces, an option with its value, or a whole line for a shell.
            for text in dict.fromkeys([word, word.partition("=")[2], *_PATH_IN_TEXT.findall(word)]):
                if text and "/" not in text and (program := shutil.which(text, path=self._search_path)):
                    self.add(Path(program))
                if text and (cwd or text.startswith("/")):
                    self.add((cwd or Path()) / text)

    def add(self, path: Path, *, may_hold_keys: bool = False) -> None:
        """Adds a file or a folder that the user has named, if it exists and is not private."""
        real = Path(os.path.realpath(path))
        is_file = os.path.isfile(real)
        if is_file and (real.suffix in SCRIPTS or os.access(real, os.X_OK)):
            self._program(Path(os.path.abspath(path)))
        elif (is_file or os.path.isdir(real)) and not self._is_refused(real, may_hold_keys):
            self.shown.add(path)
            if not is_file and os.access(real, os.R_OK):
                self._private_by_name.update(entry for entry in real.iterdir() if _has_private_name(entry))

    def _is_refused(self, real: Path, may_hold_keys: bool = False) -> bool:
        is_systems = real.parts[1:2] in [(), ("proc",), ("dev",)] or Path(tempfile.gettempdir()).is_relative_to(real)
        is_private = not self._private.isdisjoint([real, *real.parents])
        return is_systems or is_private or (is_among_keys(real) and not may_hold_keys)

    def _installed(self, paths: list[Path]) -> None:
        for path in paths:
            if path.name == "lib" and path not in self.shown:
                self._import_folders += editable_projects(path)
            self.shown.add(path)

    def _program(self, path: Path) -> None:
        if path in self.shown:
            return
        real = path.resolve()
        self.shown.update([path, real])
        self._installed(installation_of(path) + installation_of(real))
        text = _text_of(real)
        if text.startswith("#!"):
            self.add_command(text[2:].partition("\n")[0].split(), None)
        is_installed = "node_modules" in real.parts or real.parent.name in ("bin", "sbin")
        self._python_imports(text, [] if is_installed else [real.parent])
        if text and not is_installed:
            self._javascript_imports(real, text)
            self._named_neighbours(real.parent, set(_QUOTED_NAME.findall(text)))

    def _python_imports(self, text: str, folders: list[Path]) -> None:
        for package, modules in _PYTHON_IMPORT.findall(text):
            for name in re.findall(r"(?:^|,) *(\w+)", package or modules):
                self._module(name, folders)

    def _module(self, name: str, folders: list[Path]) -> None:
        for folder in [*folders, *self._import_folders] if name.isidentifier() else ():
            if os.path.isfile(module := folder / f"{name}.py"):
                self._program(module)
            if (package := folder / name) in self.shown or not os.path.isdir(package):
                continue
            if modules := list(itertools.islice(package.rglob("*.py"), _MOST_MODULES)):
                self.shown.add(package)
                self._private_by_name.update(package.resolve().glob(".*"))
                self._python_imports("\n".join(map(_text_of, modules)), folders)

    def _javascript_imports(self, script: Path, text: str) -> None:
        if script.suffix in (".py", ".sh"):
            return
        self.shown.update(folder / name for folder in script.parents for name in ("node_modules", "package.json"))
        for name in _JAVASCRIPT_IMPORT.findall(text):
            for ending in ("", ".js", ".ts", ".json", "/index.js", "/index.ts"):
                if os.path.isfile(file := script.parent / (name + ending)):
                    self.add(Path(os.path.normpath(file)))

    def _named_neighbours(self, folder: Path, names: set[str]) -> None:
        """Adds the files whose names a script holds, such as its prompt.txt."""
        for entry in (folder / name for name in names if not name.startswith(".")):
            if os.path.isfile(entry) and "." in entry.name and not _has_private_name(entry):
                self.add(entry)
            elif os.path.isdir(entry) and not _has_private_name(entry):
                self._named_neighbours(entry, names - {entry.name})


def _has_private_name(path: Path) -> bool:
    is_environment = os.path.isfile(path / "pyvenv.cfg")
    says_so = path.name.startswith(".") or any(map(_PRIVATE_WORD.fullmatch, name_words(path.name)))
    return says_so and not is_environment


def _folders_in(search_path: str) -> list[Path]:
    return [Path(part) for part in search_path.split(os.pathsep) if part.startswith("/") and os.path.isdir(part)]


def _text_of(script: Path) -> str:
    """The start of a file, or "" if it is binary or cannot be read."""
    if not (os.path.isfile(script) and os.access(script, os.R_OK)):
        return ""
    with script.open("rb") as file:
        start = file.read(_LONGEST_SCRIPT)
    return "" if b"\0" in start else start.decode("utf-8-sig", errors="replace")
