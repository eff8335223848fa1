"""Sets a run up, with the quick checks first, and takes it down again whatever happens."""

import contextlib
import functools
import gc
import logging
import os
import tempfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.distributed.coordination import on_each_host
from mtgrpo_jax.distributed.hosts import HostGroup, find_place
from mtgrpo_jax.distributed.leader_follower import Follower, Leader
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.model.files.source import ModelSource, model_source
from mtgrpo_jax.model.files.teacher_source import TeacherSource, about_the_teacher, find_teacher
from mtgrpo_jax.monitor.console import log_to, mask_notices
from mtgrpo_jax.rollout.environment import restore_state
from mtgrpo_jax.run.earlier_releases import as_trained
from mtgrpo_jax.run.inputs import NOTHING, Given, Inputs
from mtgrpo_jax.run.progress import Progress, newest_progress
from mtgrpo_jax.run.provenance import WEIGHTS, check_base_weights, identity
from mtgrpo_jax.run.results import is_finished
from mtgrpo_jax.run.resuming import check_resume
from mtgrpo_jax.run.teacher_checks import check_teacher
from mtgrpo_jax.run.workdir import check_usable, locked
from mtgrpo_jax.system.concurrency import BackgroundLoop

if TYPE_CHECKING:
    from mtgrpo_jax.model.spec import ModelSpec
    from mtgrpo_jax.run.session import Session
    from mtgrpo_jax.run.worker import HostWorker

logger = logging.getLogger(__name__)


def train(config: Config, workdir: Path, *, profile: bool = False, given: Given = NOTHING) -> dict[str, Any] | None:
    """Trains, or goes on from the work folder's last checkpoint. Process 0 returns the summary."""
    check_usable(workdir)
    with contextlib.ExitStack() as stack:
        setup = _Setup(config, workdir, stack, _hosts(config, workdir))
        if not isinstance(setup.hosts, Follower):
            return _lead(setup, given, profile)
        setup.hosts.start()
        setup.hosts.follow(setup.worker(as_trained(model_source(config, workdir, write=False), workdir)).run_command)
        return None


@contextlib.contextmanager
def open_session(
    config: Config,
    folder: Path,
    given: Given = NOTHING,
    *,
    needs_held_out: bool = False,
    for_chat: bool = False,
) -> Iterator["Session"]:
    """The model that `config` starts from, with its tools, on this host alone. `folder` gets the logs."""
    with contextlib.ExitStack() as stack:
        setup = _Setup(changed(config, {"sft.steps": 0, "sft.epochs": None}), folder, stack, HostGroup())
        inputs = setup.inputs(given, for_chat=for_chat)
        if needs_held_out and not inputs.eval_tasks:
            raise UserError("There are no held-out tasks. Set data.eval.")
        source = setup.open_chat(inputs, date.today())

        from mtgrpo_jax.run.session import Session

        worker = setup.worker(source, trains=False)
        worker.sync(0)
        yield stack.enter_context(contextlib.closing(Session(inputs, worker, setup.loop, setup.hosts.signals)))


def _lead(setup: "_Setup", given: Given, profile: bool) -> dict[str, Any]:
    config, workdir, hosts = setup.config, setup.workdir, setup.hosts
    setup.stack.enter_context(locked(workdir))
    setup.stack.enter_context(log_to(workdir / "train.log"))
    inputs = setup.inputs(given)
    fresh, saved = Progress(identity(inputs)), newest_progress(workdir)
    if saved:
        check_resume(saved, inputs, workdir)
    source = as_trained(setup.open_chat(inputs, date.fromisoformat((saved or fresh).began)), workdir)
    if saved:
        check_base_weights(saved.identity, source)
    if (saved or fresh).grpo_step < inputs.steps:
        check_teacher(config, inputs.tokenizer)

    from mtgrpo_jax.monitor.records import Records
    from mtgrpo_jax.run.loop import Run  # JAX takes seconds to import, so what needs none comes first

    hosts.start()
    worker = setup.worker(source)
    if locate(config.model.name).kind != "random":  # the seed says what a random model is
        fresh.identity[WEIGHTS] = source.fingerprint()
    progress = worker.restore() or fresh
    progress.identity = fresh.identity | {
        name: was for name, was in progress.identity.items() if fresh.identity.get(name) is None
    }
    if progress.number:
        inputs.pool.restore(progress.tools or {})
        restore_state(inputs.environment, progress.environment)
        logger.info("Going on after %s.", progress)
    if not is_finished(inputs, workdir, progress):
        write_config(workdir, config, inputs.pool.mask, progress.number)
        (workdir / "summary.json").unlink(missing_ok=True)
    records = setup.stack.enter_context(
        contextlib.closing(Records(workdir, progress, mask=inputs.pool.mask, tokenizer=inputs.tokenizer))
    )
    spec = worker.learner.spec
    logger.info(
        "%s in %s on %s, %d tools, %d tasks. Watch it with: tensorboard --logdir %s",
        config.model.name, spec.dtype, dict(spec.layout.mesh.shape), len(inputs.pool.schemas), len(inputs.tasks),
        workdir / "tensorboard",
    )  # fmt: skip
    hosts.defer_signals()
    run = Run(inputs, workdir, worker, progress, records, setup.loop, hosts.signals, profile)
    setup.stack.callback(run.session.close)
    return run.train()


def check_hosts(config: Config, hosts: int) -> None:
    if hosts > 1 and config.embeds_sampler:
        raise UserError(
            "Several hosts need rollout.engine=vllm, unless the run is SFT alone: train.steps=0 and eval.enabled=false."
        )


def _hosts(config: Config, workdir: Path) -> HostGroup:
    if (place := find_place()) is None:
        return HostGroup()
    check_hosts(config, place.count)
    return (Follower if place.number else Leader)(place, config, workdir)


def sidecar_gpus(config: Config) -> Any:
    """Call it before JAX starts."""
    if not config.uses_vllm:
        return None
    from mtgrpo_jax.sampling.vllm.gpus import divide_gpus

    return divide_gpus(config.vllm)


class _Setup:
    """Opens the parts of a run. `stack` closes them."""

    def __init__(self, config: Config, workdir: Path, stack: contextlib.ExitStack, hosts: HostGroup) -> None:
        self.config, self.workdir, self.stack = config, workdir, stack
        self.hosts = stack.enter_context(hosts)
        self.loop = stack.enter_context(
            contextlib.closing(BackgroundLoop(max(config.env.reward_timeout, config.tools.call_timeout)))
        )
        self._gpus = sidecar_gpus(config)

    def inputs(self, given: Given, *, for_chat: bool = False) -> Inputs:
        inputs = Inputs(self.config, self.workdir, given, for_chat=for_chat)
        mask_notices(inputs.pool.mask)
        inputs.pool.keep_ledger(self.workdir / "tool_calls.json")
        return inputs

    def open_chat(self, inputs: Inputs, today: date) -> ModelSource:
        """The servers start while the model's small files are fetched."""
        self.stack.callback(lambda: self.loop.finish(inputs.pool.__aexit__()))
        servers = self.loop.submit(inputs.pool.__aenter__())
        self.stack.callback(servers.cancel)
        source = model_source(self.config, self.workdir)
        servers.result()
        inputs.open_chat(source, today)
        return source

    def worker(self, source: ModelSource, *, trains: bool = True) -> "HostWorker":
        with tempfile.TemporaryDirectory() as scratch:
            teacher = on_each_host(lambda: find_teacher(self.config, Path(scratch))) if trains else None
            return self._worker(source, teacher, trains)

    def _worker(self, source: ModelSource, teacher: TeacherSource | None, trains: bool) -> "HostWorker":
        from mtgrpo_jax.learn.teacher import teacher_spec
        from mtgrpo_jax.model.kernel_choice import check_hosts_agree
        from mtgrpo_jax.plan.advice import announce, explained_exhaustion
        from mtgrpo_jax.plan.machine import agreed_machine, found_machine
        from mtgrpo_jax.plan.plan import Plan
        from mtgrpo_jax.run.cuda import check_cuda
        from mtgrpo_jax.run.worker import HostWorker

        config, hosts, workdir = self.config, self.hosts, self.workdir
        _keep_compiled_programs()
        gc.collect()  # an earlier worker of this process holds its weights in a cycle

        def sidecar(spec: "ModelSpec") -> Any:
            if not config.samples:
                return _NoEngine()
            from mtgrpo_jax.learn.passes import logprobs
            from mtgrpo_jax.sampling.vllm.engine import VllmEngine
            from mtgrpo_jax.sampling.vllm.sync_check import Policy

            policy = Policy(config.model.name, spec, functools.partial(logprobs, budget=plan.config.train.budget))
            engine = VllmEngine(
                config, source, workdir, self.loop, gpus=self._gpus, policy=policy, check_signals=hosts.signals.check
            )
            return self.stack.enter_context(contextlib.closing(engine))

        on_each_host(check_cuda)
        machine = on_each_host(lambda: agreed_machine(found_machine(self._gpus), config))
        plan = on_each_host(lambda: Plan(config, source.architecture, machine, trains=trains, teacher=teacher))
        on_each_host(lambda: check_hosts_agree(plan.spec))
        on_each_host(lambda: announce(plan))
        self.stack.enter_context(explained_exhaustion(plan))
        on_each_host(source.weight_files)  # one host's download may take longer than a collective waits
        if teacher:
            on_each_host(lambda: check_hosts_agree(teacher_spec(plan.config, teacher, plan.spec.layout)))
            on_each_host(about_the_teacher()(teacher.base.weight_files))
        return on_each_host(
            lambda: HostWorker(
                plan.config,  # the work folder keeps `config`, so a resume on other hardware chooses again
                source,
                workdir,
                hosts,
                sidecar=None if plan.embedded else sidecar,
                trains=trains,
                devices=plan.machine.mesh_devices(),
                teacher=teacher,
            )
        )


def _keep_compiled_programs() -> None:
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtgrpo_jax" / "programs"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


class _NoEngine:
    """For SFT alone, which then has the memory and the GPUs that a sampler would take."""

    sampler = None
