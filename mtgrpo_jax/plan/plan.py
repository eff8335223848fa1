"""A run's memory on a machine: its parts, whether they fit, values for unset settings, and changes that make room."""

import bisect
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.learn.teacher import teacher_spec
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.files.teacher_source import TeacherSource
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.spec import ModelSpec
from mtgrpo_jax.plan.activations import largest_shape
from mtgrpo_jax.plan.machine import Machine, found_machine
from mtgrpo_jax.plan.samplers import SamplerBytes, embedded_bytes, vllm_bytes
from mtgrpo_jax.plan.trainer import TeacherBytes, TrainerBytes, teacher_bytes, trainer_bytes

MARGIN = 0.1  # of JAX's memory stays free: activations are an estimate, and the plan leaves out fragmentation
# Unset settings are settled in this order, and tried from the left. Each value has its own compiled programs.
TRIED: dict[str, tuple[Any, ...]] = {
    "train.micro_batch_tokens": (32768, 24576, 16384, 12288, 8192, 4096, 2048, 1024),
    "rollout.max_rows": (512, 256, 128, 64, 32, 16),
    "model.keep_attention": (True, False),
}
BUDGETS = range(1024, 2**18 + 1, 1024)  # the token budgets that are tried
_CPU_ROWS, _CPU_STATE_BYTES = (64, 32, 16, 8), 2**31
_WORTH_NAMING = 0.01  # of the total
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
        if not self.jax_limit and architecture.recurrent and config.rollout.max_rows is None:
            config = self._with_affordable_states(config)
        self.config = config = settle(config, lambda tried: self._held(tried).total, self.jax_limit, trains=trains)
        self.spec, self.trainer, self.offloaded, self.embedded, self.teacher, self.total = self._held(config)
        self.vllm = vllm_bytes(config, self.spec, self.vllm_limit) if machine.sidecar else None
        # This part of the total is known from real shapes, and only it can refuse a run.
        estimated = self.trainer.activations + self.teacher.working + (self.embedded.working if self.embedded else 0)
        self.counted = self.total - estimated
        self.refused = 0 < self.jax_limit < self.counted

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
        return (True, min(self.config.train.budget, _ENOUGH_TOKENS), min(self.config.rollout.rows, _ENOUGH_ROWS))

    @property
    def spare(self) -> int:
        return self.jax_limit - self.total

    @property
    def vllm_fits(self) -> bool:
        return not self.vllm or self.vllm.total <= self.vllm_limit

    @property
    def fits(self) -> bool:
        return self.spare >= 0 and self.vllm_fits

    def largest_budget(self) -> int:
        """The most tokens at once that fit, or 0. A longer episode would not fit. Unset settings give way."""
        lean = changed(self.given, {name: TRIED[name][-1] for name in unset(self.given)})
        count = bisect.bisect(BUDGETS, self.jax_limit, key=lambda n: self._held(changed(lean, self._at_most(n))).total)
        return BUDGETS[count - 1] if count else 0

    def remedies(self) -> list[tuple[str, int]]:
        """Changes, each with the room that it alone would make at the settled values, the largest first."""
        found = []
        for words, config, machine in self._alternatives():
            try:
                other = Plan(config, self.spec.architecture, machine, trains=self.trains, teacher=self._teacher)
            except UserError:  # such as a mesh that does not fit
                continue
            gain = other.spare - self.spare
            if gain > _WORTH_NAMING * self.total and other.vllm_fits >= self.vllm_fits:
                found.append((words, gain))
        return sorted(found, key=lambda remedy: -remedy[1])

    def _alternatives(self) -> Iterator[tuple[str, Config, Machine]]:
        for settings in self._other_settings():
            words = " ".join(f"{name}={str(value).lower()}" for name, value in settings.items())
            yield words, changed(self.config, settings), self.machine
        undecided = dataclasses.replace(self.machine, idle=None)
        if self.given.mesh.data != 1 or self.given.mesh.fsdp != -1:
            yield "mesh.data=1 mesh.fsdp=-1", changed(self.config, {"mesh.data": 1, "mesh.fsdp": -1}), undecided
        if self.machine.card_bytes:
            doubled = dataclasses.replace(undecided, devices=2 * self.machine.devices)
            yield f"{doubled.devices} GPUs on each host", self.config, doubled
            yield "XLA_PYTHON_CLIENT_MEM_FRACTION=0.9", self.config, dataclasses.replace(self.machine, jax_share=0.9)

    def _other_settings(self) -> Iterator[dict[str, Any]]:
        config = self.config
        yield self._at_most(max(16, largest_shape(config, self.spec).nodes // 2))
        yield {"model.quantise": "nf4"} if config.model.lora_rank else {"model.lora_rank": 32}
        if self._teacher:
            yield {"teacher.quantise": "nf4"}
        yield {"model.recompute": True}
        yield {"optim.name": "adamw_8bit"}
        yield {"optim.offload": True}
        yield {"algo.offload_reference": True}
        yield {"model.keep_attention": False}
        if self.machine.card_bytes:
            yield {"model.dtype": "bfloat16"}
        if self.embedded:
            yield {"rollout.max_rows": max(1, config.rollout.rows // 2)}
            yield {"rollout.cache_tokens": max(config.rollout.max_episode_tokens, self.embedded.cache_tokens // 2)}
        if self.vllm and self.division.shared:  # with half of its cache
            share = (self.vllm.total - self.vllm.cache / 2) / self.machine.card_bytes
            yield {"vllm.memory_share": math.ceil(100 * share) / 100}

    def _at_most(self, tokens: int) -> dict[str, Any]:
        shorter = {"rollout.max_episode_tokens": tokens} if tokens < self.config.rollout.max_episode_tokens else {}
        return {"train.micro_batch_tokens": tokens} | shorter


def settled_config(config: Config, architecture: Architecture, devices: Sequence[Any] | None = None) -> Config:
    """With the unset settings filled in as a run would, for `make_layout` on these devices; by default on all."""
    machine = found_machine(None)
    machine = dataclasses.replace(machine, devices=len(devices) if devices else machine.devices, idle=0)
    return Plan(config, architecture, machine).config


def value_of(config: Config, name: str) -> Any:
    return operator.attrgetter(name)(config)


def unset(config: Config) -> list[str]:
    return [name for name in TRIED if value_of(config, name) is None]


def settle(config: Config, total: Callable[[Config], int], limit: int, *, trains: bool) -> Config:
    """Each unset setting gets its first value whose `total` leaves the margin, or else the one that needs least.

    Until its turn it has the CPU's value, and `keep_attention` is off. A `limit` of 0 stands for a CPU.
    """
    names, keep = unset(config), config.model.keep_attention
    usual = {"train.micro_batch_tokens": config.train.budget, "rollout.max_rows": config.rollout.rows}
    config = changed(config, usual | {"model.keep_attention": not limit if keep is None else keep})
    for name in names:
        if limit and (trains or name == "rollout.max_rows"):
            options = [changed(config, {name: value}) for value in TRIED[name]]
            roomy = (option for option in options if total(option) <= (1 - MARGIN) * limit)
            config = next(roomy, None) or min(options, key=total)
    return config
