"""Tasks and conversations as the model sees them: how long they are, and which ones fit."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Conversation, Episode, Task
from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.episodes import prompt_length, with_system_prompt
from mtgrpo_jax.rollout.lengths import excessive_sft_length
from mtgrpo_jax.run.data import Data
from mtgrpo_jax.tasks import TaskStream
from mtgrpo_jax.tools.catalog import Tool

logger = logging.getLogger(__name__)

T = TypeVar("T")


class LengthCheck(NamedTuple):
    rows: int  # that are measured of each training source, and of the SFT conversations
    tolerated: float  # the share of them that may be too long
    tolerated_held_out: float


@dataclasses.dataclass(frozen=True)
class Prompts:
    config: Config
    environment: Environment
    chat: Chat
    tools: Sequence[Tool]

    def fits(self, task: Task) -> bool:
        limit = self.config.rollout.longest_prompt
        return self._length(task, limit) <= limit

    def demonstrations(self, conversations: Sequence[Conversation], first: int) -> list[Episode]:
        """A batch of the shuffled conversations, from position `first` on, without those that are too long."""
        stream = TaskStream(conversations, self.config.seed, self.config.data.shuffle)
        batch = (stream[first + n] for n in range(self.config.sft.batch_size))
        episodes = (self._demonstration(each) for each in batch if not self._excessive_length(each))
        return [episode for episode in episodes if len(episode.token_ids) <= self.config.rollout.max_episode_tokens]

    def check_lengths(self, data: Data, check: LengthCheck) -> list[int]:
        """Refuses data of which too much is too long. Returns the lengths of the prompts that it measured."""
        rollout, measured = self.config.rollout, list[int]()
        with Problems() as problems:
            for name, part in data.tasks.parts.items():
                with problems.catching():
                    lengths = [self._length(task, rollout.longest_prompt) for task in _sample(part, check.rows)]
                    measured += lengths
                    what = f"training prompts of {name}" if len(data.tasks.parts) > 1 else "training prompts"
                    setting = "rollout.max_prompt_tokens, and rollout.max_episode_tokens beyond it"
                    _check(lengths, rollout.longest_prompt, check.tolerated, what, setting, "are skipped")
            setting = "rollout.max_episode_tokens"
            with problems.catching():
                room = rollout.max_episode_tokens - 1
                lengths = [self._length(task, room) for task in data.eval_tasks]
                measured += lengths
                _check(lengths, room, check.tolerated_held_out, "held-out prompts", setting, "count as failed")
            with problems.catching():
                sample = _sample(data.conversations, check.rows)
                lengths = [self._excessive_length(each) or len(self._demonstration(each).token_ids) for each in sample]
                _check(
                    lengths, rollout.max_episode_tokens, check.tolerated, "SFT conversations", setting, "are skipped"
                )
        return measured

    def _length(self, task: Task, limit: int) -> int:
        return prompt_length(self.environment, self.chat, task, limit, self.tools)

    def _excessive_length(self, conversation: Conversation) -> int | None:
        limit, thinking = self.config.rollout.max_episode_tokens, self.config.rollout.thinking
        return excessive_sft_length(self.chat, conversation.messages, limit, thinking=thinking)

    def _demonstration(self, conversation: Conversation) -> Episode:
        messages = with_system_prompt(self.environment, conversation.messages)
        return self.chat.demonstration(dataclasses.replace(conversation, messages=messages), self.environment.prefill)


def _check(lengths: list[int], limit: int, tolerated: float, what: str, setting: str, effect: str) -> None:
    if too_long := sum(length > limit for length in lengths):
        finding = f"{too_long} of {len(lengths)} {what} that were checked are longer than {limit} tokens"
        if too_long > tolerated * len(lengths):
            raise UserError(f"{finding} (up to {max(lengths)}, with the tools' schemas). Raise {setting}.")
        logger.warning("%s. Such ones %s.", finding, effect)


def _sample(items: Sequence[T], most: int) -> list[T]:
    """All of a small file, and an unbiased sample of a large one."""
    return [TaskStream(items, 0, shuffle=True)[n] for n in range(min(len(items), most))]
