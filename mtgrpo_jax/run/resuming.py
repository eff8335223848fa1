"""Whether a command may go on in a work folder that has a checkpoint."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.run.earlier_releases import upgrade_identity
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.provenance import TRAINING, Provenance, differences, identity
from mtgrpo_jax.run.results import is_finished, scoring_has_changed
from mtgrpo_jax.tasks.mix import MIX_PREFIX

logger = logging.getLogger(__name__)

_DATA = ("data.train", "sft.data")
_SHAPE_BOTH_PHASES = ("env.system_prompt", "rollout.thinking", "rollout.max_episode_tokens")


class CannotResume(UserError):
    """The checkpoint is of another run than the command describes."""


def check_resume(saved: Progress, run: Provenance, workdir: Path) -> None:
    """Refuses changes that the checkpoint cannot go on with, and those that no step is left to act on."""
    wanted = identity(run)
    saved = dataclasses.replace(saved, identity=upgrade_identity(saved.identity, wanted, run, workdir))
    check_resumable(saved, wanted, run.data.sft_steps)
    changes = ", ".join(_training_changes(saved, wanted, run))
    if not is_finished(run.data, workdir, saved):
        if changes:
            logger.warning("The run goes on from what it has learnt by %s, with a change of %s.", saved, changes)
    elif changes:
        raise CannotResume(
            f"{workdir} holds a finished run, which was trained before the change of {changes}. To train anew, choose "
            "another --workdir or remove that folder. To go on from its model with the change, ask for more steps."
        )
    elif scoring_has_changed(run, workdir, saved.grpo_step):
        raise CannotResume(
            f"{workdir} holds a finished run, whose scores are from other held-out tasks or another way of scoring "
            "them. `mtgrpo eval` with the same flags scores its model anew. To train anew, choose another --workdir."
        )


def check_resumable(saved: Progress, wanted: dict[str, Any], sft_steps: int) -> None:
    """Refuses an identity `wanted` under which the checkpoint's weights, moments or cursor would lose their meaning."""
    may_change = {TRAINING} if saved.grpo_step else {TRAINING, "data.train", "algo.kl_coef"}
    may_change |= {name for name in _DATA if wanted[name] is None}  # that phase is skipped now
    if wanted["algo.kl_coef"] == "0":
        may_change.add("algo.kl_coef")  # a reference can be dropped, but not made up later
    if saved.grpo_step or sft_steps <= saved.sft_step:
        may_change.add("sft.data")
    refused = [name for name in differences(saved.identity, wanted) if name not in may_change]
    changes = [_describe_change(name, saved.identity[name], wanted[name]) for name in refused]
    if saved.grpo_step and sft_steps > saved.sft_step:
        changes.append(f"sft.steps (was {saved.sft_step}, now {sft_steps}, and GRPO has begun)")
    if changes:
        raise CannotResume(
            f"This work folder has a checkpoint that cannot go on with a change of {', '.join(changes)}. "
            "Undo that, or choose another --workdir; model.init_from starts a new run from this one's weights."
        )


def _describe_change(name: str, was: Any, now: Any) -> str:
    if name == "data.train" and any(str(each).startswith(MIX_PREFIX) for each in (was, now)):
        return "the content, order or weights of the sources in data.mix"
    return f"the content of {name}" if name in _DATA else f"{name} (was {was}, now {now})"


def _training_changes(saved: Progress, wanted: dict[str, Any], run: Provenance) -> list[str]:
    """Returns what has changed in the phases that have taken steps, and that this command asks for too."""
    names = differences(saved.identity[TRAINING], wanted[TRAINING])
    if saved.identity.get("sft.data") not in (None, wanted["sft.data"]):
        names.append("sft.data")
    has_sft = saved.sft_step and run.data.sft_steps
    has_grpo = saved.grpo_step and run.data.steps
    of_sft = [name for name in names if has_sft and name.startswith(("sft.", *_SHAPE_BOTH_PHASES))]
    of_grpo = [name for name in names if has_grpo and not name.startswith("sft.")]
    return list(dict.fromkeys(of_grpo + of_sft))
