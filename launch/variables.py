"""From a launcher's flags and variables to a training command. All launchers use this one mapping."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parent.parent

_PLAIN = {
    "MODEL_NAME": ("model.name", str),
    "LEARNING_RATE": ("optim.learning_rate", float),
    "NUM_GENERATIONS": ("rollout.group_size", int),
    "NUM_EPISODES": ("train.steps", int),
    "BETA": ("algo.kl_coef", float),
    "LORA_R": ("model.lora_rank", int),
    "LORA_ALPHA": ("model.lora_alpha", float),
    "GRADIENT_CHECKPOINTING": ("model.recompute", bool),
}
_BATCH = ("BATCH_SIZE", "GRADIENT_ACCUMULATION_STEPS")
_QUICK = {"train.steps": 5, "train.groups_per_step": 2, "rollout.group_size": 4, "eval.max_tasks": 16}
_RANK = 16
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
NAMES = (*_PLAIN, *_BATCH, "OUTPUT_DIR", "QUICK_MODE", "USE_LORA", "USE_BF16")


class Refusal(SystemExit):
    """Ends the launcher with a message and status 1."""

    def __init__(self, message: str) -> None:
        super().__init__(f"Error: {message}")


@dataclass
class Training:
    config: str
    workdir: str
    settings: dict[str, str]
    debug: bool = False
    mirror: str = ""

    def flags(self) -> list[str]:
        named = {"config": self.config, "workdir": self.workdir, "mirror": self.mirror}
        flags = [f"--{name}={value}" for name, value in named.items() if value]
        flags += [f"--config.{name}={value}" for name, value in self.settings.items()]
        return flags + ["--debug"] * self.debug

    def command(self) -> list[str]:
        return [python(), "-m", "mtgrpo_jax.train", *self.flags()]


def python() -> str:
    built = CHECKOUT / ".venv" / "bin" / "python"
    return os.environ.get("PYTHON") or (str(built) if built.is_file() else sys.executable)


def import_path() -> dict[str, str]:
    """A variable by which training finds this checkout from any folder."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))}


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog=f"Settings are given as --config.NAME=VALUE, or by the variables {', '.join(sorted(NAMES))}.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, metavar="FILE_OR_RECIPE", help="a config file, or a recipe's name")
    parser.add_argument("--workdir", metavar="DIR", help="the work folder; default: OUTPUT_DIR, else the config's name")
    parser.add_argument("--mirror", default="", metavar="URL", help="an object store that keeps the work folder")
    parser.add_argument("--debug", action="store_true", help="passed on to training")
    parser.add_argument("--dry-run", action="store_true", help="print what would be started, and start nothing")
    return parser


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Training]:
    args, rest = parser.parse_known_args()
    training = plan(args.config, os.environ, _flags(rest), args.workdir)
    training.debug = args.debug
    training.mirror = args.mirror
    return args, training


def plan(config: str, variables: Mapping[str, str], flags: Mapping[str, str], workdir: str | None = None) -> Training:
    """Prints what each variable became. Flags win over variables."""
    given = {name: variables[name] for name in NAMES if variables.get(name)}
    settings = {}
    for name, (value, sources) in _overrides(given).items():
        if name not in flags:
            settings[name] = str(value).lower() if isinstance(value, bool) else str(value)
            _report({source: given[source] for source in sources}, f"--config.{name}={settings[name]}")
    if not workdir and (workdir := given.get("OUTPUT_DIR")):
        _report({"OUTPUT_DIR": workdir}, f"--workdir={workdir}")
    return Training(config, workdir or "", {**settings, **flags})


def _overrides(given: Mapping[str, str]) -> dict[str, tuple[Any, Sequence[str]]]:
    """Each setting's value, and the variables that it comes from."""
    found: dict[str, tuple[Any, Sequence[str]]] = {}
    if "QUICK_MODE" in given and _read(given, "QUICK_MODE", bool):
        found |= {name: (value, ["QUICK_MODE"]) for name, value in _QUICK.items()}
    for variable, (name, kind) in _PLAIN.items():
        if variable in given:
            found[name] = _read(given, variable, kind), [variable]
    if factors := [variable for variable in _BATCH if variable in given]:
        size, times = (_read(given, variable, int) if variable in given else 1 for variable in _BATCH)
        found["train.groups_per_step"] = size * times, factors
    if "USE_BF16" in given:
        found["model.dtype"] = "bfloat16" if _read(given, "USE_BF16", bool) else "float32", ["USE_BF16"]
    if "USE_LORA" in given and _read(given, "USE_LORA", bool):
        rank, sources = found.get("model.lora_rank", (_RANK, []))
        if rank == 0:
            raise Refusal("USE_LORA is on, but LORA_R=0 trains all weights.")
        found["model.lora_rank"] = rank, ["USE_LORA", *sources]
    elif "USE_LORA" in given:
        found["model.lora_rank"] = 0, ["USE_LORA"]
        found.pop("model.lora_alpha", None)
    return found


def _read(given: Mapping[str, str], name: str, kind: type) -> Any:
    try:
        value = _BOOLEANS[given[name].strip().lower()] if kind is bool else kind(given[name])
        if kind is str or 0 <= value < float("inf"):
            return value
    except (KeyError, ValueError):
        pass
    wanted = {bool: "true or false", int: "a whole number, 0 or more", float: "a number, 0 or more"}[kind]
    raise Refusal(f"{name} must be {wanted}, not {given[name]!r}.")


def _report(sources: Mapping[str, str], flag: str) -> None:
    print(*(f"{name}={shlex.quote(text)}" for name, text in sources.items()), "->", shlex.quote(flag), file=sys.stderr)


def _flags(words: list[str]) -> dict[str, str]:
    flags = {}
    while words:
        flag, equals, value = words.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise Refusal(f"{flag} is not understood. See --help.")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("--") else "true"
        flags[flag.removeprefix("--config.")] = value
    return flags
