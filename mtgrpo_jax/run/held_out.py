"""Chooses the held-out tasks that are scored, and keeps all of them out of training."""

import collections
import logging
from collections.abc import Sequence

from mtgrpo_jax.episode import Conversation, Message, Task
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.matching import mentions
from mtgrpo_jax.tasks import Mix
from mtgrpo_jax.tasks.identity import rows_among
from mtgrpo_jax.tasks.mix import sample_of_each
from mtgrpo_jax.tasks.store import Without

logger = logging.getLogger(__name__)


def scored_tasks(held_out: Mix, most: int) -> list[Task]:
    tasks = sample_of_each(held_out, most)
    if len(tasks) < len(held_out):
        logger.info(
            "The held-out score is that of a seeded sample of %s of the %s tasks (eval.max_tasks)%s.",
            f"{len(tasks):,}", f"{len(held_out):,}", ", shared evenly by their sources" * (len(held_out.sources) > 1),
        )  # fmt: skip
    return tasks


def held_out_rows(training: Mix, held_out: Mix, *, may_be_all: bool) -> frozenset[int]:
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


def without_held_out(conversations: Sequence[Conversation], held_out: Mix) -> Sequence[Conversation]:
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
