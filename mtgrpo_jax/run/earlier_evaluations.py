"""Whether an evaluation by an earlier release, which left no record of its scoring, compares with today's."""

from pathlib import Path
from typing import Any

from mtgrpo_jax.episode import Task
from mtgrpo_jax.monitor.episode_text import each_text
from mtgrpo_jax.report.metrics import read_lines
from mtgrpo_jax.report.scoring_log import ScoringLog
from mtgrpo_jax.rollout.environment import overrides
from mtgrpo_jax.rollout.matching import matches, mentions
from mtgrpo_jax.run.inputs import Inputs

_TEXT_REWARDS = {"exact_match": matches, "contains": mentions}


def is_like_todays(inputs: Inputs, workdir: Path, step: int) -> bool:
    """It must have had today's settings and tasks, and today's rules must give each episode the same verdict."""
    if any(changed >= step for changed in ScoringLog(workdir).changes("eval.temperature")):
        return False
    records = list(read_lines(workdir / "eval" / f"step_{step:06d}.jsonl"))
    return len(records) == len(inputs.eval_tasks) and all(
        record["reward"] is not None and _played(record, task, inputs) and _has_todays_verdict(record, task, inputs)
        for record, task in zip(records, inputs.eval_tasks, strict=True)
    )


def _played(record: dict[str, Any], task: Task, inputs: Inputs) -> bool:
    may_be_reworded = inputs.agent or any(overrides(inputs.environment, hook) for hook in ("prompt", "start"))
    has_question = each_text(task.messages[-1], inputs.pool.mask) in record["messages"]
    return record["task_id"] == task.id and bool(has_question or may_be_reworded)


def _has_todays_verdict(record: dict[str, Any], task: Task, inputs: Inputs) -> bool:
    paid, last = record["rewards"], record["messages"][-1]
    reply = record.get("answer", "" if last.get("tool_calls") else last["content"])  # the first format has no answer
    if any(paid[name] != rule(reply, task.answers) for name, rule in _TEXT_REWARDS.items() if name in paid):
        return False
    if inputs.config.env.success or overrides(inputs.environment, "success"):
        return True
    if len(paid) == 1 and "format" not in paid and not inputs.scorer.rewards.group:
        return record["success"] == (max(paid.values()) >= 1)
    return bool(task.answers) and record["success"] == matches(reply, task.answers)
