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

from mtgrpo_jax.episode import Episode, Message
from mtgrpo_jax.rollout.chat_client import ChatClient
from mtgrpo_jax.tools import ToolFault

Dialogue = tuple[tuple[str, str], ...]  # each a speaker and a text

MAX_CHARACTERS = 200_000  # of a group as it is sent
_SHORTEST_CUT = 200  # characters that a shortened text keeps

_ENDINGS = {
    "max_turns": "The episode ended at its limit of turns.",
    "max_turn_tokens": "The last message was cut off at its limit of length.",
    "max_episode_tokens": "The episode was cut off at its limit of length.",
}


def dialogue_of(episode: Episode, mask: Callable[[str], str]) -> Dialogue:
    """All that was said and done in the episode, but the policy's thinking."""
    lines, shown = list[tuple[str, str]](), list[list[tuple[str, str]]]()
    for number, sequence in enumerate(episode.sequences):
        own = [line for message in sequence.messages or episode.task.messages for line in _lines(message)]
        if turns := [turn for turn in episode.turns if turn.sequence == number]:
            # No message holds the results of a sequence's last calls, since the model never read them.
            own += [("tool result", call.result) for call in turns[-1].calls if call.result]
        repeated, earlier = max(((_shared([own, other]), at) for at, other in enumerate(shown)), default=(0, 0))
        if shown:
            start = f" It repeats the first {repeated} lines of conversation {earlier + 1}, and goes on."
            lines.append(("note", f"Conversation {number + 1} of this episode.{start if repeated else ''}"))
        lines += own[repeated:]
        shown.append(own)
    if episode.end_reason in _ENDINGS:
        lines.append(("note", _ENDINGS[episode.end_reason]))
    if episode.given_answer is not None:
        lines.append(("final answer", episode.given_answer))
    return tuple((speaker, mask(text)) for speaker, text in lines)


def _lines(message: Message) -> Iterator[tuple[str, str]]:
    calls, text = message.get("tool_calls") or (), message.get("content") or ""
    if text or not calls:
        yield "tool result" if message["role"] == "tool" else message["role"], text
    for function in (call["function"] for call in calls):
        yield "tool call", f"{function['name']} {json.dumps(function.get('arguments', {}), ensure_ascii=False)}"


def _shared(dialogues: Sequence[Sequence[tuple[str, str]]]) -> int:
    """How many leading lines they all have in common."""
    columns = list(zip(*dialogues, strict=False))
    return next((at for at, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def group_text(dialogues: Sequence[Dialogue], answers: Sequence[str]) -> tuple[str, bool]:
    """The episodes, numbered from 1, and whether the longest texts had to lose their middles to fit."""
    # Each episode keeps a line of its own, and a single one keeps all.
    shared = max(min(_shared(dialogues), *(len(each) - 1 for each in dialogues)), 0) if dialogues[1:] else 0
    parts = {
        "Every episode starts with these messages:": dialogues[0][:shared],
        **{f"Episode {number}:": each[shared:] for number, each in enumerate(dialogues, 1)},
        "Right answers, which the assistant did not see:": tuple(("reference", answer) for answer in answers),
    }
    longest = max((len(text) for lines in parts.values() for _, text in lines), default=0)
    limit = min(longest, MAX_CHARACTERS)
    while limit >= min(longest, _SHORTEST_CUT):
        text = "\n\n".join(
            f"{heading}\n{ChatClient.quote((speaker, _cut(said, limit)) for speaker, said in lines)}"
            for heading, lines in parts.items()
            if lines
        )
        if len(text) <= MAX_CHARACTERS:
            return text, limit < longest
        limit = limit * 3 // 4 - 1
    raise ToolFault(f"The group has too many messages for the judge, which gets {MAX_CHARACTERS:,} characters at most.")


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} ({len(text) - limit:,} characters left out) {text[limit // 2 - limit :]}"
