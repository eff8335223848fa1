"""Samples the calls of one episode of a user's agent, and keeps them as sequences of ids.

call 1   system, question                     starts sequence 0, and gets reply A
call 2   system, question, A, result          continues sequence 0: only the result is rendered, and A keeps its ids
call 3   "Summarise this", ...                continues nothing, so it is rendered whole as sequence 1
call 4   system, question, A, another result  starts sequence 2 from a copy of A's ids, which are context there
"""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from mtgrpo_jax.agents.endpoint.calls import Call, Completion, ContextTooLong, Refusal
from mtgrpo_jax.agents.endpoint.matching import calls_of, digests, extended
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.replies import Reply, Request
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import Branch, EndReason, Episode, Message, ToolCall, Turn
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.lengths import excessive_length
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampler, Sampling

_FIRST_PIECE = 64  # tokens that are sampled before the first look for a stop string


@dataclasses.dataclass(eq=False)
class _Said:
    """A turn, from the moment that it is asked for."""

    turn: Turn
    messages: int = 0  # of its sequence, up to and including it; 0 while it is sampled
    version: int = 0


class Transcript:
    def __init__(
        self,
        config: RolloutConfig,
        chat: Chat,
        sampler: Sampler,
        key: EpisodeKey,
        temperature: float,
        *,
        notice: Callable[[str], None] | None = None,
    ) -> None:
        self._config, self._chat, self._sampler, self._key = config, chat, sampler, key
        self._temperature, self._notice = temperature, notice or chat.notice
        self._sequences: list[Branch] = []
        self._growing: set[int] = set()  # sequences in which a turn is being sampled
        self._said: list[_Said] = []  # in the order of the calls
        self._by_history: dict[bytes, list[_Said]] = collections.defaultdict(list)
        self._unanswered: dict[_Said, str] = {}  # turns whose calls have no results yet, with those calls
        self._end: EndReason = "answer"
        self.limit: EndReason | None = None  # the one that allows no further call, unless a later call was accepted
        self.error: Exception | None = None  # of the sampler

    async def complete(self, call: Call) -> Completion:
        config, history = self._config, digests(call.tools, call.messages)
        parent, known = self._continued(call, history)
        self._note_results(call.messages, parent, known)
        if len(self._said) >= config.max_turns:
            self._limit("max_turns")
            raise Refusal(f"The episode has made all its calls to the model: rollout.max_turns={config.max_turns}.")
        try:
            chat, context = self._context(call, parent, known)
            if len(context) >= config.max_episode_tokens:
                raise ContextTooLong(len(context), config.max_episode_tokens)
        except ContextTooLong:
            self._limit("max_episode_tokens")
            raise
        if call.temperature not in (None, self._temperature) or call.top_p not in (None, config.top_p):
            self._notice(
                "The agent asks for another temperature or top_p. The run's own hold, since the loss uses them."
            )

        self._end, self.limit = "answer", None
        said = await self._sample(call, chat, context, parent, known)
        completion, message = self._read(call, chat, said)
        self._by_history[extended(history[-1], message)].append(said)
        if completion.requests:
            self._unanswered[said] = calls_of(message)
        return completion

    def count_tokens(self, call: Call) -> int:
        try:
            return len(self._context(call, *self._continued(call, digests(call.tools, call.messages)))[1])
        except ContextTooLong as error:
            return error.tokens

    def close(self) -> None:
        for number in range(len(self._sequences)):
            self._sampler.release(self._key._replace(branch=number))

    def write(self, episode: Episode) -> None:
        """Calls that were cancelled, or are still being sampled, leave no trace."""
        if not (finished := [said for said in self._said if said.messages]):
            return
        used = dict.fromkeys(said.turn.sequence for said in finished)
        numbers = {old: new for new, old in enumerate(used)}
        first, *episode.branches = (self._sequences[number] for number in used)
        episode.messages, episode.tools = first.messages, first.tools
        episode.token_ids, episode.logprobs = first.token_ids, first.logprobs
        episode.turns = [dataclasses.replace(said.turn, sequence=numbers[said.turn.sequence]) for said in finished]
        episode.policy_version, episode.end_reason = min(said.version for said in finished), self._end

    def _continued(self, call: Call, history: list[bytes]) -> tuple[_Said | None, int]:
        """The turn of ours that the call's last assistant message is, if any, and how many messages end with it."""
        roles = [message["role"] for message in call.messages]
        known = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
        if 0 < known < len(roles) and (alike := self._by_history.get(history[known])):
            return next(filter(self._is_last, reversed(alike)), alike[-1]), known
        return None, 0

    def _is_last(self, said: _Said) -> bool:
        number = said.turn.sequence
        return number not in self._growing and said.turn.end == len(self._sequences[number].token_ids)

    def _context(self, call: Call, parent: _Said | None, known: int) -> tuple[Chat, list[int]]:
        new, limit = _plain(call.messages[known:]), self._config.max_episode_tokens
        try:
            chat = self._chat.with_tools(call.tools, expects_tools=any("tool_calls" in each for each in call.messages))
            if length := excessive_length(chat, [*new, {"role": "assistant", "content": call.prefill}], limit):
                raise ContextTooLong(length + (parent.turn.end if parent else 0), limit)
            if parent is None:
                return chat, chat.prompt(new, chat.as_text(call.prefill))
            kept = self._sequences[parent.turn.sequence].token_ids[: parent.turn.end]
            closing = [] if kept[-1] in chat.stop_ids else [chat.end_of_turn]
            return chat, kept + closing + chat.between(new, chat.as_text(call.prefill))
        except UserError as error:
            raise Refusal(str(error), "messages") from error

    async def _sample(self, call: Call, chat: Chat, context: list[int], parent: _Said | None, known: int) -> _Said:
        """The sequence changes only once the turn is sampled, so that it always ends at a sampled id."""
        config = self._config
        if parent and self._is_last(parent):
            number = parent.turn.sequence
        else:
            number = len(self._sequences)
            before = self._sequences[parent.turn.sequence].messages[: parent.messages] if parent else []
            self._sequences.append(Branch(before, tools=call.tools))
        room = min(config.max_turn_tokens, config.max_episode_tokens - len(context))
        sampling = Sampling(min(room, call.max_tokens or room), self._temperature, config.top_p, chat.stop_ids)
        self._said.append(said := _Said(Turn(len(context), len(context), sequence=number)))
        self._growing.add(number)
        try:
            sampled = await self._generate(chat, self._key._replace(branch=number), context, sampling, call.stop)
        except BaseException as error:
            self._said.remove(said)
            self.error = self.error or (error if isinstance(error, Exception) else None)
            raise
        finally:
            self._growing.remove(number)
        sequence = self._sequences[number]
        sequence.logprobs += [0.0] * (len(context) - len(sequence.logprobs)) + sampled.logprobs
        sequence.token_ids = context + sampled.ids
        sequence.messages += _plain(call.messages[known:])
        said.turn.end, said.version = len(sequence.token_ids), sampled.version
        return said

    async def _generate(
        self, chat: Chat, key: EpisodeKey, context: list[int], sampling: Sampling, stops: Sequence[str]
    ) -> Generation:
        """Samplers know no stop strings, and a model that relies on one may never end its turn.

        So the reply comes in pieces, each as long as all before it, until one holds a stop string.
        """
        if not any(stops):
            return await self._sampler.generate(key, context, sampling)
        ids, logprobs, versions = list[int](), list[float](), list[int]()
        while True:
            size = min(max(_FIRST_PIECE, len(ids)), sampling.max_tokens - len(ids))
            piece = await self._sampler.generate(key, context + ids, dataclasses.replace(sampling, max_tokens=size))
            ids, logprobs, versions = ids + piece.ids, logprobs + piece.logprobs, [*versions, piece.version]
            count = _through_stop(chat, ids, stops)
            if count or ids[-1] in sampling.stop_ids or len(piece.ids) < size or len(ids) >= sampling.max_tokens:
                return Generation(ids[:count], logprobs[:count], min(versions))

    def _read(self, call: Call, chat: Chat, said: _Said) -> tuple[Completion, Message]:
        """Fills in the turn. Returns what the client gets, and the message that it will send back."""
        turn, sequence = said.turn, self._sequences[said.turn.sequence]
        turn.text = chat.text(ids := sequence.token_ids[turn.start :])
        stop = min((each for each in call.stop if each and each in turn.text), key=turn.text.index, default="")
        reply = chat.read(ids, call.prefill, until=stop)
        is_cut_off = not stop and ids[-1] not in chat.stop_ids
        turn.thinking, turn.content = reply.thinking, reply.content
        turn.calls = [_unanswered(request, is_cut_off) for request in reply.requests]
        message = (Reply(reply.thinking, reply.body, reply.body, []) if is_cut_off else reply).message()
        sequence.messages.append(message)
        said.messages = len(sequence.messages)

        requests = reply.requests if "tool_calls" in message else []
        if is_cut_off:
            self._end = "max_episode_tokens" if turn.end >= self._config.max_episode_tokens else "max_turn_tokens"
        elif requests and len(self._said) >= self._config.max_turns:
            self._limit("max_turns")
        if len(requests) > 1 and not call.parallel_calls:
            self._notice("The agent has parallel calls turned off, so it gets only the first of a reply's calls.")
            requests, message = requests[:1], message | {"tool_calls": message["tool_calls"][:1]}
        finish: Any = "length" if is_cut_off else "tool_calls" if requests else "stop_string" if stop else "stop"
        shown = call.prefill.lstrip()
        content = message["content"].removeprefix(shown if message["content"].startswith(shown) else shown.rstrip())
        return Completion(reply.thinking, content, requests, finish, turn.start, len(ids), stop), message

    def _limit(self, reason: EndReason) -> None:
        self._end = self.limit = reason

    def _note_results(self, messages: list[Message], parent: _Said | None, known: int) -> None:
        """In a history that the agent has rewritten, a turn's results follow the last message with the same calls."""
        if parent:
            self._answer(parent, messages[known:])
            return
        for at in reversed(range(len(messages))):
            if self._unanswered and "tool_calls" in messages[at]:
                look = calls_of(messages[at])
                if said := next((said for said, its in reversed(self._unanswered.items()) if its == look), None):
                    self._answer(said, messages[at + 1 :])

    def _answer(self, said: _Said, after: list[Message]) -> None:
        results = list(itertools.takewhile(lambda message: message["role"] == "tool", after))
        if results and said in self._unanswered:
            del self._unanswered[said]
            said.turn.ran_calls = True
            for at, (call, result) in enumerate(zip(said.turn.calls, results, strict=False)):
                said.turn.calls[at] = dataclasses.replace(call, result=result["content"], ok=not result.get("is_error"))


def _plain(messages: list[Message]) -> list[Message]:
    return [{key: value for key, value in message.items() if key != "is_error"} for message in messages]


def _through_stop(chat: Chat, ids: list[int], stops: Sequence[str]) -> int | None:
    """How many ids it takes to complete the first stop string, if they hold one."""

    def has_stop(count: int) -> bool:
        return any(map(chat.text(ids[:count]).__contains__, filter(None, stops)))

    return bisect.bisect_left(range(len(ids)), True, key=has_stop) if has_stop(len(ids)) else None


def _unanswered(request: Request, is_cut_off: bool) -> ToolCall:
    problem = "The message was cut off." if is_cut_off else request.problem
    return ToolCall(request.name, request.arguments, f"Error: {problem}" if problem else "", ok=False)
