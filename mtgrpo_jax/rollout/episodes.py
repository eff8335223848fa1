"""The episode loop: sample a turn, answer it with tools or a user, and at the end score it."""

import copy
import itertools
from typing import Any

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.replies import Request
from mtgrpo_jax.chat.tokens import without_surrogates
from mtgrpo_jax.concurrency import gather_or_cancel
from mtgrpo_jax.episode import EndReason, Episode, Message, Task, ToolCall, Turn
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.lengths import excessive_length
from mtgrpo_jax.rollout.runner import Runner
from mtgrpo_jax.rollout.user_calls import blaming
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling
from mtgrpo_jax.tools import ToolFault, ToolSession


def with_system_prompt(environment: Environment, messages: list[Message]) -> list[Message]:
    """A new list that starts with the environment's system prompt, unless the messages have their own."""
    if not environment.system_prompt or (messages and messages[0]["role"] == "system"):
        return list(messages)
    return [{"role": "system", "content": environment.system_prompt}, *messages]


def first_prompt(environment: Environment, chat: Chat, task: Task) -> list[int]:
    """The ids that every episode of this task starts with."""
    return _prompt_ids(environment, chat, _opened(environment, task))


def prompt_length(environment: Environment, chat: Chat, task: Task, limit: int) -> int:
    """The length of `first_prompt`. Far beyond `limit` it is an estimate, which takes little time and memory."""
    episode = _opened(environment, task)
    return excessive_length(chat, episode.messages, limit) or len(_prompt_ids(environment, chat, episode))


def _opened(environment: Environment, task: Task) -> Episode:
    task = copy.deepcopy(task)  # hooks keep an episode's notes in its `extra`
    return Episode(task, messages=_opening(environment, task))


def _opening(environment: Environment, task: Task) -> list[Message]:
    with blaming(environment.prompt, f"The environment's prompt() failed on task {task.id}"):
        messages = environment.prompt(task)
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise UserError(f"The environment's prompt() gave {messages!r:.80} for task {task.id}, not a list of messages.")
    return with_system_prompt(environment, messages)


def _prompt_ids(environment: Environment, chat: Chat, episode: Episode) -> list[int]:
    try:
        return chat.prompt(episode.messages, environment.prefill)
    except UserError as error:
        raise UserError(f"Task {episode.task.id}: {error}") from error


class EpisodeRunner(Runner):
    async def _play(self, episode: Episode, key: EpisodeKey, temperature: float) -> None:
        config = self._config
        episode.messages = _opening(self._environment, episode.task)
        try:
            if not (length := excessive_length(self._chat, episode.messages, config.longest_prompt)):
                episode.token_ids = _prompt_ids(self._environment, self._chat, episode)
                episode.logprobs = [0.0] * (length := len(episode.token_ids))
            if length > config.longest_prompt:
                limits = "rollout.max_prompt_tokens or rollout.max_episode_tokens"
                raise ToolFault(f"The prompt has {length} tokens, too many for {limits}.")
            async with self._deadline(), self._pool.session() as tools:
                await self._hook_before_a_turn("start", episode, tools)
                episode.end_reason = await self._converse(episode, key, temperature, tools)
                await self._hook("finish", episode, tools)
        finally:
            self._sampler.release(key)

    async def _converse(self, episode: Episode, key: EpisodeKey, temperature: float, tools: ToolSession) -> EndReason:
        config = self._config
        added: list[int] = []
        while True:
            requests = await self._sample(episode, added, key, temperature)
            turn, is_last = episode.turns[-1], len(episode.turns) == config.max_turns
            if episode.token_ids[-1] not in self._chat.stop_ids:
                turn.calls = [_refused(request, "The message was cut off.") for request in requests]
                return "max_turn_tokens" if turn.end - turn.start >= config.max_turn_tokens else "max_episode_tokens"
            if requests and is_last:  # nobody would read the results, and a call may cost money or post a message
                turn.calls = [_refused(request, "No turn is left.") for request in requests]
                return "max_turns"

            if requests:
                turn.calls = await self._call_all(requests, tools)
                replies = list(map(_result_message, requests, turn.calls))
            else:
                replies = await self._user_reply(episode)
            if not replies:
                return "answer"
            if is_last:
                return "max_turns"
            if excessive_length(self._chat, replies, config.max_episode_tokens):
                return "max_episode_tokens"
            added = self._chat.between(replies)
            if len(episode.token_ids) + len(added) >= config.max_episode_tokens:
                return "max_episode_tokens"
            episode.messages += replies

    async def _sample(self, episode: Episode, added: list[int], key: EpisodeKey, temperature: float) -> list[Request]:
        """Adds a turn. `added` joins the episode only together with it, so the ids always end at a sampled one."""
        config, context = self._config, episode.token_ids + added
        room = min(config.max_turn_tokens, config.max_episode_tokens - len(context))
        sampled = await self._sampler.generate(
            key, context, Sampling(room, temperature, config.top_p, self._chat.stop_ids)
        )
        is_first, text = not episode.turns, self._chat.text(sampled.ids)
        reply = self._chat.read(sampled.ids, self._environment.prefill if is_first else "")
        episode.policy_version = sampled.version if is_first else min(episode.policy_version, sampled.version)
        episode.token_ids = context + sampled.ids
        episode.logprobs += [0.0] * len(added) + sampled.logprobs
        episode.turns.append(Turn(len(context), len(episode.token_ids), text, reply.thinking, reply.content))
        episode.messages.append(reply.message())
        return reply.requests

    async def _call_all(self, requests: list[Request], tools: ToolSession) -> list[ToolCall]:
        """Neighbouring calls that only read run at once. Any other runs alone, so effects come in written order."""
        limit, calls = self._config.max_calls_per_turn, []
        readers = {tool.name for tool in self._pool.tools if tool.read_only}
        for only_read, run in itertools.groupby(requests[:limit], lambda request: request.name in readers):
            if only_read:
                calls += await gather_or_cancel(_call(request, tools) for request in run)
            else:
                calls += [await _call(request, tools) for request in run]
        return calls + [_refused(request, f"A message may hold at most {limit} calls.") for request in requests[limit:]]

    async def _user_reply(self, episode: Episode) -> list[Message]:
        text = await self._hook_before_a_turn("reply", episode)
        if text is not None and not isinstance(text, str):
            raise UserError(f"The environment's reply() gave {text!r:.80} on task {episode.task.id}, not text or None.")
        return [] if text is None else [{"role": "user", "content": self._pool.mask(without_surrogates(text))}]

    async def _hook_before_a_turn(self, name: str, episode: Episode, *arguments: Any) -> Any:
        """The model reads the episode's ids, so it would never see what the hook did to the messages."""
        before = repr((episode.messages, episode.task.messages))
        value = await self._hook(name, episode, *arguments)
        if repr((episode.messages, episode.task.messages)) != before:
            raise UserError(
                f"The environment's {name}() changed episode.messages or episode.task.messages on task "
                f"{episode.task.id}, which the model would never see. Give the first messages in prompt(), return "
                "the user's next one from reply(), and keep notes in episode.task.extra."
            )
        return value


async def _call(request: Request, tools: ToolSession) -> ToolCall:
    if request.problem:
        return _refused(request, request.problem)
    result = await tools.call(request.name, request.arguments)
    return ToolCall(request.name, request.arguments, without_surrogates(result.text), result.ok)


def _refused(request: Request, why: str) -> ToolCall:
    return ToolCall(request.name, request.arguments, f"Error: {why}", ok=False)


def _result_message(request: Request, made: ToolCall) -> Message:
    return {"role": "tool", "name": made.name or request.addressee, "content": made.result}
