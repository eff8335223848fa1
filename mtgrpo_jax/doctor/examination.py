"""Goes through a run's start with a `Report` that collects, and leaves out only what a broken part makes unknowable."""

import asyncio
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config, ToolsConfig, changed
from mtgrpo_jax.config.recipes import load_config
from mtgrpo_jax.doctor import dry_run, installation
from mtgrpo_jax.doctor.rollouts import sample_groups
from mtgrpo_jax.errors import UserError, reporting
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.monitor import trackers
from mtgrpo_jax.monitor.console import mask_notices
from mtgrpo_jax.rollout.environment import Environment, load_environment
from mtgrpo_jax.rollout.rewards import BUILT_IN, judge
from mtgrpo_jax.run.inputs import Given, Inputs, model_source
from mtgrpo_jax.run.progress import newest_progress
from mtgrpo_jax.run.provenance import check_base_weights
from mtgrpo_jax.run.resuming import check_resume
from mtgrpo_jax.run.teacher_checks import check_teacher
from mtgrpo_jax.run.workdir import check_usable

_MEASURED_ROWS = 5000  # tokenising takes milliseconds a row
_TOLERATED = 0.01  # of them may be too long


class Examination:
    """`say` gets an area and what was found to be so there."""

    def __init__(self, workdir: Path, say: Callable[[str, str], None]) -> None:
        self._workdir, self._say = workdir, say
        self._problems: list[str] = []
        self._mask: Callable[[str], str] = str
        self._report = self._problems.append

    def run(self, path: Path, flags: Sequence[str], groups: int) -> list[str]:
        """The problems. Nothing is written into the work folder."""
        try:
            with tempfile.TemporaryDirectory() as scratch:
                config = load_config(path, flags, self._workdir)
                has_sft = self._examine(config, Path(scratch), groups > 0).sft_steps > 0
                if groups and self._problems:
                    self._say("rollouts", "not sampled until the problems are mended")
                elif groups:
                    found = sample_groups(config, self._workdir, Path(scratch), groups, self._report, has_sft=has_sft)
                    self._say("rollouts", found)
        except (UserError, ImportError, OSError, RuntimeError) as error:  # JAX raises the last if it has no devices
            self._report(f"{error}\nThe checks that come after this one were not made.")
        distinct: dict[str, str] = {}
        for problem in map(self._mask, self._problems):  # a reward fails alike on each task
            distinct.setdefault(re.sub(r"failed on task .*?: ", "", problem), problem)
        return list(distinct.values())

    def _examine(self, config: Config, scratch: Path, with_rollouts: bool) -> Inputs:
        self._say("packages", installation.check_packages(self._report))
        self._problems += trackers.problems()
        inputs, source = self._inputs(config, scratch), None
        with reporting(self._report):
            source = model_source(config, scratch)
            self._say("model", f"{config.model.name}, of the type {source.hf_config['model_type']}")
        saved = None
        with reporting(self._report):
            check_usable(self._workdir)
            saved = newest_progress(self._workdir)
        asyncio.run(self._with_servers(inputs, source, with_rollouts))
        with reporting(self._report):
            if saved:
                check_resume(saved, inputs, self._workdir)
                if source and source.has_weights:
                    check_base_weights(saved.identity, source)
                self._say("resume", f"{self._workdir} goes on after {saved}")
        for area, fact in installation.check_machine(config, source, self._workdir, self._report):
            self._say(area, fact)
        return inputs

    def _inputs(self, config: Config, scratch: Path) -> Inputs:
        environment = None
        with reporting(self._report):
            environment = load_environment(config.env)
        config = config if environment else _without_environment(config)
        inputs = Inputs(config, scratch, Given(environment=environment or Environment()), self._report)
        inputs.pool.is_whole &= bool(environment or config.tools.servers)
        self._mask = inputs.pool.mask
        mask_notices(self._mask)
        sizes = len(inputs.tasks), len(inputs.eval_tasks), len(inputs.conversations)
        if inputs.agent:
            self._say(
                "agent", f"{self._mask(config.env.agent or config.env.agent_command)}, {inputs.agent.limit} at once"
            )
        self._say("tasks", "{:,} for training, {:,} held out, {:,} conversations for SFT".format(*sizes))
        return inputs

    async def _with_servers(self, inputs: Inputs, source: ModelSource | None, with_rollouts: bool) -> None:
        async with inputs.pool as pool:
            offered = [tool.name for tool in pool.tools if not tool.withheld]
            self._say("tools", f"{len(offered)} offered, {len(pool.tools) - len(offered)} withheld")
            if source is None:
                return
            with reporting(self._report):
                inputs.make_chat(source, date.today())
                if lengths := inputs.check_lengths(_MEASURED_ROWS, _TOLERATED):
                    middle = statistics.median(lengths)
                    self._say(
                        "prompts", f"{middle:.0f} tokens in the median of {len(lengths):,}, and up to {max(lengths)}"
                    )
                self._say("rewards", await dry_run.try_rewards(inputs, self._report, with_rollouts=with_rollouts))
        if hasattr(inputs, "tokenizer"):
            with reporting(self._report):
                await asyncio.to_thread(check_teacher, inputs.config, inputs.tokenizer)


def _without_environment(config: Config) -> Config:
    """So that what the broken environment would have given is not reported as missing."""
    values: dict[str, Any] = {"env.success": ""}
    for name in ("rewards", "turn_rewards", "group_rewards"):
        specs = getattr(config.env, name)
        values[f"env.{name}"] = tuple(spec for spec in specs if spec in (*BUILT_IN, judge.NAME) or ":" in spec)
    values |= {} if config.data.train or config.data.mix else {"train.steps": 0}
    values |= {} if config.sft.data else {"sft.steps": 0}
    return changed(config, values | ({} if config.tools.servers else {"tools": ToolsConfig()}))
