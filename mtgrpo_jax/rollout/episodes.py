"""The episode loop: sample a turn, answer it with tools or a user, and at the end score it."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.replies import ParsedToolCall
from mtgrpo_jax.chat.tokens import without_surrogates
from mtgrpo_jax.episode import EndReason, Episode, Message, Task, ToolCall
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import Environment, chosen_tools, overrides
from mtgrpo_jax.rollout.failures import NoRoom
from mtgrpo_jax.rollout.lengths import excessive_length, with_shorter_results
from mtgrpo_jax.rollout.message_copies import copy_of
from mtgrpo_jax.rollout.runner import Runner, check_messages, prompt_of
from mtgrpo_jax.rollout.task_tools import offered
from mtgrpo_jax.rollout.transcript import Context, Transcript, chat_with_tools, refused
from mtgrpo_jax.sampling.protocol import EpisodeKey
from mtgrpo_jax.system.concurrency import gather_or_cancel
from mtgrpo_jax.tools import ToolResult, ToolSession
from mtgrpo_jax.tools.catalog import Tool


def with_system_prompt(environment: Environment, messages: list[Message]) -> list[Message]:
    """A new list that starts with the environment's system prompt, unless the messages have their own."""
    if not environment.system_prompt or (messages and messages[0]["role"] == "system"):
        return list(messages)
    return [{"role": "system", "content": environment.system_prompt}, *messages]


def prompt_length(environment: Environment, chat: Chat, task: Task, limit: int, tools: Sequence[Tool] = ()) -> int:
    """The tokens of a task's first prompt, before `start` adds to it. `tools` are the pool's.

    Far beyond `limit` it is an estimate, which takes little time and memory.
    """
    task = copy.deepcopy(task)  # hooks keep an episode's notes in its `extra`
    messages = opening_messages(environment, task)
    chosen = _tools_of(environment, task, tools)
    chat = chat_with_tools(chat, None if chosen is None else [tool.schema for tool in chosen])
    with _with_task_id_in_errors(task):
        return excessive_length(chat, messages, limit) or len(chat.prompt(messages, environment.prefill))


def opening_messages(environment: Environment, task: Task) -> list[Message]:
    return with_system_prompt(environment, prompt_of(environment, task))


def _tools_of(environment: Environment, task: Task, tools: Sequence[Tool]) -> list[Tool] | None:
    """The tools that the task is offered. None stands for all of the run's."""
    names = chosen_tools(environment, task) if tools else None
    return None if names is None else offered(names, tools)


@contextlib.contextmanager
def _with_task_id_in_errors(task: Task) -> Iterator[None]:
    """Adds the task's id to an error of the chat template."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Task {task.id}: {error}") from error


class EpisodeRunner(Runner):
    _offers_tools = True

    async def _play(self, episode: Episode, key: EpisodeKey, temperature: float) -> None:
        episode.messages = copy.deepcopy(opening_messages(self._environment, episode.task))
        chosen = _tools_of(self._environment, episode.task, self._pool.tools)
        episode.tools = None if chosen is None else [tool.schema for tool in chosen]
        transcript = Transcript(self._config, self._sampler, key, temperature)
        try:
            async with self._sampler.deadline(key) as deadline, self._session(episode, deadline) as tools:
                await self._start(episode, tools)
                context = self._first_context(episode, transcript, is_held_out=key.phase == "eval")
                with tools.offering(chosen):
                    episode.end_reason = await self._converse(episode, transcript, context, tools)
                await self._hook("finish", episode, tools)
        finally:
            transcript.release()

    def _first_context(self, episode: Episode, transcript: Transcript, *, is_held_out: bool) -> Context:
        """Lays out the prompt, or raises `NoRoom`."""
        config = self._config
        # A held-out task is played whenever the episode has room, since leaving it out would change the score.
        limit = config.max_episode_tokens - 1 if is_held_out else config.longest_prompt
        prefill = self._environment.prefill
        with _with_task_id_in_errors(episode.task):
            context = transcript.context(self._chat, episode.tools, episode.messages, prefill, limit=limit)
        episode.token_ids = context.ids
        episode.logprobs = [0.0] * len(context.ids)
        if context.length > limit:
            setting = "max_episode_tokens" if context.length >= config.max_episode_tokens else "max_prompt_tokens"
            raise NoRoom(f"The prompt has {context.length} tokens, too many for rollout.{setting}.")
        return context

    async def _converse(
        self, episode: Episode, transcript: Transcript, context: Context, tools: ToolSession
    ) -> EndReason:
        """Samples turns and answers them, until the episode ends. Returns why it did."""
        while True:
            recorded, reply = await transcript.sample(context)
            transcript.write(episode)
            if recorded.cut_off_by:
                return recorded.cut_off_by
            if reply.calls and transcript.is_out_of_turns and not self._may_end(reply.calls):
                # Nobody would read the results, and a call may cost money or post a message.
                recorded.turn.calls = [refused(call, "No turn is left.") for call in reply.calls]
                return "max_turns"

            if reply.calls:
                is_done = await self._call_all(episode, reply.calls, tools)
                answers = list(map(_result_message, reply.calls, recorded.turn.calls))
            else:
                answers = await self._user_reply(episode)
                is_done = await self._should_end(episode)
            if is_done:
                return "done"
            if not answers:
                return "answer"
            if transcript.is_out_of_turns:
                return "max_turns"

            context = await self._next_context(episode, transcript, answers)
            if context.length >= self._config.max_episode_tokens:
                return "max_episode_tokens"
            if not transcript.continues(context):
                transcript.release()  # this loop never returns to an earlier sequence

    async def _next_context(self, episode: Episode, transcript: Transcript, answers: list[Message]) -> Context:
        """The history with these answers, after the environment and `rollout.shorten_results` have rewritten it."""
        config = self._config

        def laid_out(messages: list[Message]) -> Context:
            with _with_task_id_in_errors(episode.task):
                return transcript.context(self._chat, episode.tools, messages)

        def length(context: Context) -> int:
            return context.length if context.ids else config.max_episode_tokens

        messages = await self._rewritten(episode, episode.sequences[-1].messages + answers)
        context = laid_out(messages)
        if not config.shorten_results:
            return context
        prompt = episode.turns[0].start
        shorter = with_shorter_results(messages, length(context), lambda each: length(laid_out(each)), prompt, config)
        return context if shorter is messages else laid_out(shorter)

    async def _rewritten(self, episode: Episode, messages: list[Message]) -> list[Message]:
        if not overrides(self._environment, "rewrite_history"):
            return messages
        copied = copy_of(messages)
        given = await self._hook_before_a_turn("rewrite_history", episode, copied)
        check_messages(new := copied if given is None else given, "rewrite_history", episode.task)
        if new[-1]["role"] == "assistant":
            raise UserError(
                f"The environment's rewrite_history() left an assistant's message last on task {episode.task.id}, "
                "so the model has nothing to reply to."
            )
        return self._masked(new, messages)

    def _may_end(self, calls: list[ParsedToolCall]) -> bool:
        """Whether running these calls could end the episode."""
        ending_tools = {tool.name for tool in self._pool.tools if tool.may_end}
        return overrides(self._environment, "should_end") or any(call.name in ending_tools for call in calls)

    @functools.cached_property
    def _readers(self) -> set[str]:
        """The tools whose calls may run at once."""
        return {tool.name for tool in self._pool.tools if tool.read_only and not tool.may_end}

    async def _should_end(self, episode: Episode) -> bool:
        is_asked = overrides(self._environment, "should_end")
        return is_asked and bool(await self._hook_before_a_turn("should_end", episode))

    async def _call_all(self, episode: Episode, calls: list[ParsedToolCall], tools: ToolSession) -> bool:
        """Fills in the last turn's calls, and returns whether one of them ended the episode.

        Neighbouring calls that only read run at once. Any other runs alone, so effects come in written order.
        """
        limit, turn = self._config.max_calls_per_turn, episode.turns[-1]
        turn.ran_calls = True
        for only_read, run in itertools.groupby(calls[:limit], lambda call: call.name in self._readers):
            neighbours = list(run)
            at_once = only_read and len(neighbours) > 1
            results = await gather_or_cancel(_run(call, tools) for call in neighbours) if at_once else []
            for at, call in enumerate(neighbours):
                result = results[at] if at_once else await _run(call, tools)
                turn.calls.append(ToolCall(call.name, call.arguments, without_surrogates(result.text), result.ok))
                if result.done or await self._should_end(episode):
                    turn.calls += [refused(call, "The episode is over.") for call in calls[len(turn.calls) :]]
                    return True
        turn.calls += [refused(call, f"A message may hold at most {limit} calls.") for call in calls[limit:]]
        return False

    async def _user_reply(self, episode: Episode) -> list[Message]:
        text = await self._text_from("reply", episode)
        return [] if text is None else [{"role": "user", "content": self._pool.mask(without_surrogates(text))}]


async def _run(call: ParsedToolCall, tools: ToolSession) -> ToolResult:
    if call.problem:
        return ToolResult(f"Error: {call.problem}", ok=False)
    return await tools.call(call.name, call.arguments)


def _result_message(call: ParsedToolCall, made: ToolCall) -> Message:
    return {"role": "tool", "name": made.name or call.addressee, "content": made.result}
