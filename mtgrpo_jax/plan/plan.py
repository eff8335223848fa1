"""A run's memory on a machine: its parts, with the mesh and the unset settings chosen, and whether they fit."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.learn.teacher import teacher_spec
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.files.teacher_source import TeacherSource
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.spec import ModelSpec
from mtgrpo_jax.plan.choices import MARGIN, OFFLOAD, leanest, settle, with_usual_values
from mtgrpo_jax.plan.machine import Machine, found_machine
from mtgrpo_jax.plan.samplers import SamplerBytes, embedded_bytes, vllm_bytes
from mtgrpo_jax.plan.trainer import TeacherBytes, TrainerBytes, teacher_bytes, trainer_bytes

BUDGETS = range(1024, 2**20 + 1, 1024)  # the token budgets that are tried
_CPU_ROWS, _CPU_STATE_BYTES = (64, 32, 16, 8), 2**31
# Beyond these values it is better to put more devices to work: a tree of 8,192 tokens has most of its sharing.
_ENOUGH_TOKENS, _ENOUGH_ROWS = 8192, 64


class _Held(NamedTuple):
    spec: ModelSpec
    trainer: TrainerBytes
    offloaded: int
    embedded: SamplerBytes | None
    teacher: TeacherBytes
    total: int  # all that JAX holds


class Plan:
    """Sizes are bytes on one device. `given` is the user's config, and `config` has the unset settings filled in.

    Without `trains` the model only samples, as in `mtgrpo eval`. `teacher` is one that the trainer holds.
    """

    machine: Machine

    def __init__(
        self,
        config: Config,
        architecture: Architecture,
        machine: Machine,
        *,
        trains: bool = True,
        teacher: TeacherSource | None = None,
    ) -> None:
        self._teacher = teacher if trains else None
        machine, *others = machine.arrangements(config, architecture)
        if others:  # `max` takes the first of equals, which has the most devices at work
            plans = (Plan(config, architecture, each, trains=trains, teacher=teacher) for each in (machine, *others))
            machine = max(plans, key=Plan._mesh_score).machine
        self.given = config
        self.machine = machine
        self.trains = trains
        self.division = machine.divide(config)
        self._architecture = architecture
        self._layout = machine.layout(config, architecture)
        self.jax_limit = machine.jax_limit(config)
        self.vllm_limit = int(machine.card_bytes * self.division.vllm_share)
        self.host_limit = machine.host_limit(config)
        self.config = config = self._settled(config)
        self.spec, self.trainer, self.offloaded, self.embedded, self.teacher, self.total = self._held(config)
        self.vllm = vllm_bytes(config, self.spec, self.vllm_limit) if machine.sidecar else None
        # This part of the total is known from real shapes, and only it can refuse a run.
        estimated = self.trainer.activations + self.teacher.working + (self.embedded.working if self.embedded else 0)
        self.counted = self.total - estimated
        self.refused = 0 < self.jax_limit < self.counted

    def variant(self, config: Config, machine: Machine) -> "Plan":
        """Returns the plan of the same job with other settings or on another machine."""
        return Plan(config, self._architecture, machine, trains=self.trains, teacher=self._teacher)

    def _settled(self, config: Config) -> Config:
        if self.jax_limit:
            return settle(config, self._load, trains=self.trains, is_mixture=bool(self._architecture.experts))
        if self._architecture.recurrent and config.rollout.max_rows is None:
            config = self._with_affordable_states(config)
        return with_usual_values(config)

    def _load(self, config: Config) -> float:
        held = self._held(config)
        # What the user has sent to the host must not make the plan choose small trees, which would not help there.
        on_host = held.offloaded / self.host_limit if held.spec.offload_activations else 0
        return max(held.total / self.jax_limit, on_host)

    def _held(self, config: Config) -> _Held:
        value_head = config.algo.advantage == "gae"
        spec = make_spec(config.model, self._architecture, self._layout, value_head=value_head)
        trainer, offloaded = trainer_bytes(config, spec)
        if not self.trains:
            trainer, offloaded = trainer._replace(gradients=0, optimiser=0, reference=0), 0
        embeds = config.embeds_sampler if self.trains else config.rollout.engine == "jax"
        embedded = embedded_bytes(config, spec, self.jax_limit) if embeds else None
        teacher = TeacherBytes()
        if self._teacher:
            teacher = teacher_bytes(config, teacher_spec(config, self._teacher, self._layout), trainer)
        total = sum(trainer) + sum(teacher) + (embedded.total if embedded else 0)
        return _Held(spec, trainer, offloaded, embedded, teacher, total)

    def _with_affordable_states(self, config: Config) -> Config:
        """A CPU has no limit to plan for, so it takes fewer rows than usual where their states would be large."""
        for rows in _CPU_ROWS:
            config = changed(config, {"rollout.max_rows": rows})
            if not (embedded := self._held(config).embedded) or embedded.states <= _CPU_STATE_BYTES:
                break
        return config

    def _mesh_score(self) -> tuple[int, ...]:
        """Ranks the meshes of one machine. All that leave the margin with enough tokens and rows rank alike."""
        if self.spare < MARGIN * self.jax_limit:
            return (False, self.spare)
        tokens, rows = min(self.config.train.budget, _ENOUGH_TOKENS), min(self.config.rollout.rows, _ENOUGH_ROWS)
        return (True, not self.spec.offload_activations, tokens, rows)

    @property
    def spare(self) -> int:
        return self.jax_limit - self.total

    @property
    def vllm_fits(self) -> bool:
        return not self.vllm or self.vllm.total <= self.vllm_limit

    @property
    def host_fits(self) -> bool:
        return not self.jax_limit or self.offloaded <= self.host_limit

    @property
    def trainer_fits(self) -> bool:
        return self.spare >= 0 and self.host_fits

    @property
    def fits(self) -> bool:
        return self.trainer_fits and self.vllm_fits

    def largest_budget(self) -> int:
        """The most tokens at once that fit, or 0. A longer episode would not fit. Unset settings give way."""
        lean, offload = leanest(self.given), self.given.model.offload_activations

        def least_load(tokens: int) -> float:
            config = changed(lean, at_most(lean, tokens))
            choices = (False, True) if offload is None else (offload,)
            return min(self._load(changed(config, {OFFLOAD: choice})) for choice in choices)

        count = bisect.bisect(BUDGETS, 1.0, key=least_load)
        return BUDGETS[count - 1] if count else 0


def at_most(config: Config, tokens: int) -> dict[str, Any]:
    """Returns the settings under which no tree has more tokens."""
    shorter = {"rollout.max_episode_tokens": tokens} if tokens < config.rollout.max_episode_tokens else {}
    return {"train.micro_batch_tokens": tokens} | shorter


def settled_config(config: Config, architecture: Architecture, devices: Sequence[Any] | None = None) -> Config:
    """With the unset settings filled in as a run would, for `make_layout` on these devices; by default on all."""
    machine = found_machine(None)
    machine = dataclasses.replace(machine, devices=len(devices) if devices else machine.devices, idle=0)
    return Plan(config, architecture, machine).config
