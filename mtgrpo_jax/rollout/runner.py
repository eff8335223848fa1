"""What every episode goes through, whether our loop plays it or the user's agent."""

import abc
import asyncio
import contextlib
import copy
import itertools
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.tokens import without_surrogates
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import Branch, Episode, Message, Task
from mtgrpo_jax.errors import SeveralErrors, UserError
from mtgrpo_jax.rollout.environment import Environment, overrides
from mtgrpo_jax.rollout.failures import EpisodeError, NoRoom, rank_errors_last
from mtgrpo_jax.rollout.folder_supply import FolderSupply
from mtgrpo_jax.rollout.held_episodes import HeldEpisodes
from mtgrpo_jax.rollout.message_copies import copy_of, fingerprint
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.rollout.user_calls import UserCodeError, call, wrap_user_errors
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampler, Sampling
from mtgrpo_jax.system.sandbox.folder import EpisodeFolder
from mtgrpo_jax.tasks.identity import task_digest
from mtgrpo_jax.tools import SessionLost, ToolFault, ToolPool, ToolSession

# With episode folders, rewards may run tests. Too many at once would slow each other past their time limits.
_SCORED_AT_ONCE = max(16, os.cpu_count() or 1)


def prompt_of(environment: Environment, task: Task) -> list[Message]:
    with wrap_user_errors(environment.prompt, f"The environment's prompt() failed on task {task.id}"):
        messages = environment.prompt(task)
    check_messages(messages, "prompt", task)
    return messages


def check_messages(messages: Any, hook: str, task: Task) -> None:
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise UserError(f"The environment's {hook}() gave {messages!r:.80} for task {task.id}, not a list of messages.")


class TimedSampler:
    """A sampler that knows since when each episode has been waiting for it."""

    def __init__(self, sampler: Sampler, episode_timeout: float) -> None:
        self._sampler = sampler
        self._seconds = episode_timeout
        self._asked_at: dict[EpisodeKey, dict[int, float]] = {}  # by episode, then by branch

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        asked_at = self._asked_at.get(key._replace(branch=0), {})
        asked_at[key.branch] = time.monotonic()
        generation = await self._sampler.generate(key, ids, sampling)
        asked_at.pop(key.branch, None)  # a call that the deadline cancels stays noted
        return generation

    def release(self, key: EpisodeKey) -> None:
        self._sampler.release(key)

    @contextlib.asynccontextmanager
    async def deadline(self, key: EpisodeKey) -> AsyncIterator[asyncio.Timeout]:
        """Raises `EpisodeError` once the time is up, or `ToolFault` if one unanswered call took most of it."""
        asked_at = self._asked_at[key] = {}
        try:
            async with asyncio.timeout(self._seconds) as timeout:
                yield timeout
        except TimeoutError:
            if not timeout.expired():
                raise
            late = f"The episode ran past rollout.episode_timeout={self._seconds:g} s."
            end = timeout.when() or 0.0  # by the loop's clock, which is time.monotonic
            waited = end - min(asked_at.values(), default=end)
            if waited > self._seconds / 2:
                raise ToolFault(f"{late} The sampler had not answered for {waited:.3g} s.") from None
            raise EpisodeError(late) from None
        finally:
            self._asked_at.pop(key, None)


class Runner(abc.ABC):
    _offers_tools = False  # whether the model calls the pool's tools, and not only hooks do

    def __init__(
        self,
        config: RolloutConfig,
        *,
        chat: Chat,
        sampler: Sampler,
        pool: ToolPool,
        environment: Environment,
        scorer: Scorer,
    ) -> None:
        self._config = config
        self._chat = chat
        self._sampler = TimedSampler(sampler, config.episode_timeout)
        self._pool = pool
        self._environment = environment
        self._scorer = scorer
        self._supply = pool.folders and FolderSupply(pool, pool.folders, starts_servers=self._offers_tools)
        self._scoring = asyncio.Semaphore(_SCORED_AT_ONCE)
        self._held = HeldEpisodes()
        has_something_open = self._supply or overrides(environment, "open_episode")
        self._holds_for_group = bool(has_something_open and scorer.rewards.group)

    def prepare(self, tasks: Iterable[Task]) -> None:
        """Readies folders and their servers for the first of these tasks, one for each episode that comes next."""
        if self._supply:
            self._supply.prepare(itertools.islice(tasks, self._pool.shared.config.max_sessions))

    async def run(self, task: Task, key: EpisodeKey, temperature: float) -> Episode:
        """A scored episode, or an unscored one whose `fault` says why. With group rewards, `score_group` closes it."""
        episode = Episode(copy.deepcopy(task), key.group, key.number)  # hooks keep their notes in the task's `extra`
        episode.task_digest = task_digest(task)
        life = self._live(episode, key, temperature)
        await (self._held.run(episode, life) if self._holds_for_group else life)
        return episode

    async def score_group(self, group: Sequence[Episode]) -> None:
        """Adds the rewards that see all the episodes of one task, once `run` has returned them."""
        try:
            if finished := [episode for episode in group if episode.scored and not episode.error]:
                with self._recording_failure(finished), self._held.busy():
                    await self._scorer.score_group(finished, self._pool.mask)
        finally:
            await self._held.release(group)
        rank_errors_last(group)

    async def _live(self, episode: Episode, key: EpisodeKey, temperature: float) -> None:
        """Opens the episode's folder and `open_episode`, plays and scores it, and closes them again."""
        with self._recording_failure([episode], is_held_out=key.phase == "eval"):
            async with contextlib.AsyncExitStack() as kept, contextlib.AsyncExitStack() as slot:
                await slot.enter_async_context(self._slot())
                if self._supply:
                    await kept.enter_async_context(self._supply.folder_for(episode))
                async with contextlib.AsyncExitStack() as opened:
                    await opened.enter_async_context(self._opened(episode))
                    with self._held.busy():
                        await self._play_and_score(episode, key, temperature)
                    if self._holds_for_group:
                        await slot.aclose()  # the rest of its group may be waiting for one
                        await self._held.hold(episode, opened)

    async def _play_and_score(self, episode: Episode, key: EpisodeKey, temperature: float) -> None:
        if not (folder := self._folder(episode)):
            await self._play(episode, key, temperature)
            await self._scorer.score(episode)
            return
        async with folder.bounded():
            await self._play(episode, key, temperature)
            await self._session(episode, None).wait_closed()
        async with self._scoring, folder.visited():
            await self._scorer.score(episode)

    @abc.abstractmethod
    async def _play(self, episode: Episode, key: EpisodeKey, temperature: float) -> None:
        """Fills in the sequences, the turns and the reason for the end. May raise `EpisodeError` or `ToolFault`."""

    def _slot(self) -> contextlib.AbstractAsyncContextManager[Any]:
        """Is entered first, so that an episode that waits for it holds nothing else and has no deadline yet."""
        return contextlib.nullcontext()

    def _session(self, episode: Episode, deadline: asyncio.Timeout | None) -> ToolSession:
        """The episode's tools, for use in `async with`."""
        session = self._supply.of(episode).session if self._supply else self._pool.session()
        return session.belongs_to(episode, deadline)

    def _folder(self, episode: Episode) -> EpisodeFolder | None:
        return self._supply.of(episode).folder if self._supply else None

    @contextlib.asynccontextmanager
    async def _opened(self, episode: Episode) -> AsyncIterator[None]:
        """Enters `open_episode`. That never sees the episode's error, so it always cleans up and cannot swallow it."""
        hook, held = self._environment.open_episode, contextlib.AsyncExitStack()
        what = f"The environment's open_episode() failed on task {episode.task.id}"
        watched = self._held.opening() if self._holds_for_group else contextlib.nullcontext()
        with watched, wrap_user_errors(hook, what):
            await held.enter_async_context(hook(episode))
        try:
            yield
        finally:
            try:
                if (folder := self._folder(episode)) and overrides(self._environment, "open_episode"):
                    await folder.make_safe()
            finally:
                with wrap_user_errors(hook, what):
                    await held.aclose()

    async def _hook(self, name: str, episode: Episode, *arguments: Any) -> Any:
        what = f"The environment's {name}() failed on task {episode.task.id}"
        folder = self._folder(episode) if overrides(self._environment, name) else None
        async with folder.visited() if folder else contextlib.nullcontext():
            return await call(getattr(self._environment, name), episode, *arguments, what=what)

    async def _start(self, episode: Episode, tools: ToolSession) -> None:
        """Runs the environment's `start`, and adds the text that it returns to the prompt."""
        if not overrides(self._environment, "start"):
            return
        opening = copy.deepcopy(episode.messages)
        text = await self._text_from("start", episode, tools)
        check_messages(episode.messages, "start", episode.task)
        observation = [{"role": "user", "content": text}] if text else []
        episode.messages = self._masked([*episode.messages, *observation], opening)

    async def _text_from(self, hook: str, episode: Episode, *arguments: Any) -> str | None:
        """Runs a hook that gives the user's next message, if the environment has it."""
        if not overrides(self._environment, hook):
            return None
        text = await self._hook_before_a_turn(hook, episode, *arguments)
        if not isinstance(text, str | None):
            raise UserError(
                f"The environment's {hook}() gave {text!r:.80} on task {episode.task.id}, not text or None."
            )
        return text

    async def _hook_before_a_turn(self, name: str, episode: Episode, *arguments: Any) -> Any:
        """Runs a hook, and refuses any change to already tokenised messages, which the model would not see."""

        def laid_out() -> list[Any]:
            # Not the branches between, which never go on: looking at each would take time in the cube of the turns.
            sequences: list[Episode | Branch] = [episode, *episode.branches[-1:]] if episode.turns else []
            return fingerprint([episode.task.messages, *(each.messages for each in sequences)])

        before = laid_out()
        value = await self._hook(name, episode, *arguments)
        if laid_out() != before:
            raise UserError(
                f"The environment's {name}() changed episode.messages or episode.task.messages on task "
                f"{episode.task.id}, which the model would never see. Give the first messages in prompt(), return "
                "the user's next one from start() or reply(), change earlier ones in the messages that "
                "rewrite_history() gets, and keep notes in episode.task.extra."
            )
        return value

    def _masked(self, messages: list[Message], known: list[Message]) -> list[Message]:
        """A hook's messages, without secrets in the text that it wrote."""
        if messages == known:
            return known
        texts = {each["content"] for each in known if isinstance(each.get("content"), str)}
        messages = copy_of(messages)
        for message in messages:
            if isinstance(text := message.get("content"), str) and text not in texts:
                message["content"] = self._pool.mask(without_surrogates(text))
        return messages

    @contextlib.contextmanager
    def _recording_failure(self, episodes: Sequence[Episode], *, is_held_out: bool = False) -> Iterator[None]:
        """Ends the episodes with the error or the fault that the block raises."""
        try:
            yield
        except (EpisodeError, ToolFault) as problem:
            text = self._pool.mask(str(problem)) or "A tool failed."
            is_unplayable = is_held_out and isinstance(problem, NoRoom)  # such a task counts as failed
            for episode in episodes:
                self._clear_rewards(episode)
                if isinstance(problem, EpisodeError | SessionLost) and (episode.turns or is_unplayable):
                    episode.end_reason, episode.error, episode.reward = "error", text, 0.0
                else:
                    episode.end_reason, episode.fault, episode.reward = "fault", text, None
        except UserError as error:
            for each in error.errors if isinstance(error, SeveralErrors) else [error]:
                each.args = (self._pool.mask(str(each)),)
                if isinstance(each, UserCodeError):
                    each.problem = self._pool.mask(each.problem)
            raise

    def _clear_rewards(self, episode: Episode) -> None:
        episode.success = False if self._scorer.has_success_rule(episode.task) else None
        episode.rewards = {}
        for turn in episode.turns:
            turn.reward, turn.rewards = 0.0, {}
