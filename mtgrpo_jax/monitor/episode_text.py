"""Episodes as they are stored and shown: masked, as a transcript, and the few of a step that a tracker gets."""

import bisect
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any

from mtgrpo_jax.episode import Episode, Turn
from mtgrpo_jax.monitor.extras import storable

LONGEST_TEXT = 20_000  # characters, for trackers
EPISODES_PER_STEP = 4  # that a tracker gets
EPISODES_PER_EVALUATION = 64  # that Weave gets

_FIELDS = ("group", "index", "reward", "rewards", "success", "end_reason", "fault", "error", "policy_version", "answer")


def masked_record(episode: Episode, mask: Callable[[str], str], tokenizer: Any = None) -> dict[str, Any]:
    """Returns the episode's record with secrets masked: in its text and, given a tokenizer, in its ids."""
    record = episode.record()
    first, *branches = (
        _masked_sequence(sequence, [turn for turn in episode.turns if turn.sequence == number], mask, tokenizer)
        for number, sequence in enumerate([record, *record["branches"]])
    )
    texts = {name: mask(record[name]) for name in ("fault", "error", "answer", "source")}
    return first | texts | {name: storable(record[name], mask) for name in ("extra", "notes")} | {"branches": branches}


def _masked_sequence(
    record: dict[str, Any], turns: Sequence[Turn], mask: Callable[[str], str], tokenizer: Any
) -> dict[str, Any]:
    masked, ids = record | {name: each_text(record[name], mask) for name in ("messages", "tools")}, record["token_ids"]
    if tokenizer is not None and masked != record:
        edges = [0, *(edge for turn in turns for edge in (turn.start, turn.end)), len(ids)]
        parts = (ids[start:end] for start, end in itertools.pairwise(edges))
        masked["token_ids"] = [token for part in parts for token in _masked_ids(part, mask, tokenizer)]
    return masked


def _masked_ids(ids: list[int], mask: Callable[[str], str], tokenizer: Any) -> list[int]:
    """Each id from the start of the first secret to the end of the last becomes a star, so no position changes."""
    if (text := tokenizer.decode(ids)) == (masked := mask(text)):
        return ids
    start, end = len(commonprefix([text, masked])), len(text) - len(commonprefix([text[::-1], masked[::-1]]))  # noqa: RUF071

    def length(count: int) -> int:
        return len(tokenizer.decode(ids[:count]))

    counts = range(len(ids) + 1)  # the bytes of one character may lie in several ids
    first = bisect.bisect_right(counts, min(start, end - 1), key=length) - 1
    last = max(bisect.bisect_left(counts, end, key=length), bisect.bisect_right(counts, end, key=length) - 1)
    return ids[:first] + tokenizer.encode("*", add_special_tokens=False)[-1:] * (last - first) + ids[last:]


def shown_episodes(package: str, phase: str, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    """What that tracker gets, as plain data: a few episodes, spread from the highest reward to the lowest."""
    if package == "weave" and phase == "eval":  # the same tasks each time, so that Weave can compare them
        return [_with_turns(episode) for episode in episodes[:EPISODES_PER_EVALUATION]]
    ranked = sorted(episodes, key=lambda episode: math.inf if episode.reward is None else -episode.reward)
    ranks = {n * (len(ranked) - 1) // (EPISODES_PER_STEP - 1) for n in range(EPISODES_PER_STEP)}
    return [_with_turns(episode) for rank, episode in enumerate(ranked) if rank in ranks]


def _with_turns(episode: Episode) -> dict[str, Any]:
    turns = [
        {
            "sequence": turn.sequence,
            "tokens": turn.end - turn.start,
            "reward": turn.reward,
            "calls": list(map(dataclasses.asdict, turn.calls)),
        }
        for turn in episode.turns
    ]
    fields = {name: getattr(episode, name) for name in _FIELDS}
    fields["branches"] = [{"messages": branch.messages} for branch in episode.branches]
    return fields | {
        "task_id": episode.task.id,
        "task_digest": episode.task_digest,
        "messages": episode.messages,
        "turns": turns,
    }


def transcript(episode: dict[str, Any]) -> str:
    lines = [
        "task {task_id}, reward {reward}, ended by {end_reason} {fault}".format_map(episode) + episode.get("error", "")
    ]
    for number, sequence in enumerate([episode, *episode.get("branches", ())]):
        lines += ["", f"--- branch {number} ---"] if number else []
        for message in sequence["messages"]:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
            parts = filter(None, [message.get("reasoning_content"), message.get("content"), *calls])
            lines += ["", f"[{message['role']}]", *parts]
    return "\n".join(lines)


def each_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {each_text(key, change): each_text(value, change) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [each_text(value, change) for value in data]
    return change(data) if isinstance(data, str) else data


def shortened(text: str) -> str:
    """Also replaces lone surrogates, which the trackers' clients cannot encode."""
    if len(text) > LONGEST_TEXT:
        text = f"{text[:LONGEST_TEXT]} [{len(text) - LONGEST_TEXT} more characters]"
    return text.encode(errors="replace").decode()
