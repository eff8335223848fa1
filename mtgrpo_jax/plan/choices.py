"""Values for the settings that the user has left unset: the fastest that leave a margin of memory."""

import operator
from collections.abc import Callable
from typing import Any

from mtgrpo_jax.config import Config, changed

MARGIN = 0.1  # of JAX's memory stays free: activations are an estimate, and the plan leaves out fragmentation
BUDGET, ROWS, KEEP = "train.micro_batch_tokens", "rollout.max_rows", "model.keep_attention"
RECOMPUTE, OFFLOAD = "model.recompute", "model.offload_activations"
# These are settled in this order, and tried from the left. Each value has its own compiled programs.
TRIED: dict[str, tuple[Any, ...]] = {
    BUDGET: (32768, 24576, 16384, 12288, 8192, 4096, 2048, 1024),
    ROWS: (512, 256, 128, 64, 32, 16),
    KEEP: (True, False),
}
# Smaller trees repeat shared prompts so often that it costs more than recomputing the layers of larger ones.
_LEAST_BUDGET_WITHOUT_RECOMPUTING = 16384

# The share of its memory that a config would fill: of JAX's on a device, or of the host's if that is more.
Load = Callable[[Config], float]


def value_of(config: Config, name: str) -> Any:
    return operator.attrgetter(name)(config)


def unset(config: Config) -> list[str]:
    return [name for name in (*TRIED, RECOMPUTE, OFFLOAD) if value_of(config, name) is None]


def with_usual_values(config: Config, *, keep_attention: bool = True) -> Config:
    """Fills in the values that a CPU gets, which has no limit to plan for."""
    usual = {BUDGET: config.train.budget, ROWS: config.rollout.rows, KEEP: keep_attention}
    usual |= {RECOMPUTE: True, OFFLOAD: False}
    return changed(config, {name: usual[name] for name in unset(config)})


def leanest(config: Config) -> Config:
    """Fills in the values that need the least memory. Whether to offload stays open."""
    least = {name: values[-1] for name, values in TRIED.items()} | {RECOMPUTE: True}
    return changed(config, {name: least[name] for name in unset(config) if name in least})


def settle(given: Config, load: Load, *, trains: bool, is_mixture: bool = False) -> Config:
    """Fills in the values for a GPU.

    Each setting in `TRIED` gets its first value that leaves the margin, or else the one that needs least. Until its
    turn it has the CPU's value, and `keep_attention` is off. Offloading is decided before them, recomputation after.
    """
    names = [name for name in unset(given) if trains or name == ROWS]
    config = with_usual_values(given, keep_attention=False)
    if OFFLOAD in names:
        config = changed(config, {OFFLOAD: _needs_offloading(leanest(given), load)})
    for name in (name for name in TRIED if name in names):
        options = [changed(config, {name: value}) for value in TRIED[name]]
        config = _first_with_margin(options, load) or min(options, key=load)
    if RECOMPUTE not in names or config.model.offload_activations:
        return config
    budgets = [config.train.budget]
    if BUDGET in names and not is_mixture:  # experts are recomputed either way, and gain from large trees
        budgets += [size for size in TRIED[BUDGET] if _LEAST_BUDGET_WITHOUT_RECOMPUTING <= size < budgets[0]]
    return _first_with_margin([changed(config, {RECOMPUTE: False, BUDGET: size}) for size in budgets], load) or config


def _first_with_margin(options: list[Config], load: Load) -> Config | None:
    return next((option for option in options if load(option) <= 1 - MARGIN), None)


def _needs_offloading(lean: Config, load: Load) -> bool:
    """Transfers take time, so it must make the run fit, or free much of a device that is short of room."""
    if (without := load(changed(lean, {OFFLOAD: False}))) <= 1 - MARGIN:
        return False
    offloading = load(changed(lean, {OFFLOAD: True}))
    return offloading <= 1 < without or without - offloading > MARGIN
