"""What a run's model and its held-out scores depend on. It is stored as digests, since settings may hold secrets."""

import dataclasses
import hashlib
import json
from typing import Any

from mtgrpo_jax.config import flatten
from mtgrpo_jax.report.scoring_log import EPISODE_SETTINGS
from mtgrpo_jax.run.inputs import Inputs
from mtgrpo_jax.tasks import fingerprint

_LEARNING = (
    *("algo.", "optim.", "sft.", "teacher.name", "teacher.coef", "train.groups_per_step", "data.retire_after"),
    *("rollout.group_size", "rollout.temperature", "rollout.max_prompt_tokens", "rollout.max_staleness"),
)
# These decide where a run's arrays lie or how long it is, or are checked by their content.
_NOT_LEARNING = ("algo.offload_reference", "optim.offload", "sft.data", "sft.steps", "sft.epochs")


def training_digests(inputs: Inputs) -> dict[str, str]:
    """By the name that a message gives to each thing that shapes the trained model."""
    settings = flatten(dataclasses.asdict(inputs.config))
    learning = {name: settings[name] for name in settings if name.startswith(_LEARNING) and name not in _NOT_LEARNING}
    shaping = _scoring(inputs) | learning | inputs.sources.checksums | {"the code of the tools": inputs.code["tools"]}
    return {name: _digest(value, inputs) for name, value in shaping.items()}


def scoring_digest(inputs: Inputs) -> str:
    """Of all that an evaluation's score depends on, apart from the model."""
    tasks = [fingerprint([task]) for task in inputs.eval_tasks]
    return _digest([tasks, _scoring(inputs), inputs.code["success"], inputs.config.eval.temperature], inputs)


def _scoring(inputs: Inputs) -> dict[str, Any]:
    """Code goes by its content and not by its file, so a project may move."""
    settings, rewards = flatten(dataclasses.asdict(inputs.config)), inputs.scorer.rewards
    found = {name: settings[name] for name in (*EPISODE_SETTINGS, "judge.model")}
    found |= {"judge.rubric": inputs.scorer.rubric}
    for kind, chosen in {"reward": rewards.outcome, "turn_reward": rewards.turn, "group_reward": rewards.group}.items():
        found[f"env.{kind}s"] = [reward.name.rpartition(":")[2] for reward in chosen]
        found[f"env.{kind}_weights"] = [float(reward.weight) for reward in chosen]
    code = {name: digest for name, digest in inputs.code.items() if name not in ("success", "tools")}
    return found | {f"the code of the {name}": digest for name, digest in code.items()}


def _digest(value: Any, inputs: Inputs) -> str:
    """Masked first, so that a new key is no change."""
    return hashlib.sha256(inputs.pool.mask(json.dumps(value)).encode()).hexdigest()[:16]
