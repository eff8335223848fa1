"""Opens a run's tasks and conversations from its files, the program's lists or the environment, and checks them."""

import logging
import marshal
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Conversation, Task
from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.rollout.task_checks import TaskChecks
from mtgrpo_jax.rollout.user_calls import wrap_user_errors
from mtgrpo_jax.tasks import Listed, Mix, fingerprint, open_conversations, open_tasks
from mtgrpo_jax.tasks.earlier_reading import EARLIER_READINGS
from mtgrpo_jax.tasks.sources import by_name, source_names

logger = logging.getLogger(__name__)

T = TypeVar("T")


class TaskSources:
    def __init__(
        self, config: Config, rows: Mapping[str, Iterable[Any]], environment: Environment, scorer: Scorer
    ) -> None:
        self._config = config
        self._rows = rows
        self._environment = environment
        self._scorer = scorer
        self.sft_source = self._given_or("sft.data", config.sft.data)  # empty if the environment gives them
        # One for each opened source, for what can be checked only once the tools are known.
        self.checks: list[TaskChecks] = []
        # Of every row of data.train and sft.data, where a fingerprint covers only a sample.
        self.checksums: dict[str, int] = {}

    def _given_or(self, setting: str, named: str) -> str | Listed:
        """The rows that the program gave for a setting, or else the source that it names."""
        rows = self._rows.get(setting)
        return named if rows is None else Listed(f"The list for {setting}", rows)

    @property
    def are_all_own(self) -> bool:
        """Whether the environment makes both the training tasks and the held-out ones."""
        data = self._config.data
        return not (data.weights or data.held_out or self._rows.keys() & {"data.train", "data.eval"})

    @property
    def has_sft(self) -> bool:
        sft = self._config.sft
        return sft.steps != 0 and bool(sft.steps or sft.epochs or (self.sft_source and sft.epochs is None))

    def training(self) -> Mix:
        return self._tasks("train", self._config.data.weights)

    def held_out(self) -> Mix:
        """All held-out tasks. Without evaluation they are read only to keep them out of training, and not checked."""
        weights = dict.fromkeys(self._config.data.held_out, 1.0)
        if self._config.eval.enabled:
            return self._tasks("eval", weights)
        if not (self._config.train.runs or (self.has_sft and self.sft_source)):
            return Mix({})
        try:  # `mtgrpo eval` may score the model on them later
            sources = self._sources("eval", weights)
            return Mix({name: self._opened("eval", name, source) for name, source in sources.items()})
        except UserError as error:
            logger.warning("The held-out tasks cannot be kept out of training: %s", error)
            return Mix({})

    def conversations(self) -> Sequence[Conversation]:
        def rewrite(conversation: Conversation) -> Conversation | str:
            self._add_to_checksum("sft.data", conversation.messages, conversation.tools)
            return self._rewritten(conversation)

        if self.sft_source:
            return open_conversations(self.sft_source, self._config.data, rewrite)
        if conversations := _own_items(Conversation, self._environment.demonstrations):
            return conversations
        raise UserError("SFT is asked for, but has no conversations. Set sft.data, or sft.steps=0.")

    def earlier_fingerprints(self, setting: str) -> Iterator[str]:
        """Of `data.train` or `sft.data`, as each earlier release read it. There are none if an environment makes it."""
        data, chats = self._config.data, self.sft_source
        for reading in EARLIER_READINGS:
            if setting == "sft.data" and chats:
                yield fingerprint(open_conversations(chats, data, self._rewritten, reading=reading))
            elif setting == "data.train" and all((sources := self._sources("train", data.weights)).values()):
                parts = {name: open_tasks(source, data, reading=reading) for name, source in sources.items()}
                yield Mix(parts, list(data.weights.values())).fingerprint()

    def _sources(self, split: str, weights: Mapping[str, float]) -> Mapping[str, str | Listed]:
        """By name: the program's list, or else the sources in `weights`, or else "" for the environment's tasks."""
        names, listed = self._source_names(), self._given_or(f"data.{split}", "")
        if listed and split == "train" and self._config.data.mix:
            raise UserError("data.mix takes the place of a list of tasks, and both are given. Keep one of them.")
        sources = by_name("data.mix" if split == "train" else "data.eval", weights, names)
        return sources if sources and not listed else {split if listed else names[self._environment_name]: listed}

    def _tasks(self, split: str, weights: Mapping[str, float]) -> Mix:
        parts, found = dict[str, Sequence[Task]](), dict[str, None]()
        with Problems() as problems:
            for name, source in self._sources(split, weights).items():
                with problems.catching():
                    parts[name] = self._checked_tasks(split, name, source, found)
        return Mix(parts, list(weights.values()) if len(parts) == len(weights) else (), found)

    def _opened(self, split: str, name: str, source: str | Listed) -> Sequence[Task]:
        if source:
            return open_tasks(source, self._config.data, name=name)
        return _own_items(Task, self._environment.tasks, split)

    def _checked_tasks(self, split: str, name: str, source: str | Listed, found: dict[str, None]) -> Sequence[Task]:
        """Adds each task's `source` to `found`."""
        own = f"the environment {self._config.env.name}"
        checks = TaskChecks(str(source) or own, self._scorer, self._environment, self._config)
        self.checks.append(checks)

        def check(task: Task) -> str | None:
            found[task.source] = None
            if source and split == "train":
                self._add_to_checksum("data.train", task.messages, task.answers, task.extra)
            return checks.problem(task)

        if source:
            return open_tasks(source, self._config.data, check, name)
        tasks = _own_items(Task, self._environment.tasks, split)
        if not tasks and split == "train":
            raise UserError("There are no training tasks. Set data.train, or train.steps=0 to skip GRPO.")
        for task in Mix({name: tasks}):
            if problem := check(task):
                raise UserError(f"Task {task.id} of {own}: {problem}")
        return tasks

    def _add_to_checksum(self, setting: str, *content: Any) -> None:
        # Later versions of marshal's format depend on which objects happen to be shared.
        self.checksums[setting] = zlib.crc32(marshal.dumps(content, 2), self.checksums.get(setting, 0))

    def _rewritten(self, conversation: Conversation) -> Conversation | str:
        hook, what = self._environment.rewrite_demonstration, "The environment's rewrite_demonstration()"
        with wrap_user_errors(hook, f"{what} failed on {conversation.place}"):
            kept = hook(conversation)
        if not isinstance(kept, Conversation | str):
            raise UserError(f"{what} gave {kept!r:.80} for {conversation.place}, not a Conversation or a reason.")
        return kept

    def _source_names(self) -> dict[str, str]:
        """From all that the config names, read or not, so that each command gives a source the same name."""
        data = self._config.data
        is_own = not (data.weights and data.held_out) and type(self._environment).tasks is not Environment.tasks
        own = {self._environment_name: self._environment_name}
        return own | source_names([*data.weights, *data.held_out, *(own if is_own else ())])

    @property
    def _environment_name(self) -> str:
        return self._config.env.name.rpartition(":")[2] or type(self._environment).__name__


def _own_items(kind: type[T], hook: Callable[..., Any], *arguments: str) -> Sequence[T]:
    """What an environment's `tasks` or `demonstrations` gives."""
    what = f"The environment's {'tasks' if kind is Task else 'demonstrations'}()"
    with wrap_user_errors(hook, f"{what} failed"):
        items = hook(*arguments) or []
    if not (hasattr(items, "__getitem__") and isinstance(next(iter(items), None), kind | None)):
        raise UserError(f"{what} gave {items!r:.80}, not a list of {kind.__name__}s.")
    return items
