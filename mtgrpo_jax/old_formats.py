"""Upgrades what earlier releases stored, once, at the place where it is read. Other files know only today's formats.

To change a format, raise its number and add the upgrade here. What can only be judged with the run's own tasks and
rewards at hand is in `run/earlier_releases.py`.
"""

from collections.abc import Iterable
from typing import Any

from mtgrpo_jax.episode import EPISODE_FORMAT
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.masking import MASK

Record = dict[str, Any]

CHECKPOINT_FORMAT = 2
CONFIG_FORMAT = 2
REMOVED_SETTINGS = frozenset({"tools.timeout_is_mistake", "vllm.host"})


class NewerFormat(UserError):
    """A later release wrote it. That is not damage, so nothing older may be used in its place."""


def stored_format(record: Record, newest: int, where: object) -> int:
    """Returns the record's format number, and refuses one that this release does not know."""
    found = record.get("format", 1)
    if found not in range(1, newest + 1):
        raise NewerFormat(f"{where} has format {found}, which this release cannot read. Upgrade mtgrpo_jax.")
    return found


def upgrade_config(saved: Record, where: object) -> Record:
    """Takes and returns a saved config with dotted names. Its `masked` lists the settings that held a secret."""
    if stored_format(saved, CONFIG_FORMAT, where) > 1:
        return saved
    settings = {name: value for name, value in saved.items() if name not in REMOVED_SETTINGS}
    masked = [name for name, value in settings.items() if MASK in str(value)]
    return {"algo.trust_region": 0.0} | settings | {"masked": masked}  # those runs had no trust region


def upgrade_manifest(manifest: Record, where: object) -> Record:
    """Takes and returns a checkpoint's manifest."""
    is_first_format = stored_format(manifest, CHECKPOINT_FORMAT, where) == 1
    progress = dict(manifest["progress"])
    before_these_settings = {"model.quantise": "none", "optim.name": "adamw", "model.yarn_factor": 1.0}
    progress["identity"] = before_these_settings | progress["identity"]
    if is_first_format:
        progress["place"] = progress["place"] | {"streaks": ""}
        progress["environment"] = None
    return {"dtype": None} | manifest | {"progress": progress}


def upgrade_episode(record: Record) -> Record:
    """Takes and returns a line of an episode file. What an earlier format did not store is None."""
    stored_format(record, EPISODE_FORMAT, "An episode file")
    added_later: Record = dict.fromkeys(("source", "extra", "notes", "task_digest", "error", "expected_answers"))
    if "turns" not in record:  # format 1: one sequence, whose last reply is the answer
        last = record["messages"][-1]
        added_later["answer"] = last["content"] if last["role"] == "assistant" and not last.get("tool_calls") else ""
        added_later["turns"] = [{"sequence": 0, "rewards": None} for _ in record["turn_rewards"]]
        added_later["branches"] = []
    return added_later | record


def stored_failures_without_a_rule(settings: Record, metrics: Iterable[Record]) -> bool:
    """Whether a run had no rule of success, as with a teacher alone. Earlier releases stored its episodes as failed."""
    has_rewards = settings.get("env.rewards", True) or settings.get("env.group_rewards") or settings.get("env.success")
    return not has_rewards and not any(line.get("success_rate") for line in metrics)
