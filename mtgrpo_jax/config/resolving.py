"""From the values that a user gives to a checked `Config`."""

import contextlib
import dataclasses
import math
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from mtgrpo_jax.config.contradictions import contradictions
from mtgrpo_jax.config.sections import PRESETS, Config, ModelConfig, default_learning_rate
from mtgrpo_jax.errors import Problems, SeveralErrors, UserError, did_you_mean, refuse_url

_LOCAL_PATHS = ("model.name", "model.init_from", "teacher.name", "vllm.python", "vllm.snapshot_dir")


class BadSettings(SeveralErrors):
    """`config` has the default in place of each faulty value, so that `mtgrpo doctor` can check the rest."""

    def __init__(self, errors: Sequence[UserError], config: Config | None = None) -> None:
        super().__init__(errors)
        self.config = config


def default_config() -> Any:
    """The defaults as a locked `ml_collections.ConfigDict`: what a config file's `get_config()` starts from."""
    from ml_collections import ConfigDict  # `make gpu-check` runs where this is not installed

    config = ConfigDict(type_safe=False)  # `resolve` checks types, with better messages
    for name, spec in settings():
        section, _, key = name.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        (config[section] if section else config)[key] = spec.default
    return config.lock()


def settings() -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Every setting with its dotted name."""
    for outer in dataclasses.fields(Config):
        if dataclasses.is_dataclass(outer.default):
            yield from ((f"{outer.name}.{inner.name}", inner) for inner in dataclasses.fields(outer.default))
        else:
            yield outer.name, outer


def flatten(nested: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dicts or ConfigDicts as one dict with dotted names."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if hasattr(value, "items") else {prefix + key: value}
    return flat


def spec_of(name: str) -> dataclasses.Field[Any]:
    specs = dict(settings())
    if name not in specs:
        raise UserError(f"There is no setting {name}.{did_you_mean(name, specs)}")
    return specs[name]


def resolve(values: Any = types.MappingProxyType({})) -> Config:
    """Checks a ConfigDict, or a dict with nested or dotted names, and fills in the defaults and the preset."""
    given, problems = {}, Problems()
    for name, value in flatten(values).items():
        with problems.catching():
            given[name] = _checked(name, value)
    given |= {name: value for name, value in derived_defaults(given).items() if given.get(name) is None}
    sections = {
        outer.name: typing.cast(type, outer.type)(**_section(given, outer.name))
        for outer in dataclasses.fields(Config)
        if dataclasses.is_dataclass(outer.default)
    }
    config = Config(seed=given.get("seed", Config.seed), **typing.cast(Any, sections))
    for problem in contradictions(config):
        problems.add(problem)
    if problems.errors:
        raise BadSettings(problems.errors, config)
    return config


def derived_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that depend on other settings: those of the preset, and the learning rate."""
    preset = PRESETS.get(values.get("algo.preset", "grpo"), {})
    rate = default_learning_rate(values.get("model.lora_rank", ModelConfig.lora_rank))
    return {f"algo.{key}": value for key, value in preset.items()} | {"optim.learning_rate": rate}


def changed(config: Config, values: Mapping[str, Any]) -> Config:
    """With other values for these dotted names. They are not checked."""
    for name, value in values.items():
        section, _, key = name.partition(".")
        value = dataclasses.replace(getattr(config, section), **{key: value}) if key else value
        config = dataclasses.replace(config, **{section: value})
    return config


def _section(given: Mapping[str, Any], section: str) -> dict[str, Any]:
    return {name.partition(".")[2]: value for name, value in given.items() if name.startswith(section + ".")}


def value_type(spec: dataclasses.Field[Any]) -> tuple[type, bool]:
    """The type of a setting's value, or of its items, and whether it is a tuple."""
    kind: Any = typing.get_args(spec.type)[0] if isinstance(spec.type, types.UnionType) else spec.type
    return (typing.get_args(kind)[0], True) if typing.get_origin(kind) is tuple else (kind, False)


def _checked(name: str, value: Any) -> Any:
    spec = spec_of(name)
    kind, many = value_type(spec)
    if value is None:
        return spec.default
    if not (many or (name == "data.eval" and isinstance(value, list | tuple))):
        return _checked_item(name, value, kind, spec.metadata)
    given = value if isinstance(value, list | tuple) else [value]
    items = tuple(_checked_item(name, item, kind, spec.metadata) for item in given)
    if name in ("data.mix", "data.eval"):
        _check_sources(name, list(map(_source_in_mix, items)) if many else items)
    return items if many or len(items) > 1 else "".join(items)


def _source_in_mix(entry: str) -> str:
    source, _, weight = entry.rpartition("=")
    with contextlib.suppress(ValueError):
        if source.strip() and 0 < float(weight) < math.inf:
            return source.strip()
    raise UserError(
        f"data.mix holds {entry!r}, which is not source=number with a number above 0. "
        """On the command line, a source with a comma is written "('a,b.jsonl=3', 'c.jsonl=1')"."""
    )


def _check_sources(name: str, sources: Sequence[str]) -> None:
    for source in sources:
        if len(sources) > 1 and not source:
            raise UserError(f"{name} holds an empty source.")
        if sources.count(source) > 1:
            raise UserError(f"{name} names {source} twice.")


def _checked_item(name: str, value: Any, kind: type, rules: Mapping[str, Any]) -> Any:
    if isinstance(value, PurePath) or (kind is float and type(value) is int):
        value = str(value) if isinstance(value, PurePath) else float(value)
    if type(value) is not kind and not (kind is float and isinstance(value, float)):
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[kind]
        raise UserError(f"{name} must be {wanted}, not {value!r}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{name} must be finite, not {value}.")
    if name in _LOCAL_PATHS:
        refuse_url(value, name)
    if name == "model.dtype" and value in ("float16", "fp16", "half"):
        raise UserError("model.dtype=float16 is not supported: it overflows without loss scaling. Use bfloat16.")
    if "choices" in rules and value not in rules["choices"]:
        raise UserError(f"{name} must be one of {', '.join(rules['choices'])}, not {value!r}.")
    for rule, words, holds in _BOUNDS:
        if rule in rules and not holds(value, rules[rule]):
            raise UserError(f"{name} must be {words} {rules[rule]}, not {value}.")
    return value


_BOUNDS: tuple[tuple[str, str, typing.Callable[[Any, Any], bool]], ...] = (
    ("least", "at least", lambda value, bound: value >= bound),
    ("above", "above", lambda value, bound: value > bound),
    ("most", "at most", lambda value, bound: value <= bound),
    ("below", "below", lambda value, bound: value < bound),
)
