"""OpenAI's /v1/chat/completions."""

import json
from collections.abc import Iterator
from typing import Literal

from mtgrpo_jax.agents.endpoint.calls import Call, call_id
from mtgrpo_jax.agents.endpoint.exchange import Answer, Exchange, Json, Role, event, openai_tool, refuse_format
from mtgrpo_jax.agents.endpoint.fields import Fields
from mtgrpo_jax.agents.endpoint.history import History
from mtgrpo_jax.agents.endpoint.parts import add_message, text_of, text_of_result

_Role = Literal[Role, "tool"]
_UNSUPPORTED = {
    "audio": "is not supported: the model writes only text.",
    "web_search_options": "asks for a hosted tool, which is not supported.",
    "functions": "is the deprecated form of tools, and is not supported. Use tools.",
    "function_call": "is the deprecated form of tool_choice and tool_calls, and is not supported.",
}


class ChatCompletion(Exchange):
    def read(self) -> Call:
        body = self.body
        _refuse_unsupported(body)
        refuse_format(body, "response_format")
        if body.get("modalities", list, default=[]) not in ([], ["text"]):
            raise body.refusal("modalities", "may only be text: the model writes no audio.")
        self._streams_usage = body.object("stream_options", {}).get("include_usage", bool, default=False)
        history = self._read_messages(History(), self._add)
        prefill = ""
        if body.get("continue_final_message", bool, default=False):  # vLLM's way to ask for a prefill
            prefill = history.take_prefill()
            body.asked.add("add_generation_prompt")
        limit = "max_tokens" if body.values.get("max_completion_tokens") is None else "max_completion_tokens"
        tools = self._chosen_for_openai(self._read_tools(lambda given: list(map(openai_tool, given))))
        return self._call(history.messages(), tools, limit, "stop", prefill)

    def _add(self, history: History, message: Fields) -> None:
        if (role := message.get("role", _Role)) == "tool":
            is_qwen_agents = message.values.get("tool_call_id") is None and "id" in message.values
            text, is_error = text_of_result(message, "content"), message.get("is_error", bool, default=None)
            history.result(message, "id" if is_qwen_agents else "tool_call_id", text, is_error=is_error)
            return
        if role != "assistant" or not message.values.get("tool_calls") or text_of(message, "content"):
            add_message(history, role, message)
        if role == "assistant":
            _refuse_unsupported(message)
            history.think(text_of(message, "reasoning_content") or text_of(message, "reasoning"))
            for call in message.objects("tool_calls", []):
                function = call.object("function")
                history.call(call.get("id", str), function.get("name", str), self._arguments(function))

    def reply(self, answer: Answer) -> Json:
        completion = answer.completion
        message: Json = {"role": "assistant", "content": completion.content, "refusal": None}
        if completion.thinking:
            message["reasoning_content"] = completion.thinking
        if completion.calls:
            message["content"] = completion.content or None
            message["tool_calls"] = [
                {
                    "id": call_id("call", answer.id, index),
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
                }
                for index, call in enumerate(completion.calls)
            ]
        finish = "stop" if completion.finish == "stop_string" else completion.finish
        return {
            "id": f"chatcmpl-{answer.id}",
            "object": "chat.completion",
            "created": answer.created,
            "model": self.model_name,
            "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": completion.prompt_tokens,
                "completion_tokens": completion.completion_tokens,
                "total_tokens": completion.prompt_tokens + completion.completion_tokens,
            },
        }

    def events(self, reply: Json) -> Iterator[bytes]:
        head = {name: reply[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        (choice,) = reply["choices"]
        message = choice["message"]

        def chunk(delta: Json, finish: str | None = None) -> bytes:
            return event(head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]})

        yield chunk({"role": "assistant", "content": None if message["content"] is None else ""})
        yield from (chunk({name: message[name]}) for name in ("reasoning_content", "content") if message.get(name))
        for index, call in enumerate(message.get("tool_calls", ())):
            yield chunk({"tool_calls": [{"index": index, **call}]})
        yield chunk({}, choice["finish_reason"])
        if self._streams_usage:
            yield event(head | {"choices": [], "usage": reply["usage"]})
        yield b"data: [DONE]\n\n"


def _refuse_unsupported(fields: Fields) -> None:
    for name, problem in _UNSUPPORTED.items():
        if fields.values.get(name) not in (None, []):
            raise fields.refusal(name, problem)
