"""All that a run reads, opened and checked before the model loads."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from mtgrpo_jax.agents import find_agent
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import Config, EnvConfig, SftConfig, TrainConfig
from mtgrpo_jax.episode import Conversation, Episode, Task
from mtgrpo_jax.errors import Report, UserError, refuse, reporting
from mtgrpo_jax.model.files.source import ModelSource, model_source  # noqa: F401
from mtgrpo_jax.rollout.environment import Environment, load_environment, load_named, own_tools
from mtgrpo_jax.rollout.episodes import prompt_length, with_system_prompt
from mtgrpo_jax.rollout.lengths import excessive_sft_length
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.run.code_digest import code_digest
from mtgrpo_jax.run.held_out import held_out_rows, scored_tasks, without_held_out
from mtgrpo_jax.run.task_sources import TaskSources
from mtgrpo_jax.tasks import Mix, TaskStream
from mtgrpo_jax.tools import ToolPool

logger = logging.getLogger(__name__)

_CHECKED_ROWS = 256
_MOST_STEPS = 10**12


@dataclasses.dataclass(frozen=True)
class Given:
    """What a program hands over as objects, where a config would name files."""

    rows: Mapping[str, Iterable[Any]] = dataclasses.field(default_factory=dict)  # for data.train, data.eval, sft.data
    tools: Sequence[Any] = ()
    rewards: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    environment: Environment | type[Environment] | None = None
    agent: Callable[..., Any] | None = None
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] = ()


NOTHING = Given()


class Inputs:
    """Files and code are checked when it is made. `open_chat` checks the rest, once the servers have started.

    `for_chat` reads no data, and leaves out the rewards and the environment's hooks, which need a task's columns.
    """

    chat: Chat

    def __init__(
        self, config: Config, workdir: Path, given: Given = NOTHING, report: Report = refuse, *, for_chat: bool = False
    ) -> None:
        self.config, self._report = config, report
        self.environment = environment = load_environment(config.env, given.environment)
        if for_chat:
            self.environment = plain = Environment()
            plain.system_prompt, plain.prefill = environment.system_prompt, environment.prefill
        scoring = EnvConfig(rewards=()) if for_chat else config.env
        mixed = bool(config.data.mix) or len(config.data.held_out) > 1
        self.scorer = Scorer(scoring, self.environment, given.rewards, config.judge, mixed=mixed)
        self.agent = find_agent(config.env, given.agent)
        self.callbacks = given.callbacks
        self.pool = ToolPool(
            config.tools,
            workdir / "servers",
            given.tools,
            report,
            _arguments(config),
            environment_file=environment.servers,
            environment_tools=own_tools(environment),
        )

        self.code = self._code_digests(given)  # now, before the user's code has run and changed its own variables
        self.sources = TaskSources(config, given.rows, self.environment, self.scorer, report)
        self.tasks = self.held_out = Mix({})
        self.eval_tasks: list[Task] = []  # those of `held_out` that are scored
        self.all_conversations: Sequence[Conversation] = []
        self.conversations: Sequence[Conversation] = []  # without those that solve a held-out task
        self.steps = self.sft_steps = 0
        if not for_chat:
            self._read_data(config, report)

    def _code_digests(self, given: Given) -> dict[str, str]:
        """By the name that a message gives to each piece of the user's code."""
        rewards, spec = self.scorer.rewards, self.config.env.agent
        agent = given.agent or (self.agent and spec and load_named(spec, "env.agent"))
        digests = {"environment": code_digest(self.environment), "agent": code_digest(agent or None)}
        digests["tools"] = "".join(sorted(code_digest(tool) for tool in given.tools if callable(tool)))
        digests["success"] = "".join(code_digest(reward.function) for reward in rewards.success)
        for reward in (*rewards.outcome, *rewards.turn, *rewards.group):
            name = f"reward {reward.name.rpartition(':')[2]}"
            digests[name] = digests.get(name, "") + code_digest(reward.function)
        return digests

    def _read_data(self, config: Config, report: Report) -> None:
        train, sft = config.train, config.sft
        sft_data = self.sources.given_or("sft.data", sft.data)
        has_sft = sft.steps != 0 and (sft.steps or sft.epochs or (sft_data and sft.epochs is None))
        with reporting(report):
            self.tasks = self.sources.training() if train.runs else Mix({})
            if config.data.retire_after and self.tasks:
                self.scorer.require_success(self.tasks, "data.retire_after")
        if config.eval.enabled:
            with reporting(report):
                self.held_out = self.sources.held_out()
                self.eval_tasks = scored_tasks(self.held_out, config.eval.max_tasks)
        elif train.runs or (has_sft and sft_data):  # `mtgrpo eval` may score the model later
            with reporting(functools.partial(logger.warning, "The held-out tasks cannot be kept out of training: %s")):
                self.held_out = self.sources.held_out()
        with reporting(report):
            if self.tasks:
                # An environment may draw each episode's problem itself, and then its tasks are mere placeholders.
                are_placeholders = self.sources.are_all_own and not any(task.answers for task in self.eval_tasks)
                may_be_all = are_placeholders or not config.eval.enabled
                self.tasks.held_out = held_out_rows(self.tasks, self.held_out, may_be_all=may_be_all)
        with reporting(report):
            self.conversations = self.all_conversations = self.sources.conversations() if has_sft else []
            if has_sft and sft_data:
                self.conversations = without_held_out(self.all_conversations, self.held_out)
        trained_on = len(self.tasks) - len(self.tasks.held_out)
        self.steps = _steps("train", train, 1, trained_on / train.groups_per_step, report)
        self.sft_steps = _steps("sft", sft, 2, len(self.conversations) / sft.batch_size, report)

    def open_chat(self, source: ModelSource, today: date) -> None:
        self.make_chat(source, today)
        self.check_lengths(tolerated_held_out=1)

    def make_chat(self, source: ModelSource, today: date) -> None:
        self.pool.check_offer()
        for checks in self.sources.checks if self.pool.is_whole else ():
            with reporting(self._report):
                checks.check_tools(self.pool.tools)
        self.tokenizer = source.tokenizer()
        if max(self.tokenizer.get_vocab().values()) >= source.architecture.vocab:
            self._report(f"The tokenizer of {source.name} has more ids than the model's {source.architecture.vocab}.")
        thinking = self.config.rollout.thinking
        self.chat = Chat(
            self.tokenizer,
            self.pool.schemas,
            thinking=thinking,
            stop_ids=source.stop_ids,
            today=today,
            trains_head=not self.config.model.lora_rank,
            expects_tools=self.config.env.has_agent or not self.pool.is_whole,
        )

    def check_lengths(
        self, rows: int = _CHECKED_ROWS, tolerated: float = 0.5, tolerated_held_out: float | None = None
    ) -> list[int]:
        """Of up to so many `rows` of each kind, the share `tolerated` may be too long. Returns the prompts' lengths."""
        rollout, prompts = self.config.rollout, list[int]()
        for name, part in self.tasks.parts.items():
            with reporting(self._report):
                prompts += (lengths := [self._prompt_length(task) for task in _spread(part, rows)])
                what = f"training prompts of {name}" if len(self.tasks.parts) > 1 else "training prompts"
                setting = "rollout.max_prompt_tokens, and rollout.max_episode_tokens beyond it"
                _check_lengths(lengths, rollout.longest_prompt, tolerated, what, setting, "are skipped")
        with reporting(self._report):
            room = rollout.max_episode_tokens - 1
            prompts += (lengths := [self._prompt_length(task, room) for task in self.eval_tasks])
            share = tolerated_held_out or tolerated
            _check_lengths(lengths, room, share, "held-out prompts", "rollout.max_episode_tokens", "count as failed")
        with reporting(self._report):
            checked = _spread(self.conversations, rows)
            lengths = [self._excessive_length(each) or len(self._demonstration(each).token_ids) for each in checked]
            limit, setting = rollout.max_episode_tokens, "rollout.max_episode_tokens"
            _check_lengths(lengths, limit, tolerated, "SFT conversations", setting, "are skipped")
        return prompts

    def fits(self, task: Task) -> bool:
        return self._prompt_length(task) <= self.config.rollout.longest_prompt

    def demonstrations(self, first: int) -> list[Episode]:
        """A batch of the shuffled conversations, from position `first` on, without those that are too long."""
        stream = TaskStream(self.conversations, self.config.seed, self.config.data.shuffle)
        batch = (stream[first + n] for n in range(self.config.sft.batch_size))
        episodes = (self._demonstration(each) for each in batch if not self._excessive_length(each))
        return [episode for episode in episodes if len(episode.token_ids) <= self.config.rollout.max_episode_tokens]

    def _prompt_length(self, task: Task, limit: int = 0) -> int:
        limit = limit or self.config.rollout.longest_prompt
        return prompt_length(self.environment, self.chat, task, limit, self.pool.tools)

    def _excessive_length(self, conversation: Conversation) -> int | None:
        limit, thinking = self.config.rollout.max_episode_tokens, self.config.rollout.thinking
        return excessive_sft_length(self.chat, conversation.messages, limit, thinking=thinking)

    def _demonstration(self, conversation: Conversation) -> Episode:
        messages = with_system_prompt(self.environment, conversation.messages)
        return self.chat.demonstration(dataclasses.replace(conversation, messages=messages), self.environment.prefill)


def _check_lengths(lengths: list[int], limit: int, tolerated: float, what: str, setting: str, effect: str) -> None:
    if too_long := sum(length > limit for length in lengths):
        finding = f"{too_long} of {len(lengths)} {what} that were checked are longer than {limit} tokens"
        if too_long > tolerated * len(lengths):
            raise UserError(f"{finding} (up to {max(lengths)}, with the tools' schemas). Raise {setting}.")
        logger.warning("%s. Such ones %s.", finding, effect)


def _arguments(config: Config) -> list[str]:
    """Those that may hold secrets, for the pool to mask."""
    judge, urls = config.judge, (f"url={url}" for url in (config.judge.url, config.teacher.url))
    key = f"api_key={os.environ.get(judge.key_variable, '')}"
    variables = (f"{name}={os.environ.get(name, '')}" for name in config.env.agent_variables)
    return [*config.vllm.args, *config.env.options, *config.env.agent_command.split(), *urls, key, *variables]


def _steps(name: str, phase: TrainConfig | SftConfig, default_epochs: int, per_epoch: float, report: Report) -> int:
    epochs = default_epochs if phase.epochs is None else phase.epochs
    steps = round(epochs * per_epoch, 6) if phase.steps is None else phase.steps
    if steps > _MOST_STEPS:
        report(f"{name}.{'epochs' if phase.steps is None else 'steps'} asks for more than {_MOST_STEPS:,} steps.")
    return math.ceil(min(steps, _MOST_STEPS))


def _spread(items: Sequence, most: int) -> list:
    """All of a small file, and an unbiased sample of a large one."""
    return [TaskStream(items, 0, shuffle=True)[n] for n in range(min(len(items), most))]
