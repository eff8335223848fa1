"""The start-up stages of each command that runs a model. Each returns a finished value or raises `UserError`.

To add a check, write a function here under `@stage`. As with pytest's fixtures, its parameters name what it needs: an
earlier stage, or a value that `new_runner` lists. A run stops at the first error. `doctor` and `plan` go through the
same list, and skip only what needs a failed stage. JAX takes seconds to import, so the stages that need it come last.
"""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mtgrpo_jax.agents import Agent, CommandAgent, HiddenColumns, find_agent
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import Config, EnvConfig
from mtgrpo_jax.distributed.coordination import on_each_host
from mtgrpo_jax.distributed.hosts import HostGroup, host_rank
from mtgrpo_jax.distributed.leader_follower import Follower, Leader
from mtgrpo_jax.episode import Conversation
from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.model.files.source import ModelSource, model_source
from mtgrpo_jax.model.files.teacher_source import TeacherSource, find_teacher
from mtgrpo_jax.monitor.console import log_to, mask_notices
from mtgrpo_jax.report.scoring_log import ScoringLog
from mtgrpo_jax.rollout.environment import Environment, load_environment, load_named, overrides, own_tools, saved_state
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.run.data import Data, prepare_data
from mtgrpo_jax.run.earlier_releases import as_trained
from mtgrpo_jax.run.episode_folders import introduce_tasks
from mtgrpo_jax.run.given import NOTHING, Given
from mtgrpo_jax.run.progress import Progress, newest_progress
from mtgrpo_jax.run.prompts import LengthCheck, Prompts
from mtgrpo_jax.run.provenance import Provenance, check_base_weights, code_digests, episode_conditions
from mtgrpo_jax.run.resuming import check_resume
from mtgrpo_jax.run.stage_runner import Scope, Stage, StageRunner
from mtgrpo_jax.run.task_sources import TaskSources
from mtgrpo_jax.run.teacher_checks import check_teacher
from mtgrpo_jax.run.workdir import check_usable, check_writable, locked
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus, divide_gpus
from mtgrpo_jax.sampling.vllm.launch import obstacles, plan_serving
from mtgrpo_jax.system.concurrency import BackgroundLoop
from mtgrpo_jax.tasks import Mix
from mtgrpo_jax.tools import ToolPool
from mtgrpo_jax.tools.ledger import read_ledger

if TYPE_CHECKING:
    from mtgrpo_jax.plan.machine import Machine
    from mtgrpo_jax.plan.plan import Plan

F = TypeVar("F", bound=Callable[..., Any])

STAGES: list[Stage] = []
_LEDGER = "tool_calls.json"


def stage(scope: Scope, stages: list[Stage] = STAGES) -> Callable[[F], F]:
    def add(function: F) -> F:
        stages.append(Stage(function, scope))
        return function

    return add


def new_runner(config: Config, workdir: Path, stack: contextlib.ExitStack, **values: Any) -> StageRunner:
    """`stack` closes what the stages open. `values` replace the usual ones below, or take the place of stages."""
    usual = {
        "given": NOTHING,
        "host_count": 1,
        "trains": True,
        "needs_held_out": False,
        "for_chat": False,  # a chat has no task, so it needs neither rewards nor the environment's hooks
        "length_check": LengthCheck(rows=256, tolerated=0.5, tolerated_held_out=1.0),
    }
    return StageRunner(config=config, workdir=workdir, stack=stack, **(usual | values))


# The work folder and the hosts


@stage(Scope.TRAINING)
def usable_workdir(workdir: Path) -> Path:
    check_usable(workdir)
    check_writable(workdir)
    return workdir


@stage(Scope.MODEL)
def check_host_count(config: Config, host_count: int) -> None:
    if host_count > 1 and config.embeds_sampler:
        raise UserError(
            "Several hosts need rollout.engine=vllm, unless the run is SFT alone: train.steps=0 and eval.enabled=false."
        )


@stage(Scope.MODEL)
def hosts(config: Config, workdir: Path, stack: contextlib.ExitStack) -> HostGroup:
    if (rank := host_rank()) is None:
        return stack.enter_context(HostGroup())
    return stack.enter_context((Follower if rank.number else Leader)(rank, config, workdir))


@stage(Scope.MODEL)
def gpus(config: Config) -> SidecarGpus | None:
    """Returns the GPUs that vLLM takes. They must be set aside before JAX starts."""
    return divide_gpus(config.vllm) if config.uses_vllm else None


@stage(Scope.MODEL)
def wait_for_leader(hosts: HostGroup) -> None:
    """The other hosts go on once the first has passed its quick checks and written the random model, if any."""
    if isinstance(hosts, Follower):
        hosts.start()


@stage(Scope.MODEL)
def loop(config: Config, stack: contextlib.ExitStack) -> BackgroundLoop:
    patience = max(config.env.reward_timeout, config.tools.call_timeout)
    return stack.enter_context(contextlib.closing(BackgroundLoop(patience)))


@stage(Scope.TRAINING)
def folder(workdir: Path, stack: contextlib.ExitStack) -> Path:
    """Where the stages write. Only `train` uses the work folder for that, and the other commands give their own."""
    stack.enter_context(locked(workdir))
    stack.enter_context(log_to(workdir / "train.log"))
    return workdir


@stage(Scope.EPISODES)
def saved(workdir: Path) -> Progress | None:
    return newest_progress(workdir)


@stage(Scope.EPISODES)
def first_day(saved: Progress | None) -> date:
    """Some chat templates print the date, and a resumed run must keep its prompts."""
    return date.fromisoformat(saved.began) if saved else date.today()


# The user's code and data


@stage(Scope.EPISODES)
def users_environment(config: Config, given: Given) -> Environment:
    return load_environment(config.env, given.environment)


@stage(Scope.EPISODES)
def environment(users_environment: Environment, for_chat: bool) -> Environment:
    if not for_chat:
        return users_environment
    plain = Environment()
    plain.system_prompt, plain.prefill = users_environment.system_prompt, users_environment.prefill
    return plain


@stage(Scope.EPISODES)
def scorer(config: Config, environment: Environment, given: Given, for_chat: bool) -> Scorer:
    rewards = EnvConfig(rewards=()) if for_chat else config.env
    mixed = bool(config.data.mix) or len(config.data.held_out) > 1
    has_tools = bool(config.tools.servers or given.tools or environment.servers or own_tools(environment))
    return Scorer(rewards, environment, given.rewards, config.judge, mixed=mixed, has_tools=has_tools)


@stage(Scope.EPISODES)
def agent(config: Config, given: Given) -> Agent | None:
    return find_agent(config.env, given.agent)


@stage(Scope.TRAINING)
def check_tool_counts(usable_workdir: Path) -> None:
    read_ledger(usable_workdir / _LEDGER)


@stage(Scope.EPISODES)
def server_list(config: Config, users_environment: Environment, given: Given, workdir: Path, folder: Path) -> ToolPool:
    """Returns the ToolPool, with its servers not yet started."""
    pool = ToolPool(
        config.tools,
        folder / "servers",
        given.tools,
        arguments=secret_arguments(config),
        environment_file=users_environment.servers,
        environment_tools=own_tools(users_environment),
        env=config.env,
    )
    if pool.folders:
        pool.folders.private.update([workdir, folder])
    mask_notices(pool.mask)
    pool.keep_ledger(folder / _LEDGER)
    return pool


def secret_arguments(config: Config) -> list[str]:
    """The settings and variables that may hold secrets, as a command's arguments."""
    urls = [f"url={url}" for url in (config.judge.url, config.teacher.url)]
    key = f"api_key={os.environ.get(config.judge.key_variable, '')}"
    variables = [f"{name}={os.environ.get(name, '')}" for name in config.env.agent_variables]
    return [*config.vllm.args, *config.env.options, *config.env.agent_command.split(), *urls, key, *variables]


@stage(Scope.EPISODES)
def code(config: Config, given: Given, environment: Environment, scorer: Scorer, agent: Agent | None) -> dict[str, str]:
    """Digests of the user's code, taken before it has run and changed its own variables."""
    function = given.agent or (load_named(config.env.agent, "env.agent") if agent and config.env.agent else None)
    return code_digests(environment, function, given.tools, scorer.rewards)


@stage(Scope.EPISODES)
def conditions(
    config: Config, given: Given, agent: Agent | None, server_list: ToolPool, workdir: Path, trains: bool
) -> dict[str, Any]:
    """A training run leaves them out if the digests of its earlier evaluations do not cover them.

    This needs `agent`, which refuses a command that cannot be split into words.
    """
    if trains and ScoringLog(workdir).format == 1:
        return {}
    return episode_conditions(config, server_list.specs, given.tools)


@stage(Scope.EPISODES)
def sources(config: Config, given: Given, environment: Environment, scorer: Scorer) -> TaskSources:
    return TaskSources(config, given.rows, environment, scorer)


@stage(Scope.EPISODES)
def training_tasks(config: Config, sources: TaskSources, scorer: Scorer) -> Mix:
    tasks = sources.training() if config.train.runs else Mix({})
    if config.data.retire_after and tasks:
        scorer.require_success(tasks, "data.retire_after")
    return tasks


@stage(Scope.EPISODES)
def held_out_tasks(sources: TaskSources) -> Mix:
    return sources.held_out()


@stage(Scope.EPISODES)
def conversations(sources: TaskSources) -> Sequence[Conversation]:
    return sources.conversations() if sources.has_sft else []


@stage(Scope.EPISODES)
def data(
    config: Config,
    sources: TaskSources,
    training_tasks: Mix,
    held_out_tasks: Mix,
    conversations: Sequence[Conversation],
) -> Data:
    return prepare_data(config, sources, training_tasks, held_out_tasks, conversations)


@stage(Scope.EPISODES)
def check_held_out(data: Data, needs_held_out: bool) -> None:
    if needs_held_out and not data.eval_tasks:
        raise UserError("There are no held-out tasks. Set data.eval.")


@stage(Scope.EPISODES)
def check_hidden_columns(config: Config, agent: Agent | None, environment: Environment, data: Data) -> None:
    if agent:
        may_add_columns = any(overrides(environment, hook) for hook in ("prompt", "open_episode", "start"))
        tasks = itertools.chain(data.eval_tasks, data.tasks)
        HiddenColumns(config.data).check(tasks, have_all_columns=bool(data.tasks) and not may_add_columns)


@stage(Scope.EPISODES)
def check_task_files(config: Config, server_list: ToolPool, data: Data) -> None:
    if server_list.folders:
        introduce_tasks(server_list.folders, config, data)


@stage(Scope.TRAINING)
def check_environment_state(environment: Environment) -> None:
    saved_state(environment)


@stage(Scope.EPISODES)
def provenance(
    config: Config,
    data: Data,
    environment: Environment,
    scorer: Scorer,
    code: dict[str, str],
    server_list: ToolPool,
    conditions: dict[str, Any],
) -> Provenance:
    return Provenance(config, data, environment, scorer, code, server_list.mask, conditions)


@stage(Scope.TRAINING)
def check_resuming(workdir: Path, saved: Progress | None, provenance: Provenance) -> None:
    if saved:
        check_resume(saved, provenance, workdir)


# The tools and the model's small files


@stage(Scope.EPISODES)
def starting_servers(
    server_list: ToolPool, loop: BackgroundLoop, stack: contextlib.ExitStack
) -> concurrent.futures.Future[ToolPool]:
    """They start while the next stage downloads."""
    stack.callback(lambda: loop.finish(server_list.__aexit__()))
    starting = loop.submit(server_list.__aenter__())
    stack.callback(starting.cancel)
    return starting


@stage(Scope.MODEL)
def model(config: Config, workdir: Path, folder: Path, hosts: HostGroup) -> ModelSource:
    return as_trained(model_source(config, folder, write=not isinstance(hosts, Follower)), workdir)


@stage(Scope.MODEL)
def check_positions(config: Config, model: ModelSource) -> None:
    model.check_positions(config.rollout.max_episode_tokens)


@stage(Scope.MODEL)
def check_vllm_settings(config: Config, model: ModelSource, gpus: SidecarGpus | None) -> None:
    if gpus is None:
        return
    serving = plan_serving(config, gpus, model.architecture)
    if not config.vllm.urls:
        with Problems() as problems:
            for obstacle in obstacles(config, model, serving, gpus):
                problems.add(obstacle)


@stage(Scope.EPISODES)
def pool(starting_servers: concurrent.futures.Future[ToolPool]) -> ToolPool:
    return starting_servers.result()


@stage(Scope.EPISODES)
def confine_agent(agent: Agent | None, pool: ToolPool, loop: BackgroundLoop) -> None:
    if pool.folders and isinstance(agent, CommandAgent):
        loop.submit(agent.work_in(pool.folders)).result()


@stage(Scope.EPISODES)
def check_offered_tools(pool: ToolPool) -> None:
    pool.check_offer()


@stage(Scope.EPISODES)
def check_tools_of_tasks(pool: ToolPool, data: Data) -> None:
    with Problems() as problems:
        for checks in data.sources.checks:
            with problems.catching():
                checks.check_tools(pool.tools)


@stage(Scope.EPISODES)
def tokenizer(model: ModelSource) -> Any:
    tokenizer = model.tokenizer()
    if max(tokenizer.get_vocab().values()) >= model.architecture.vocab:
        raise UserError(f"The tokenizer of {model.name} has more ids than the model's {model.architecture.vocab}.")
    return tokenizer


@stage(Scope.EPISODES)
def chat(config: Config, model: ModelSource, tokenizer: Any, pool: ToolPool, first_day: date) -> Chat:
    return Chat(
        tokenizer,
        pool.schemas,
        thinking=config.rollout.thinking,
        stop_ids=model.stop_ids,
        today=first_day,
        trains_head=not config.model.lora_rank,
        expects_tools=config.env.has_agent,
    )


@stage(Scope.EPISODES)
def prompts(config: Config, environment: Environment, chat: Chat, pool: ToolPool) -> Prompts:
    return Prompts(config, environment, chat, pool.tools)


@stage(Scope.EPISODES)
def prompt_lengths(prompts: Prompts, data: Data, length_check: LengthCheck) -> list[int]:
    return prompts.check_lengths(data, length_check)


@stage(Scope.TRAINING)
def check_base_model(saved: Progress | None, model: ModelSource) -> None:
    """Weights that are still on the hub are compared once a run has downloaded them."""
    if saved and model.has_weights:
        check_base_weights(saved.identity, model)


@stage(Scope.MODEL)
def teacher(config: Config, stack: contextlib.ExitStack, trains: bool) -> TeacherSource | None:
    if not (trains and config.teacher.name):
        return None
    return find_teacher(config, Path(stack.enter_context(tempfile.TemporaryDirectory())))


@stage(Scope.TRAINING)
def check_teachers_tokenizer(
    config: Config, teacher: TeacherSource | None, tokenizer: Any, saved: Progress | None, data: Data
) -> None:
    if (saved.grpo_step if saved else 0) < data.steps:
        check_teacher(config, tokenizer)


# The devices. From here on JAX is loaded, and all hosts take each stage together.


@stage(Scope.MODEL)
def release_followers(hosts: HostGroup) -> None:
    if not isinstance(hosts, Follower):
        hosts.start()


@stage(Scope.MODEL)
def check_gpu_libraries() -> None:
    from mtgrpo_jax.run.cuda import check_cuda

    on_each_host(check_cuda)


@stage(Scope.MODEL)
def machine(config: Config, gpus: SidecarGpus | None, host_count: int) -> "Machine":
    from mtgrpo_jax.plan.machine import agreed_machine, found_machine

    return on_each_host(lambda: agreed_machine(dataclasses.replace(found_machine(gpus), hosts=host_count), config))


@stage(Scope.MODEL)
def plan(config: Config, model: ModelSource, machine: "Machine", teacher: TeacherSource | None, trains: bool) -> "Plan":
    from mtgrpo_jax.plan.plan import Plan

    return on_each_host(lambda: Plan(config, model.architecture, machine, trains=trains, teacher=teacher))
