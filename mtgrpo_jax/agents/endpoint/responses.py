"""OpenAI's /v1/responses."""

import json
from collections.abc import Iterator
from typing import Any

from mtgrpo_jax.agents.endpoint.calls import Call, Refusal, call_id
from mtgrpo_jax.agents.endpoint.exchange import MAX_REQUEST_BYTES, Answer, Exchange, Json, Role, event, refuse_format
from mtgrpo_jax.agents.endpoint.fields import Fields
from mtgrpo_jax.agents.endpoint.history import History
from mtgrpo_jax.agents.endpoint.namespaces import FlatTools
from mtgrpo_jax.agents.endpoint.parts import add_message, text_of, text_of_result

_UNSUPPORTED = {
    "conversation": "is not supported, since no conversations are stored. Use previous_response_id.",
    "prompt": "names a stored prompt, which is not supported. Use instructions.",
    "background": "is not supported: a response is returned when it is complete.",
}
_NOT_FOUND = "was not found. Only what this key got with store left on is kept, and the oldest goes when that is full."


class Response(Exchange):
    def read(self) -> Call:
        body, history = self.body, History()
        for name, problem in _UNSUPPORTED.items():
            if body.get(name, str | dict | bool, default=None):
                raise body.refusal(name, problem)
        refuse_format(text := body.object("text", {}), "format")
        self.notice_unused(text)
        self._stores = body.get("store", bool, default=True)
        self._summarises = bool(Fields(body.values.get("reasoning") or {}, "reasoning").values.get("summary"))
        self._tools = self._read_tools(FlatTools)
        history.say("system", instructions := body.get("instructions", str, default=""))
        items = [*self._earlier_items(), *self._new_items()]
        self._conversation = [item.values for item in items]
        setting = (instructions, self._tools if self._tools.has_namespaces else None)
        history = self._read_history(history, self._conversation, lambda start: items[start:], self._add, setting)
        return self._call(history.messages(), self._chosen_for_openai(self._tools.tools), "max_output_tokens", "stop")

    def _earlier_items(self) -> list[Fields]:
        if not (previous := self.body.get("previous_response_id", str, default="")):
            return []
        if (stored := self.store.conversation(previous)) is None:
            raise self.body.refusal("previous_response_id", _NOT_FOUND)
        items = self._from_store(stored, self.store.items_if_last(previous))
        return [Fields(item, "the previous response's item") for item in items]

    def _new_items(self) -> Iterator[Fields]:
        if isinstance(given := self.body.get("input", str | list, default=[]), str):
            yield Fields({"role": "user", "content": given})
            return
        for item in self.body.objects("input", []):
            if _type_of(item) != "item_reference":
                yield item
            elif stored := self.store.item(item.get("id", str)):
                yield Fields(self._from_store(stored), item.place)
            else:
                raise item.refusal("id", _NOT_FOUND)

    def _from_store(self, text: str, parsed: Any = None) -> Any:
        """Stored items count towards the request's size, since a short request could name a long one many times."""
        self._size += len(text)
        if self._size > MAX_REQUEST_BYTES:
            raise Refusal(f"A request may have at most {MAX_REQUEST_BYTES >> 20} MiB, with the items that it names.")
        return parsed or json.loads(text)

    def _add(self, history: History, item: Fields) -> None:
        match _type_of(item):
            case "message":
                add_message(history, item.get("role", Role), item)
            case "reasoning":
                history.think(text_of(item, "content") or text_of(item, "summary"))
            case "function_call":
                history.call(item.get("call_id", str), self._tools.shown_name(item), self._arguments(item))
            case "function_call_output":
                is_error = item.get("is_error", bool, default=None)
                history.result(item, "call_id", text_of_result(item, "output"), is_error=is_error)
            case kind:
                raise item.refusal(
                    "type", f"is {kind!r:.60}. Only messages, reasoning and function calls are supported."
                )

    def reply(self, answer: Answer) -> Json:
        completion, given = answer.completion, self.body.values
        is_cut = completion.finish == "length"
        status, output = "incomplete" if is_cut else "completed", list[Json]()
        if thinking := completion.thinking:
            summary = [{"type": "summary_text", "text": thinking}] if self._summarises else []
            content: list[Json] = [{"type": "reasoning_text", "text": thinking}]
            output.append({"id": f"rs_{answer.id}", "type": "reasoning", "summary": summary, "content": content})
        if completion.content or not completion.calls:
            content = [{"type": "output_text", "text": completion.content, "annotations": [], "logprobs": []}]
            output.append(
                {"id": f"msg_{answer.id}", "type": "message", "role": "assistant", "status": status, "content": content}
            )
        output += [
            {
                "id": call_id("fc", answer.id, index),
                "type": "function_call",
                "status": "completed",
                "call_id": call_id("call", answer.id, index),
                **self._tools.naming(call.name),
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            }
            for index, call in enumerate(completion.calls)
        ]
        if self._stores:
            self.store.add(f"resp_{answer.id}", self._conversation, output)
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": answer.created,
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "parallel_tool_calls": self.parallel_calls,
            "tool_choice": given.get("tool_choice") or "auto",
            "tools": given.get("tools") or [],
            **{name: given.get(name) for name in ("instructions", "max_output_tokens", "metadata")},
            "previous_response_id": given.get("previous_response_id"),
            "usage": {
                "input_tokens": completion.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": completion.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": completion.prompt_tokens + completion.completion_tokens,
            },
        }

    def events(self, reply: Json) -> Iterator[bytes]:
        started: Json = reply | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[tuple[str, Json]] = [("created", {"response": started}), ("in_progress", {"response": started})]
        for index, item in enumerate(reply["output"]):
            empty = {"status": "in_progress", "content": [], "summary": [], "arguments": ""}
            at = {"output_index": index}
            events.append(("output_item.added", at | {"item": {key: empty.get(key, item[key]) for key in item}}))
            events += [(name, at | {"item_id": item["id"]} | data) for name, data in _item_events(item)]
            events.append(("output_item.done", at | {"item": item}))
        for number, (name, data) in enumerate([*events, (reply["status"], {"response": reply})]):
            yield event({"type": f"response.{name}", "sequence_number": number} | data, f"response.{name}")

    def error_event(self, status: int, error: Exception) -> bytes:
        """The SDK raises for the nested `error`, and the documented event has the same fields at the top."""
        body = self.error(status, error)
        return event(body["error"] | body | {"type": "error", "sequence_number": 0}, "error")


def _type_of(item: Fields) -> str:
    is_reference = "id" in item.values and "role" not in item.values
    return item.get("type", str, default="item_reference" if is_reference else "message")


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if "arguments" in item:
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}
    for part in (*item.get("summary", ()), *item.get("content", ())):
        at: Json = {"content_index": 0, "logprobs": []} if "logprobs" in part else {"content_index": 0}
        holder, kind = "content_part", part["type"]
        if kind == "summary_text":
            at, holder, kind = {"summary_index": 0}, "reasoning_summary_part", "reasoning_summary_text"
        yield f"{holder}.added", at | {"part": part | {"text": ""}}
        yield f"{kind}.delta", at | {"delta": part["text"]}
        yield f"{kind}.done", at | {"text": part["text"]}
        yield f"{holder}.done", at | {"part": part}
