"""How each evaluation of a run was scored and what its resumes changed, and so which scores may be compared."""

import dataclasses
import functools
import itertools
import json
import logging
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config, flatten
from mtgrpo_jax.config.saved import earlier_configs, read_config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.old_formats import stored_format
from mtgrpo_jax.report.metrics import Line, parsed, read_metrics
from mtgrpo_jax.report.tasks import held_out_questions
from mtgrpo_jax.system.files import write_text

logger = logging.getLogger(__name__)

SCORING_FORMAT = 2  # the digests of format 1 leave out a run's conditions: see provenance.py
MOST_UNSCORED = 0.05  # of an evaluation's episodes, if a gain is to be shown

REWARD_SETTINGS = (
    *("env.rewards", "env.reward_weights", "env.turn_rewards", "env.turn_reward_weights"),
    *("env.group_rewards", "env.group_reward_weights", "judge.model", "judge.rubric"),
)
# What an episode is like, apart from the model, the task and the temperature.
EPISODE_SETTINGS = (
    *("env.options", "env.system_prompt", "env.agent_command", "rollout.thinking", "rollout.top_p"),
    *("rollout.max_turns", "rollout.max_calls_per_turn", "rollout.max_turn_tokens", "rollout.max_episode_tokens"),
    *("rollout.shorten_results", "tools.include", "tools.exclude", "env.agent_tool_error"),
)
# The time and room that an episode has. An episode that exceeds them is scored all the same.
LIMIT_SETTINGS = (
    *("rollout.episode_timeout", "env.reward_timeout", "tools.call_timeout", "tools.max_result_chars"),
    *("env.episode_folder", "env.episode_folder_mib", "env.sandbox", "env.sandbox_network"),
)
_SCORING_SETTINGS = frozenset(
    {*REWARD_SETTINGS, *EPISODE_SETTINGS, *LIMIT_SETTINGS, "env.name", "env.agent", "env.success"}
)


def is_complete(evaluation: Line) -> bool:
    """Whether so few of its episodes stayed unscored that it may show a gain."""
    return evaluation.get("unscored", 0) <= MOST_UNSCORED * evaluation.get("episodes", 0)


class ScoringLog:
    """A folder's `eval_scoring.json`. Evaluations are given as their lines of `metrics.jsonl`.

    For each step it has a `digest` of all that the score depends on apart from the model, the number of `tasks` that
    were played, and the size of the `held_out` set that they came from. A file keeps the `format` that it
    began with, since digests of two formats cannot be compared.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / "eval_scoring.json"
        stored = parsed(self._path.read_bytes()) if self._path.is_file() else {}
        self.format = stored_format(stored, SCORING_FORMAT, self._path) if stored else SCORING_FORMAT
        self._steps: dict[str, dict[str, Any]] = stored.get("steps", {})

    def at(self, step: int) -> dict[str, Any]:
        """Returns what was noted for the evaluation at this step, which may be nothing."""
        return self._steps.get(str(step), {})

    def note(self, step: int, *, digest: str, tasks: int, held_out: int) -> None:
        self._steps[str(step)] = {"digest": digest, "tasks": tasks, "held_out": held_out}
        write_text(self._path, json.dumps({"format": self.format, "steps": self._steps}, indent=2) + "\n")

    def alike(self, first: Line, second: Line) -> bool:
        """Whether two evaluations had the same tasks and were scored in the same way."""
        one, other = self.at(first["step"]), self.at(second["step"])
        if one or other:
            return one.get("digest") == other.get("digest")
        steps = sorted((first["step"], second["step"]))
        return (
            first.get("episodes") == second.get("episodes")
            and not any(steps[0] <= step < steps[1] for step in self.changes("eval.temperature"))
            and self._had_the_same_questions(*steps)
        )

    def compared(self, evaluations: list[Line]) -> list[Line]:
        """The last evaluation, after the earliest one that it may be compared with, if there is one."""
        last = evaluations[-1:]
        for line in evaluations[:-1] if all(map(is_complete, last)) else ():
            if is_complete(line) and self.alike(line, last[0]):
                return [line, *last]
        return last

    def changes(self, temperature: str) -> list[int]:
        """The GRPO steps after which a resume changed a setting of the scoring, or the one named `temperature`."""
        return [
            change["step"]
            for change in self._setting_changes
            if change["axis"] == "step"
            and any(row[0] in {*_SCORING_SETTINGS, temperature} for row in change["settings"])
        ]

    @functools.cached_property
    def _setting_changes(self) -> list[dict[str, Any]]:
        sft = read_metrics(self._folder)["sft"]
        return setting_changes(self._folder, sft[-1]["step"] if sft else 0)

    def _had_the_same_questions(self, first: int, second: int) -> bool:
        """Compares the episodes that are still stored. With an agent only ids count, as it may reword a question."""
        config = self._folder / "config.json"
        settings = read_config(config) if config.is_file() else {}
        compared = 1 if settings.get("env.agent") or settings.get("env.agent_command") else 2
        before, after = held_out_questions(self._folder, first), held_out_questions(self._folder, second)
        return all(before[place][:compared] == after[place][:compared] for place in before.keys() & after.keys())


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
