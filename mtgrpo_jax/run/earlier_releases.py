"""The upgrades of an earlier release's work folder that need this run's tasks, rewards or model.

All others are in `old_formats.py`.
"""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import flatten
from mtgrpo_jax.config.saved import read_config
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.model.files.tensor_files import HEAD
from mtgrpo_jax.monitor.episode_text import each_text
from mtgrpo_jax.old_formats import upgrade_episode
from mtgrpo_jax.report.metrics import read_lines
from mtgrpo_jax.report.scoring_log import REWARD_SETTINGS, ScoringLog
from mtgrpo_jax.rollout.environment import overrides
from mtgrpo_jax.rollout.matching import matches, mentions
from mtgrpo_jax.run.progress import read_manifest
from mtgrpo_jax.run.provenance import TRAINING, Provenance
from mtgrpo_jax.system.masking import MASK

_TEXT_REWARDS = {"exact_match": matches, "contains": mentions}


def upgrade_identity(saved: dict[str, Any], wanted: dict[str, Any], run: Provenance, workdir: Path) -> dict[str, Any]:
    """Returns a checkpoint's identity in a form that compares with `wanted`, which is this command's.

    Earlier releases read some rows differently, so they have other fingerprints of the same data. They also stored no
    digests of the training, so config.json has to tell whether the rewards have changed.
    """
    if TRAINING in saved:
        return saved
    upgraded = saved | {TRAINING: dict.fromkeys(_changed_reward_settings(run, workdir), "changed")}
    for name in ("data.train", "sft.data"):
        differs = saved.get(name) and wanted[name] not in (None, saved[name])
        if differs and saved[name] in run.data.sources.earlier_fingerprints(name):
            upgraded[name] = wanted[name]
    return upgraded


def _changed_reward_settings(run: Provenance, workdir: Path) -> list[str]:
    path = workdir / "config.json"
    stored = read_config(path) if path.is_file() else {}
    ours = flatten(dataclasses.asdict(run.config))

    def comparable(name: str, value: Any) -> str:
        is_specs = name.endswith("rewards")  # their files may have moved
        return json.dumps([spec.rpartition(":")[2] for spec in value] if is_specs else value)

    known = [name for name in (*REWARD_SETTINGS, "env.options") if name in stored and MASK not in str(stored[name])]
    return [name for name in known if comparable(name, stored[name]) != comparable(name, ours[name])]


def as_trained(source: ModelSource, workdir: Path) -> ModelSource:
    """Returns the model as the work folder's checkpoints have it.

    Today a model that stores its own head is untied whatever its config says. A run that began with it tied stays so.
    """
    for folder in checkpoint_folders(workdir) if "tie_word_embeddings" in source.hf_overrides else ():
        with contextlib.suppress(UserError, KeyError, TypeError):  # restoring reports the damage
            trained = read_manifest(folder)["parts"]["trained"]
            if "embed_tokens.weight" not in trained or HEAD in trained:
                return source
            tied = source.hf_config | {"tie_word_embeddings": True}
            others = {name: value for name, value in source.hf_overrides.items() if name != "tie_word_embeddings"}
            return ModelSource(source.name, source.folder, tied, Architecture.from_hf(tied), others)
    return source


def was_scored_as_today(run: Provenance, workdir: Path, step: int) -> bool:
    """Whether an evaluation that left no record of its scoring compares with today's.

    It must have had today's settings and tasks, and today's rules must give each episode the same verdict.
    """
    if any(changed >= step for changed in ScoringLog(workdir).changes("eval.temperature")):
        return False
    records = list(map(upgrade_episode, read_lines(workdir / "eval" / f"step_{step:06d}.jsonl")))
    return len(records) == len(run.data.eval_tasks) and all(
        record["reward"] is not None and _is_of_task(record, task, run) and _has_todays_verdict(record, task, run)
        for record, task in zip(records, run.data.eval_tasks, strict=True)
    )


def _is_of_task(record: dict[str, Any], task: Task, run: Provenance) -> bool:
    may_be_reworded = run.config.env.has_agent or any(overrides(run.environment, hook) for hook in ("prompt", "start"))
    has_question = each_text(task.messages[-1], run.mask) in record["messages"]
    return record["task_id"] == task.id and bool(has_question or may_be_reworded)


def _has_todays_verdict(record: dict[str, Any], task: Task, run: Provenance) -> bool:
    paid, answer = record["rewards"], record["answer"]
    if any(paid[name] != rule(answer, task.answers) for name, rule in _TEXT_REWARDS.items() if name in paid):
        return False
    if run.config.env.success or overrides(run.environment, "success"):
        return True
    if len(paid) == 1 and "format" not in paid and not run.scorer.rewards.group:
        return record["success"] == (max(paid.values()) >= 1)
    return bool(task.answers) and record["success"] == matches(answer, task.answers)
