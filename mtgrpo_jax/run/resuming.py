"""Whether a command may go on in a work folder that has a checkpoint."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import flatten
from mtgrpo_jax.config.saved import read_config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.report.scoring_log import REWARD_SETTINGS
from mtgrpo_jax.run.inputs import Inputs
from mtgrpo_jax.run.progress import TRAINING, Progress, check_resumable, identity
from mtgrpo_jax.run.results import is_finished, was_scored_otherwise
from mtgrpo_jax.system.masking import MASK

logger = logging.getLogger(__name__)


def check_resume(saved: Progress, inputs: Inputs, workdir: Path) -> None:
    """Refuses changes that the checkpoint cannot go on with, and those that no step is left to act on."""
    wanted = identity(inputs)
    saved = dataclasses.replace(saved, identity=_upgraded(saved.identity, wanted, inputs))
    check_resumable(saved, wanted, inputs.sft_steps)
    changes = ", ".join(_training_changes(saved, wanted, inputs, workdir))
    if not is_finished(inputs, workdir, saved):
        if changes:
            logger.warning("The run goes on from what it has learnt by %s, with a change of %s.", saved, changes)
    elif changes:
        raise UserError(
            f"{workdir} holds a finished run, which was trained before the change of {changes}. To train anew, choose "
            "another --workdir or remove that folder. To go on from its model with the change, ask for more steps."
        )
    elif was_scored_otherwise(inputs, workdir, saved.grpo_step):
        raise UserError(
            f"{workdir} holds a finished run, whose scores are from other held-out tasks or another way of scoring "
            "them. `mtgrpo eval` with the same flags scores its model anew. To train anew, choose another --workdir."
        )


def _upgraded(was: dict[str, Any], wanted: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    """Earlier releases understood some rows differently, so they have other fingerprints of the same data."""
    if TRAINING in was:
        return was
    differing = [name for name in ("data.train", "sft.data") if was.get(name) and wanted[name] not in (None, was[name])]
    return was | {name: wanted[name] for name in differing if was[name] in inputs.sources.earlier_fingerprints(name)}


def _training_changes(saved: Progress, wanted: dict[str, Any], inputs: Inputs, workdir: Path) -> list[str]:
    """Only those of a phase that has taken steps, and that this command asks for too."""
    if TRAINING in saved.identity:
        was, now = saved.identity[TRAINING], wanted[TRAINING]
    else:
        was, now = _stored_settings(inputs, workdir)
    names = [name for name in now if was.get(name, now[name]) != now[name]]
    if saved.identity.get("sft.data") not in (None, wanted["sft.data"]):
        names.append("sft.data")
    has_sft, has_grpo = saved.sft_step and inputs.sft_steps, saved.grpo_step and inputs.steps
    return [name for name in dict.fromkeys(names) if (has_sft if name.startswith("sft.") else has_grpo)]


def _stored_settings(inputs: Inputs, workdir: Path) -> tuple[dict[str, str], dict[str, str]]:
    """For a checkpoint of an earlier release: the rewards and options in its config.json, and this command's."""
    path = workdir / "config.json"
    stored, ours = read_config(path) if path.is_file() else {}, flatten(dataclasses.asdict(inputs.config))

    def comparable(name: str, value: Any) -> str:
        is_specs = name.endswith("rewards")  # their files may have moved
        return json.dumps([spec.rpartition(":")[2] for spec in value] if is_specs else value)

    names = [name for name in (*REWARD_SETTINGS, "env.options") if name in stored and MASK not in str(stored[name])]
    return {name: comparable(name, stored[name]) for name in names}, {
        name: comparable(name, ours[name]) for name in names
    }
