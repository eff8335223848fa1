"""Writes out a group of episodes for the judge. Only the headings are ours: all else is quoted, a message a line.

Every episode starts with these messages:
{"from": "user", "text": "What is 6 times 7?"}

Episode 1:
{"from": "assistant", "text": "41"}

Episode 2:
{"from": "assistant", "text": "42"}
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from mtgrpo_jax.chat.replies import reply_positions
from mtgrpo_jax.episode import Episode, Message
from mtgrpo_jax.rollout.chat_client import ChatClient

_OPENING_SHARE = 20  # the task and its answers keep this many times as much text as another message

_ENDINGS = {
    "max_turns": "The episode ended at its limit of turns.",
    "max_turn_tokens": "The last message was cut off at its limit of length.",
    "max_episode_tokens": "The episode was cut off at its limit of length.",
}


class Line(NamedTuple):
    speaker: str
    text: str
    kind: Literal["opening", "middle", "final"] = "middle"  # the task, the work on it, and the final reply

    def shown(self, limit: int) -> str:
        """Its text, where a message in the middle keeps `limit` characters."""
        if self.kind == "final":
            return self.text
        return cut(self.text, limit * _OPENING_SHARE if self.kind == "opening" else limit)


Dialogue = tuple[Line, ...]


def dialogue_of(episode: Episode, mask: Callable[[str], str]) -> Dialogue:
    """All that was said and done in the episode, but the policy's thinking."""
    lines, shown = list[Line](), list[list[tuple[str, str]]]()
    for number, sequence in enumerate(episode.sequences):
        messages = sequence.messages or episode.task.messages
        own = [line for message in messages for line in _lines(message)]
        opening = _opening_length(own, episode.task.messages) if number == 0 else 0
        final = range(0)
        if turns := [turn for turn in episode.turns if turn.sequence == number]:
            if turns[-1] is episode.turns[-1] and (last := reply_positions(messages, 1)):
                start, end = (sum(1 for each in messages[:at] for _ in _lines(each)) for at in (last[0], last[0] + 1))
                final = range(start, end)
            # No message holds the results of a sequence's last calls, since the model never read them.
            own += [("tool result", call.result) for call in turns[-1].calls if call.result]
        repeated, earlier = max(((_shared([own, other]), at) for at, other in enumerate(shown)), default=(0, 0))
        repeated = min(repeated, final.start) if final else repeated
        if shown:
            repeats = f" It repeats the first {repeated} lines of conversation {earlier + 1}, and goes on."
            lines.append(Line("note", f"Conversation {number + 1} of this episode.{repeats if repeated else ''}"))
        for at, (speaker, text) in enumerate(own[repeated:], repeated):
            lines.append(Line(speaker, text, "final" if at in final else "opening" if at < opening else "middle"))
        shown.append(own)
    if episode.end_reason in _ENDINGS:
        lines.append(Line("note", _ENDINGS[episode.end_reason], "final"))
    if episode.given_answer is not None:
        lines.append(Line("final answer", episode.given_answer, "final"))
    return tuple(line._replace(text=mask(line.text)) for line in lines)


def _opening_length(lines: list[tuple[str, str]], prompt: list[Message]) -> int:
    """How many lines precede the policy's first. The task's own prompt may hold replies, as examples."""
    given = {line for message in prompt for line in _lines(message)}
    is_policys = (speaker in ("assistant", "tool call") and (speaker, text) not in given for speaker, text in lines)
    return next((at for at, found in enumerate(is_policys) if found), len(lines))


def _lines(message: Message) -> Iterator[tuple[str, str]]:
    calls, text = message.get("tool_calls") or (), message.get("content") or ""
    if text or not calls:
        yield "tool result" if message["role"] == "tool" else message["role"], text
    for function in (call["function"] for call in calls):
        yield "tool call", f"{function['name']} {json.dumps(function.get('arguments', {}), ensure_ascii=False)}"


def _shared(dialogues: Sequence[Sequence[tuple[str, ...]]]) -> int:
    """How many leading lines they all have in common."""
    columns = list(zip(*dialogues, strict=False))
    return next((at for at, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def group_text(dialogues: Sequence[Dialogue], answers: Sequence[str], limit: int) -> str:
    """The episodes, numbered from 1. A message in the middle of one keeps `limit` characters."""
    # Each episode keeps a line of its own, and a single one keeps all.
    shared = max(min(_shared(dialogues), *(len(each) - 1 for each in dialogues)), 0) if dialogues[1:] else 0
    parts = {
        "Every episode starts with these messages:": dialogues[0][:shared],
        **{f"Episode {number}:": each[shared:] for number, each in enumerate(dialogues, 1)},
        "Right answers, which the assistant did not see:": [Line("reference", each, "opening") for each in answers],
    }
    return "\n\n".join(
        f"{heading}\n{ChatClient.quote((line.speaker, line.shown(limit)) for line in lines)}"
        for heading, lines in parts.items()
        if lines
    )


def cut(text: str, limit: int) -> str:
    """The text without its middle. One that would not get shorter by that stays whole."""
    note = f" ({len(text) - limit:,} characters left out) "
    if len(text) <= limit + len(note):
        return text
    return text[: limit // 2] + note + text[len(text) - (limit - limit // 2) :]
