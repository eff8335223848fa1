"""From `--config FILE_OR_RECIPE` and `--config.a.b=value` to a checked Config."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config, derived_defaults, flatten, resolve, settings, spec_of, value_type
from mtgrpo_jax.config.list_flags import read_literal, split_items
from mtgrpo_jax.config.resolving import BadSettings
from mtgrpo_jax.config.saved import masked_settings, read_config
from mtgrpo_jax.config.source_syntax import is_local, looks_like_a_source
from mtgrpo_jax.errors import Problems, UserError, did_you_mean
from mtgrpo_jax.system.concurrency import is_interruption
from mtgrpo_jax.system.user_code import bundled, describe, load_file

_FLAG = "--config."
_UNKNOWN_KEY = re.compile(r"""\w+Error: \W*Key "(\w+)" does not exist""")  # as a locked ConfigDict says it
_KEPT_ON_RESUME = ("optim.learning_rate", "algo.kl_coef", "algo.trust_region")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def find_config(name: str) -> Path:
    recipes = {path.stem: path for path in sorted(bundled("configs").glob("[!_]*.py"))}
    if Path(name).expanduser().is_file():
        return Path(name).expanduser().resolve()
    if name not in recipes:
        known = ", ".join(recipes)
        raise UserError(
            f"--config {name} is neither a file nor one of the recipes {known}.{did_you_mean(name, recipes)}"
        )
    return recipes[name]


def load_config(path: Path | None, flags: Sequence[str] = (), workdir: Path | None = None) -> Config:
    """The settings of a config file, or else the defaults, with the flags' changes. `workdir` may hold a run to resume.

    `path` is a Python file with `get_config()`, or a run's `config.json`.
    """
    overrides, flag_errors = _read_flags(flags)
    try:
        config = overridden(path, overrides, workdir)
    except BadSettings as bad:
        raise BadSettings([*flag_errors, *bad.errors], bad.config) from None
    if flag_errors:
        raise BadSettings(flag_errors, config)
    return config


def overridden(path: Path | None, overrides: dict[str, Any], workdir: Path | None = None) -> Config:
    if path is None:
        return resolve(_with_kept_settings(overrides, workdir))
    values = read_config(path) if path.suffix == ".json" else _run_file(path)
    for lengths in ({"sft.steps", "sft.epochs"}, {"train.steps", "train.epochs"}):
        if any(overrides.get(name) is not None for name in lengths):
            values |= dict.fromkeys(lengths)  # a flag for one takes the place of the file's other
    if overrides.get("data.train") or overrides.get("data.mix"):
        values |= dict.fromkeys(("data.train", "data.mix"))  # likewise
    if path.suffix == ".json":  # a saved config has its defaults filled in, and flags may call for others
        filled, wanted = derived_defaults(values), derived_defaults(values | overrides)
        values |= {name: None for name in filled if values.get(name) == filled[name] != wanted.get(name)}
        with Problems() as problems:
            for name in masked_settings(path):
                if name not in overrides:
                    problems.add(f"{path} was saved with a secret in {name} masked. Give it again: --config.{name}=...")
    return resolve(_with_kept_settings(values | overrides, workdir))


def _with_kept_settings(values: dict[str, Any], workdir: Path | None) -> dict[str, Any]:
    """Fills the unset ones of `_KEPT_ON_RESUME` from the run in `workdir`, so that a new default cannot change it."""
    if not (workdir and (workdir / "config.json").is_file()):
        return values
    if not any(folder.name.isdigit() for folder in workdir.glob("checkpoints/*")):  # an unfinished save has a suffix
        return values
    saved = read_config(workdir / "config.json")
    return values | {name: saved.get(name) for name in _KEPT_ON_RESUME if values.get(name) is None}


def _run_file(path: Path) -> dict[str, Any]:
    module = load_file(path)
    if not callable(getattr(module, "get_config", None)):
        raise UserError(f"{path} has no function get_config().")
    try:
        values = module.get_config()
    except BaseException as error:
        if is_interruption(error):
            raise
        problem = " ".join(describe(error, path).split())
        if unknown := _UNKNOWN_KEY.search(problem):
            problem = problem[: unknown.start()] + _no_such_key(unknown[1])
        raise UserError(problem) from error
    if not hasattr(values, "items"):
        raise UserError(f"{path}: get_config() must return the config, not {values!r:.60}.")
    return flatten(values)


def _no_such_key(key: str) -> str:
    """The error does not name the section, so the hint has every section with such a key."""
    keys = {name: name.rpartition(".")[2] for name, _ in settings()}
    close = get_close_matches(key, keys.values(), n=1)
    meant = " or ".join(name for name in keys if keys[name] in close)
    return f"There is no setting {key} here." + f" Did you mean {meant}?" * bool(meant)


def parse_overrides(flags: Sequence[str]) -> dict[str, Any]:
    """ml_collections' forms: `--config.a.b=value`, `--config.a.b value`, and `--config.a.b` alone for true."""
    overrides, errors = _read_flags(flags)
    if errors:
        raise errors[0]
    return overrides


def _read_flags(flags: Sequence[str]) -> tuple[dict[str, Any], list[UserError]]:
    """The values of the flags that are understood, and an error for each of the others."""
    overrides, problems, rest = {}, Problems(), list(flags)
    while rest:
        with problems.catching():
            name, value = _next_override(rest)
            overrides[name] = value
    return overrides, problems.errors


def _next_override(rest: list[str]) -> tuple[str, Any]:
    flag, equals, text = rest.pop(0).partition("=")
    if not flag.startswith(_FLAG):
        raise UserError(f"{flag} is not understood. Settings are given as --config.section.name=value.")
    if has_value := not equals and bool(rest) and not rest[0].startswith("--"):
        text = rest.pop(0)
    name = flag.removeprefix(_FLAG)
    kind, many = value_type(spec_of(name))
    if not (equals or has_value):
        if kind is not bool:
            raise UserError(f"{flag} needs a value.")
        text = "true"
    if text == "None":
        return name, None
    if not (many or (name == "data.eval" and _lists_sources(text))):
        return name, _value(text, kind)
    literal = read_literal(name, text)
    return name, [_value(item, kind) for item in split_items(name, text)] if literal is None else literal


def _lists_sources(text: str) -> bool:
    """A comma may also be part of one source's name, as in `sums, hard.jsonl`."""
    if is_local(text):
        return False
    items = split_items("data.eval", text)
    is_bracketed = text.startswith(("(", "[")) and items != [text]
    return is_bracketed or ("," in text and any(map(looks_like_a_source, items[:1])))


def _value(text: str, kind: type) -> Any:
    """What does not convert stays text, for `resolve` to refuse."""
    try:
        return _BOOLEANS.get(text.lower(), text) if kind is bool else kind(text)
    except ValueError:
        return text
