"""doctor's own stages, which follow a run's. They look ahead at what a run finds only when it loads or trains.

Each returns what to print under its name, if anything.
"""

import asyncio
import math
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement

from mtgrpo_jax.agents import Agent
from mtgrpo_jax.config import Config
from mtgrpo_jax.doctor.dry_run import DryRun
from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.model.files.tensor_files import TensorFiles
from mtgrpo_jax.monitor import trackers
from mtgrpo_jax.monitor.episode_files import stored_bytes
from mtgrpo_jax.rollout.environment import Environment, restore_state
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.run import stages
from mtgrpo_jax.run.data import Data
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.prompts import Prompts
from mtgrpo_jax.run.stage_runner import Scope, Stage
from mtgrpo_jax.run.workdir import nearest_existing
from mtgrpo_jax.sampling.vllm.client import Client, ServerFault, checked_url
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.install import find_python
from mtgrpo_jax.sampling.vllm.launch import machine_obstacles, plan_serving
from mtgrpo_jax.system.concurrency import BackgroundLoop
from mtgrpo_jax.system.memory import total_bytes
from mtgrpo_jax.tools import ToolPool

if TYPE_CHECKING:
    from mtgrpo_jax.plan.plan import Plan

DOCTORS_STAGES: list[Stage] = []
stage = stages.stage(Scope.TRAINING, DOCTORS_STAGES)

_GIB = 2**30
_ANSWER_SECONDS = 10
_BYTES_PER_TOKEN = 32  # in an episode file: its text, id, mark, log-prob and advantage


@stage
def packages() -> str:
    """A checkout that is not installed states no requirements, so then only the versions are shown."""
    requirements = {line for own in metadata.distributions(name="mtgrpo_jax") for line in own.requires or ()}
    with Problems() as problems:
        for needed in map(Requirement, sorted(requirements)):
            if needed.marker and not needed.marker.evaluate({"extra": ""}):
                continue
            version = next((found.version for found in metadata.distributions(name=needed.name)), None)
            if not (version and needed.specifier.contains(version, prereleases=True)):
                state = f"is at {version}" if version else "is missing"
                problems.add(f"The package {needed.name} {state}. Run: pip install '{needed}'")
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "flax", "transformers", "mcp"))


@stage
def check_trackers() -> None:
    with Problems() as problems:
        for problem in trackers.problems():
            problems.add(problem)


@stage
def check_restoring(environment: Environment, saved: Progress | None) -> None:
    if saved:
        restore_state(environment, saved.environment)


@stage
def rewards(
    prompts: Prompts,
    data: Data,
    scorer: Scorer,
    agent: Agent | None,
    pool: ToolPool,
    loop: BackgroundLoop,
    with_rollouts: bool,
    check_task_files: None,
    confine_agent: None,
) -> str:
    return loop.submit(DryRun(prompts, data, scorer, agent, pool).run(with_rollouts=with_rollouts)).result()


@stage
def check_weights(model: ModelSource) -> None:
    """A hub model's weights are not downloaded for this."""
    if Path(model.name).is_dir():
        TensorFiles(model.weight_files())


@stage
def check_init_from(config: Config, model: ModelSource, workdir: Path) -> None:
    from mtgrpo_jax.run.init_from import find_start

    if config.model.init_from and not checkpoint_folders(workdir):
        targets = model.architecture.lora_targets(config.model.lora_targets) if config.model.lora_rank else ()
        find_start(config, targets)


@stage
def sidecar(config: Config, gpus: SidecarGpus | None) -> str | None:
    if gpus is None:
        return None
    if config.vllm.urls:
        _check_servers(config, plan_serving(config, gpus).context)
        return f"asked the {len(config.vllm.urls)} server(s) of vllm.urls"
    python = find_python(config.vllm.python)
    search = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    with Problems() as problems:
        for obstacle in machine_obstacles(config, gpus):
            problems.add(obstacle)
        if subprocess.run([python, "-c", search], capture_output=True, check=False).returncode:
            problems.add(f"vllm.python: {python} has no vLLM. Run `mtgrpo install-vllm`, and unset vllm.python.")
    return f"vLLM is in {python.parent.parent}, for {'GPU ' + ','.join(gpus.names) if gpus.names else 'the CPU'}"


def _check_servers(config: Config, needed_context: int) -> None:
    with Problems() as problems:
        for url in map(checked_url, config.vllm.urls):
            try:
                _, context = asyncio.run(Client(url, _ANSWER_SECONDS).base_model())
            except ServerFault as fault:
                problems.add(f"vLLM at {url} does not answer: {fault}. Start it, or unset vllm.urls.")
                continue
            if context < needed_context:
                problems.add(f"vLLM at {url} takes {context} tokens. Start it with --max-model-len={needed_context}.")


@stage
def devices() -> str:
    import jax

    return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"


@stage
def mesh(plan: "Plan") -> str:
    return ", ".join(f"{axis} {size}" for axis, size in plan.spec.layout.mesh.shape.items())


@stage
def memory(plan: "Plan") -> str:
    from mtgrpo_jax.plan.advice import choices, describe, remedies

    limit = plan.jax_limit or total_bytes()
    if plan.machine.card_bytes and not plan.fits:
        raise UserError(describe(plan))
    if plan.total > limit:
        raise UserError("\n".join([f"{describe(plan)} This host has {limit / _GIB:.1f} GiB.", *remedies(plan)]))
    return "\n".join([f"about {plan.total / _GIB:.1f} of {limit / _GIB:.1f} GiB on each device", *choices(plan)])


@stage
def disk(plan: "Plan", gpus: SidecarGpus | None, data: Data, saved: Progress | None, workdir: Path) -> str:
    import jax

    from mtgrpo_jax.learn.step import state_shapes
    from mtgrpo_jax.model.decoder import weight_shapes

    def size(shapes: Any, itemsize: int = 0) -> int:
        return sum(math.prod(like.shape) * (itemsize or like.dtype.itemsize) for like in jax.tree.leaves(shapes))

    config, spec = plan.config, plan.spec
    state = state_shapes(spec, config.optim)
    checkpoint = size(state) + size(state.trained, spec.dtype.itemsize) * bool(config.algo.kl_coef)
    export = size(weight_shapes(spec), spec.dtype.itemsize) if spec.merges_cheaply else size(state.trained)
    # A new checkpoint or export is complete before the old one is removed.
    checkpoints = max(1, config.checkpoint.keep + 1 - len(checkpoint_folders(workdir)))
    exports = 1 + (config.eval.enabled and config.eval.export_best and not (workdir / "export_best").exists())
    needed = checkpoints * checkpoint + exports * export
    if gpus and not config.vllm.snapshot_dir:  # two snapshots of the weights wait for vLLM
        sends_adapter = plan_serving(config, gpus, spec.architecture).adapter_rank
        needed += 2 * size(state.trained if sends_adapter else weight_shapes(spec), spec.dtype.itemsize)
    free = shutil.disk_usage(nearest_existing(workdir)).free
    episodes = _episode_bytes(config, data, saved.grpo_step if saved else 0, workdir)
    needs = f"need {needed / _GIB:.1f} GiB, and episodes up to about {episodes / _GIB:.1f}"
    if needed + episodes > free:
        raise UserError(
            f"Checkpoints and exports {needs}, and the disk of {workdir} has {free / _GIB:.1f}. "
            "Make room, lower checkpoint.keep or train.keep_episodes_gib, or choose another --workdir."
        )
    return f"checkpoints and exports {needs}, of the {free / _GIB:.1f} GiB that are free"


def _episode_bytes(config: Config, data: Data, steps_done: int, workdir: Path) -> float:
    """What the steps and evaluations that are left will store, if each episode is one sequence of the most tokens."""
    each = config.rollout.max_episode_tokens * _BYTES_PER_TOKEN
    steps = max(0, data.steps - steps_done)
    training = steps * config.train.groups_per_step * config.rollout.group_size * each
    allowed = max(0, config.train.keep_episodes_gib * _GIB - stored_bytes(workdir))
    evaluations = (not steps_done) + math.ceil(steps / (config.eval.every or max(steps, 1)))
    return min(training, allowed) + evaluations * len(data.eval_tasks) * each
