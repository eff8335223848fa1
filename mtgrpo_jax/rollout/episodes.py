"""The episode loop: sample a turn, answer it with tools or a user, and at the end score it."""

import copy
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.replies import Request
from mtgrpo_jax.chat.tokens import without_surrogates
from mtgrpo_jax.episode import Branch, EndReason, Episode, Message, Task, ToolCall, Turn
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import Environment, chosen_tools, overrides
from mtgrpo_jax.rollout.failures import NoRoom
from mtgrpo_jax.rollout.history import HistoryIds, with_room
from mtgrpo_jax.rollout.lengths import excessive_length
from mtgrpo_jax.rollout.runner import Runner, check_messages, prompt_of
from mtgrpo_jax.rollout.task_tools import offered
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling
from mtgrpo_jax.system.concurrency import gather_or_cancel
from mtgrpo_jax.tools import ToolResult, ToolSession
from mtgrpo_jax.tools.catalog import Tool


def with_system_prompt(environment: Environment, messages: list[Message]) -> list[Message]:
    """A new list that starts with the environment's system prompt, unless the messages have their own."""
    if not environment.system_prompt or (messages and messages[0]["role"] == "system"):
        return list(messages)
    return [{"role": "system", "content": environment.system_prompt}, *messages]


def first_prompt(environment: Environment, chat: Chat, task: Task, tools: Sequence[Tool] = ()) -> list[int]:
    """The ids that every episode of this task starts with, unless `start` adds to them. `tools` are the pool's."""
    episode = _opened(environment, task)
    chat = _showing(chat, _tools_of(environment, episode.task, tools))
    return _prompt_ids(chat, task, episode.messages, environment.prefill)


def prompt_length(environment: Environment, chat: Chat, task: Task, limit: int, tools: Sequence[Tool] = ()) -> int:
    """The length of `first_prompt`. Far beyond `limit` it is an estimate, which takes little time and memory."""
    episode = _opened(environment, task)
    chat, messages = _showing(chat, _tools_of(environment, episode.task, tools)), episode.messages
    return excessive_length(chat, messages, limit) or len(_prompt_ids(chat, task, messages, environment.prefill))


def _opened(environment: Environment, task: Task) -> Episode:
    task = copy.deepcopy(task)  # hooks keep an episode's notes in its `extra`
    return Episode(task, messages=_opening(environment, task))


def _opening(environment: Environment, task: Task) -> list[Message]:
    return with_system_prompt(environment, prompt_of(environment, task))


def _tools_of(environment: Environment, task: Task, tools: Sequence[Tool]) -> list[Tool] | None:
    """None stands for all of the run's."""
    names = chosen_tools(environment, task) if tools else None
    return None if names is None else offered(names, tools)


def _showing(chat: Chat, tools: list[Tool] | None) -> Chat:
    """For the prompt only. The run's chat reads replies, so a call is recognised even if the task has no tools."""
    return chat if tools is None else chat.with_tools([tool.schema for tool in tools])


def _prompt_ids(chat: Chat, task: Task, messages: list[Message], prefill: str) -> list[int]:
    try:
        return chat.prompt(messages, prefill)
    except UserError as error:
        raise UserError(f"Task {task.id}: {error}") from error


@dataclass
class _Context:
    """What the model reads in its next turn. It joins the episode only with that turn, so ids end at a sampled one."""

    key: EpisodeKey  # its branch is the number of the sequence
    messages: list[Message]
    ids: list[int]


class EpisodeRunner(Runner):
    async def _play(self, episode: Episode, key: EpisodeKey, temperature: float) -> None:
        environment, task = self._environment, episode.task
        episode.messages = copy.deepcopy(_opening(environment, task))
        chosen = _tools_of(environment, task, self._pool.tools)
        episode.tools = None if chosen is None else [tool.schema for tool in chosen]
        ids_of = HistoryIds(self._chat, functools.partial(_prompt_ids, _showing(self._chat, chosen), task))
        context = _Context(key, [], [])
        try:
            async with self._deadline(key), self._pool.session() as tools:
                await self._start(episode, tools)
                self._render_prompt(episode, _showing(self._chat, chosen), is_held_out=key.phase == "eval")
                context.messages, context.ids = episode.messages, episode.token_ids
                with tools.offering(chosen):
                    episode.end_reason = await self._converse(episode, context, ids_of, temperature, tools)
                await self._hook("finish", episode, tools)
        finally:
            self._sampler.release(context.key)

    def _render_prompt(self, episode: Episode, chat: Chat, *, is_held_out: bool) -> None:
        """A held-out task is played whenever the episode has room, since leaving it out would change the score."""
        limit = self._config.max_episode_tokens - 1 if is_held_out else self._config.longest_prompt
        if not (length := excessive_length(chat, episode.messages, limit)):
            episode.token_ids = _prompt_ids(chat, episode.task, episode.messages, self._environment.prefill)
            episode.logprobs = [0.0] * (length := len(episode.token_ids))
        if length > limit:
            setting = "max_episode_tokens" if length >= self._config.max_episode_tokens else "max_prompt_tokens"
            raise NoRoom(f"The prompt has {length} tokens, too many for rollout.{setting}.")

    async def _converse(
        self, episode: Episode, context: _Context, ids_of: HistoryIds, temperature: float, tools: ToolSession
    ) -> EndReason:
        config = self._config
        while True:
            requests = await self._sample(episode, context, ids_of, temperature)
            turn, is_last = episode.turns[-1], len(episode.turns) == config.max_turns
            if episode.sequences[-1].token_ids[-1] not in self._chat.stop_ids:
                turn.calls = [_refused(request, "The message was cut off.") for request in requests]
                return "max_turn_tokens" if turn.end - turn.start >= config.max_turn_tokens else "max_episode_tokens"
            if requests and is_last and not self._may_end(requests):
                # Nobody would read the results, and a call may cost money or post a message.
                turn.calls = [_refused(request, "No turn is left.") for request in requests]
                return "max_turns"

            if requests:
                is_done = await self._call_all(episode, requests, tools)
                replies = list(map(_result_message, requests, turn.calls))
            else:
                replies = await self._user_reply(episode)
                is_done = await self._should_end(episode)
            if is_done:
                return "done"
            if not replies:
                return "answer"
            if is_last:
                return "max_turns"
            if not await self._go_on(episode, context, ids_of, replies):
                return "max_episode_tokens"

    async def _sample(
        self, episode: Episode, context: _Context, ids_of: HistoryIds, temperature: float
    ) -> list[Request]:
        """Adds a turn, together with what the context has gained since the last one."""
        config, start, number = self._config, len(context.ids), context.key.branch
        room = min(config.max_turn_tokens, config.max_episode_tokens - start)
        sampled = await self._sampler.generate(
            context.key, context.ids, Sampling(room, temperature, config.top_p, self._chat.stop_ids)
        )
        is_first, text = not episode.turns, self._chat.text(sampled.ids)
        prefill = self._environment.prefill if is_first else ""
        reply = self._chat.read(sampled.ids, prefill)
        episode.policy_version = sampled.version if is_first else min(episode.policy_version, sampled.version)
        if number > len(episode.branches):
            episode.branches.append(Branch(tools=episode.tools))
        sequence = episode.sequences[number]
        sequence.messages, sequence.token_ids = [*context.messages, reply.message()], context.ids + sampled.ids
        sequence.logprobs += [0.0] * (start - len(sequence.logprobs)) + sampled.logprobs
        episode.turns.append(Turn(start, len(sequence.token_ids), text, reply.thinking, reply.content, sequence=number))
        ids_of.remember(sequence.messages[-1], prefill, sampled.ids)
        return reply.requests

    async def _go_on(self, episode: Episode, context: _Context, ids_of: HistoryIds, replies: list[Message]) -> bool:
        """Sets the context of the next turn, if there is room for one. A changed past starts a branch."""
        sequence, limit = episode.sequences[-1], self._config.max_episode_tokens
        past = len(sequence.messages)

        def continues(messages: list[Message]) -> bool:
            return messages[:past] == sequence.messages and all(m["role"] != "assistant" for m in messages[past:])

        def laid_out(messages: list[Message]) -> list[int] | None:
            """None if they are far too long."""
            if continues(messages):
                is_huge = excessive_length(self._chat, new := messages[past:], limit)
                return None if is_huge else sequence.token_ids + self._chat.between(new)
            return None if excessive_length(self._chat, messages, limit) else ids_of(messages)

        def length(ids: list[int] | None) -> int:
            return limit if ids is None else len(ids)

        messages = await self._rewritten(episode, sequence.messages + replies)
        ids = laid_out(messages)
        if self._config.shorten_results:
            prompt = episode.turns[0].start
            shorter = with_room(messages, length(ids), lambda each: length(laid_out(each)), prompt, self._config)
            messages, ids = shorter, ids if shorter is messages else laid_out(shorter)
        if ids is None or len(ids) >= limit:
            return False
        if not continues(messages):
            self._sampler.release(context.key)
            context.key = context.key._replace(branch=len(episode.sequences))
        context.messages, context.ids = messages, ids
        return True

    async def _rewritten(self, episode: Episode, messages: list[Message]) -> list[Message]:
        if not overrides(self._environment, "rewrite_history"):
            return messages
        copied = copy.deepcopy(messages)
        given = await self._hook_before_a_turn("rewrite_history", episode, copied)
        check_messages(new := copied if given is None else given, "rewrite_history", episode.task)
        if new[-1]["role"] == "assistant":
            raise UserError(
                f"The environment's rewrite_history() left an assistant's message last on task {episode.task.id}, "
                "so the model has nothing to reply to."
            )
        return self._masked(new, messages)

    def _may_end(self, requests: list[Request]) -> bool:
        enders = {tool.name for tool in self._pool.tools if tool.may_end}
        return overrides(self._environment, "should_end") or any(request.name in enders for request in requests)

    async def _should_end(self, episode: Episode) -> bool:
        is_asked = overrides(self._environment, "should_end")
        return is_asked and bool(await self._hook_before_a_turn("should_end", episode))

    async def _call_all(self, episode: Episode, requests: list[Request], tools: ToolSession) -> bool:
        """Fills in the last turn's calls, and returns whether one of them ended the episode.

        Neighbouring calls that only read run at once. Any other runs alone, so effects come in written order.
        """
        limit, calls = self._config.max_calls_per_turn, episode.turns[-1].calls
        episode.turns[-1].ran_calls = True
        readers = {tool.name for tool in self._pool.tools if tool.read_only and not tool.may_end}
        for only_read, run in itertools.groupby(requests[:limit], lambda request: request.name in readers):
            together = list(run)
            results = await gather_or_cancel(_call(request, tools) for request in together) if only_read else []
            for at, request in enumerate(together):
                result = results[at] if only_read else await _call(request, tools)
                calls.append(ToolCall(request.name, request.arguments, without_surrogates(result.text), result.ok))
                if result.done or await self._should_end(episode):
                    calls += [_refused(request, "The episode is over.") for request in requests[len(calls) :]]
                    return True
        calls += [_refused(request, f"A message may hold at most {limit} calls.") for request in requests[limit:]]
        return False

    async def _user_reply(self, episode: Episode) -> list[Message]:
        text = await self._hook_before_a_turn("reply", episode)
        if text is not None and not isinstance(text, str):
            raise UserError(f"The environment's reply() gave {text!r:.80} on task {episode.task.id}, not text or None.")
        return [] if text is None else [{"role": "user", "content": self._pool.mask(without_surrogates(text))}]


async def _call(request: Request, tools: ToolSession) -> ToolResult:
    if request.problem:
        return ToolResult(f"Error: {request.problem}", ok=False)
    return await tools.call(request.name, request.arguments)


def _refused(request: Request, why: str) -> ToolCall:
    return ToolCall(request.name, request.arguments, f"Error: {why}", ok=False)


def _result_message(request: Request, made: ToolCall) -> Message:
    return {"role": "tool", "name": made.name or request.addressee, "content": made.result}
