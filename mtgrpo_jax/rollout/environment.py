"""What an environment can decide about an episode, and how one is found by its name."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from mtgrpo_jax.config import EnvConfig
from mtgrpo_jax.episode import Conversation, Episode, Message, Task
from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.rollout.rewards import exact_match, tool_coverage
from mtgrpo_jax.rollout.user_calls import blaming
from mtgrpo_jax.tools import ToolSession
from mtgrpo_jax.user_code import bundled, load_file


class Environment:
    """The default environment, and the base of all others. `env.options` are the constructor's keyword arguments.

    One instance serves all episodes at once. What belongs to one episode goes in `episode.task.extra`, which is that
    episode's own copy. `start` and `reply` may not change its messages. A hook or reward that raises `ToolFault` leaves
    its episode unscored.
    """

    system_prompt: str = ""  # for tasks that have none
    servers: str = ""  # its mcpServers file, relative to the environment's own; used when tools.servers is unset
    prefill: str = ""  # text that the first assistant message starts with; it is part of the prompt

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

    async def start(self, episode: Episode, tools: ToolSession) -> None:
        """Runs before the first turn. `await tools.call(name, arguments)` uses the episode's session, unseen."""

    async def reply(self, episode: Episode) -> str | None:
        """The user's next message after an assistant message without calls. None ends the episode."""
        return None

    async def finish(self, episode: Episode, tools: ToolSession) -> None:
        """Runs after the last turn and before the rewards, while the episode's tool session is still open."""

    def state(self) -> Any:
        """JSON that each checkpoint keeps for the environment, such as the level that its curriculum has reached."""
        return None

    def restore(self, state: Any) -> None:
        """Runs when a run resumes, before any episode, with what `state` gave for that checkpoint."""

    def success(self, episode: Episode) -> bool:
        """What `success_rate` counts, unless `env.success` is set. The episode has its rewards by now."""
        if episode.task.answers:
            return bool(exact_match(episode))
        if episode.task.extra.get("expected_tools"):
            return tool_coverage(episode) == 1
        return (episode.reward or 0.0) > 0


def load_environment(config: EnvConfig, given: Environment | type[Environment] | None = None) -> Environment:
    if isinstance(given, Environment):
        return given
    kind, path = _find(config.name) if config.name else (Environment, Path())
    options = _options(kind, config.options)
    with blaming(kind, f"The environment {config.name} failed to start"):
        environment = kind(**options)
    environment.system_prompt = config.system_prompt or environment.system_prompt
    if environment.servers:
        environment.servers = str(path.resolve().parent / environment.servers)
    return environment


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


def _options(kind: type[Environment], options: Sequence[str]) -> dict[str, Any]:
    parameters = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    values: dict[str, Any] = {}
    for option in options:
        name, equals, text = option.partition("=")
        name = name.strip()
        if not equals:
            quoting = """On the command line, a value with a comma is written "('name=a,b', 'other=c')"."""
            raise UserError(f"env.options holds {option!r}, which is not name=value. {quoting}")
        if name not in parameters and not takes_any:
            known = f"Its options are {', '.join(parameters)}." if parameters else "It takes none."
            raise UserError(f"env.options: {kind.__name__} has no option {name}. {known}")
        values[name] = _converted(text, parameters[name]) if name in parameters else text
    try:
        inspect.signature(kind).bind(**values)
    except TypeError as error:
        raise UserError(f"env.options: {kind.__name__} is {error}.") from error
    return values


def _converted(text: str, parameter: inspect.Parameter) -> Any:
    """The text as the bool, int or float that the parameter's annotation, or else its default, asks for."""
    hint = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    names = set(re.findall(r"\w+", str(hint)))  # alike for int, "int", int | None and Optional[int]
    readers: tuple[tuple[str, str, Callable[[str], Any]], ...] = (
        ("float", "a number", float),
        ("int", "a whole number", int),
        ("bool", "true or false", lambda text: bool(["false", "true"].index(text.strip().lower()))),
    )
    for name, wanted, read in readers:
        if name in names and "str" not in names:
            try:
                return read(text)
            except ValueError:
                raise UserError(f"env.options: {parameter.name} must be {wanted}, not {text!r}.") from None
    return text
