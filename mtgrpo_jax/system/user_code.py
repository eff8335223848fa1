"""Finds bundled recipes and environments, and runs users' Python files."""

import hashlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.concurrency import UserCodeAborted, is_interruption


def bundled(folder: str) -> Path:
    """`configs` or `envs`: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def load_file(path: Path) -> ModuleType:
    """Imports a Python file once. As with a script, it can import its neighbours."""
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    path = path.resolve()
    name = f"_mtgrpo_{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        del sys.modules[name]
        if is_interruption(error):
            raise
        raise UserError(describe(error, path)) from error
    return module


def describe(error: BaseException, path: Path | str) -> str:
    """What went wrong in a user's file, and on which of its lines."""
    if error.__cause__ and (isinstance(error, UserCodeAborted) or isinstance(error.__cause__, StopIteration)):
        error = error.__cause__  # a coroutine that it passed through has wrapped it
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    place = f"{path}:{frames[-1].lineno}" if frames else str(path)
    return f"{place}: {type(error).__name__}: {error}".removesuffix(": ")
