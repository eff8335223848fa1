"""Plain warnings for the ways in which a run goes wrong without failing."""

import contextlib
import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mtgrpo_jax.episode import Episode
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.report.scoring_log import ScoringLog, is_complete
from mtgrpo_jax.rollout.failures import commonest
from mtgrpo_jax.system.files import read_json

logger = logging.getLogger(__name__)

WINDOW = 10  # steps
_MANY_ERRORS = 0.1  # of a step's episodes
_REPEAT = 100  # steps before a warning is given again
_BRANCHING = (
    "Nearly every call to the model starts a branch, so the calls share few tokens and steps are slow. Usually the "
    "history changes between calls: a time in the system prompt, other tools, or replies that are sent back edited."
)


def findings(steps: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """What is wrong with the GRPO steps so far: a name and a message for each finding."""

    def mean(name: str, window: Sequence[dict[str, Any]]) -> float:
        return statistics.fmean([step[name] for step in window if step.get(name) is not None] or [float("nan")])

    last, recent = steps[-1], steps[-WINDOW:]
    if last.get("updates/skipped"):
        yield "skipped", "A gradient was not finite, so its update was skipped. Lower optim.learning_rate."
    if last["unscored"] > last["episodes"] / 2:
        yield "unscored", "Most episodes were unscored. Their `fault` in episodes/ says why."
    if unseen := last.get("tools/unseen_results"):
        count = f"{unseen:g} tool results held an image, audio or a file, and the model got only a note in its place."
        yield "unseen", f"{count} Have those tools return text, or leave them out."
    if (kl := mean("kl", steps[-3:])) > 1:
        yield "kl", f"KL to the reference has run away, to {kl:.2g}. Lower optim.learning_rate or raise algo.kl_coef."
    if (turns := mean("turns/mean", recent)) >= 2 and mean("branches/mean", recent) >= 0.9 * (turns - 1):
        yield "branches", _BRANCHING
    if len(steps) < WINDOW:
        return
    if (flat := mean("groups/no_signal", recent)) >= 0.9 and "teacher/kl" not in last:
        cut_off = mean("end/max_turn_tokens", recent) + mean("end/max_episode_tokens", recent)
        advice = signal_advice(mean("success_rate", recent), cut_off)
        yield "signal", f"In the last {WINDOW} steps {flat:.0%} of groups had equal rewards, so no signal. {advice}"
    if len(steps) == WINDOW and (dead := _never_paid(steps)):
        advice = "Read some episodes to see whether that is right. A CSV file's columns reach a reward as text."
        yield "dead", f"{', '.join(dead)} stayed at 0 in the first {WINDOW} steps. {advice}"
    first, now = mean("entropy", steps[:3]), mean("entropy", steps[-3:])
    if now < first / 10 and not mean("success_rate", recent) > 0.8:  # a run without a success rate has NaN
        advice = "Lower optim.learning_rate, or raise algo.entropy_coef."
        yield "entropy", f"Entropy has collapsed from {first:.2g} to {now:.2g}. {advice}"


def _never_paid(steps: Sequence[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for step in steps for name in step if name.startswith(("rewards/", "turn_rewards/")))
    return [name for name in names if not any(step.get(name) for step in steps)]


def _errors(episodes: Sequence[Episode]) -> Iterator[tuple[str, str]]:
    errors = [episode.error for episode in episodes if episode.error]
    if len(errors) >= max(2, _MANY_ERRORS * len(episodes)):
        count = f"{len(errors)} of {len(episodes)} episodes ended with an error, which counts against the model."
        yield "errors", f"{count} The commonest: {commonest(errors).text}"


def has_collapsed(best: float, now: float, episodes: int) -> bool:
    """Whether success is far below its best: by a quarter of that, by 10 points, and by three standard errors."""
    middle = (best + now) / 2
    return best - now >= max(best / 4, 0.1, 3 * math.sqrt(2 * middle * (1 - middle) / max(episodes, 1)))


def signal_advice(success: float, cut_off: float) -> str:
    """What to do about groups with equal rewards, given the shares of episodes that succeed and are cut off."""
    if success > 0.8:
        return "The model solves these tasks: give data.train harder ones."
    if cut_off > 0.5:
        return "Most episodes are cut off: raise rollout.max_turn_tokens or rollout.max_episode_tokens."
    return "Check env.rewards, teach the format with sft.data, or raise rollout.group_size."


class Health:
    """Warns about a run's metrics. `best` is the folder in which the run keeps its best model."""

    def __init__(self, best: Path = Path("export_best")) -> None:
        self._best = best
        self._warned: dict[str, int] = {}  # the step of each kind's last warning

    def check(self, steps: Sequence[dict[str, Any]], episodes: Sequence[Episode] = ()) -> None:
        """Checks the GRPO steps so far. `episodes` are the last step's."""
        groups = len({episode.group for episode in episodes})
        for name, message in (*findings(steps), *_errors(episodes), *self._training_collapse(steps, groups)):
            if len(steps) >= self._warned.get(name, -_REPEAT) + _REPEAT:
                self._warned[name] = len(steps)
                logger.warning(message)

    def check_held_out(self, evaluations: Sequence[dict[str, Any]]) -> None:
        """Warns if the last evaluation is far below the kept model, or else the best one that was scored alike."""
        last, log = evaluations[-1], ScoringLog(self._best.parent)
        if not is_complete(last):
            return  # an outage would look like a collapse
        rivals = self._kept() or [line for line in evaluations[:-1] if log.alike(line, last)]
        best = max(rivals or [last], key=lambda line: line.get("success_rate") or 0)
        before, now = best.get("success_rate") or 0, last.get("success_rate")
        if now is not None and has_collapsed(before, now, last.get("episodes", 0)):
            fall = f"Held-out success has fallen from {before:.0%} at step {best['step']} to {now:.0%}."
            logger.warning("%s %s", fall, self._remedy())

    def _training_collapse(self, steps: Sequence[dict[str, Any]], groups: int) -> Iterator[tuple[str, str]]:
        """Finds a fall in training success, with a group as one trial. Under a curriculum such a fall is intended."""
        if len(steps) < 2 * WINDOW or any(step.get("tasks/retired") for step in steps):
            return
        rates = [step.get("success_rate") or 0.0 for step in steps]
        *earlier, now = np.convolve(rates, np.full(WINDOW, 1 / WINDOW), "valid")
        if has_collapsed(best := max(earlier), now, WINDOW * groups):
            fall = f"Training success over {WINDOW} steps has fallen from {best:.0%} to {now:.0%}."
            yield "collapse", f"{fall} {self._remedy()}"

    def _kept(self) -> list[dict[str, Any]]:
        with contextlib.suppress(UserError):
            return [read_json(self._best / "evaluation.json")]
        return []

    def _remedy(self) -> str:
        advice = "A lower optim.learning_rate, or optim.decay=linear, makes a collapse less likely."
        if kept := self._kept():
            return f"The best model so far, from step {kept[0]['step']}, is in {self._best}/. {advice}"
        return f"With held-out tasks and eval.export_best, the best model is kept in {self._best.name}/. {advice}"
