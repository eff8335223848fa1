"""What an environment can decide about an episode, how one is found by its name, and the calls of its hooks."""

import contextlib
import copy
import dataclasses
import inspect
import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from mtgrpo_jax.config import EnvConfig
from mtgrpo_jax.episode import Conversation, Episode, Message, Task
from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.rollout.environment_options import constructor_arguments
from mtgrpo_jax.rollout.matching import matches
from mtgrpo_jax.rollout.task_tools import names_in, names_in_column
from mtgrpo_jax.rollout.user_calls import wrap_user_errors
from mtgrpo_jax.system.user_code import bundled, load_file
from mtgrpo_jax.tools import ToolSession

logger = logging.getLogger(__name__)

LARGEST_STATE = 64 * 2**20  # characters of JSON


class Environment:
    """The default environment, and the base of all others. `env.options` are the constructor's keyword arguments.

    One instance serves all episodes at once. What belongs to one episode goes in `episode.task.extra`, which is that
    episode's own copy. Only `start` may change its messages. A hook or reward that raises `ToolFault` leaves its
    episode unscored, and one that raises `EpisodeError` ranks it last.
    """

    system_prompt: str = ""  # for tasks that have none
    servers: str = ""  # its mcpServers file, relative to the environment's own; used when tools.servers is unset
    prefill: str = ""  # text that the first assistant message starts with; it is part of the prompt
    default_rewards: Sequence[str] = ()  # these two are used while env.rewards is left as it is
    default_turn_rewards: Sequence[str] = ()
    _other_tools_columns: frozenset[str] = frozenset()  # the sources whose `tools` column means something else

    def tasks(self, split: Literal["train", "eval"]) -> Sequence[Task] | None:
        """The tasks to use when `data.train` or `data.eval` is unset."""
        return None

    def demonstrations(self) -> Sequence[Conversation] | None:
        """The conversations to use when `sft.data` is unset."""
        return None

    def check_task(self, task: Task) -> str | None:
        """What is wrong with a task, if anything. Every task is asked about before training, so keep it quick."""
        return None

    def rewrite_demonstration(self, conversation: Conversation) -> Conversation | str:
        """A conversation of `sft.data` as it should be learnt, or the reason for leaving it out."""
        return conversation

    def rewards(self) -> Mapping[str, Callable[..., Any]]:
        """Further names that `env.rewards`, `env.turn_rewards` and `env.success` may use."""
        return {}

    def prompt(self, task: Task) -> list[Message]:
        """The messages that an episode starts with. It is called several times for a task, so keep it quick."""
        return task.messages

    def own_tools(self) -> Sequence[Any]:
        """Further tools for the run: functions and MCP servers, as `Trainer(tools=)` takes them."""
        return ()

    def choose_tools(self, task: Task) -> Sequence[str] | None:
        """The task's tools, as `tool`, `server.tool` or globs. None is all of them. Keep it quick, as `prompt`."""
        return names_in_column(task)

    def open_episode(self, episode: Episode) -> contextlib.AbstractAsyncContextManager[Any]:
        """Holds what an episode needs, such as a sandbox, through its rewards. Its deadline starts inside."""
        return contextlib.nullcontext()

    async def start(self, episode: Episode, tools: ToolSession) -> str | None:
        """Runs before the first turn. Text that it returns is the first observation, which joins the prompt.

        `await tools.call(name, arguments)` uses the episode's session, unseen.
        """
        return None

    async def reply(self, episode: Episode) -> str | None:
        """The user's next message after an assistant message without calls. None ends the episode."""
        return None

    async def rewrite_history(self, episode: Episode, messages: list[Message]) -> list[Message] | None:
        """What the model should read before a turn after its first. `messages` is a copy of what it would read."""
        return None

    async def should_end(self, episode: Episode) -> bool:
        """Is asked after each of the model's calls and each `reply`. True ends the episode, which is scored."""
        return False

    async def finish(self, episode: Episode, tools: ToolSession) -> None:
        """Runs after the last turn and before the rewards, while the episode's tool session is still open."""

    def state(self) -> Any:
        """JSON that each checkpoint keeps for the environment, such as the level that its curriculum has reached."""
        return None

    def restore(self, state: Any) -> None:
        """Runs when a run resumes, before any episode, with what `state` gave for that checkpoint."""

    def success(self, episode: Episode) -> bool | None:
        """Whether the task was solved, or None for no verdict. The episode has its rewards by now.

        An override decides what `success_rate` counts, unless `env.success` is set. This one goes by the answers.
        """
        return matches(episode.answer, episode.task.answers) if episode.task.answers else None


def load_environment(config: EnvConfig, given: Environment | type[Environment] | None = None) -> Environment:
    """The one that is `given`, as an object or a class, or else the one that `config` names."""
    if isinstance(given, Environment):
        if config.options and not config.name:
            raise UserError(f"env.options are for a class, and this {type(given).__name__} is made already.")
        return _configured(given, config)
    if given is None:
        kind, path = _find(config.name) if config.name else (Environment, None)
    elif isinstance(given, type) and issubclass(given, Environment):
        kind, path = given, None
    else:
        what = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
        advice = " A name goes in env.name." if isinstance(given, str) else ""
        raise UserError(f"environment takes a subclass of mtgrpo_jax.Environment or its object, not {what}.{advice}")
    options = constructor_arguments(kind, config.options)
    with wrap_user_errors(kind, f"The environment {config.name or kind.__name__} failed to start"):
        environment = kind(**options)
    environment.system_prompt = config.system_prompt or environment.system_prompt
    if environment.servers:
        environment.servers = str(path.resolve().parent / environment.servers) if path else _servers(environment)
    return environment


def overrides(environment: Environment, hook: str) -> bool:
    return getattr(getattr(environment, hook), "__func__", None) is not getattr(Environment, hook)


def with_default_rewards(config: EnvConfig, environment: Environment) -> EnvConfig:
    """The environment's rewards take the place of the default, which needs answers that its tasks may not have."""
    if not environment.default_rewards or config.rewards != EnvConfig.rewards or config.reward_weights:
        return config
    rewards, turn_rewards = tuple(environment.default_rewards), tuple(environment.default_turn_rewards)
    config = dataclasses.replace(config, rewards=rewards, turn_rewards=config.turn_rewards or turn_rewards)
    logger.info("The environment chooses the rewards: %s.", ", ".join(config.rewards + config.turn_rewards))
    return config


def own_tools(environment: Environment) -> Sequence[Any]:
    with wrap_user_errors(environment.own_tools, "The environment's own_tools() failed"):
        return list(environment.own_tools())


def chosen_tools(environment: Environment, task: Task) -> Sequence[str] | None:
    """What `choose_tools` gives, as names."""
    if not overrides(environment, "choose_tools"):
        return None if task.source in environment._other_tools_columns else names_in_column(task)
    with wrap_user_errors(environment.choose_tools, f"The environment's choose_tools() failed on task {task.id}"):
        return names_in(environment.choose_tools(task))


def ignore_tools_column(environment: Environment, sources: set[str], ignored: bool) -> None:
    before = environment._other_tools_columns
    if (after := before | sources if ignored else before - sources) != before:
        vars(environment)["_other_tools_columns"] = after


def _has_hook(environment: Environment, name: str, *arguments: Any) -> bool:
    """Whether it overrides the hook. It may use the name for something else, such as `self.state = {}`."""
    try:
        inspect.signature(getattr(environment, name)).bind(*arguments)
    except TypeError:
        return False
    return overrides(environment, name)


def saved_state(environment: Environment) -> Any:
    """A copy of the environment's state for a checkpoint, which later episodes cannot change while it is written."""
    can_save, can_restore = _has_hook(environment, "state"), _has_hook(environment, "restore", None)
    if can_save != can_restore:
        raise UserError(
            "The environment has only one of state() and restore(state), so a resumed run would lose its state. "
            "Define the other too, or rename the method if it means something else."
        )
    if not can_save:
        return None
    with wrap_user_errors(environment.state, "The environment's state() failed"):
        state = environment.state()
    try:
        text = json.dumps(state)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"The environment's state() gave something that is not JSON: {error}") from error
    if len(text) > LARGEST_STATE:
        raise UserError(f"The environment's state() gave more than {LARGEST_STATE // 2**20} MiB of JSON.")
    return json.loads(text)


def restore_state(environment: Environment, state: Any) -> None:
    if state is not None:
        with wrap_user_errors(environment.restore, "The environment's restore() failed"):
            environment.restore(state)


def load_named(spec: str, setting: str) -> Any:
    """What `file.py:name` names."""
    file, _, name = spec.rpartition(":")
    try:
        module = load_file(Path(file).expanduser())
    except UserError as error:
        raise UserError(f"{setting}: {error}") from error
    if not hasattr(module, name):
        raise UserError(f"{setting}: {file} has no {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def _configured(given: Environment, config: EnvConfig) -> Environment:
    """A view of the user's object with this run's settings. The two share all other attributes, also as they change."""
    settings = {"system_prompt": config.system_prompt, "servers": given.servers and _servers(given)}
    fixed = {name: _fixed(name, value) for name, value in settings.items() if value and value != getattr(given, name)}
    if not fixed:
        return given
    kind, view = type(given), copy.copy(given)
    members = {"__slots__": (), "__module__": kind.__module__, **fixed}
    object.__setattr__(view, "__class__", type(kind.__name__, (kind,), members))
    object.__setattr__(view, "__dict__", vars(given))
    return view


def _fixed(name: str, value: str) -> property:
    return property(lambda view: value, lambda view, new: vars(view).update({name: new}))


def _servers(environment: Environment) -> str:
    """Finds its server file beside the file of its class or of a base class, or in a notebook's current folder."""
    files = (getattr(sys.modules.get(kind.__module__), "__file__", None) for kind in type(environment).__mro__[:-2])
    paths = [(Path(file).resolve().parent if file else Path.cwd()) / environment.servers for file in files]
    paths = paths or [Path.cwd() / environment.servers]
    return str(next((path for path in paths if path.is_file()), paths[0]))


def _find(name: str) -> tuple[type[Environment], Path]:
    if ":" in name:
        kind = load_named(name, "env.name")
        if not (isinstance(kind, type) and issubclass(kind, Environment)):
            raise UserError(f"env.name: {name} is not a subclass of Environment.")
        return kind, Path(name.rpartition(":")[0]).expanduser()
    files = {path.parent.name: path for path in sorted(bundled("envs").glob("*/environment.py"))}
    if name not in files:
        known = ", ".join(files)
        raise UserError(f"env.name={name} is neither file.py:Name nor one of {known}.{did_you_mean(name, files)}")
    module = load_file(files[name])
    (kind,) = (
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Environment) and value.__module__ == module.__name__
    )
    return kind, files[name]
