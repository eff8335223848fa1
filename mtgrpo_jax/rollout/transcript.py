"""Samples the turns of one episode, and keeps them as sequences of ids. Our loop and the agents' endpoint both use it.

context 1   system, question                     starts sequence 0, and gets reply A
context 2   system, question, A, result          continues sequence 0: only the result is rendered, and A keeps its ids
context 3   "Summarise this", ...                continues nothing, so it is rendered whole as sequence 1
context 4   system, question, A, another result  starts sequence 2 from a copy of A's ids, which are context there
context 5   a shorter question, A, result        starts sequence 3: the question is rendered, and A still keeps its ids
"""

import bisect
import collections
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.replies import ParsedToolCall, Reply
from mtgrpo_jax.chat.tokens import undefused
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import Branch, EndReason, Episode, Message, ToolCall, Turn
from mtgrpo_jax.rollout.lengths import excessive_length
from mtgrpo_jax.rollout.rendered_parts import RenderedParts, render_prompt
from mtgrpo_jax.rollout.sequences import Sequences
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampler, Sampling

_FIRST_PIECE = 64  # tokens that are sampled before the first look for a stop string

Schemas = list[dict[str, Any]] | None  # of the tools that a prompt shows; None stands for the chat's own


@dataclasses.dataclass(eq=False)
class RecordedTurn:
    """A turn, from the moment that it is asked for. The fields that have defaults are set later."""

    turn: Turn
    prefill: str
    parent: "RecordedTurn | None"
    # The parent's reply and the messages after it, or else all before this turn.
    since_parent: list[Message] = dataclasses.field(default_factory=list)
    ids: list[int] = dataclasses.field(default_factory=list)  # as sampled
    message_count: int = 0  # of its sequence, up to and including it
    version: int = 0
    stop_string: str = ""  # the one that ended it
    cut_off_by: EndReason | None = None
    history: bytes = b""  # the digest of the tools and messages before it, once it is indexed


class Context(NamedTuple):
    """What the model reads before a turn. It joins a sequence only with that turn, so sequences end at a sampled id."""

    chat: Chat
    tools: Schemas
    prefill: str
    parent: RecordedTurn | None  # the turn that it follows, if nothing up to that turn has changed
    messages: list[Message]
    new_messages: list[Message]  # those after the parent, or else all
    ids: list[int]  # of the new messages, and empty if there would be far too many
    length: int  # of the whole context; an estimate if `ids` is empty


class Transcript:
    """`identity` gives the same text for messages that count as the same. By default they must be equal."""

    def __init__(
        self,
        config: RolloutConfig,
        sampler: Sampler,
        key: EpisodeKey,
        temperature: float,
        identity: Callable[[Message], str] = repr,
    ) -> None:
        self._config = config
        self._sampler = sampler
        self._key = key
        self._temperature = temperature
        self._identity = identity
        self._sequences = Sequences()
        self._parts = RenderedParts()
        self._texts: dict[str, str] = {}  # of the branches' messages, so that equal ones are kept once
        self._last_asked: tuple[RecordedTurn | None, list[Message]] = (None, [])  # a turn, and the messages before it
        self._last_tools: tuple[Schemas, bytes] = (None, _tools_digest(None))
        self._growing: set[int] = set()  # sequences in which a turn is being sampled
        self._released = 0  # sequences below this index have been released
        self._by_history: dict[bytes, list[RecordedTurn]] = collections.defaultdict(list)  # with the turn's message
        self._by_message: dict[str, list[RecordedTurn]] = collections.defaultdict(list)
        self._unindexed: collections.deque[tuple[RecordedTurn, Message]] = collections.deque()
        self.turns: list[RecordedTurn] = []  # in the order in which they were asked for
        self.end_reason: EndReason = "answer"  # if the episode ended now

    def context(
        self, chat: Chat, tools: Schemas, messages: list[Message], prefill: str = "", *, limit: int | None = None
    ) -> Context:
        """Lays the messages out as ids, and records nothing. Messages far beyond `limit` tokens are not tokenised.

        One other thread may call this while the event loop samples, since a sequence only grows.
        """
        parent, known = self._find_parent(tools, messages)
        new_messages = messages[known:]
        unseen = [*new_messages, {"role": "assistant", "content": prefill}]
        if too_many := excessive_length(chat, unseen, limit or self._config.max_episode_tokens):
            ids = []
        elif parent:
            ids = _missing_stop(parent, chat) + chat.between(new_messages, prefill)
        else:
            ids = self._ids_of_new_history(chat, tools, messages, prefill)
        return Context(
            chat=chat,
            tools=tools,
            prefill=prefill,
            parent=parent,
            messages=messages,
            new_messages=new_messages,
            ids=ids,
            length=(parent.turn.end if parent else 0) + (too_many or len(ids)),
        )

    def continues(self, context: Context) -> bool:
        """Whether a turn after this context would join a sequence, and not start one."""
        return context.parent is not None and self._ends_its_sequence(context.parent)

    async def sample(
        self, context: Context, max_tokens: int | None = None, stop_strings: Sequence[str] = ()
    ) -> tuple[RecordedTurn, Reply]:
        """Adds a turn. A turn that fails or is cancelled leaves no trace."""
        config, chat = self._config, context.chat
        number = self._sequence_for(context)
        longest = min(config.max_turn_tokens, max_tokens or config.max_turn_tokens)
        room = min(longest, config.max_episode_tokens - context.length)
        sampling = Sampling(room, self._temperature, config.top_p, chat.stop_ids)
        recorded = RecordedTurn(
            turn=Turn(context.length, context.length, sequence=number),
            prefill=context.prefill,
            parent=context.parent,
        )
        parent = context.parent.turn if context.parent else None
        ids = self._sequences.context(number, parent, context.ids)
        self.end_reason = "answer"
        self.turns.append(recorded)
        self._growing.add(number)
        try:
            sampled = await self._generate(chat, ids, self._key._replace(branch=number), sampling, stop_strings)
        except BaseException:
            self.turns.remove(recorded)
            raise
        finally:
            self._growing.remove(number)

        self._sequences.add_turn(number, parent, ids, sampled)
        reply = self._record(recorded, context, sampled, stop_strings)
        if not recorded.stop_string and sampled.ids[-1] not in chat.stop_ids:
            recorded.cut_off_by = "max_turn_tokens" if len(sampled.ids) >= longest else "max_episode_tokens"
            recorded.turn.calls = [refused(call, "The message was cut off.") for call in reply.calls]
            self.end_reason = recorded.cut_off_by
        elif reply.calls and self.is_out_of_turns:
            self.end_reason = "max_turns"
        return recorded, reply

    @property
    def is_out_of_turns(self) -> bool:
        return len(self.turns) >= self._config.max_turns

    def recognise(self, recorded: RecordedTurn, message: Message) -> None:
        """Makes `message` stand for this turn in later contexts."""
        self._unindexed.append((recorded, message))

    def release(self) -> None:
        """Ends all sequences so far, so that the sampler may drop their cache. A later turn starts a new one."""
        for number in range(self._released, len(self._sequences)):
            self._sampler.release(self._key._replace(branch=number))
        self._released = len(self._sequences)

    def write(self, episode: Episode) -> None:
        """Gives the episode the turns that are finished, and their sequences."""
        if not (finished := [recorded for recorded in self.turns if recorded.message_count]):
            return
        episode.turns = [recorded.turn for recorded in finished]
        used = list({turn.sequence: None for turn in episode.turns})
        first, *episode.branches = [self._sequences[number] for number in used]
        episode.messages = first.messages
        episode.tools = first.tools
        episode.token_ids = first.token_ids
        episode.logprobs = first.logprobs
        if used != list(range(len(used))):  # a cancelled turn has left its sequence empty
            numbers = {old: new for new, old in enumerate(used)}
            episode.turns = [dataclasses.replace(turn, sequence=numbers[turn.sequence]) for turn in episode.turns]
        episode.policy_version = min(recorded.version for recorded in finished)
        episode.end_reason = self.end_reason

    def _find_parent(self, tools: Schemas, messages: list[Message]) -> tuple[RecordedTurn | None, int]:
        """Returns the turn behind the last assistant message, and the number of messages through it.

        That is (None, 0) if the history before it has changed.
        """
        known = next((at + 1 for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant"), 0)
        latest, asked = self._last_asked
        if not (latest and 0 < known < len(messages)):
            return None, 0
        # Most contexts go on from the latest turn, and a comparison finds that sooner than a digest.
        sequence = self._sequences[latest.turn.sequence]
        if self._ends_its_sequence(latest) and sequence.tools == tools and asked == messages[: known - 1]:
            said, echo = sequence.messages[latest.message_count - 1], messages[known - 1]
            if said == echo or self._identity(said) == self._identity(echo):
                return latest, known
        self._index()
        if alike := self._by_history.get(self._digest(self._tools_digest(tools), messages[:known])):
            return next(filter(self._ends_its_sequence, reversed(alike)), alike[-1]), known
        return None, 0

    def _ends_its_sequence(self, recorded: RecordedTurn) -> bool:
        number = recorded.turn.sequence
        is_open = number >= self._released and number not in self._growing
        return is_open and recorded.turn.end == len(self._sequences[number].stored("token_ids"))

    def _ids_of_new_history(self, chat: Chat, tools: Schemas, messages: list[Message], prefill: str) -> list[int]:
        """The replies at the end that are still as sampled keep their ids, and the template renders all before them.

        With the first result of [question, call 1, result 1, call 2, result 2] shortened, the ids are the prompt's,
        those sampled for call 1, the short result's, those sampled for call 2, and result 2's. Had call 1 been edited,
        the template would have rendered everything up to call 2.
        """
        if not self.turns:
            return render_prompt(chat_with_tools(chat, tools), messages, prefill)
        end, parts = len(messages), list[list[int]]()  # the last comes first
        for at in reversed(range(1, end)):
            if messages[at]["role"] != "assistant":
                continue
            stands_alone = at + 1 < end and messages[at - 1]["role"] != "assistant"
            if not (stands_alone and (recorded := self._turn_that_said(messages[at]))):
                break
            following = self._parts.after(recorded, chat, messages[at + 1 : end], prefill)
            parts += [following, _missing_stop(recorded, chat), recorded.ids]
            end, prefill = at, recorded.prefill
        ids = list(self._parts.prompt(chat_with_tools(chat, tools), messages[:end], prefill))
        for part in reversed(parts):
            ids += part
        return ids

    def _turn_that_said(self, message: Message) -> RecordedTurn | None:
        """None also if several turns said it after different thinking, since the message may be any of them."""
        self._index()
        alike = self._by_message.get(self._identity(message), [])
        return alike[-1] if len({recorded.turn.thinking for recorded in alike}) == 1 else None

    def _sequence_for(self, context: Context) -> int:
        """The number of the sequence that the context continues, or of a new one."""
        if (parent := context.parent) and self._ends_its_sequence(parent):
            return parent.turn.sequence
        before = self._sequences[parent.turn.sequence].messages[: parent.message_count] if parent else []
        self._sequences.append(Branch(before, tools=context.tools))
        return len(self._sequences) - 1

    def _index(self) -> None:
        """Makes the new turns findable. That waits for a search, which an episode that only appends never needs."""
        while self._unindexed:
            recorded, message = self._unindexed.popleft()
            tools = self._sequences[recorded.turn.sequence].tools
            start = recorded.parent.history if recorded.parent else self._tools_digest(tools)
            recorded.history = self._digest(start, recorded.since_parent)
            self._by_history[self._digest(recorded.history, [message])].append(recorded)
            self._by_message[self._identity(message)].append(recorded)

    def _tools_digest(self, tools: Schemas) -> bytes:
        if tools is not self._last_tools[0]:
            self._last_tools = (tools, _tools_digest(tools))
        return self._last_tools[1]

    def _digest(self, digest: bytes, messages: Iterable[Message]) -> bytes:
        for message in messages:
            digest = hashlib.blake2b(digest + self._identity(message).encode(errors="surrogatepass")).digest()
        return digest

    async def _generate(
        self, chat: Chat, context: list[int], key: EpisodeKey, sampling: Sampling, stop_strings: Sequence[str]
    ) -> Generation:
        """Samples up to a stop token, or up to the token that completes a stop string.

        Samplers know no stop strings, and a model that relies on one may never end its turn. So with stop strings the
        reply comes in pieces, each as long as all before it.
        """
        if not stop_strings:
            return await self._sampler.generate(key, context, sampling)
        ids, logprobs, versions = list[int](), list[float](), list[int]()
        while True:
            size = min(max(_FIRST_PIECE, len(ids)), sampling.max_tokens - len(ids))
            piece = await self._sampler.generate(key, context + ids, dataclasses.replace(sampling, max_tokens=size))
            ids += piece.ids
            logprobs += piece.logprobs
            versions.append(piece.version)
            count = _through_stop_string(chat, ids, stop_strings)
            if count or ids[-1] in sampling.stop_ids or len(piece.ids) < size or len(ids) >= sampling.max_tokens:
                return Generation(ids[:count], logprobs[:count], min(versions))

    def _record(
        self, recorded: RecordedTurn, context: Context, sampled: Generation, stop_strings: Sequence[str]
    ) -> Reply:
        """Reads what was sampled, fills in the turn, and adds its messages and its context's to their sequence."""
        turn, sequence = recorded.turn, self._sequences[recorded.turn.sequence]
        turn.text = context.chat.text(sampled.ids)
        recorded.stop_string = min(filter(turn.text.__contains__, stop_strings), key=turn.text.index, default="")
        reply = context.chat.read(sampled.ids, undefused(context.prefill), until=recorded.stop_string)
        turn.thinking = reply.thinking
        turn.content = reply.content
        turn.end = turn.start + len(sampled.ids)

        new_messages = list(map(self._with_known_text, context.new_messages)) if turn.sequence else context.new_messages
        sequence.messages = [*sequence.messages, *new_messages, reply.message()]
        recorded.since_parent = [*context.messages[: -len(new_messages)][-1:], *new_messages]
        recorded.ids = sampled.ids
        recorded.message_count = len(sequence.messages)
        recorded.version = sampled.version
        self._last_asked = (recorded, context.messages)
        self.recognise(recorded, sequence.messages[-1])
        return reply

    def _with_known_text(self, message: Message) -> Message:
        if not isinstance(text := message.get("content"), str):
            return message
        known = self._texts.setdefault(text, text)
        return message if known is text else message | {"content": known}


def chat_with_tools(chat: Chat, tools: Schemas) -> Chat:
    """The chat for a prompt with these tools. `chat` still reads the replies, so it sees a call to any other tool."""
    return chat if tools is None else chat.with_tools(tools)


def refused(call: ParsedToolCall, why: str) -> ToolCall:
    """The record of a call that was not run."""
    return ToolCall(call.name, call.arguments, f"Error: {why}", ok=False)


def _missing_stop(recorded: RecordedTurn, chat: Chat) -> list[int]:
    """The id that closes a turn if it was cut off."""
    return [] if recorded.ids[-1] in chat.stop_ids else [chat.end_of_turn]


def _tools_digest(tools: Schemas) -> bytes:
    return hashlib.blake2b(json.dumps(tools, sort_keys=True).encode()).digest()


def _through_stop_string(chat: Chat, ids: list[int], stop_strings: Sequence[str]) -> int | None:
    """How many ids it takes to complete the first stop string, if they hold one."""

    def has_stop(count: int) -> bool:
        return any(map(chat.text(ids[:count]).__contains__, stop_strings))

    return bisect.bisect_left(range(len(ids)), True, key=has_stop) if has_stop(len(ids)) else None
