"""Upgrades what earlier releases stored, at the place where it is read."""

from typing import Any

REMOVED_SETTINGS = frozenset({"tools.timeout_is_mistake", "vllm.host"})


def upgrade_config(settings: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Returns a saved config's dotted settings as today's format has them."""
    if stored_format == 1:
        kept = {name: value for name, value in settings.items() if name not in REMOVED_SETTINGS}
        return {"algo.trust_region": 0.0} | kept  # those runs had none
    return settings
