"""Goes through a run's start-up stages and then through doctor's own, and lists every problem."""

import contextlib
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config
from mtgrpo_jax.config.recipes import load_config
from mtgrpo_jax.config.resolving import BadSettings
from mtgrpo_jax.distributed.hosts import HostGroup, host_rank
from mtgrpo_jax.doctor.rollouts import sample_groups
from mtgrpo_jax.doctor.stages import DOCTORS_STAGES
from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.rollout.user_calls import UserCodeError
from mtgrpo_jax.run.prompts import LengthCheck
from mtgrpo_jax.run.stage_runner import Scope, StageRunner
from mtgrpo_jax.run.stages import STAGES, new_runner, secret_arguments
from mtgrpo_jax.system.masking import Masker, secrets_in_arguments, secrets_in_environment
from mtgrpo_jax.tasks import open_conversations, open_tasks

_LENGTH_CHECK = LengthCheck(rows=5000, tolerated=0.01, tolerated_held_out=0.01)  # tokenising takes milliseconds a row
# The stages whose absence a user should hear of, and the words for each.
_WORTH_NAMING = {
    "scorer": "the rewards' names",
    "data": "what rewards and hooks need of the tasks",
    "pool": "the start of the tool servers",
    "chat": "the chat template",
    "prompt_lengths": "the prompts' lengths",
    "rewards": "the rewards on scripted episodes",
    "plan": "memory and disk space",
}


def examine(
    path: Path | None, flags: Sequence[str], workdir: Path, groups: int, say: Callable[[str, str], None]
) -> list[str]:
    """Returns the problems. `say` gets an area and a fact about it. Nothing is written into the work folder.

    If there is no problem, so many `groups` of real episodes are sampled.
    """
    problems = Problems()
    try:
        config = load_config(path, flags, workdir)
    except UserError as error:
        problems.add(error)
        if not (isinstance(error, BadSettings) and error.config):
            say("skipped", "all other checks, until the config can be read")
            return _distinct(problems, str)
        config = error.config

    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.ExitStack() as stack:
            runner = new_runner(config, workdir, stack, folder=Path(scratch), hosts=HostGroup())
            runner.values |= {"length_check": _LENGTH_CHECK, "with_rollouts": groups > 0}
            with problems.catching():
                rank = host_rank()
                runner.values["host_count"] = rank.count if rank else config.plan.hosts
            runner.examine([*STAGES, *DOCTORS_STAGES], Scope.TRAINING)
        problems.errors += runner.problems.errors
        if "sources" in runner.skipped:
            _read_task_files(config, problems)
        mask = _mask(config, runner.values)
        for area, fact in _facts(config, workdir, runner):
            say(area, mask(fact))
        if groups and problems.errors:
            say("rollouts", "not sampled until the problems are mended")
        elif groups:
            with problems.catching():
                has_sft = runner.values["data"].sft_steps > 0
                say("rollouts", sample_groups(config, workdir, Path(scratch), groups, has_sft=has_sft))
    return _distinct(problems, mask)


def _read_task_files(config: Config, problems: Problems) -> None:
    """Finds the rows that cannot be read at all, where a broken environment or reward kept the stages from them."""
    for source in [*config.data.weights, *config.data.held_out]:
        with problems.catching():
            open_tasks(source, config.data)
    if config.sft.data and config.sft.steps != 0:
        with problems.catching():
            open_conversations(config.sft.data, config.data)


def _mask(config: Config, values: dict[str, Any]) -> Callable[[str], str]:
    if "server_list" in values:
        return values["server_list"].mask
    return Masker([*secrets_in_arguments(secret_arguments(config)), *secrets_in_environment(os.environ)])


def _facts(config: Config, workdir: Path, runner: StageRunner) -> Iterator[tuple[str, str]]:
    """What the stages that passed have found, by area."""
    values = runner.values
    if agent := values.get("agent"):
        yield "agent", f"{config.env.agent or config.env.agent_command}, {agent.limit} at once"
    if data := values.get("data"):
        sizes = len(data.tasks), len(data.eval_tasks), len(data.conversations)
        yield "tasks", "{:,} for training, {:,} held out, {:,} conversations for SFT".format(*sizes)
    if model := values.get("model"):
        yield "model", f"{config.model.name}, of the type {model.hf_config['model_type']}"
    if pool := values.get("pool"):
        yield "tools", f"{len(pool.schemas)} offered, {len(pool.tools) - len(pool.schemas)} withheld"
    if lengths := values.get("prompt_lengths"):
        middle = statistics.median(lengths)
        yield "prompts", f"{middle:.0f} tokens in the median of {len(lengths):,}, and up to {max(lengths)}"
    if values.get("saved") and "check_resuming" in values:
        yield "resume", f"{workdir} goes on after {values['saved']}"
    for stage in DOCTORS_STAGES:
        for line in (values.get(stage.name) or "").splitlines():
            yield stage.name, line
    if skipped := [words for name, words in _WORTH_NAMING.items() if name in runner.skipped]:
        yield "skipped", f"until the problems are mended: {'; '.join(skipped)}"


def _distinct(problems: Problems, mask: Callable[[str], str]) -> list[str]:
    """A reward or hook that fails alike on each task is listed once."""
    by_cause: dict[str, str] = {}
    for error in problems.errors:
        cause = error.problem if isinstance(error, UserCodeError) else str(error)
        by_cause.setdefault(cause, mask(str(error)))
    return list(by_cause.values())
