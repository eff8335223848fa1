"""Runs an episode of the user's agent: a key at the endpoint, a deadline, and a verdict on how it ended."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator
from typing import Any

from mtgrpo_jax.agents.endpoint.limits import Limits
from mtgrpo_jax.agents.endpoint.recording import RecordingModel
from mtgrpo_jax.agents.endpoint.server import Endpoint
from mtgrpo_jax.agents.function import Blocked
from mtgrpo_jax.agents.hidden_columns import HiddenColumns
from mtgrpo_jax.agents.protocol import MODEL_NAME, Agent, AgentEndpoint, Crash, Output
from mtgrpo_jax.chat.tokens import without_surrogates
from mtgrpo_jax.config import Config, RolloutConfig
from mtgrpo_jax.episode import Episode, Task
from mtgrpo_jax.rollout.environment import overrides
from mtgrpo_jax.rollout.episodes import EpisodeRunner
from mtgrpo_jax.rollout.failures import EpisodeError, NoRoom
from mtgrpo_jax.rollout.runner import Runner, prompt_of
from mtgrpo_jax.sampling.protocol import EpisodeKey
from mtgrpo_jax.tools import ToolFault

_FOR_OUR_LOOP = ("choose_tools", "reply", "rewrite_history", "should_end")  # hooks of an environment
_SHOWN_CHARS = 1000  # of an agent's error, and of its last output


class AgentRunner(Runner):
    """The first episode starts the endpoint, on the sampler's event loop. `close` ends it."""

    def __init__(
        self, config: RolloutConfig, agent: Agent, hidden: HiddenColumns, error_pattern: str = "", **parts: Any
    ) -> None:
        super().__init__(config, **parts)
        self._error_pattern = error_pattern
        self._hidden = hidden
        self._agent = agent
        self._slots = asyncio.Semaphore(agent.limit)
        self._endpoint: Endpoint | None = None
        self._opening = asyncio.Lock()
        self._open = contextlib.AsyncExitStack()
        self._playing: set[asyncio.Task[Any]] = set()
        self._notice_unused()

    async def run(self, task: Task, key: EpisodeKey, temperature: float) -> Episode:
        self._playing.add(playing := asyncio.create_task(self._run_unblocked(task, key, temperature)))
        playing.add_done_callback(self._playing.discard)
        return await playing

    async def close(self) -> None:
        """Ends the agents that still run or wait for a slot, and then their endpoint."""
        for playing in self._playing:
            if not playing.cancelling():  # a second cancellation would cut short its wait for the agent's processes
                playing.cancel()
        await asyncio.gather(*self._playing, return_exceptions=True)
        await self._open.aclose()
        self._endpoint = None

    async def _run_unblocked(self, task: Task, key: EpisodeKey, temperature: float) -> Episode:
        """Starts the episode again if an agent has blocked the shared event loop."""
        with contextlib.suppress(Blocked):
            return await super().run(task, key, temperature)
        return await super().run(task, key, temperature)

    def _slot(self) -> asyncio.Semaphore:
        return self._slots

    async def _play(self, episode: Episode, key: EpisodeKey, temperature: float) -> None:
        async with self._opening:
            self._endpoint = endpoint = self._endpoint or await self._open.enter_async_context(Endpoint(MODEL_NAME))
        model = RecordingModel(self._config, self._chat, self._sampler, key, temperature, self._error_pattern)
        output = Output()
        episode.messages = copy.deepcopy(prompt_of(self._environment, episode.task))  # with no system prompt of ours
        try:
            async with self._sampler.deadline(key) as deadline, self._session(episode, deadline) as tools:
                await self._start(episode, tools)
                with contextlib.closing(model), endpoint.key(model, model.note_too_large) as api_key:
                    crash_cause = await self._hand_over(
                        episode, model, AgentEndpoint(endpoint.base_url, api_key, folder=episode.folder), output
                    )
                self._check_ending(episode, crash_cause, model, output)
                await self._hook("finish", episode, tools)
        except (EpisodeError, ToolFault) as problem:
            if model.error:
                raise model.error from None
            problem.args = (self._shown(str(problem), output),)
            raise

    def _check_ending(self, episode: Episode, crash_cause: str, model: RecordingModel, output: Output) -> None:
        """Raises unless the episode can go to the rewards.

        An agent that crashes or is ended because a limit allows no further call has been stopped by us. That episode
        is scored as one of our own loop is at that limit.
        """
        if model.limit and not episode.turns:
            raise NoRoom(f"The agent's first call to the model had too many tokens for rollout.{model.limit}.")
        if crash_cause and model.limit:
            episode.given_answer = ""
            episode.notes["agent"] = self._shown(f"After rollout.{model.limit}, it {crash_cause}", output)
        elif crash_cause:
            episode.given_answer = ""
            cut = f" (The last reply was cut off by rollout.{episode.end_reason}.)" if episode.cut_off else ""
            raise EpisodeError(f"The agent {crash_cause}{cut}")
        elif not episode.turns:
            raise ToolFault(f"The agent ended without a reply from the model. {self._agent.why_no_call}")

    async def _hand_over(self, episode: Episode, model: RecordingModel, endpoint: AgentEndpoint, output: Output) -> str:
        """Lets the agent play, and returns how it crashed, if it did.

        It gets a copy of the task, since a thread that has run past the deadline cannot be kept from changing it.
        """
        task = Task(
            id=episode.task.id,
            messages=copy.deepcopy(episode.messages),
            extra=self._hidden.shown(episode.task),
            source=episode.task.source,
        )
        crash_cause = ""
        try:
            async with _ended_at(model.limits):
                answer = await self._agent.run(task, endpoint, output)
            episode.given_answer = answer and without_surrogates(answer)
            model.finish(has_answer=bool(answer))
        except Crash as error:
            crash_cause = str(error)
        finally:
            model.write(episode)
        if model.error:
            raise model.error
        notes = self._hidden.with_notes(episode.task, task.extra)
        episode.task.extra.clear()  # in place, since a hook may hold it
        episode.task.extra.update(notes)
        return crash_cause

    def _notice_unused(self) -> None:
        environment = self._environment
        given = {"system prompt": environment.system_prompt, "prefill": environment.prefill, "tools": self._pool.tools}
        if self._config.max_calls_per_turn != RolloutConfig.max_calls_per_turn:
            self._chat.notice("Your agent runs the calls itself, so rollout.max_calls_per_turn is not used.")
        if names := " and ".join(name for name, value in given.items() if value):
            self._chat.notice(f"Your agent writes its own prompts, so only SFT shows the model the run's {names}.")
        for hook in _FOR_OUR_LOOP:
            if overrides(environment, hook):
                self._chat.notice(f"Your agent leads the conversation, so the environment's {hook}() is never called.")

    def _shown(self, reason: str, output: Output) -> str:
        """Returns the reason and the agent's last output, with secrets masked."""
        # Mask first: cutting could split a secret.
        reason, last = (without_surrogates(self._pool.mask(text)).strip() for text in (reason, output.text))
        reason = reason[:_SHOWN_CHARS] + (f" The agent was at {output.place}." if output.place else "")
        return reason + (f" Its last output:\n{last[-_SHOWN_CHARS:]}" if last else "")


@contextlib.asynccontextmanager
async def _ended_at(limits: Limits) -> AsyncIterator[None]:
    """Cancels the block and raises `Crash` if the agent does not take a refusal. Some retry it for minutes."""

    async def end_when_over() -> None:
        await limits.wait_until_over()
        ending.reschedule(0)

    try:
        async with asyncio.timeout(None) as ending:
            watching = asyncio.create_task(end_when_over())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if not ending.expired():
            raise
        raise Crash("did not stop, and was ended.") from None


def make_runner(config: Config, agent: Agent | None, **parts: Any) -> Runner:
    """Plays episodes with the user's agent, or else with our own loop. `parts` are the keywords of `Runner`."""
    if agent:
        return AgentRunner(config.rollout, agent, HiddenColumns(config.data), config.env.agent_tool_error, **parts)
    return EpisodeRunner(config.rollout, **parts)
