"""The tool calls that an agent was given. Its later requests bring them back, and with them their results."""

import dataclasses
import json
from typing import Any

from mtgrpo_jax.agents.endpoint.calls import OWN_CALL_ID, Call
from mtgrpo_jax.agents.endpoint.essence import calls_of
from mtgrpo_jax.agents.endpoint.repeats import repeated_count
from mtgrpo_jax.agents.endpoint.verdicts import fits_schema, worked
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.episode import Message
from mtgrpo_jax.rollout.transcript import Context, RecordedTurn

_CLIENTS_WITH_KNOWN_ERRORS = ("pydantic-ai/",)  # by User-Agent
_OBSERVATION = "Observation:\n"  # smolagents puts it before results, and never before an error


@dataclasses.dataclass(eq=False)
class _IssuedReply:
    recorded: RecordedTurn
    message: Message  # as the client got it
    schemas: dict[str, Any]  # of the tools that were offered, by name
    waiting: set[int]  # the calls that have no result yet
    asked: list[Message]  # the messages that it replied to, while any call is waiting
    echoes: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)  # each call as it first came back

    def function(self, index: int) -> dict[str, Any]:
        return self.message["tool_calls"][index]["function"]

    def is_valid(self, index: int) -> bool:
        function = self.function(index)
        return function["name"] in self.schemas and fits_schema(function["arguments"], self.schemas[function["name"]])

    def change_call(self, index: int, **changes: Any) -> None:
        calls = self.recorded.turn.calls
        calls[index] = dataclasses.replace(calls[index], **changes)


class IssuedCalls:
    """`error_pattern` is `env.agent_tool_error`."""

    def __init__(self, error_pattern: str) -> None:
        self._error_pattern = error_pattern
        self._replies: dict[str, _IssuedReply] = {}  # by id
        self._waiting: list[_IssuedReply] = []
        self._schemas: dict[str, Any] = {}
        self._chat_of_schemas: Chat | None = None
        self._last_given: list[Message] = []  # to `as_issued`
        self._last_restored: list[Message] = []

    def add(self, reply_id: str, recorded: RecordedTurn, message: Message, context: Context) -> None:
        if context.chat is not self._chat_of_schemas:  # each set of tools has a chat of its own
            functions = (tool["function"] for tool in context.tools or ())
            self._schemas = {function["name"]: function["parameters"] for function in functions}
            self._chat_of_schemas = context.chat
        waiting = set(range(len(message["tool_calls"])))
        self._replies[reply_id] = _IssuedReply(recorded, message, self._schemas, waiting, context.messages)
        self._waiting.append(self._replies[reply_id])

    def as_issued(self, messages: list[Message]) -> list[Message]:
        """A call's messages for the template: without ids and marks, and with our tool calls as they were sampled."""
        restored = self._last_restored[: repeated_count(messages, self._last_given)]
        for message in messages[len(restored) :]:
            if message["role"] == "tool":
                reply, index = self._find(message)
                name = reply.function(index)["name"] if reply else message["name"]
                message = {"role": "tool", "name": name, "content": message["content"]}
            elif "tool_calls" in message:
                message = message | {"tool_calls": list(map(self._call_as_issued, message["tool_calls"]))}
            restored.append(message)
        self._last_given, self._last_restored = messages, restored
        return restored

    def note_results(self, call: Call, context: Context) -> None:
        """Gives earlier turns the results of their tool calls, as far as this request holds them."""
        first = len(call.messages) - len(context.new_messages) - 1 if context.parent else 0
        end = len(call.messages)
        for at in reversed(range(first, end)):
            if not self._waiting:
                return
            if (message := call.messages[at])["role"] == "assistant":
                following, end = call.messages[at + 1 : end], at
                if "tool_calls" in message:
                    self._note_tool_messages(call, message, following, context.parent)
                elif following:
                    self._note_quoted_calls(message["content"], following[0]["content"])
        if self._waiting:
            self._note_rejection(self._waiting[-1], context.messages)

    def accept_finishing_calls(self, last: RecordedTurn) -> None:
        """The agent has ended by itself, so a call such as `final_answer` has not failed, though it got no result.

        A sub-agent's comes before the `last` turn. It is known by a tool that never gave a result.
        """
        turns = (reply.recorded.turn for reply in self._replies.values())
        answered = {call.name for turn in turns if turn.ran_calls for call in turn.calls}
        for reply in self._waiting:
            for index in reply.waiting:
                call = reply.recorded.turn.calls[index]
                if not call.result and (reply.recorded is last or call.name not in answered) and reply.is_valid(index):
                    reply.change_call(index, ok=True, confirmed=False)

    def _find(self, piece: dict[str, Any]) -> tuple[_IssuedReply | None, int]:
        """The reply and the place in it of the call that a call or a result names by its id."""
        reply_id, index = piece.get("id", ("", 0))
        reply = self._replies.get(reply_id)
        return reply if reply and index < len(reply.message["tool_calls"]) else None, index

    def _call_as_issued(self, call: dict[str, Any]) -> dict[str, Any]:
        """Clients fill in defaults and tidy arguments. But one that shortens an old call is making room, as it may."""
        function = call["function"]
        reply, index = self._find(call)
        if reply:
            echo = reply.echoes.setdefault(index, function)
            if function == echo or len(json.dumps(function)) >= len(json.dumps(echo)):
                return reply.message["tool_calls"][index]
        return {"type": "function", "function": function}

    def _note_tool_messages(
        self, call: Call, message: Message, following: list[Message], parent: RecordedTurn | None
    ) -> None:
        """If the client gave the calls ids of its own, they go to the parent, or else to the last reply like this."""
        results = [each for each in following if each["role"] == "tool"]
        if any("id" in result for result in results):
            found = list(map(self._find, results))
        else:
            calls = calls_of(message)
            alike = [reply for reply in self._waiting if calls_of(reply.message) == calls]
            alike = [reply for reply in alike if parent in (None, reply.recorded)]
            found = [(reply, index) for reply in alike[-1:] for index in range(len(results))]
        has_known_errors = call.client.startswith(_CLIENTS_WITH_KNOWN_ERRORS)
        for (reply, index), result in zip(found, results, strict=False):
            if not (reply and index in reply.waiting):
                continue
            if call.marks_errors or "is_error" in result:
                verdict: bool | None = not result.get("is_error")
            else:
                verdict = worked(result["content"], self._error_pattern, has_known_errors=has_known_errors)
            self._answer(reply, index, result["content"], verdict)

    def _note_quoted_calls(self, said: str, answer: str) -> None:
        """smolagents writes the calls with their ids into the assistant's text, and all results into the user's."""
        found = [self._find({"id": (reply_id, int(index))}) for reply_id, index in OWN_CALL_ID.findall(said)]
        text = answer.removeprefix(_OBSERVATION)
        lines = text.split("\n", len(found))
        for (reply, index), result in zip(
            found, lines if len(lines) == len(found) else [text] * len(found), strict=True
        ):
            if reply and index in reply.waiting:
                self._answer(reply, index, result, worked(result, self._error_pattern, has_known_errors=text != answer))

    def _note_rejection(self, reply: _IssuedReply, messages: list[Message]) -> None:
        """Some agents leave a failed reply out of their history, and add the error to the request that it answered.

        The calls go on waiting, since a side question looks the same.
        """
        *before, last = reply.asked
        added = messages[len(before) :]
        if reply.recorded.turn.ran_calls or not added or any("tool_calls" in each for each in added):
            return
        if added[0]["content"].startswith(last["content"]) and messages[: len(before)] == before:
            texts = [added[0]["content"].removeprefix(last["content"])]
            texts += [each["content"] for each in added[1:] if each["role"] == "user"]
            for index in reply.waiting:
                if not reply.recorded.turn.calls[index].result:
                    reply.change_call(index, result="\n".join(texts).strip())

    def _answer(self, reply: _IssuedReply, index: int, result: str, verdict: bool | None) -> None:
        ok = verdict is not False and reply.is_valid(index)
        reply.change_call(index, result=result, ok=ok, confirmed=verdict is not None or not ok)
        reply.recorded.turn.ran_calls = True
        reply.waiting.remove(index)
        if not reply.waiting:
            reply.asked = []
            self._waiting.remove(reply)
