"""Training from Python: lists for files, and functions for tools and rewards."""

import contextlib
import functools
import logging
import os
import signal
import tempfile
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeGuard

from mtgrpo_jax.config import Config, changed, flatten
from mtgrpo_jax.config.recipes import find_config, overridden
from mtgrpo_jax.config.source_syntax import format_of
from mtgrpo_jax.distributed.hosts import host_rank
from mtgrpo_jax.episode import Episode, Message, Task
from mtgrpo_jax.errors import UserError, refuse_url
from mtgrpo_jax.monitor.console import show_notices
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.run import start
from mtgrpo_jax.run.evaluation import evaluate_models, usual_samples
from mtgrpo_jax.run.given import Given
from mtgrpo_jax.run.mirror.background import Mirror
from mtgrpo_jax.run.model_names import BASE, with_model
from mtgrpo_jax.sampling.protocol import EpisodeKey
from mtgrpo_jax.system.files import new_folder
from mtgrpo_jax.tasks import unpadded_rows
from mtgrpo_jax.tools.given import is_server_object

if TYPE_CHECKING:
    from mtgrpo_jax.run.session import Session

PathName = str | os.PathLike[str]
Rows = PathName | Iterable[Any]
Reward = str | Callable[..., Any]


class Trainer:
    """A run, described by objects. Each argument that is given takes the place of its setting.

    `tasks`, `eval_tasks` and `sft` are files, or lists of rows in any shape that a file may have. `tools` are
    functions, servers of the MCP SDK, server files and their contents. A reward is a function or a name. `config` is
    a recipe, a config file or a `default_config()` to start from, and `settings` change it, as in `{"train.steps":
    50}`. `agent` plays the episodes in place of our loop. Each of `callbacks` gets the metrics of every step and
    evaluation, and ends the run by returning False. `mirror` is the URL of an object store that keeps the work folder.
    """

    def __init__(
        self,
        model: PathName | None = None,
        tasks: Rows | None = None,
        *,
        tools: Sequence[Any] = (),
        rewards: Sequence[Reward] | None = None,
        turn_rewards: Sequence[Reward] | None = None,
        eval_tasks: Rows | None = None,
        sft: Rows | None = None,
        config: Any = None,
        settings: Mapping[str, Any] | None = None,
        workdir: PathName | None = None,
        mirror: PathName | None = None,
        environment: str | Environment | type[Environment] | None = None,
        agent: str | Callable[..., Any] | None = None,
        group_rewards: Sequence[Reward] | None = None,
        callbacks: Sequence[Callable[[dict[str, Any]], Any]] = (),
    ) -> None:
        if not isinstance(model, str | os.PathLike | None):
            raise UserError(f"The model must be a hub name or a folder, not a {type(model).__name__}. Save it first.")
        values: dict[str, Any] = {} if model is None else {"model.name": os.fspath(model)}
        rows, functions = dict[str, list[Any]](), dict[str, Callable[..., Any]]()
        for name, source in {"data.train": tasks, "data.eval": eval_tasks, "sft.data": sft}.items():
            if isinstance(source, str | os.PathLike):
                values[name] = os.fspath(source)
            elif name == "data.eval" and _are_files(source):
                values[name] = [os.fspath(each) for each in source]
            elif source is not None:
                values[name], rows[name] = "", _listed(source, name)
        changes = flatten(settings or {})
        if tasks is not None:
            changes.setdefault("data.mix", ())  # the config's; one in `settings` contradicts `tasks`
        if environment is not None:
            values["env.name"] = environment if isinstance(environment, str) else ""
        if agent is not None:
            values |= {"env.agent": _agent_name(agent), "env.agent_command": ""}
        callbacks = _many(callbacks or ())
        if wrong := [callback for callback in callbacks if not callable(callback)]:
            raise UserError(f"A callback must be a function, not {wrong[0]!r:.80}.")
        kinds = {"env.reward": rewards, "env.turn_reward": turn_rewards, "env.group_reward": group_rewards}
        for name, chosen in kinds.items():
            if chosen is not None:
                values[f"{name}s"] = [_name(reward, functions) for reward in _many(chosen)]
                changes.setdefault(f"{name}_weights", ())  # the config's are those of other rewards
        path = find_config(os.fspath(config)) if isinstance(config, str | os.PathLike) else None
        refuse_url(workdir, "workdir", remedy="Name a local folder there, and give the URL as mirror=, like --mirror.")
        self.workdir = Path(workdir or Path("runs") / (path.stem if path else "python")).expanduser().absolute()
        start_values = {} if path else flatten(config or {})
        self._read_config = functools.partial(overridden, path, start_values | changes | values, self.workdir)
        self.config: Config = self._read_config()
        self._mirror_url = None if mirror is None else os.fspath(mirror)
        self._given = Given(
            rows,
            _many(tools or ()),
            functions,
            environment=None if isinstance(environment, str) else environment,
            agent=None if isinstance(agent, str) else agent,
            callbacks=callbacks,
        )
        notices = logging.getLogger("mtgrpo_jax")
        has_server_object = any(map(is_server_object, self._given.tools))  # making one gives the root logger a handler
        if not notices.hasHandlers() or (has_server_object and not notices.handlers):
            show_notices(debug=False)
        notices.setLevel(notices.level or logging.INFO)

    def train(self) -> "TrainedModel":
        """Trains, or goes on from the work folder's last checkpoint. It also works inside a running event loop."""
        with _bare_errors():
            mirror = None if self._mirror_url is None else Mirror(self._mirror_url, self.workdir)
            if mirror:
                mirror.fetch()
                self.config = self._read_config()  # it keeps some of the fetched run's settings
            summary = start.train(self.config, self.workdir, given=self._given, mirror=mirror)
        return TrainedModel(self.config, self.workdir, self._given, summary or {})


class TrainedModel:
    """The end of a run. The first `chat` loads it and starts its tools, and `close` or the program's end stops them."""

    def __init__(self, config: Config, workdir: Path, given: Given, summary: dict[str, Any]) -> None:
        self.workdir = workdir
        self.summary = summary
        self._config = config
        self._given = given
        self._session: Session | None = None
        self._open = contextlib.ExitStack()
        self._chats = 0
        weakref.finalize(self, self._open.close)

    def chat(self, prompt: str | list[Message], *, temperature: float = 0.0) -> str:
        """The model's final reply, after whatever tools it calls."""
        return self.play(prompt, temperature=temperature).answer

    def play(self, prompt: str | list[Message], *, temperature: float = 0.0) -> Episode:
        """The whole episode of a `chat`. To go on, pass its `messages` and one more."""
        if not temperature >= 0:
            raise UserError(f"temperature must be at least 0, not {temperature}.")
        self._chats += 1
        task = Task("chat", [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt))
        key = EpisodeKey(self._config.seed, "eval", 0, self._chats, 0)
        with _bare_errors(), contextlib.ExitStack() as on_error:
            on_error.callback(self.close)  # an interrupted pass leaves the sampler's cache half written
            session = self._session or self._load()
            episode = session.wait_for(session.runner.run(task, key, temperature))
            on_error.pop_all()
        if failure := episode.fault or episode.error:
            raise UserError(failure)
        return episode

    def evaluate(self, *, samples: int | None = None, against_base: bool = False) -> dict[str, Any]:
        """The metrics of `mtgrpo eval` on the held-out tasks. `against_base` adds `gain` and `gain_interval`."""
        self.close()
        models, samples = [BASE] * against_base + [self._name], usual_samples(self._config, samples)
        folder = new_folder(self.workdir / "evaluations")
        with _bare_errors():
            return evaluate_models(self._config, models, folder, samples, self._given)["models"][-1]

    def export(self, folder: PathName) -> Path:
        """Writes a whole Hugging Face model, with LoRA merged, into a new or empty folder."""
        from mtgrpo_jax.run.exports import export_checkpoint

        _check_one_host()
        return export_checkpoint(self.workdir, merge=True, output=Path(folder))

    def report(self) -> Path:
        from mtgrpo_jax.report.page import write_report

        return write_report(self.workdir)

    def close(self) -> None:
        self._session = None
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _name(self) -> str:
        _check_one_host()
        return str(self.workdir) if self.summary.get("sft_steps") or self.summary.get("grpo_steps") else BASE

    def _load(self) -> "Session":
        config = with_model(self._config, self._name)
        # A chat starts no vLLM, and its prompt may be a whole earlier episode.
        config = changed(
            config, {"rollout.engine": "jax", "rollout.max_prompt_tokens": config.rollout.max_episode_tokens}
        )
        scratch = Path(self._open.enter_context(tempfile.TemporaryDirectory()))
        self._session = self._open.enter_context(start.open_session(config, scratch, self._given, for_chat=True))
        return self._session


@contextlib.contextmanager
def _bare_errors() -> Iterator[None]:
    """Strips an error of its causes, which may hold secrets, and of its frames, which would keep the weights alive.

    A signal ends the program as it does elsewhere, so that a sweep's `except Exception` does not start the next trial.
    """
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, UserError):
            error.__cause__ = error.__context__ = None
            if (status := getattr(error, "exit_status", 0)) > 128:
                raise KeyboardInterrupt(str(error)) if status == 128 + signal.SIGINT else SystemExit(status) from None
        raise


def _check_one_host() -> None:
    if host_rank():
        raise UserError("After a run on several hosts, use `mtgrpo eval` and `mtgrpo export` on one of them.")


def _many(items: Any) -> list[Any]:
    """One thing counts as a list of it."""
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str | Mapping) else [items]


def _are_files(rows: Any) -> TypeGuard[Sequence[PathName]]:
    """A list of texts is otherwise one of prompts."""
    items = rows if isinstance(rows, list | tuple) else ()
    return bool(items) and all(
        isinstance(each, os.PathLike)
        or (isinstance(each, str) and format_of(each) and (" " not in each or os.path.isfile(each)))
        for each in items
    )


def _listed(rows: Iterable[Any], setting: str) -> list[Any]:
    if isinstance(rows, Mapping) or hasattr(rows, "to_records") or not isinstance(rows, Iterable):
        hint = ' Pass its .to_dict("records").' if hasattr(rows, "to_records") else ""
        raise UserError(f"The rows for {setting} must be a list, not a {type(rows).__name__}.{hint}")
    return list(unpadded_rows(rows))


def _agent_name(agent: str | Callable[..., Any]) -> str:
    if isinstance(agent, str):
        return agent
    if not callable(agent):
        raise UserError(f"The agent must be a function of (task, endpoint), not a {type(agent).__name__}.")
    return name if (name := getattr(agent, "__name__", "")).isidentifier() else "agent"


def _name(reward: Reward, functions: dict[str, Callable[..., Any]]) -> str:
    """Notes a function under its own name, which the metrics then use."""
    if isinstance(reward, str):
        return reward
    name = getattr(reward, "__name__", "")
    if not name.isidentifier() or functions.get(name, reward) is not reward:
        name = f"reward_{len(functions) + 1}"
    functions[name] = reward
    return name
