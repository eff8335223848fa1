"""The settings that a resumed run changed, and the steps after which it did."""

import dataclasses
import itertools
import json
import logging
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config, flatten
from mtgrpo_jax.config.saved import earlier_configs, read_config
from mtgrpo_jax.errors import UserError

logger = logging.getLogger(__name__)


def setting_changes(workdir: Path, sft_steps: int) -> list[dict[str, Any]]:
    """Lists each resume that changed settings: its `axis` and `step`, and `settings` as name, before and after."""
    earlier, changes = earlier_configs(workdir), []
    pairs = itertools.pairwise([*earlier.values(), workdir / "config.json"])
    for number, paths in zip(earlier, pairs, strict=True):  # a checkpoint's number counts SFT and GRPO steps
        try:
            before, after = map(_settings, paths)
        except UserError as error:
            logger.warning("The report leaves out a change of settings. %s", error)
            continue
        rows = [(name, before.get(name, "unset"), after.get(name, "unset")) for name in after | before]
        if changed := [row for row in rows if row[1] != row[2]]:
            axis, step = ("SFT step", number) if number < sft_steps else ("step", number - sft_steps)
            changes.append({"axis": axis, "step": step, "settings": changed})
    return changes


def _settings(path: Path) -> dict[str, str]:
    """Returns each setting as JSON. One that the file lacks has its default, so an upgrade is no change."""
    values = flatten(dataclasses.asdict(Config())) | read_config(path)
    return {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}
