"""Anthropic's /v1/messages, whose requests /v1/messages/count_tokens takes too."""

import json
from collections.abc import Iterator

from mtgrpo_jax.agents.endpoint.calls import Call, ContextTooLong, Refusal, call_id
from mtgrpo_jax.agents.endpoint.exchange import (
    Answer,
    Exchange,
    Json,
    Role,
    event,
    refuse_format,
    tool,
    unsupported_tool,
)
from mtgrpo_jax.agents.endpoint.fields import Fields
from mtgrpo_jax.agents.endpoint.history import History
from mtgrpo_jax.agents.endpoint.parts import add_parts, text_of, text_of_part, text_of_result

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "stop_string": "stop_sequence"}
_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}


class AnthropicMessage(Exchange):
    keep_alive = event({"type": "ping"}, "ping")
    marks_errors = True

    def read(self) -> Call:
        body, history = self.body, History(separator="")  # a prefill and its reply come back as two texts
        for name in ("mcp_servers", "container"):
            if body.values.get(name):
                raise body.refusal(name, "asks for hosted tools, which are not supported.")
        refuse_format(body, "output_format")
        refuse_format(output := body.object("output_config", {}), "format")
        self.notice_unused(output)
        thinking = Fields(body.values.get("thinking") or {}, "thinking").get("type", str, default="disabled")
        self._shows_thinking = thinking != "disabled"  # other clients expect the first block to be text
        history.say("system", system := text_of(body, "system"))
        history = self._read_messages(history, _add, system)
        prefill = history.take_prefill()
        return self._call(history.messages(), self._tools(), "max_tokens", "stop_sequences", prefill)

    def _tools(self) -> list[Json]:
        tools = self._read_tools(lambda given: list(map(_tool, given)))
        choice = self.body.object("tool_choice", {})
        self.parallel_calls = not choice.get("disable_parallel_tool_use", bool, default=False)
        return self._chosen(tools, choice.get("type", str, default="auto"))

    def reply(self, answer: Answer) -> Json:
        completion, content = answer.completion, list[Json]()
        if completion.thinking and self._shows_thinking:
            content.append({"type": "thinking", "thinking": completion.thinking, "signature": answer.id})
        if completion.content or not completion.calls:
            content.append({"type": "text", "text": completion.content})
        content += [
            {"type": "tool_use", "id": call_id("toolu", answer.id, index), "name": each.name, "input": each.arguments}
            for index, each in enumerate(completion.calls)
        ]
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": content,
            "stop_reason": _STOP_REASONS[completion.finish],
            "stop_sequence": completion.stop_string or None,
            "usage": {
                "input_tokens": completion.prompt_tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": 0,
                "output_tokens": completion.completion_tokens,
            },
        }

    def events(self, reply: Json) -> Iterator[bytes]:
        def named(name: str, **data: object) -> bytes:
            return event({"type": name, **data}, name)

        stop = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
        usage = reply["usage"] | {"output_tokens": 0}
        yield named("message_start", message=reply | dict.fromkeys(stop) | {"content": [], "usage": usage})
        for index, block in enumerate(reply["content"]):
            texts = {name: block[name] for name in ("thinking", "signature", "text") if name in block}
            empty: Json = dict.fromkeys(texts, "") or {"input": {}}
            deltas = [{"type": f"{name}_delta", name: text} for name, text in texts.items()]
            yield named("content_block_start", index=index, content_block=block | empty)
            for delta in deltas or [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]:
                yield named("content_block_delta", index=index, delta=delta)
            yield named("content_block_stop", index=index)
        yield named("message_delta", delta=stop, usage=reply["usage"])
        yield named("message_stop")

    @classmethod
    def error(cls, status: int, error: Exception) -> Json:
        message = str(error)
        if isinstance(error, ContextTooLong):
            message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {error}"
        kind = _ERRORS.get(status, "invalid_request_error" if isinstance(error, Refusal) else "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, status: int, error: Exception) -> bytes:
        return event(self.error(status, error), "error")


def _tool(fields: Fields) -> Json:
    if (kind := fields.get("type", str, default="custom")) != "custom":
        raise unsupported_tool(fields, kind)
    return tool(fields, "input_schema")


def _add(history: History, message: Fields) -> None:
    role = message.get("role", Role)
    if isinstance(content := message.get("content", str | list) or "", str):
        history.say(role, content)
        return
    parts = []
    for block in message.objects("content"):
        match role, block.get("type", str):
            case "assistant", "thinking":
                history.think(block.get("thinking", str))
            case "assistant", "redacted_thinking":
                pass  # only Anthropic can read it
            case "assistant", "tool_use":
                history.call(block.get("id", str), block.get("name", str), block.get("input", dict))
            case "assistant", _:
                history.say(role, text_of_part(block))
            case "user", "tool_result":
                is_error = block.get("is_error", bool, default=None)
                history.result(block, "tool_use_id", text_of_result(block, "content"), is_error=is_error)
            case _:
                parts.append(block)
    add_parts(history, role, parts)
