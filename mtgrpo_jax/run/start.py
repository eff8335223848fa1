"""Starts a run or a session: goes through the stages, loads the model, and closes it all again whatever happens."""

import contextlib
import functools
import gc
import logging
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.distributed.coordination import gather, on_each_host
from mtgrpo_jax.distributed.hosts import HostGroup, host_rank
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.model.files.teacher_source import TeacherSource, about_the_teacher
from mtgrpo_jax.rollout.environment import restore_state
from mtgrpo_jax.run.given import NOTHING, Given
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.provenance import WEIGHTS, check_base_weights, identity
from mtgrpo_jax.run.results import is_finished
from mtgrpo_jax.run.resuming import CannotResume
from mtgrpo_jax.run.stage_runner import Scope, StageRunner
from mtgrpo_jax.run.stages import STAGES, new_runner
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.system.concurrency import BackgroundLoop
from mtgrpo_jax.system.files import cache_folder
from mtgrpo_jax.tasks import Mix

if TYPE_CHECKING:
    from mtgrpo_jax.model.spec import ModelSpec, Variants
    from mtgrpo_jax.plan.plan import Plan
    from mtgrpo_jax.run.mirror.background import Mirror
    from mtgrpo_jax.run.session import Session
    from mtgrpo_jax.run.worker import HostWorker

logger = logging.getLogger(__name__)


def train(
    config: Config, workdir: Path, *, profile: bool = False, given: Given = NOTHING, mirror: "Mirror | None" = None
) -> dict[str, Any] | None:
    """Trains, or goes on from the work folder's last checkpoint. Process 0 returns the summary, and alone uploads."""
    rank = host_rank()
    with contextlib.ExitStack() as stack:
        if mirror:
            stack.callback(mirror.close)  # last of all, when the log has the run's error
        runner = new_runner(config, workdir, stack, given=given, host_count=rank.count if rank else 1)
        if rank and rank.number:
            runner.values["folder"] = workdir  # only the first host locks it
            runner.run(STAGES, Scope.MODEL)
            runner.values["hosts"].follow(runner.call(_load_worker).run_command)
            return None
        try:
            runner.run(STAGES, Scope.TRAINING)
        except CannotResume as error:
            if not (mirror and mirror.has_checkpoint):
                raise
            raise UserError(f"{error} The mirror {mirror.name} holds that run, so a new one needs another.") from None
        session = _load_session(runner)
        progress = _restore(session, runner.values["model"], runner.values["first_day"])
        return _train_as_leader(session, progress, workdir, given, profile, mirror)


@contextlib.contextmanager
def open_session(
    config: Config, folder: Path, given: Given = NOTHING, *, needs_held_out: bool = False, for_chat: bool = False
) -> Iterator["Session"]:
    """The model that `config` starts from, with its tools, on this host alone. `folder` gets the logs.

    A session `for_chat` reads no tasks.
    """
    config = changed(config, {"sft.steps": 0, "sft.epochs": None})
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(HostGroup())
        runner = new_runner(config, folder, stack, given=given, folder=folder, hosts=hosts, trains=False)
        runner.values |= {"needs_held_out": needs_held_out, "for_chat": for_chat}
        if for_chat:
            runner.values |= {"training_tasks": Mix({}), "held_out_tasks": Mix({})}
        runner.run(STAGES, Scope.EPISODES)
        session = _load_session(runner)
        session.worker.sync(0)
        yield session


def _train_as_leader(
    session: "Session", progress: Progress, workdir: Path, given: Given, profile: bool, mirror: "Mirror | None"
) -> dict[str, Any]:
    from mtgrpo_jax.monitor.records import Records
    from mtgrpo_jax.run.loop import Run

    config, pool, spec = session.config, session.pool, session.worker.learner.spec
    if not is_finished(session.data, workdir, progress):
        write_config(workdir, config, pool.mask, progress.number)
        (workdir / "summary.json").unlink(missing_ok=True)
    records = Records(workdir, progress, mask=pool.mask, tokenizer=session.tokenizer)
    logger.info(
        "%s in %s on %s, %d tools, %d tasks. Watch it with: tensorboard --logdir %s",
        config.model.name, spec.dtype, dict(spec.layout.mesh.shape), len(pool.schemas), len(session.data.tasks),
        workdir / "tensorboard",
    )  # fmt: skip
    session.hosts.defer_signals()
    callbacks = given.callbacks
    uploading: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if mirror:
        callbacks = [*callbacks, mirror.check]
        uploading = mirror.uploading(
            keep=config.checkpoint.keep, resumed_step=progress.grpo_step, check_signals=session.hosts.signals.check
        )
    with uploading, contextlib.closing(records):  # the records are closed before the last upload
        summary = Run(session, workdir, progress, records, callbacks, profile).train()
    logger.info("Done. The model is in %s%s.", summary["export"], f" and {mirror.name}/export" if mirror else "")
    return summary


def _restore(session: "Session", model: ModelSource, first_day: date) -> Progress:
    """Loads the newest checkpoint into the session and returns its progress, or else that of a new run."""
    wanted = identity(session.provenance)
    if locate(session.config.model.name).kind != "random":  # the seed says what a random model is
        wanted[WEIGHTS] = model.fingerprint()
    if not (progress := session.worker.restore()):
        return Progress(wanted, began=first_day.isoformat())
    check_base_weights(progress.identity, model)
    # What this command does not know, such as the data of a phase that it skips, stays as it was.
    progress.identity = wanted | {name: was for name, was in progress.identity.items() if wanted.get(name) is None}
    if progress.number:
        session.pool.restore(progress.tools or {})
        restore_state(session.environment, progress.environment)
        logger.info("Going on after %s.", progress)
    return progress


def _load_session(runner: StageRunner) -> "Session":
    from mtgrpo_jax.run.session import Session

    runner.values["worker"] = runner.call(_load_worker)
    return runner.values["stack"].enter_context(contextlib.closing(runner.call(Session)))


def _load_worker(
    config: Config,
    plan: "Plan",
    model: ModelSource,
    teacher: TeacherSource | None,
    gpus: SidecarGpus | None,
    hosts: HostGroup,
    loop: BackgroundLoop,
    folder: Path,
    stack: contextlib.ExitStack,
) -> "HostWorker":
    """Downloads and loads the weights, and starts the sampler. All hosts call it together."""
    from mtgrpo_jax.learn.teacher import teacher_spec
    from mtgrpo_jax.model.kernel_choice import check_hosts_agree
    from mtgrpo_jax.plan.advice import announce, explained_exhaustion
    from mtgrpo_jax.run.worker import HostWorker

    def sidecar(spec: "ModelSpec") -> Any:
        if gpus is None:
            return _NoEngine()
        from mtgrpo_jax.learn.passes import logprobs
        from mtgrpo_jax.sampling.vllm.engine import VllmEngine
        from mtgrpo_jax.sampling.vllm.sync_check import Policy

        policy = Policy(config.model.name, spec, functools.partial(logprobs, budget=plan.config.train.budget))
        engine = VllmEngine(config, model, folder, loop, gpus=gpus, policy=policy, check_signals=hosts.signals.check)
        return stack.enter_context(contextlib.closing(engine))

    _enable_compilation_cache()
    gc.collect()  # an earlier worker of this process holds its weights in a cycle
    on_each_host(lambda: check_hosts_agree(plan.spec))
    on_each_host(lambda: announce(plan))
    variants = _agreed_variants(plan, folder)
    stack.enter_context(explained_exhaustion(plan))
    on_each_host(model.weight_files)  # one host's download may take longer than a collective waits
    if teacher:
        on_each_host(lambda: check_hosts_agree(teacher_spec(plan.config, teacher, plan.spec.layout)))
        on_each_host(about_the_teacher()(teacher.base.weight_files))
    return on_each_host(
        lambda: HostWorker(
            plan.config,  # the work folder keeps `config`, so a resume on other hardware chooses again
            model,
            folder,
            hosts,
            sidecar=None if plan.embedded else sidecar,
            trains=plan.trains,
            devices=plan.machine.mesh_devices(),
            teacher=teacher,
            variants=variants,
        )
    )


def _agreed_variants(plan: "Plan", folder: Path) -> "Variants":
    """The first host tunes the kernels, and all take its choice."""
    from mtgrpo_jax.model.tuning import tuned_variants

    def tune() -> "Variants":
        if (rank := host_rank()) and rank.number:
            return ()
        return tuned_variants(plan.spec, samples=bool(plan.embedded), own_file=folder / "tilings.json")

    own = on_each_host(tune)
    return tuple((name, variant) for name, variant in on_each_host(lambda: gather(own))[0])


def _enable_compilation_cache() -> None:
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # a run has dozens of small ones


class _NoEngine:
    """For SFT alone, which then has the memory and the GPUs that a sampler would take."""

    sampler = None
