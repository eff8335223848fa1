"""A plan in words: for `mtgrpo plan`, at the start of a run, and when the devices run out of memory."""

import contextlib
import logging
from collections.abc import Iterator

from mtgrpo_jax.config import changed
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.sharding import dividing_fsdp
from mtgrpo_jax.plan.activations import largest_shape
from mtgrpo_jax.plan.choices import BUDGET, KEEP, MARGIN, OFFLOAD, RECOMPUTE, ROWS, unset, value_of
from mtgrpo_jax.plan.machine import PINNED_VARIABLE
from mtgrpo_jax.plan.plan import BUDGETS, Plan
from mtgrpo_jax.plan.remedies import savings, splits_that_fit, ways_to_keep_the_length
from mtgrpo_jax.plan.samplers import SamplerBytes
from mtgrpo_jax.plan.trainer import GIB

logger = logging.getLogger(__name__)


def describe(plan: Plan) -> str:
    """The plan as text, with remedies if it does not fit."""
    if not plan.machine.card_bytes:
        parts = plan.trainer._asdict() | {"sampler": plan.embedded.total if plan.embedded else 0}
        parts |= {"teacher": sum(plan.teacher)} if plan.teacher.weights else {}
        listed = ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items())
        summary = f"Memory plan: about {plan.total / GIB:.2f} GiB for each device ({listed})."
        return "\n".join([summary, *choices(plan)])
    return "\n".join([*_table(plan), *choices(plan), *_verdict(plan), *_way_forward(plan)])


def instead_of_offloading(plan: Plan) -> Iterator[str]:
    """Names the meshes that need no offloading, where the plan has chosen it."""
    has_chosen_it = plan.fits and plan.spec.offload_activations and OFFLOAD in unset(plan.given)
    if has_chosen_it and (meshes := [mesh for mesh in splits_that_fit(plan, offload=False) if mesh]):
        yield f"It also fits without offloading, with {' or with '.join(meshes)}."


def announce(plan: Plan) -> None:
    """Refuses a run whose counted parts cannot fit. One that only the estimates push over is still tried."""
    if plan.refused:
        raise UserError(f"This run cannot fit its GPUs.\n{describe(plan)}")
    too_large = bool(plan.machine.card_bytes) and not plan.fits
    if text := describe(plan) if plan.trains or too_large else "\n".join(choices(plan)):
        logger.log(logging.WARNING if too_large or plan.machine.idle or _undivided(plan) else logging.INFO, "%s", text)


def choices(plan: Plan) -> Iterator[str]:
    """What became of the mesh, and of those unset settings that matter to this run."""
    yield from _mesh(plan)
    matters = {
        BUDGET: plan.trains,
        ROWS: plan.config.embeds_sampler,
        KEEP: plan.trains and plan.spec.recompute and plan.spec.attention == "triton",
        RECOMPUTE: plan.trains and plan.jax_limit,
        OFFLOAD: plan.spec.offload_activations,
    }
    if names := [name for name in unset(plan.given) if matters[name]]:
        why = f"to keep {MARGIN:.0%} of JAX's share free where it can" if plan.jax_limit else "for these devices"
        yield f"Chosen {why}: {', '.join(f'{name}={str(value_of(plan.config, name)).lower()}' for name in names)}."


def _undivided(plan: Plan) -> bool:
    """Only an fsdp that the user has set can fail to divide the model."""
    mesh = plan.spec.layout.mesh.shape
    return dividing_fsdp(plan.spec.architecture, mesh["fsdp"], mesh["tensor"], mesh["context"]) != mesh["fsdp"]


def _mesh(plan: Plan) -> Iterator[str]:
    arch, mesh, given, idle = plan.spec.architecture, plan.spec.layout.mesh.shape, plan.given.mesh, plan.machine.idle
    devices = plan.division.trainers + (idle or 0) * plan.machine.hosts
    if devices > 1:
        axes = (f"{axis} {size}" for axis, size in mesh.items() if axis != "context" or size > 1)
        yield f"Mesh: {', '.join(axes)}."
    sizes = f"the model's width of {arch.hidden:,}"
    sizes = f"both {sizes} and its {arch.experts} experts" if arch.experts else sizes
    if _undivided(plan):
        yield (
            f"mesh.fsdp={given.fsdp} does not divide {sizes}, so weights stay whole that it should split. "
            "With mesh.fsdp=-1 the plan chooses a mesh that fits the model."
        )
    elif idle:
        yield (
            f"{devices} GPUs do not divide {sizes}, and more copies of the weights would leave too little room, "
            f"so the trainer leaves {idle} on each host idle.{_use_of_idle(plan, idle)}"
        )
    elif given.data not in (-1, mesh["data"]):
        yield f"{devices} devices do not divide {sizes}, so they hold {mesh['data']} copies of the weights."


def _use_of_idle(plan: Plan, idle: int) -> str:
    vllm = plan.config.vllm
    more = idle // vllm.tensor_parallel
    if more and plan.config.embeds_sampler:
        return f" To sample there, set rollout.engine=vllm and vllm.replicas={more}."
    if more and plan.machine.sidecar and not plan.division.shared:
        return f" To sample there, set vllm.replicas={vllm.replicas + more}{' and unset vllm.gpus' * bool(vllm.gpus)}."
    return ""


@contextlib.contextmanager
def explained_exhaustion(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises either
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        lines = [f"The devices ran out of memory. ({str(error).splitlines()[0][:200]})"]
        lines += [*_table(plan), *choices(plan)] if plan.machine.card_bytes else [describe(plan)]
        if plan.spare >= 0:
            lines.append("The plan expected this to fit. Check that no other program holds the GPUs' memory.")
        lines += remedies(plan)
        if plan.spare >= 0 and plan.jax_limit and unset(plan.given):
            lines.append("Set the chosen values too: left unset, they would grow into the room that you make.")
        raise UserError("\n".join(lines)) from error


def _table(plan: Plan) -> Iterator[str]:
    machine, division = plan.machine, plan.division
    hosts = f"{machine.hosts} hosts of " if machine.hosts > 1 else ""
    yield f"Memory plan for {plan.config.model.name} on {hosts}{machine.devices} x {machine.kind}, in GiB on each GPU."
    yield f"Trainer, on {division.trainers}:"
    notes = {"activations": f"of {largest_shape(plan.config, plan.spec).nodes:,} tokens"}
    for name, size in plan.trainer._asdict().items():
        yield _row(name, size, notes.get(name, ""))
    if plan.teacher.weights:
        yield _row("teacher", sum(plan.teacher), plan.config.teacher.name)
    if plan.embedded:
        states = plan.embedded.states
        yield _row("sampler", plan.embedded.total - states, f"with a cache of {_capacity(plan, plan.embedded)}")
        if states:
            yield _row("states", states, f"for {plan.config.rollout.rows} episodes at once")
    yield _row("total", plan.total, _of(plan.jax_limit, division.jax_share))
    if plan.offloaded:
        on_host = plan.offloaded * division.trainers / machine.hosts / GIB
        note = f"of {plan.host_limit / GIB:.1f} in host memory, which makes {on_host:.1f} on each host"
        yield _row("offloaded", plan.offloaded, note)
    if not (vllm := plan.vllm):
        return
    count = plan.config.vllm.replicas * plan.config.vllm.tensor_parallel * machine.hosts
    yield f"vLLM sampler, on {count} {'shared with the trainer' if division.shared else 'of its own'}:"
    yield _row("weights", vllm.weights)
    yield _row("working", vllm.working)
    yield _row("cache", vllm.cache, f"for {_capacity(plan, vllm)}")
    yield _row("total", vllm.total, _of(plan.vllm_limit, division.vllm_share))


def _capacity(plan: Plan, sampler: SamplerBytes) -> str:
    episodes = f"{sampler.episodes:,} whole episode{'s' * (sampler.episodes != 1)}"
    return f"{sampler.cache_tokens:,} tokens: {episodes} of {plan.config.rollout.max_episode_tokens:,}"


def _row(name: str, size: int, note: str = "") -> str:
    return f"  {name:12}{size / GIB:7.1f}  {note}".rstrip()


def _of(limit: int, share: float) -> str:
    return f"of {limit / GIB:.1f}, which is {share:.0%} of the GPU"


def _verdict(plan: Plan) -> Iterator[str]:
    if plan.fits:
        yield "It fits."
    if not plan.vllm_fits:
        yield "It does not fit: vLLM needs a larger vllm.memory_share, or more GPUs and vllm.tensor_parallel."
    if plan.spare < 0:
        yield f"It does not fit: the trainer lacks {-plan.spare / GIB:.1f} GiB."
    if not plan.host_fits:
        is_xlas_limit = plan.host_limit == plan.machine.pinned_bytes
        remedy = f"If the host has the memory, raise {PINNED_VARIABLE}." if is_xlas_limit else "Offload less."
        lacking = (plan.offloaded - plan.host_limit) / GIB
        yield f"It does not fit: each GPU lacks {lacking:.1f} GiB in host memory. {remedy}"
    if plan.refused:
        yield f"A run is refused: what is counted and not estimated takes {plan.counted / GIB:.1f} GiB alone."


def _way_forward(plan: Plan) -> Iterator[str]:
    """Shorter episodes are advised only if no mesh and no offloading holds them whole on this machine."""
    ways = [] if plan.trainer_fits else ways_to_keep_the_length(plan)
    if ways:
        yield f"It fits at this length with {' or with '.join(ways)}."
    elif not plan.trainer_fits and (meshes := splits_that_fit(plan, doubled=True)):
        mesh = f" and {meshes[0]}" if meshes[0] else ""
        yield f"It fits at this length with {2 * plan.machine.devices} GPUs on each host{mesh}."
    if plan.trains and not ways:
        yield _largest_budget(plan)
    if plan.spare < 0:
        yield from remedies(plan, may_shorten=not ways)


def _largest_budget(plan: Plan) -> str:
    if not (budget := plan.largest_budget()):
        return f"No train.micro_batch_tokens of {BUDGETS[0]} or more fits."
    length, text = plan.config.rollout.max_episode_tokens, "The largest train.micro_batch_tokens that fits is"
    if budget < length:
        return f"{text} {budget}, with rollout.max_episode_tokens no larger."
    without = plan.variant(changed(plan.given, {OFFLOAD: False}), plan.machine).largest_budget()
    return f"{text} {without}, or {budget} with offloading." if length <= without < budget else f"{text} {budget}."


def remedies(plan: Plan, *, may_shorten: bool = True) -> Iterator[str]:
    if found := savings(plan, may_shorten=may_shorten):
        yield "Each of these would make room on a training device:"
    for words, gain in found:
        yield f"{gain / GIB:9.2f} GiB  {words}"
