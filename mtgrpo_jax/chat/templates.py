"""Chooses the chat template, and learns its habits by rendering tiny conversations."""

import functools
import json
import logging
import re
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from mtgrpo_jax.chat.formats import FORMATS, PROBE, CallFormat, Tool
from mtgrpo_jax.chat.replies import CALL, END_CALL, END_THINK, THINK, ParsedToolCall, Reply
from mtgrpo_jax.chat.tokens import Tokens
from mtgrpo_jax.episode import Message
from mtgrpo_jax.errors import UserError

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_MARK = PROBE.arguments["text"]
_QUESTION: Message = {"role": "user", "content": "?"}
_ANSWER: Message = {"role": "assistant", "content": _MARK}
_RESULT: Message = {"role": "tool", "name": PROBE.name, "content": "Probed."}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
_PROBE = {"name": PROBE.name, "description": "Probes.", "parameters": _PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _PROBE}]
_DEFAULT = "{{%- if {name} is not defined or {name} is none %}}{{%- set {name} = {value} %}}{{%- endif %}}\n"
_EARLIER_DEFAULT = re.compile(r"\A\{%- if (\w+) is not defined or \1 is none %\}\{%- set \1 = \S+ %\}\{%- endif %\}\n")


Notice = Callable[[str, int], None]  # takes a text and its level


class Markers(NamedTuple):
    """A template's tags that are no tokens of their own, such as `</tool_response>` in Qwen2.5."""

    everywhere: list[str]
    of_calls_and_results: list[str]


class Template:
    """The model's own template, or ours where it has none or where tools are needed and it ignores them."""

    def __init__(
        self, tokenizer: Any, tokens: Tokens, *, with_tools: bool, thinking: bool, today: date, notice: Notice
    ) -> None:
        self._tokenizer, self._thinking, self._today = tokenizer, thinking, today
        self._name = f"The chat template of {tokenizer.name_or_path or 'the model'}"
        self._tools = PROBE_TOOLS if with_tools else []
        self.source: str = tokenizer.get_chat_template(tools=self._tools or None) if tokenizer.chat_template else ""
        self._tokens, self.format = tokens, CallFormat()
        if not self.source or (with_tools and not self._shows_tools()):
            notice(f"{self._name} {'ignores tools' if self.source else 'is missing'}, so ours is used.", logging.INFO)
            self.source = _fallback(tokenizer, tokens, notice)
        self.format = (self._fitting("") or CallFormat)()  # the one that applies even without tools
        self.source = self.format.as_served(self.source)

        before, _, after = self.render([_QUESTION, _ANSWER, _QUESTION], self._tools).partition(_MARK)
        self.stop = max((token for token in tokens.controls if after.lstrip().startswith(token)), key=len, default="")
        if not self.stop:
            raise UserError(f"{self._name} ends an assistant message with no special token, so sampling cannot stop.")

        header = self.render([_QUESTION], self._tools).rpartition("?")[2]
        opening = before.rpartition("?")[2].partition(THINK)[0].rstrip()
        if not header.startswith(opening.removesuffix(self.format.answer_header)):
            raise UserError(f"{self._name} opens a reply with {opening!r}, a form that cannot be read back.")
        self.opens_thinking = THINK in header and END_THINK not in header
        self.closes_thinking = END_THINK in header
        self.has_thinking_switch = self.render([_QUESTION], [], True) != self.render([_QUESTION], [], False)

    def render(self, messages: list[Message], tools: list[Tool], thinking: bool | None = None) -> str:
        """The conversation and the header of the next assistant message."""
        messages = [
            self._history_format.with_parallel_calls(message) if len(message.get("tool_calls") or ()) > 1 else message
            for message in messages
        ]
        arguments = self.format.template_arguments(messages, tools)
        arguments |= self.format.thinking_switch(self._thinking if thinking is None else thinking)
        try:
            return self._tokenizer.apply_chat_template(
                **arguments, chat_template=_dated(self.source, self._today), add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"{self._name} failed: {type(error).__name__}: {error}") from error

    def for_export(self) -> str:
        """The template, with this run's choice as the default of its switch for thinking. A caller's choice wins."""
        if not self.has_thinking_switch:
            return self.source
        ((name, value),) = self.format.thinking_switch(self._thinking).items()
        default = _DEFAULT.format(name=name, value=json.dumps(value))
        return default + _EARLIER_DEFAULT.sub("", self.source)  # the base may be an export itself

    def after_reply(self, messages: list[Message]) -> str:
        """What the template writes from an assistant's stop token, through `messages`, to the next header.

        A stand-in takes the place of the history, so the cost is that of the new messages alone.
        """
        return self.format.after_reply(self._after_stand_in, messages)

    def call_form(self, tools: Sequence[Tool] = ()) -> CallFormat:
        """The format in which this template writes calls."""
        if not self._shows_tools():
            raise UserError(f"{self._name} has no place for tools. A run with tools.servers uses one that has.")
        before, _, after = self.render([_QUESTION, _calling(PROBE.name), _RESULT], PROBE_TOOLS).partition(_MARK)
        if "Probed." not in after:
            raise UserError(f"{self._name} lists tools, but leaves out their calls or their results.")
        written = before.rpartition("?")[2] + _MARK + after.partition(self.stop)[0]
        if not (found := self._fitting(written)):
            raise UserError(f"{self._name} writes tool calls in neither Qwen's form nor Llama 3's, but as {written!r}.")
        form = found(tools)
        form.follow(lambda reply: self.render([_QUESTION, reply], PROBE_TOOLS).rpartition("?")[2])
        return form

    @functools.cached_property
    def _history_format(self) -> CallFormat:
        """The format of calls in a history. A run without tools may have a template whose calls we cannot read."""
        try:
            return self.call_form()
        except UserError:
            return self.format

    @functools.cached_property
    def markers(self) -> Markers:
        text = self.render([_QUESTION, _calling(PROBE.name), _RESULT], PROBE_TOOLS)
        tags = sorted(set(_TAG.findall(text)) - self._tokens.controls.keys())
        # Tags such as </parameter> mean nothing outside a call, so a result may hold them.
        exchange = re.sub(f"(?s){CALL}.*{END_CALL}", CALL + END_CALL, text.rpartition("?")[2])
        return Markers(tags, [tag for tag in tags if tag in exchange])

    def _fitting(self, written: str) -> type[CallFormat] | None:
        return next((each for each in FORMATS if each(PROBE_TOOLS).fits(self.source, self._tokens, written)), None)

    def _after_stand_in(self, messages: list[Message]) -> str:
        reply = _calling(messages[0].get("name") or "unknown") if messages[0]["role"] == "tool" else _ANSWER
        after = self.render([_QUESTION, reply, *messages], self._tools).partition(_MARK)[2]
        return re.split("|".join(map(re.escape, (self.stop, *self.format.stops))), after, maxsplit=1)[-1]

    def _shows_tools(self) -> bool:
        return "Probes." in self.render([_QUESTION], PROBE_TOOLS)


@functools.lru_cache(16)
def _dated(source: str, today: date) -> str:
    """The templates of Llama 3.2 and gpt-oss read the clock, and the latter has no setting for the date."""
    return _CLOCK.sub(lambda found: json.dumps(today.strftime(found[2])), source)


def _calling(name: str) -> Message:
    return Reply("", "", "", [ParsedToolCall(name, PROBE.arguments)]).message()


def _fallback(tokenizer: Any, tokens: Tokens, notice: Notice) -> str:
    """Our template, in the markers that this tokenizer has. It stands alone, so the export can carry it."""
    bos = tokenizer.bos_token or ""
    if {"<|im_start|>", "<|im_end|>"} <= tokens.controls.keys():
        markers = ["", "<|im_start|>", "\n", "<|im_end|>", "\n"]
    elif {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"} <= tokens.controls.keys():
        markers = [bos, "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", ""]
    elif tokenizer.eos_token:
        markers = [bos, "### ", "\n", tokenizer.eos_token, "\n"]
        notice(
            f"{tokenizer.name_or_path or 'The model'} has no chat template for this run and no known chat tokens, so "
            "messages get plain '### role' headers. The model has not seen that format: teach it with sft.data.",
            logging.WARNING,
        )
    else:
        raise UserError(f"The tokenizer of {tokenizer.name_or_path} has neither a chat template nor an eos token.")
    body = Path(__file__).with_name("fallback.jinja").read_text(encoding="utf-8")
    return f"{{%- set first, before, after, stop, between = {json.dumps(markers, ensure_ascii=False)} %}}\n{body}"
