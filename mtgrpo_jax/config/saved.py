"""A run's settings as its work folder stores them, with secrets masked."""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mtgrpo_jax.config.resolving import flatten
from mtgrpo_jax.config.sections import Config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.old_formats import CONFIG_FORMAT, upgrade_config
from mtgrpo_jax.system.files import read_json, write_text
from mtgrpo_jax.system.masking import MASK, Masker, secrets_in_arguments, without_url_logins

_SECRET_NAME = r"[\w-]*(?:api[_-]?key|token|secret|password)"  # however short the value; `secrets_in` judges others
_SECRET_VALUES = re.compile(rf"(?i)((?:^|[?&]){_SECRET_NAME}=)[^&]+")
_EARLIER_CONFIG = re.compile(r"config_until_([1-9][0-9]*)\.json")


def write_config(workdir: Path, config: Config, mask: Callable[[str], str], steps_taken: int = 0) -> None:
    """Writes config.json with secrets masked. Settings that it replaces are kept as config_until_<steps_taken>.json.

    Such files of later steps are removed, since a run that fell back to an older checkpoint takes those steps again.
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
    """Returns a saved config's settings, with dotted names."""
    return {name: value for name, value in _read(path).items() if name not in ("format", "masked")}


def masked_settings(path: Path) -> list[str]:
    """Returns the settings in which a mask stands for a secret, and is not the user's own text."""
    saved = _read(path)
    return [name for name in saved.get("masked") or () if MASK in str(saved.get(name))]


def _read(path: Path) -> dict[str, Any]:
    if not isinstance(saved := read_json(path), dict):
        raise UserError(f"{path} must hold an object of settings.")
    return upgrade_config(flatten(saved), path)
