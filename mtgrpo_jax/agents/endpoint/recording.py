"""The model behind one key of the endpoint. It answers an agent's calls from a `Transcript`."""

import asyncio
import concurrent.futures
import dataclasses
import json

from mtgrpo_jax.agents.endpoint.calls import Call, Completion, Finish, Refusal
from mtgrpo_jax.agents.endpoint.essence import essence
from mtgrpo_jax.agents.endpoint.issued_calls import IssuedCalls
from mtgrpo_jax.agents.endpoint.limits import Limits
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.replies import ParsedToolCall, Reply
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import EndReason, Episode, Message, ToolCall
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.lengths import excessive_length, excessive_size, is_short
from mtgrpo_jax.rollout.transcript import Context, RecordedTurn, Transcript, refused
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampler
from mtgrpo_jax.tools.results import has_unseen_part

# One thread for all keys bounds the tokenizer's memory, and keeps the calls in the order in which they came.
_TOKENISING = concurrent.futures.ThreadPoolExecutor(1, "tokenising")


class RecordingModel:
    """Holds an agent to the episode's limits, and finds its tools' results in the calls that follow.

    `error_pattern` is `env.agent_tool_error`.
    """

    def __init__(
        self,
        config: RolloutConfig,
        chat: Chat,
        sampler: Sampler,
        key: EpisodeKey,
        temperature: float,
        error_pattern: str = "",
    ) -> None:
        self._config = config
        self._chat = chat
        self._temperature = temperature
        self._transcript = Transcript(config, sampler, key, temperature, identity=essence)
        self._issued = IssuedCalls(error_pattern)
        self.limits = Limits(config)
        self.error: Exception | None = None  # of the sampler

    @property
    def limit(self) -> EndReason | None:
        """The one that allows no further call, unless a later call was accepted."""
        return self.limits.reached or ("max_turns" if self._transcript.end_reason == "max_turns" else None)

    async def complete(self, call: Call) -> Completion:
        context = await self._context(call)
        self._issued.note_results(call, context)
        with self.limits.admitting(call, context.length, is_out_of_turns=self._transcript.is_out_of_turns):
            self._give_notices(call, context)
            try:
                stop_strings = list(filter(None, call.stop))
                recorded, reply = await self._transcript.sample(context, call.max_tokens, stop_strings)
            except Exception as error:
                self.error = self.error or error
                raise
            return self._completion(call, context, recorded, reply)

    async def count_tokens(self, call: Call) -> int:
        return (await self._context(call)).length

    def note_too_large(self, size: int) -> None:
        """A call of so many bytes was refused unread. It counts as one that is too long."""
        self.limits.note_too_long(request=size, length=size // 4)

    def finish(self, *, has_answer: bool) -> None:
        """The agent has ended by itself. Unless a limit made it, the calls of its last reply were its way to finish.

        At the last allowed turn, only an answer tells such an agent from one that has run out of turns of its own.
        """
        transcript = self._transcript
        if self.limits.reached or not transcript.turns:
            return
        if transcript.end_reason == "max_turns" and has_answer:
            transcript.end_reason = "answer"
        if transcript.end_reason == "answer":
            self._issued.accept_finishing_calls(transcript.turns[-1])

    def close(self) -> None:
        self._transcript.release()

    def write(self, episode: Episode) -> None:
        self._transcript.write(episode)
        episode.end_reason = self.limit or episode.end_reason

    async def _context(self, call: Call) -> Context:
        """A request of a size that cannot fit is not even queued, since each one in the queue holds its memory."""
        messages, limit = self._issued.as_issued(call.messages), self._config.max_episode_tokens
        is_large = call.size is None or not is_short(call.size, limit)
        if is_large and (too_many := excessive_size([messages, call.tools, call.prefill], limit)):
            return self._too_long(messages, too_many)
        return await asyncio.wrap_future(_TOKENISING.submit(self._tokenised, call, messages, is_large=is_large))

    def _tokenised(self, call: Call, messages: list[Message], *, is_large: bool) -> Context:
        """The transcript measures the messages. The tools are measured here, before a chat is kept for them."""
        try:
            if is_large:
                tools = {"role": "user", "content": json.dumps(call.tools, ensure_ascii=False)}
                if too_many := excessive_length(self._chat, [tools], self._config.max_episode_tokens):
                    return self._too_long(messages, too_many)
            chat = self._chat.with_tools(call.tools, expects_tools=any("tool_calls" in each for each in messages))
            return self._transcript.context(chat, call.tools, messages, chat.as_text(call.prefill))
        except UserError as error:
            raise Refusal(str(error), "messages") from error

    def _too_long(self, messages: list[Message], length: int) -> Context:
        return Context(
            chat=self._chat,
            tools=None,
            prefill="",
            parent=None,
            messages=messages,
            new_messages=messages,
            ids=[],
            length=length,
        )

    def _give_notices(self, call: Call, context: Context) -> None:
        if call.temperature not in (None, self._temperature) or call.top_p not in (None, self._config.top_p):
            self._chat.notice(
                "The agent asks for another temperature or top_p. The run's own hold, since the loss uses them."
            )
        if any(each["role"] == "tool" and has_unseen_part(each["content"]) for each in context.new_messages):
            self._chat.notice(
                "A tool's result held an image, audio or a file, and the model reads only text. It gets a note such as "
                "[image not shown]. In training, tools/unseen_results counts such results."
            )

    def _completion(self, call: Call, context: Context, recorded: RecordedTurn, reply: Reply) -> Completion:
        """What the client gets. It gets tool calls only if the reply is whole, and they are all well formed."""
        turn = recorded.turn
        if not recorded.cut_off_by:
            turn.calls = list(map(_without_result, reply.calls))
            if call.requires_call and not reply.calls:
                turn.calls = [refused(ParsedToolCall(), "The reply had to call a tool.")]
            if any(each.problem for each in reply.calls):
                self._chat.notice("The model wrote a tool call that cannot be read, so the client gets it as text.")
        has_usable_calls = not recorded.cut_off_by and all(each.name for each in reply.calls)
        calls = reply.calls if has_usable_calls else []
        if len(calls) > 1 and not call.parallel_calls:
            self._chat.notice("The agent has parallel calls turned off, so it gets only the first of a reply's calls.")
            calls = calls[:1]
        message = dataclasses.replace(reply, calls=calls).message()  # as the client will send it back
        if len(calls) < len(reply.calls):
            self._transcript.recognise(recorded, message)

        content, prefill = message["content"], call.prefill.lstrip()
        completion = Completion(
            thinking=reply.thinking,
            content=content.removeprefix(prefill if content.startswith(prefill) else prefill.rstrip()),
            calls=calls,
            finish=_finish(recorded, calls),
            prompt_tokens=turn.start,
            completion_tokens=turn.end - turn.start,
            stop_string=recorded.stop_string,
        )
        if calls:
            self._issued.add(completion.id, recorded, message, context)
        return completion


def _finish(recorded: RecordedTurn, calls: list[ParsedToolCall]) -> Finish:
    if recorded.cut_off_by:
        return "length"
    if calls:
        return "tool_calls"
    return "stop_string" if recorded.stop_string else "stop"


def _without_result(call: ParsedToolCall) -> ToolCall:
    return refused(call, call.problem) if call.problem else ToolCall(call.name, call.arguments, "", ok=False)
