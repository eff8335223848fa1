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

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.masking import name_words
from mtgrpo_jax.system.sandbox.installations import editable_projects, installation_of, on_search_path, system_paths

SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_LONGEST_SCRIPT = 2**20  # bytes that are searched
_MOST_MODULES = 2000  # of one package, that are searched for imports
_PRIVATE_WORD = re.compile(r"hidden|(test|solution|answer|reward|secret|credential|key)s?|pem")
_PYTHON_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]*(\([^)]*|[ \t].*)", re.M)
_JAVASCRIPT_IMPORT = re.compile(r"""(?:from|import|require)\s*\(?["'](\.\.?/[^"'\n\0]{1,200})["']""")
_QUOTED_NAME = re.compile(r"""(?<=["'/])[\w.-]+""")
_PATH_IN_TEXT = re.compile(r"""[^\s"'=;,()<>|&]+""")


def is_among_keys(path: Path) -> bool:
    """Whether it is the home folder, holds that, or lies where programs keep logins, such as ~/.ssh and ~/.aws."""
    home = _home()
    in_dot_folder = home in path.parents and path.relative_to(home).parts[0].startswith(".")
    return home.is_relative_to(path) or in_dot_folder or path.name.startswith(".env")


class ReadablePaths:
    """Collects `shown`, and the parts of it that stay `hidden`. `private` paths hide all in them but programs."""

    def __init__(self, private: Collection[Path], variables: Mapping[str, str]) -> None:
        self.shown = set(system_paths())
        self._private = {Path(os.path.realpath(path)) for path in private}
        self._hidden_unless_named: set[Path] = set()
        self._search_path = variables.get("PATH", os.defpath)
        python_path = _folders_in(variables.get("PYTHONPATH", ""))
        self.shown.update(folder for folder in python_path if any(folder.glob("*.dist-info")))  # pip install --target
        self._import_folders = set(python_path) - self.shown
        self._installed(list(on_search_path(self._search_path)))
        libraries = _folders_in(variables.get("LD_LIBRARY_PATH", "")) + _folders_in(variables.get("NODE_PATH", ""))
        self.shown.update(path for path in libraries if path.name in ("lib", "lib64", "node_modules"))

    @property
    def hidden(self) -> set[Path]:
        return self._private | (self._hidden_unless_named - self.shown)

    def add_command(self, command: Sequence[str], cwd: Path | None) -> None:
        """Adds what the user's command needs. Without `cwd`, its relative paths are in the episode's folder."""
        for before, word in itertools.pairwise(["", *command]):
            if word.startswith("PYTHONPATH="):  # after `env`; it calls for the modules there, and not the whole project
                self._import_folders.update(_folders_in(word.partition("=")[2]))
                continue
            if before == "-m":
                self._import_folders.update([cwd] if cwd else [])
                self._python_imports(f"import {word}", Path())
            # A word may be a path with spaces, an option with its value, or a whole line for a shell.
            for text in dict.fromkeys([word, word.partition("=")[2], *_PATH_IN_TEXT.findall(word)]):
                if text and "/" not in text and (program := shutil.which(text, path=self._search_path)):
                    self.add(Path(program))
                if text and (cwd or text.startswith("/")):
                    self.add((cwd or Path()) / text)

    def add(self, path: Path) -> None:
        """Adds a file or a folder that a command or a script names, if it exists and is not private."""
        real = Path(os.path.realpath(path))
        is_private = _is_the_machines(real) or is_among_keys(real) or self._private & {real, *real.parents}
        if _is_program(real) or not is_private:
            self._show(path)

    def allow(self, path: Path) -> None:
        """Adds a path of `env.sandbox_readable`, which may lie among the user's keys or in a private folder."""
        real = Path(os.path.realpath(path))
        if real in self._private or _is_the_machines(real):
            raise UserError(
                f"env.sandbox_readable names {path}, but the sandbox never shows task files, the server file, the work "
                "folder, /dev, /proc, or a folder that holds TMPDIR. Name only the files that a program needs."
            )
        if real == _home():  # which stays a folder that programs can write in
            for entry in set(real.iterdir()) - self._private_entries(real):
                self.add(entry)
        else:
            self._show(path)

    def _show(self, path: Path) -> None:
        real = Path(os.path.realpath(path))
        if _is_program(real):
            self._program(Path(os.path.abspath(path)))
        elif os.path.isfile(real):
            self.shown.add(path)
        elif os.path.isdir(real):
            self.shown.update([path, real])
            self._hidden_unless_named |= self._private_entries(real)

    def _private_entries(self, folder: Path) -> set[Path]:
        """The entries with a private name, and the folders around private paths, unless those are Python packages.

        Hidden tests often lie beside a task file, and other runs' episodes beside the work folder.
        """
        by_name = {entry for entry in folder.glob("*") if _has_private_name(entry)}
        around = {path.parent for path in self._private if folder in path.parent.parents}
        return by_name | {path for path in around if not _is_package(path)}

    def _installed(self, paths: list[Path]) -> None:
        for path in paths:
            if path.name == "lib" and path not in self.shown:
                self._import_folders.update(editable_projects(path))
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
        if text and not is_installed:
            self._import_folders.add(real.parent)
            self._javascript_imports(real, text)
            self._named_neighbours(real.parent, set(_QUOTED_NAME.findall(text)))
        self._python_imports(text, real.parent)

    def _python_imports(self, text: str, here: Path) -> None:
        """`here` is where the text's relative imports start."""
        nearby = [here, here.parent] if _is_package(here.parent) else [here]
        for name in _imported_names(text):
            for folder in nearby if name.startswith(".") else list(self._import_folders):
                self._module(name.lstrip("."), folder)

    def _module(self, dotted_name: str, folder: Path) -> None:
        name, _, inner = dotted_name.partition(".")
        if not name.isidentifier():
            return
        if os.path.isfile(module := folder / f"{name}.py"):
            self._program(module)
        is_package = _is_package(package := folder / name)
        if is_package and package not in self.shown:
            self._show(package)
            modules = itertools.islice(package.rglob("*.py"), _MOST_MODULES)
            public = (each for each in modules if not _has_private_name(package / each.relative_to(package).parts[0]))
            self._python_imports("\n".join(map(_text_of, public)), package)
        # A folder without __init__.py may only share a library's name, as `datasets` does, so it is not shown whole.
        if inner and (not is_package or _has_private_name(package / inner.partition(".")[0])):
            self._module(inner, package)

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


def _home() -> Path:
    return Path(os.path.realpath(os.path.expanduser("~")))


def _is_program(path: Path) -> bool:
    if not os.path.isfile(path) or path.name.startswith(".env"):  # on a disk from Windows, all files are executable
        return False
    return path.suffix in SCRIPTS or os.access(path, os.X_OK)


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


def _is_the_machines(path: Path) -> bool:
    """Whether showing it would also show other programs' devices, processes or temporary files."""
    return path.parts[1:2] in [(), ("proc",), ("dev",)] or Path(tempfile.gettempdir()).is_relative_to(path)


def _has_private_name(path: Path) -> bool:
    """`__pycache__` counts, since it has a copy of each private module beside it."""
    says_so = path.name.startswith((".", "__pycache__")) or any(map(_PRIVATE_WORD.fullmatch, name_words(path.name)))
    return says_so and not os.path.isfile(path / "pyvenv.cfg")


def _imported_names(text: str) -> set[str]:
    """`from a.b import c, d` gives a.b.c and a.b.d. A relative import starts with a dot."""
    return {
        f"{package}.{name}" if package else name
        for package, names in _PYTHON_IMPORT.findall(text)
        for name in re.findall(r"(?:^|[,(])\s*([\w.*]+)", re.sub("#.*", "", names))
    }


def _folders_in(search_path: str) -> list[Path]:
    return [Path(part) for part in search_path.split(os.pathsep) if part.startswith("/") and os.path.isdir(part)]


def _text_of(script: Path) -> str:
    """The start of a file, or "" if it is binary or cannot be read."""
    if not (os.path.isfile(script) and os.access(script, os.R_OK)):
        return ""
    with script.open("rb") as file:
        start = file.read(_LONGEST_SCRIPT)
    return "" if b"\0" in start else start.decode("utf-8-sig", errors="replace")
