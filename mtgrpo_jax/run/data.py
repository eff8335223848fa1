"""A run's tasks and conversations: which are trained on, which are scored, and how many steps they make."""

import collections
import dataclasses
import logging
import math
from collections.abc import Sequence

from mtgrpo_jax.config import Config, SftConfig, TrainConfig
from mtgrpo_jax.episode import Conversation, Message, Task
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.matching import mentions
from mtgrpo_jax.run.task_sources import TaskSources
from mtgrpo_jax.tasks import Mix
from mtgrpo_jax.tasks.identity import rows_among
from mtgrpo_jax.tasks.mix import sample_of_each
from mtgrpo_jax.tasks.store import Without

logger = logging.getLogger(__name__)

_MOST_STEPS = 10**12


@dataclasses.dataclass(frozen=True)
class Data:
    tasks: Mix  # for training; its `held_out` are the rows that are passed over
    held_out: Mix
    eval_tasks: list[Task]  # those of `held_out` that are scored
    all_conversations: Sequence[Conversation]
    conversations: Sequence[Conversation]  # without those that solve a held-out task
    steps: int
    sft_steps: int
    sources: TaskSources


def prepare_data(
    config: Config, sources: TaskSources, tasks: Mix, held_out: Mix, conversations: Sequence[Conversation]
) -> Data:
    """Chooses the held-out tasks that are scored, keeps all of them out of training, and counts the steps."""
    eval_tasks = _scored_tasks(held_out, config.eval.max_tasks) if config.eval.enabled else []
    if tasks:
        # An environment may draw each episode's problem itself, and then its tasks are mere placeholders.
        are_placeholders = sources.are_all_own and not any(task.answers for task in eval_tasks)
        tasks.held_out = _held_out_rows(tasks, held_out, may_be_all=are_placeholders or not config.eval.enabled)
    kept = _without_held_out(conversations, held_out) if conversations and sources.sft_source else conversations
    steps_per_epoch = (len(tasks) - len(tasks.held_out)) / config.train.groups_per_step
    return Data(
        tasks=tasks,
        held_out=held_out,
        eval_tasks=eval_tasks,
        all_conversations=conversations,
        conversations=kept,
        steps=_steps("train", config.train, steps_per_epoch, default_epochs=1),
        sft_steps=_steps("sft", config.sft, len(kept) / config.sft.batch_size, default_epochs=2),
        sources=sources,
    )


def _steps(name: str, phase: TrainConfig | SftConfig, per_epoch: float, *, default_epochs: int) -> int:
    epochs = default_epochs if phase.epochs is None else phase.epochs
    steps = round(epochs * per_epoch, 6) if phase.steps is None else phase.steps
    if steps > _MOST_STEPS:
        setting = f"{name}.epochs" if phase.steps is None else f"{name}.steps"
        raise UserError(f"{setting} asks for more than {_MOST_STEPS:,} steps.")
    return math.ceil(steps)


def _scored_tasks(held_out: Mix, most: int) -> list[Task]:
    tasks = sample_of_each(held_out, most)
    if len(tasks) < len(held_out):
        logger.info(
            "The held-out score is that of a seeded sample of %s of the %s tasks (eval.max_tasks)%s.",
            f"{len(tasks):,}", f"{len(held_out):,}", ", shared evenly by their sources" * (len(held_out.sources) > 1),
        )  # fmt: skip
    return tasks


def _held_out_rows(training: Mix, held_out: Mix, *, may_be_all: bool) -> frozenset[int]:
    """The rows of `training` that must not be trained on. If that is all of them, `may_be_all` lets the run go on."""
    rows = rows_among(training, held_out)
    if rows and len(rows) == len(training):
        if may_be_all:
            logger.info("The held-out tasks are the training tasks, so a score on them is one on what was trained.")
            return frozenset()
        raise UserError(
            "Every training task is also a held-out task, so none is left to train on. Give data.eval other tasks "
            "than data.train, or train without a held-out score: --config.eval.enabled=false"
        )
    if rows:
        logger.warning(
            "%s of %s training tasks are also held-out tasks, and are left out of training. The first is %s.",
            f"{len(rows):,}", f"{len(training):,}", training[min(rows)].id,
        )  # fmt: skip
    return rows


def _without_held_out(conversations: Sequence[Conversation], held_out: Mix) -> Sequence[Conversation]:
    """Leaves out those that have the user's messages of a held-out task, and end with one of its answers."""
    answers: dict[tuple[str, ...], list[str]] = collections.defaultdict(list)
    for task in held_out:
        if task.answers:
            answers[_questions(task.messages)] += task.answers
    rows = []
    for row, conversation in enumerate(conversations if answers else ()):
        known = answers.get(_questions(conversation.messages))
        if known and mentions(conversation.messages[-1]["content"], known):
            rows.append(row)
    if not rows:
        return conversations
    if len(rows) == len(conversations):
        raise UserError(
            "Every conversation of sft.data solves a held-out task, so none is left to learn from. "
            "Give data.eval other tasks, or leave it unset."
        )
    logger.warning(
        "%s of %s conversations solve a held-out task, and are left out of SFT. The first is %s.",
        f"{len(rows):,}", f"{len(conversations):,}", conversations[rows[0]].place,
    )  # fmt: skip
    return Without(conversations, rows)


def _questions(messages: Sequence[Message]) -> tuple[str, ...]:
    return tuple(str(message["content"]) for message in messages if message["role"] == "user")
