"""Changes that make room: other meshes on which the episodes fit whole, and settings with what each would save."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.plan.activations import largest_shape
from mtgrpo_jax.plan.choices import KEEP, OFFLOAD, RECOMPUTE, leanest, value_of
from mtgrpo_jax.plan.machine import Machine
from mtgrpo_jax.plan.plan import Plan, at_most

_WORTH_NAMING = 0.01  # of the total


def as_words(settings: dict[str, Any]) -> str:
    return " ".join(f"{name}={str(value).lower()}" for name, value in settings.items())


def splits_that_fit(plan: Plan, *, offload: bool | None = None, doubled: bool = False) -> list[str]:
    """Returns the settings that split a tree over the fewest devices on which it fits, with `mesh.tensor` first.

    `offload` replaces the user's `model.offload_activations`. With `doubled`, each host has twice its GPUs.
    """
    machine = dataclasses.replace(plan.machine, idle=None, devices=plan.machine.devices * (2 if doubled else 1))
    lean = leanest(plan.given if offload is None else changed(plan.given, {OFFLOAD: offload}))
    for count, others in _group_sizes(lean, machine):
        found = []
        for context in _divisors(count):
            settings = {"mesh.tensor": count // context, "mesh.context": context} | others
            with contextlib.suppress(UserError):  # the model or the user's other settings rule this mesh out
                if plan.variant(changed(lean, settings), machine).trainer_fits:
                    found.append(as_words({name: new for name, new in settings.items() if new != value_of(lean, name)}))
        if found:
            return found
    return []


def _group_sizes(config: Config, machine: Machine) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each number of devices that can share a tree, with any other setting that it needs.

    Seven training GPUs cannot form pairs, but they can once vLLM takes one more.
    """
    division, vllm = machine.divide(config), config.vllm
    on_host, vllm_takes_more = division.trainers // machine.hosts, machine.sidecar and not division.shared
    for count in range(1, division.trainers + 1):
        replicas, left_over = divmod(on_host % count, vllm.tensor_parallel)
        if division.trainers % count == 0:
            yield count, {}
        elif vllm_takes_more and count < on_host and count.bit_count() == 1 and not left_over:
            yield count, {"vllm.replicas": vllm.replicas + replicas}


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def ways_to_keep_the_length(plan: Plan) -> list[str]:
    """Returns settings with which this machine holds the episodes whole. Offloading is tried even if it is set off."""
    ways = splits_that_fit(plan)
    if plan.given.model.offload_activations is False:
        meshes = [mesh for mesh in splits_that_fit(plan, offload=True) if mesh not in ways]
        ways += [f"{as_words({OFFLOAD: True})} {mesh}".strip() for mesh in meshes[:1]]
    return [way for way in ways if way]  # an empty one is the mesh as it is, with smaller values of unset settings


def savings(plan: Plan, *, may_shorten: bool = True) -> list[tuple[str, int]]:
    """Returns changes, each with the room that it alone would make at the settled values, the largest first."""
    found = []
    for words, config, machine in _alternatives(plan):
        if config.rollout.max_episode_tokens < plan.config.rollout.max_episode_tokens and not may_shorten:
            continue
        try:
            other = plan.variant(config, machine)
        except UserError:  # such as a mesh that does not fit
            continue
        gain = other.spare - plan.spare
        still_fits = other.vllm_fits >= plan.vllm_fits and other.host_fits >= plan.host_fits
        if gain > _WORTH_NAMING * plan.total and still_fits:
            found.append((words, gain))
    return sorted(found, key=lambda remedy: -remedy[1])


def _alternatives(plan: Plan) -> Iterator[tuple[str, Config, Machine]]:
    config, machine = plan.config, plan.machine
    for settings in _other_settings(plan):
        yield as_words(settings), changed(config, settings), machine
    undecided = dataclasses.replace(machine, idle=None)
    if plan.given.mesh.data != 1 or plan.given.mesh.fsdp != -1:
        yield "mesh.data=1 mesh.fsdp=-1", changed(config, {"mesh.data": 1, "mesh.fsdp": -1}), undecided
    if machine.card_bytes:
        doubled = dataclasses.replace(undecided, devices=2 * machine.devices)
        yield f"{doubled.devices} GPUs on each host", config, doubled
        yield "XLA_PYTHON_CLIENT_MEM_FRACTION=0.9", config, dataclasses.replace(machine, jax_share=0.9)


def _other_settings(plan: Plan) -> Iterator[dict[str, Any]]:
    config = plan.config
    yield at_most(config, max(16, largest_shape(config, plan.spec).nodes // 2))
    yield {"model.quantise": "nf4"} if config.model.lora_rank else {"model.lora_rank": 32}
    if plan.teacher.weights:
        yield {"teacher.quantise": "nf4"}
    yield {RECOMPUTE: True}
    yield {"optim.name": "adamw_8bit"}
    yield {"optim.offload": True}
    yield {"algo.offload_reference": True}
    yield {KEEP: False}
    if plan.machine.card_bytes:
        yield {OFFLOAD: True}
        yield {"model.dtype": "bfloat16"}
        for axis in ("tensor", "context"):
            yield {f"mesh.{axis}": 2 * plan.spec.layout.mesh.shape[axis]}
    if plan.embedded:
        yield {"rollout.max_rows": max(1, config.rollout.rows // 2)}
        yield {"rollout.cache_tokens": max(config.rollout.max_episode_tokens, plan.embedded.cache_tokens // 2)}
    if plan.vllm and plan.division.shared:  # with half of its cache
        share = (plan.vllm.total - plan.vllm.cache / 2) / plan.machine.card_bytes
        yield {"vllm.memory_share": math.ceil(100 * share) / 100}
