"""Token ids in, token ids out: the first prompt, what goes between turns, and what a sampled turn says."""

import functools
import itertools
import json
import logging
from collections.abc import Iterable
from datetime import date
from typing import Any

from mtgrpo_jax.chat.formats import CallFormat
from mtgrpo_jax.chat.replies import INLINE_TAGS, THINK, Reply, is_learnt, merged
from mtgrpo_jax.chat.templates import Template
from mtgrpo_jax.chat.tokens import Tokens
from mtgrpo_jax.episode import Conversation, Episode, Message, Task, Turn
from mtgrpo_jax.errors import UserError

logger = logging.getLogger(__name__)

_TOOL_SETS = 256  # whose chats are kept


class Chat:
    """A tokenizer's chat format, for one set of tools.

    `stop_ids` are the eos ids of the model's generation config. `today` is the date for templates that print one; it
    stays the same for the life of the chat, and a resumed run passes the day on which it began.
    `trains_head` says that SFT can teach tokens that the model has never written, which under LoRA it cannot.
    `expects_tools` chooses a template that can show calls even if there are no `tools`, as for a user's agent.
    """

    def __init__(
        self,
        tokenizer: Any,
        tools: list[dict[str, Any]],
        *,
        thinking: bool,
        stop_ids: Iterable[int] = (),
        today: date | None = None,
        trains_head: bool = False,
        expects_tools: bool = False,
        _maker: "Chat | None" = None,  # the chat that makes this one, and shares its notices and tokens with it
    ) -> None:
        self._tokens: Tokens = _maker._tokens if _maker else Tokens(tokenizer)
        tokens = self._tokens
        stop_ids, today = list(stop_ids), today or date.today()
        self._like = functools.partial(
            Chat, tokenizer, thinking=thinking, stop_ids=stop_ids, today=today, trains_head=trains_head
        )
        self._with_tools = functools.lru_cache(_TOOL_SETS)(self._for_tools)
        self._tool_texts: dict[tuple[int, ...], tuple[tuple[Any, ...], str]] = {}
        self._own_tools, self._expects_tools = json.dumps(tools), expects_tools
        self._notices: set[str] = _maker._notices if _maker else set()
        with_tools = expects_tools or bool(tools)
        self._template = template = Template(
            tokenizer, tokens, with_tools=with_tools, thinking=thinking, today=today, notice=self.notice
        )
        self._format = template.call_form(tools) if tools else template.format
        self._last_prompt: tuple[str, list[int]] = ("", [])  # the episodes of a group start one after another
        self._tools = self._defused_tools(tools)
        stops = {tokens.controls[stop] for stop in self._format.stops or [template.stop]}
        self.stop_ids = frozenset(stop_ids) - {tokens.controls[template.stop]} | stops
        self.end_of_turn = tokens.controls[template.stop]  # closes a turn that was cut off
        self.template = template.for_export()
        if thinking and not (template.has_thinking_switch or template.opens_thinking):
            self.notice("rollout.thinking=true has no effect: this model's chat template has no switch for thinking.")
        # A base model's generation config lacks the template's stop token, whose output row was never trained.
        own = [token for number in stop_ids if (token := tokens.decode([number])) in tokens.controls]
        self._base_stop = own[0] if own and not (trains_head or self._format.stops or template.stop in own) else ""

    def with_tools(self, tools: list[dict[str, Any]], *, expects_tools: bool = False) -> "Chat":
        """The same model's chat for other tools. One that has or expects tools passes its template on."""
        expects_tools |= self._expects_tools
        if (text := self._text_of(tools)) == self._own_tools and (tools or expects_tools == self._expects_tools):
            return self
        return self._with_tools(text, expects_tools or bool(self._tools))

    def _text_of(self, tools: list[dict[str, Any]]) -> str:
        """The tools as JSON. Nobody changes a schema, so the same objects have the same text as before."""
        key = tuple(map(id, tools))
        if not (known := self._tool_texts.get(key)):
            if len(self._tool_texts) >= _TOOL_SETS:
                self._tool_texts.clear()
            # The schemas are kept too, so that no other object gets one of their ids.
            known = self._tool_texts[key] = (tuple(tools), json.dumps(tools))
        return known[1]

    def _for_tools(self, tools: str, expects_tools: bool) -> "Chat":
        return self._like(json.loads(tools), expects_tools=expects_tools, _maker=self)

    def prompt(
        self, messages: list[Message], prefill: str = "", earlier: dict[str, list[int]] | None = None
    ) -> list[int]:
        """The first prompt, up to the assistant's header and any text that its first message starts with.

        A caller with many prompts that are much alike passes the same `earlier` for each, which saves tokenising.
        """
        key, ids = self._last_prompt
        if key != (asked := repr((messages, prefill))):
            ids = self._prompt(self._format.in_turns(messages), self._tools, self._format.opened(prefill), earlier)
            self._last_prompt = (asked, ids)
        return list(ids)

    def between(self, messages: list[Message], prefill: str = "") -> list[int]:
        """The ids to add after a sampled stop token: tool results or a user's reply, then the next header."""
        text = self._template.after_reply(self._defused(messages, after_reply=True))
        return self._tokens.encode_after(self._template.stop, text + self._format.opened(prefill))

    def as_text(self, prefill: str) -> str:
        """A prefill from outside, in which only the tags of thinking and calls may become control tokens."""
        return self._tokens.defuse(prefill, keep=INLINE_TAGS)

    def text(self, ids: list[int]) -> str:
        """What was sampled in one turn, without the stop token."""
        return self._tokens.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def parse(self, text: str, stop: str = "") -> Reply:
        """The thinking, content and calls of the text between an assistant's header and its `stop` token."""
        return self._format.read_turn(THINK + text if self._template.opens_thinking else text, stop)

    def read(self, ids: list[int], prefill: str = "", until: str = "") -> Reply:
        """`parse` for a sampled turn, up to where the text `until` begins."""
        ids, stop = (ids[:-1], ids[-1:]) if ids and ids[-1] in self.stop_ids else (ids, [])
        text = self._format.decode(self._tokens, ids)
        text = self._format.opened(prefill) + (text.partition(until)[0] if until else text)
        return self.parse(text, self._tokens.decode(stop))

    def demonstration(self, conversation: Conversation, prefill: str = "") -> Episode:
        """The episode of a rollout that sampled this conversation's replies, for SFT.

        A reply with `"weight": 0` is context only: its ids are there, but it is none of the episode's turns.
        """
        try:
            return self._demonstration(conversation, prefill)
        except UserError as error:
            raise UserError(f"{conversation.place or 'An SFT conversation'}: {error}") from error

    def _prompt(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        prefill: str,
        earlier: dict[str, list[int]] | None = None,
    ) -> list[int]:
        text = self._template.render(self._defused(messages), tools) + prefill
        return self._tokens.encode(text) if earlier is None else self._tokens.encode_again(text, earlier)

    def _defused(self, messages: list[Message], *, after_reply: bool = False) -> list[Message]:
        """An assistant's own content may hold thinking and call tags. No other text holds any control token.

        Results and users' replies hold no marker either. The task's opening may, since it often explains them.
        """
        defused = self._tokens.defuse(messages)
        for message, copy in zip(messages, defused, strict=True):
            role = message["role"]
            _refuse_media(message.get("content"))
            after_reply |= role == "assistant"
            if role == "assistant" and message.get("content"):
                copy["content"] = self._tokens.defuse(message["content"], keep=INLINE_TAGS)
            elif role == "tool" or (role == "user" and after_reply and self._tools):
                copy["content"] = self._escaped(copy.get("content"), self._template.markers.of_calls_and_results)
        return defused

    def _defused_tools(self, schema: Any) -> Any:
        """Only descriptions lose their markers, since the model must be able to repeat names and choices."""
        if isinstance(schema, list | tuple):
            return list(map(self._defused_tools, schema))
        if not isinstance(schema, dict):
            return self._tokens.defuse(schema)
        copy = {self._tokens.defuse(key): self._defused_tools(value) for key, value in schema.items()}
        if "description" in copy:
            copy["description"] = self._escaped(copy["description"], self._template.markers.everywhere)
        return copy

    def _escaped(self, text: Any, markers: list[str]) -> Any:
        """A marker that is no token of its own can only be told from the template's by a change of its text."""
        for marker in markers:
            if isinstance(text, str) and marker in text:
                escaped = ("&lt;" if marker[0] == "<" else "&#91;") + marker[1:]
                text = text.replace(marker, escaped)
                self.notice(f"{marker} from a tool or a user's reply is escaped as {escaped}: the template uses it.")
        return text

    def _demonstration(self, conversation: Conversation, prefill: str) -> Episode:
        tools = conversation.tools or []
        form, messages = self._format, conversation.messages
        if not self._tools and (tools or any(each["role"] == "tool" or each.get("tool_calls") for each in messages)):
            form = self._template.call_form(tools)
        tools = self._tools if conversation.tools is None else self._defused_tools(tools)
        prompt, *runs = _alternating(form.in_turns(messages))
        if not runs:
            raise UserError("There is no assistant message after a user's, so there is nothing to learn from.")
        while runs and not is_learnt(runs[-1]):
            del runs[-2:]
        if not runs:
            raise UserError("Every reply of the assistant has weight 0, so there is nothing to learn from.")

        replies, prefill = [self._written(run, form) for run in runs[::2]], form.opened(prefill)
        if not replies[0][0].startswith(prefill):
            prefill = ""
        ids, turns = self._prompt(prompt, tools, prefill), []
        for number, (reply, stop) in enumerate(replies):
            if number:
                ids += self.between(runs[2 * number - 1])
            text = reply if number else reply.removeprefix(prefill)
            sampled = [*self._tokens.encode_after(stop, text), self._tokens.controls[stop]]
            if is_learnt(runs[2 * number]):
                turns.append(Turn(len(ids), len(ids) + len(sampled), self.text(sampled)))
            ids += sampled
        messages = [*prompt, *itertools.chain(*runs)]
        return Episode(
            Task(conversation.place, prompt), messages=messages, token_ids=ids, logprobs=[0.0] * len(ids), turns=turns
        )

    def _written(self, run: list[Message], form: CallFormat) -> tuple[str, str]:
        """The text and the stop token of one turn that says all these assistant messages."""
        template = self._template
        thinks = template.has_thinking_switch or template.opens_thinking or template.closes_thinking
        message = merged(self._defused(run), thinks=thinks)
        if not template.closes_thinking:
            message = {"reasoning_content": ""} | message if thinks else message
        elif message.pop("reasoning_content", ""):
            self.notice("SFT leaves out the thinking in its data, as rollouts do. rollout.thinking=true keeps it.")
        text, stop = form.write_turn(message)
        if message["content"].strip() not in text:
            self.notice("SFT leaves out the text beside a call, since this model's call format has no place for it.")
        if "tool_calls" in message and not self._reads_back(form, message["tool_calls"]):
            self.notice(
                "SFT teaches a call that a rollout would not read as it is meant: a value does not fit its type, "
                "or it holds the tags that end a value, which this model's call format cannot escape."
            )
        return text.removeprefix(f"{THINK}\n") if template.opens_thinking else text, stop or self._stop_after(text)

    def _reads_back(self, form: CallFormat, calls: list[dict[str, Any]]) -> bool:
        """Whether these calls, once written, are read as calls of the same tools with as many arguments."""
        text, stop = form.write_turn({"content": "", "tool_calls": calls})
        read = form.read_turn(form.decode(self._tokens, self._tokens.encode(text)), stop).calls
        meant = [(call["function"]["name"], len(call["function"]["arguments"])) for call in calls]
        return [(call.name, len(call.arguments)) for call in read] == meant

    def _stop_after(self, text: str) -> str:
        if not self._base_stop:
            return self._template.stop
        self.notice(
            f"SFT ends replies with the model's own end token {self._base_stop}. Its generation config lacks the "
            f"template's {self._template.stop}, and LoRA cannot train that token's output row.",
            logging.INFO,
        )
        if any(tag in text and tag in self._tokens.controls for tag in INLINE_TAGS):
            self.notice(
                "This seems to be a base model, which may never have written tokens such as <tool_call> and <think>. "
                "LoRA cannot train their output rows: if it fails to learn them, set model.lora_rank=0."
            )
        return self._base_stop

    def notice(self, text: str, level: int = logging.WARNING) -> None:
        """Logs each text once."""
        if text not in self._notices:
            self._notices.add(text)
            logger.log(level, "%s", text)


def _refuse_media(content: Any) -> None:
    """A multimodal template would write an image's placeholder, and the model would never see the image."""
    for part in content if isinstance(content, list | tuple) else ():
        if isinstance(part, dict) and (part.get("type", "text") != "text" or not isinstance(part.get("text"), str)):
            raise UserError(f"A message has the part {part!r:.60}, and only text is supported.")


def _alternating(messages: list[Message]) -> list[list[Message]]:
    """The first prompt, then by turns the assistant's messages and the others', up to the assistant's last."""
    roles = [message["role"] for message in messages]
    start = roles.index("user") if "user" in roles else len(roles)  # a greeting before that is part of the prompt
    runs = [list(run) for _, run in itertools.groupby(messages[start:], lambda message: message["role"] == "assistant")]
    prompt, *rest = runs or [[]]
    return [messages[:start] + prompt, *(rest if len(rest) % 2 else rest[:-1])]
