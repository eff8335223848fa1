"""The work folder: whether a run may use it, its lock and its config."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mtgrpo_jax.config import Config, flatten
from mtgrpo_jax.errors import UserError, refuse_url
from mtgrpo_jax.files import make_private_folder, write_text
from mtgrpo_jax.model.source import read_json
from mtgrpo_jax.old_formats import upgrade_config
from mtgrpo_jax.tools.masking import MASK, Masker, secrets_in_arguments, without_url_logins

CONFIG_FORMAT = 2  # 2 lists its masked settings, and lacks those that old_formats.py names
SAVED_MARKER = ".has_checkpoints"  # an empty file, which stays if checkpoints/ is removed

_SECRET_NAME = r"[\w-]*(?:api[_-]?key|token|secret|password)"  # however short the value; `secrets_in` judges others
_SECRET_VALUES = re.compile(rf"(?i)((?:^|[?&]){_SECRET_NAME}=)[^&]+")
_EARLIER_CONFIG = re.compile(r"config_until_([1-9][0-9]*)\.json")
# What a run replaces or removes.
_OUTPUTS = ("config.json", "summary.json", "metrics.jsonl", "checkpoints", "episodes", "eval", "export", "export_best")


def check_usable(workdir: Path) -> None:
    """Refuses a folder in which a run would replace files that are not its own, or results that it cannot resume."""
    refuse_url(workdir, "The work folder")
    if any(path.parent.name.isdigit() for path in workdir.glob("checkpoints/*/manifest")):
        return
    config, summary = (_object_in(workdir / name) for name in ("config.json", "summary.json"))
    is_our_config = {"format", "model", "algo"} <= config.keys()
    if not (is_our_config and (workdir / "train.log").is_file()):
        paths = (workdir / name for name in _OUTPUTS if not (name == "config.json" and is_our_config))
        if found := [path.name for path in paths if path.is_file() or any(path.glob("*"))]:
            raise UserError(
                f"{workdir} is not the work folder of a run, and training there would replace its "
                f"{', '.join(found)}. Choose another --workdir."
            )
        return
    # A run that was killed before its first checkpoint was whole starts anew. One that is further on once had one.
    every = config.get("checkpoint", {}).get("every")
    is_past_a_checkpoint = bool(every) and (workdir / "episodes" / f"step_{2 * every + 1:06d}.jsonl").exists()
    is_past_a_checkpoint |= (workdir / SAVED_MARKER).exists() and not any(workdir.glob("checkpoints/*"))
    if summary.get("sft_steps") or summary.get("grpo_steps") or is_past_a_checkpoint:
        raise UserError(
            f"{workdir} holds a run's results but none of its checkpoints, so training there would start anew and "
            "replace them. Choose another --workdir, or put checkpoints/ back."
        )


def _object_in(path: Path) -> dict[str, Any]:
    with contextlib.suppress(UserError):
        if isinstance(found := read_json(path), dict):
            return found
    return {}


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """The system holds the lock, so a killed run leaves none behind."""
    make_private_folder(workdir)
    try:
        held = FileLock(workdir / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another run is using {workdir}. Stop it, or choose another --workdir.") from None
    with held:
        yield


def write_config(workdir: Path, config: Config, mask: Callable[[str], str], steps_taken: int = 0) -> None:
    """Other settings that led to the checkpoint numbered `steps_taken` stay beside it.

    Those of later steps go, as their metrics do, since a run that fell back to an older checkpoint takes them again.
    """

    def hide(value: Any, before: Any = None) -> Any:
        if isinstance(value, dict):
            return {key: hide(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return [hide(item, previous) for item, previous in zip(value, ("", *value), strict=False)]
        if not isinstance(value, str):
            return value
        if (is_argument := before is not None) and re.fullmatch(f"(?i)--{_SECRET_NAME}", before):
            return MASK
        value = Masker(secrets_in_arguments([before, value]) if is_argument else ())(mask(value))
        return _SECRET_VALUES.sub(lambda found: found[1] + MASK, without_url_logins(value))

    plain, hidden = flatten(dataclasses.asdict(config)), hide(dataclasses.asdict(config))
    masked = [name for name, value in flatten(hidden).items() if json.dumps(value) != json.dumps(plain[name])]
    saved = {"format": CONFIG_FORMAT} | ({"masked": masked} if masked else {}) | hidden
    path, text = workdir / "config.json", json.dumps(saved, indent=2) + "\n"
    later = [found for number, found in earlier_configs(workdir).items() if number >= steps_taken]
    source, kept = [*later, path][0], workdir / f"config_until_{steps_taken}.json"
    if steps_taken and source.exists() and (before := source.read_text(encoding="utf-8", errors="replace")) != text:
        write_text(kept, before)
        later = [found for found in later if found != kept]
    write_text(path, text)
    for found in reversed(later):
        found.unlink()


def earlier_configs(workdir: Path) -> dict[int, Path]:
    """By the number of the last checkpoint that each led to, oldest first."""
    names = ((_EARLIER_CONFIG.fullmatch(path.name), path) for path in workdir.glob("config_until_*.json"))
    return dict(sorted((int(name[1]), path) for name, path in names if name))


def read_config(path: Path) -> dict[str, Any]:
    """A saved config, with dotted names."""
    saved = read_json(path)
    if not isinstance(saved, dict):
        raise UserError(f"{path} must hold an object of settings.")
    if (found := saved.pop("format", 1)) not in range(1, CONFIG_FORMAT + 1):
        raise UserError(
            f"{path} has format {found}, and this release reads format {CONFIG_FORMAT}. Upgrade mtgrpo_jax."
        )
    saved.pop("masked", None)
    return upgrade_config(flatten(saved), found)


def masked_settings(path: Path) -> list[str]:
    """The settings of a saved config in which a mask stands for a secret, and is not the user's own text."""
    with_mask = [name for name, value in read_config(path).items() if MASK in str(value)]
    saved = read_json(path)
    is_listed = saved.get("format", 1) > 1  # format 1 does not say which it masked
    return [name for name in with_mask if not is_listed or name in (saved.get("masked") or ())]
