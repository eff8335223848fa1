"""The model behind one key of the endpoint. It answers an agent's calls from a `Transcript`."""

import dataclasses
import itertools
import json

from mtgrpo_jax.agents.endpoint.calls import Call, Completion, ContextTooLong, Finish, Refusal
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.replies import THINK, ParsedToolCall, Reply, split_thinking
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import EndReason, Episode, Message, ToolCall
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.transcript import Context, RecordedTurn, Transcript, refused
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampler


class RecordingModel:
    """Holds an agent to the episode's limits, and finds its tools' results in the calls that follow."""

    def __init__(
        self, config: RolloutConfig, chat: Chat, sampler: Sampler, key: EpisodeKey, temperature: float
    ) -> None:
        self._config = config
        self._chat = chat
        self._temperature = temperature
        self._transcript = Transcript(config, sampler, key, temperature, identity=_essence)
        self._unanswered: dict[RecordedTurn, str] = {}  # turns whose tool calls have no results yet, with those calls
        self.limit: EndReason | None = None  # the one that allows no further call, unless a later call was accepted
        self.error: Exception | None = None  # of the sampler

    async def complete(self, call: Call) -> Completion:
        config, context = self._config, self._context(call)
        self._note_results(call.messages, context)
        if self._transcript.is_out_of_turns:
            self.limit = "max_turns"
            raise Refusal(f"The episode has made all its calls to the model: rollout.max_turns={config.max_turns}.")
        if context.length >= config.max_episode_tokens:
            self.limit = "max_episode_tokens"
            raise ContextTooLong(context.length, config.max_episode_tokens)
        if call.temperature not in (None, self._temperature) or call.top_p not in (None, config.top_p):
            self._chat.notice(
                "The agent asks for another temperature or top_p. The run's own hold, since the loss uses them."
            )

        self.limit = None
        try:
            recorded, reply = await self._transcript.sample(context, call.max_tokens, list(filter(None, call.stop)))
        except Exception as error:
            self.error = self.error or error
            raise
        return self._completion(call, recorded, reply)

    def count_tokens(self, call: Call) -> int:
        return self._context(call).length

    def close(self) -> None:
        self._transcript.release()

    def write(self, episode: Episode) -> None:
        self._transcript.write(episode)
        episode.end_reason = self.limit or episode.end_reason

    def _context(self, call: Call) -> Context:
        messages = [{key: value for key, value in each.items() if key != "is_error"} for each in call.messages]
        try:
            chat = self._chat.with_tools(call.tools, expects_tools=any("tool_calls" in each for each in messages))
            return self._transcript.context(chat, call.tools, messages, chat.as_text(call.prefill))
        except UserError as error:
            raise Refusal(str(error), "messages") from error

    def _completion(self, call: Call, recorded: RecordedTurn, reply: Reply) -> Completion:
        """What the client gets. It gets tool calls only if the reply is whole, and they are all well formed."""
        turn = recorded.turn
        if not recorded.cut_off_by:
            turn.calls = list(map(_without_result, reply.calls))
        has_usable_calls = not recorded.cut_off_by and all(each.name for each in reply.calls)
        calls = reply.calls if has_usable_calls else []
        if len(calls) > 1 and not call.parallel_calls:
            self._chat.notice("The agent has parallel calls turned off, so it gets only the first of a reply's calls.")
            calls = calls[:1]
        message = dataclasses.replace(reply, calls=calls).message()  # as the client will send it back
        if len(calls) < len(reply.calls):
            self._transcript.recognise(recorded, message)
        if calls:
            self._unanswered[recorded] = _calls_of(message)
            if self._transcript.is_out_of_turns:
                self.limit = "max_turns"

        content, prefill = message["content"], call.prefill.lstrip()
        return Completion(
            thinking=reply.thinking,
            content=content.removeprefix(prefill if content.startswith(prefill) else prefill.rstrip()),
            calls=calls,
            finish=_finish(recorded, calls),
            prompt_tokens=turn.start,
            completion_tokens=turn.end - turn.start,
            stop_string=recorded.stop_string,
        )

    def _note_results(self, messages: list[Message], context: Context) -> None:
        """Gives earlier turns the results of their tool calls, as far as these messages hold them."""
        if context.parent:
            self._answer(context.parent, messages[-len(context.new_messages) :])
            return
        # In a history that the agent has rewritten, a turn's results follow the last message with the same calls.
        for at in reversed(range(len(messages))):
            if self._unanswered and (calls := _calls_of(messages[at])):
                alike = [recorded for recorded, its_calls in self._unanswered.items() if its_calls == calls]
                if alike:
                    self._answer(alike[-1], messages[at + 1 :])

    def _answer(self, recorded: RecordedTurn, following: list[Message]) -> None:
        results = list(itertools.takewhile(lambda message: message["role"] == "tool", following))
        if results and recorded in self._unanswered:
            del self._unanswered[recorded]
            turn = recorded.turn
            turn.ran_calls = True
            for at, (call, result) in enumerate(zip(turn.calls, results, strict=False)):
                turn.calls[at] = dataclasses.replace(call, result=result["content"], ok=not result.get("is_error"))


def _finish(recorded: RecordedTurn, calls: list[ParsedToolCall]) -> Finish:
    if recorded.cut_off_by:
        return "length"
    if calls:
        return "tool_calls"
    return "stop_string" if recorded.stop_string else "stop"


def _without_result(call: ParsedToolCall) -> ToolCall:
    return refused(call, call.problem) if call.problem else ToolCall(call.name, call.arguments, "", ok=False)


def _essence(message: Message) -> str:
    """What stays of a message when a client writes it out again: not its thinking, white space or spelling of JSON."""
    text = message["content"].strip()
    if message["role"] == "assistant":  # clients split its text into parts, and join them with white space of their own
        text = "".join((split_thinking(text)[1] if text.startswith(THINK) else text).split())
    return f"{message['role']} {_calls_of(message)} {text}"


def _calls_of(message: Message) -> str:
    """A message's tool calls as text, in which the order of keys does not show, and 2.0 is 2 as in JavaScript."""
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
    return json.dumps(_READER.decode(json.dumps(calls)), sort_keys=True) if calls else ""


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


_READER = json.JSONDecoder(parse_float=_number)
