"""Episodes as they are shown: as a transcript, and the few of a step that a tracker gets."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from mtgrpo_jax.episode import Episode

LONGEST_TEXT = 20_000  # characters, for trackers
EPISODES_PER_STEP = 4  # that a tracker gets
EPISODES_PER_EVALUATION = 64  # that Weave gets

_FIELDS = ("group", "index", "reward", "rewards", "success", "end_reason", "fault", "error", "policy_version", "answer")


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
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {each_text(key, change): each_text(value, change) for key, value in data.items()}
    return [each_text(value, change) for value in data] if isinstance(data, list | tuple) else data


def shortened(text: str) -> str:
    """Also replaces lone surrogates, which the trackers' clients cannot encode."""
    if len(text) > LONGEST_TEXT:
        text = f"{text[:LONGEST_TEXT]} [{len(text) - LONGEST_TEXT} more characters]"
    return text.encode(errors="replace").decode()
