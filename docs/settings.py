"""Prints docs/settings.md from the config's own help: `python -m docs.settings > docs/settings.md`."""

import itertools
from collections.abc import Iterator
from typing import Any

from mtgrpo_jax.config import PRESETS, settings

_RULES = {"least": "at least", "above": "above", "most": "at most", "below": "below"}


def page() -> Iterator[str]:
    yield "# Settings\n"
    yield "Set one in a [config](running.md#a-config), or as `--config.NAME=VALUE`."
    yield "`python -m docs.settings > docs/settings.md` makes this page from `mtgrpo_jax/config/sections.py`."
    for section, named in itertools.groupby(settings(), lambda item: item[0].rpartition(".")[0]):
        yield f"\n## {section}\n" if section else ""
        yield "| Setting | Default | Values | Meaning |\n|---|---|---|---|"
        for name, spec in named:
            rules = [f"{words} {spec.metadata[rule]}" for rule, words in _RULES.items() if rule in spec.metadata]
            values = ", ".join([f"`{choice}`" for choice in spec.metadata.get("choices", ())] + rules)
            yield f"| `{name}` | {_default(name, spec.default)} | {values} | {spec.metadata['help']} |"


def _default(name: str, value: Any) -> str:
    if name.startswith("algo.") and (key := name.removeprefix("algo.")) in PRESETS["grpo"]:
        return f"the preset's: {_default(key, PRESETS['grpo'][key])}"
    if value in (None, "", ()):
        return "unset"
    text = ",".join(value) if isinstance(value, tuple) else str(value)
    return f"`{text.lower() if isinstance(value, bool) else text}`"


if __name__ == "__main__":
    print("\n".join(page()))
