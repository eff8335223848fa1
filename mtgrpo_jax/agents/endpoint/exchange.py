"""What the providers' forms of a request and its reply have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, PositiveInt
from pydantic_core import to_json

from mtgrpo_jax.agents.endpoint.calls import Call, Completion, ContextTooLong, Refusal
from mtgrpo_jax.agents.endpoint.fields import Fields, parse_json
from mtgrpo_jax.agents.endpoint.history import History
from mtgrpo_jax.agents.endpoint.repeats import Checkpoint, Repeats, repeated_count
from mtgrpo_jax.agents.endpoint.store import ResponseStore
from mtgrpo_jax.episode import Message

Json = dict[str, Any]
T = TypeVar("T")

MAX_REQUEST_BYTES = 16 * 2**20
MAX_TOOLS, MAX_STOPS = 1024, 64
_UNSETTLED_ITEMS = 2  # at the end of a history; Claude Code moves its marks for caching on from them

Role = Literal["system", "developer", "user", "assistant"]
_Temperature = Annotated[float, Field(ge=0, le=2)]
_TopP = Annotated[float, Field(ge=0, le=1)]
_Stops = str | Annotated[list[str], Field(max_length=MAX_STOPS)]
_ToolName = Annotated[str, Field(pattern=r"^\S+$")]

# These concern a provider's billing, caching, logging or streaming, and could not change what a model writes.
_HARMLESS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream_options", "include"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "inference_geo"),
}
_NEUTRAL = {  # the values with which a field asks for nothing
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "min_p"), 0),
    **{"repetition_penalty": 1, "truncation": "disabled", "verbosity": "medium"},
}
_THINKING = {"reasoning", "reasoning_effort", "thinking", "effort", "chat_template_kwargs"}
_VLLM_CONSTRAINTS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_OFF_POLICY = "The reply would not be the model's own choice, which training needs."


@dataclass(frozen=True)
class Answer:
    """All that a retry needs to get the same reply."""

    completion: Completion
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def id(self) -> str:
        return self.completion.id


class Exchange(ABC):
    """One request in a provider's form, which gives `call`, and the writing of its reply. Errors are OpenAI's."""

    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    marks_errors: ClassVar[bool] = False

    def __init__(
        self,
        raw: bytes,
        model_name: str,
        store: ResponseStore,
        notice: Callable[[str], None],
        client: str = "",
        repeats: Repeats | None = None,
    ) -> None:
        self.model_name, self.store, self.notice = model_name, store, notice
        self._client = client
        self._size = len(raw)
        self._requires_call = False
        self._repeats = repeats or Repeats()
        self.body = body = Fields(self._request_in(raw))
        self.stream: bool = body.get("stream", bool, default=False)
        self.parallel_calls = True
        if body.get("n", PositiveInt, default=1) > 1:
            raise body.refusal("n", "above 1 is not supported: each reply is a turn. Make one call for each.")
        for name in _VLLM_CONSTRAINTS:
            if body.values.get(name):
                raise body.refusal(name, f"constrains the reply, which is not supported. {_OFF_POLICY}")
        self.call = self.read()
        self.notice_unused(body)

    @abstractmethod
    def read(self) -> Call: ...

    @abstractmethod
    def reply(self, answer: Answer) -> Json: ...

    @abstractmethod
    def events(self, reply: Json) -> Iterator[bytes]:
        """A whole reply as the provider would have streamed it."""

    @classmethod
    def error(cls, status: int, error: Exception) -> Json:
        """The body of an error. For a context that is too long, it has each phrase by which clients know to compact."""
        message, code = str(error), {401: "invalid_api_key", 413: "request_too_large"}.get(status)
        if isinstance(error, ContextTooLong):
            code = "context_length_exceeded"
            message = (
                f"This model's maximum context length is {error.limit} tokens. However, your messages resulted in "
                f"{error.tokens} tokens. Your input exceeds the context window of this model ({code}). {error}"
            )
        elif (param := getattr(error, "param", None)) == "previous_response_id":
            code = f"{param.removesuffix('_id')}_not_found"
        kind = "invalid_request_error" if isinstance(error, Refusal) else "server_error"
        return {"error": {"message": message, "type": kind, "param": getattr(error, "param", None), "code": code}}

    def error_event(self, status: int, error: Exception) -> bytes:
        """For a stream whose status has been sent already."""
        return event(self.error(status, error))

    def notice_unused(self, fields: Fields) -> None:
        for name, value in fields.values.items():
            if name not in fields.asked and name not in _HARMLESS and value not in (None, [], {}, _NEUTRAL.get(name)):
                hint = " Only the setting rollout.thinking decides how it thinks." if name in _THINKING else ""
                self.notice(f"The request field {name!r:.60} has no effect on the model.{hint}")

    def _request_in(self, raw: bytes) -> Any:
        if request := self._repeats.read(raw, lambda text, depth: self._parsed(text, "The request", depth)):
            return request
        try:
            return self._parsed(raw.decode("utf-8-sig"), "The request")
        except UnicodeDecodeError:
            raise Refusal("The request is not UTF-8.") from None

    def _read_tools(self, read: Callable[[Iterator[Fields]], T]) -> T:
        """Returns what `read` makes of the request's tools, which it sees only if they are new."""
        given = self.body.objects("tools", [])
        made = self._repeats.made_of(self.body.values.get("tools"))
        if type(self) not in made:
            made[type(self)] = read(given)
        return made[type(self)]

    def _read_history(
        self,
        history: History,
        items: Sequence[Any],
        items_from: Callable[[int], Iterable[Fields]],
        add: Callable[[History, Fields], None],
        setting: Hashable = None,
    ) -> History:
        """Adds the items to `history`, or only the new ones to the history of the request before.

        `setting` is all that decides the result beside the items, such as a system prompt that `history` has already.
        """
        repeats, start, setting = self._repeats, 0, (type(self), setting)
        earlier, repeats.checkpoint = repeats.checkpoint, None
        if earlier and earlier.setting == setting and repeated_count(earlier.items, items) == len(earlier.items):
            history, start = earlier.history, len(earlier.items)
        for count, item in enumerate(items_from(start), start):
            if count == len(items) - _UNSETTLED_ITEMS:
                repeats.checkpoint = Checkpoint(setting, items[:count], history.copy())
            add(history, item)
        return history

    def _read_messages(self, history: History, add: Callable[[History, Fields], None], system: str = "") -> History:
        body = self.body
        items = body.get("messages", list)
        return self._read_history(history, items, lambda start: body.objects("messages", start=start), add, system)

    def _call(self, messages: list[Message], tools: list[Json], max_tokens: str, stop: str, prefill: str = "") -> Call:
        """Adds the settings for sampling. `max_tokens` and `stop` are this provider's names for those fields."""
        body = self.body
        if len(tools) > MAX_TOOLS:
            raise body.refusal("tools", f"may hold at most {MAX_TOOLS} tools.")
        stops = body.get(stop, _Stops, default=[])
        return Call(
            messages=messages,
            tools=tools,
            max_tokens=body.get(max_tokens, PositiveInt, default=None),
            stop=(stops,) if isinstance(stops, str) else tuple(stops),
            prefill=prefill,
            temperature=body.get("temperature", _Temperature, default=None),
            top_p=body.get("top_p", _TopP, default=None),
            parallel_calls=self.parallel_calls,
            requires_call=self._requires_call,
            marks_errors=self.marks_errors,
            client=self._client,
            size=self._size,
        )

    def _chosen_for_openai(self, tools: list[Json]) -> list[Json]:
        """Those of the tools that the model may call."""
        body = self.body
        self.parallel_calls = body.get("parallel_tool_calls", bool, default=True)
        choice = body.get("tool_choice", str | dict, default="auto")
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = _inner(body.object("tool_choice"), "allowed_tools")
            names = {_inner(each, "function").get("name", str) for each in allowed.objects("tools")}
            tools = [each for each in tools if each["function"]["name"] in names]
            choice = allowed.get("mode", str, default="auto")
        return self._chosen(tools, choice)

    def _chosen(self, tools: list[Json], choice: Any) -> list[Json]:
        """Applies `tool_choice`. A model that must call no tool is shown none, so its reply stays its own choice."""
        if choice not in ("auto", "none", "required", "any"):  # any is Anthropic's word for required
            raise self.body.refusal(
                "tool_choice", f"must leave the model a choice of tools. A forced tool is not supported. {_OFF_POLICY}"
            )
        self._requires_call = bool(tools) and choice in ("required", "any")
        return [] if choice == "none" else tools

    def _arguments(self, call: Fields) -> Json:
        arguments = call.get("arguments", str | dict, default="")
        if isinstance(arguments, str):
            arguments = self._parsed(arguments.strip() or "{}", f"{call.place}.arguments")
        if not isinstance(arguments, dict):
            raise call.refusal("arguments", "must hold a JSON object.")
        return arguments

    def _parsed(self, text: str, place: str, depth: int = 0) -> Any:
        value, mended = parse_json(text, place, depth)
        if mended:
            self.notice("A request held half a surrogate pair, as from an emoji cut in two. The model sees U+FFFD.")
        return value


def openai_tool(fields: Fields) -> Json:
    if (kind := fields.get("type", str, default="function")) != "function":
        raise unsupported_tool(fields, kind)
    return tool(_inner(fields, "function"), "parameters")


def _inner(fields: Fields, kind: str) -> Fields:
    """Chat completions nest a tool under "function", and responses do not."""
    return fields.object(kind) if kind in fields.values else fields


def tool(function: Fields, schema: str) -> Json:
    """The form in which our own loop shows a tool. `strict` is left out, since SDKs set it unasked."""
    name = function.get("name", _ToolName)
    parameters = function.get(schema, dict, default=None) or {"type": "object", "properties": {}}
    description = function.get("description", str, default="")
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def unsupported_tool(fields: Fields, kind: str) -> Refusal:
    return fields.refusal(
        "type",
        f"is {kind!r:.60}. Only function tools with a JSON schema are supported, and no hosted or built-in ones.",
    )


def refuse_format(owner: Fields, name: str) -> None:
    if owner.object(name, {}).get("type", str, default="text") != "text":
        raise owner.refusal(
            name, f"asks for a JSON schema or JSON mode, which is not supported. {_OFF_POLICY} Ask in the prompt."
        )


def event(data: Json, name: str = "") -> bytes:
    """One server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: %b\n\n" % as_json(data)


def as_json(data: Json) -> bytes:
    """In ASCII, since some clients split a stream at any of Unicode's line ends."""
    return to_json(data, ensure_ascii=True)
