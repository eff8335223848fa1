"""A group of episodes as the page holds it: a few facts for the filters, and its messages and tokens compressed."""

import base64
import itertools
import json
import logging
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from mtgrpo_jax.episode import Message
from mtgrpo_jax.model.files import random_model
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.old_formats import upgrade_episode
from mtgrpo_jax.report.metrics import Line, parsed
from mtgrpo_jax.report.token_text import TokenText

logger = logging.getLogger(__name__)


class StoredGroup(NamedTuple):
    step: int
    lines: list[bytes]


def find_token_text(workdir: Path, model_name: str) -> TokenText | None:
    try:
        return TokenText(_tokenizer(workdir, model_name))
    except Exception as error:  # the tokenizers library raises plain Exceptions
        logger.warning("The report shows messages but no tokens, since the tokenizer is out of reach. %s", error)
        return None


def _tokenizer(workdir: Path, name: str) -> Any:
    """Loads the tokenizer from the work folder if it is there, so that the hub is asked only as a last resort."""
    for folder in ("export", "random_model"):
        if (path := workdir / folder / "tokenizer.json").is_file():
            return Tokenizer.from_file(str(path))
    if locate(name).kind == "random":
        return random_model.byte_tokenizer().backend_tokenizer
    if "/" in name and locate(name).kind == "hub":
        cached = try_to_load_from_cache(name, "tokenizer.json")
        name = str(Path(cached).parent) if isinstance(cached, str) else name
    return find_model(name).tokenizer().backend_tokenizer


def packed_group(stored: StoredGroup, phase: str, tokens: TokenText | None, only_source: str) -> dict[str, Any] | None:
    """Returns None if no line of the group can be read. An episode that names no source gets `only_source`."""
    try:
        records = [upgrade_episode(record) for record in map(parsed, stored.lines) if record]
        episodes = [_episode(record, tokens) for record in records]
        return {
            "phase": phase,
            "step": stored.step,
            "number": records[0]["group"],
            "task": str(records[0]["task_id"]),
            "source": only_source if records[0]["source"] is None else _text(records[0]["source"]),
            "question": next(filter(None, map(question_of, records)), ""),
            "results": [[_outcome(record), record["end_reason"]] for record in records],
            "packed": base64.b64encode(zlib.compress(json.dumps(episodes, separators=(",", ":")).encode())).decode(),
        }
    except (LookupError, TypeError, AttributeError):  # no records, or JSON that is not an episode
        return None


def question_of(record: Line) -> str:
    """The user's last message before the first turn."""
    messages = record["messages"]
    prompt = messages[: min(_replies(messages, _turns_in(record, 0)), default=None)]
    return next((_text(message.get("content")) for message in reversed(prompt) if message["role"] == "user"), "")


def _outcome(record: Line) -> str:
    if record["reward"] is None:
        return "unscored"
    return "scored" if record["success"] is None else "success" if record["success"] else "failure"


def _episode(record: Line, tokens: TokenText | None) -> dict[str, Any]:
    """Returns an episode as the page has it. Its own `prompt`, `messages` and `runs` are the first sequence's."""
    sequences = enumerate([record, *record["branches"]])
    first, *branches = (_sequence(sequence, _turns_in(record, number), tokens) for number, sequence in sequences)
    return first | {
        "branches": branches,
        "answer": _text(record["answer"]),
        "expected": list(map(_text, record["expected_answers"] or ())),
        "reward": record["reward"],
        "rewards": list(record["rewards"].items()),
        "turnRewards": record["turn_rewards"],
        "namedTurnRewards": [list(turn["rewards"].items()) for turn in record["turns"] if turn["rewards"] is not None],
        "extra": _fields(record["extra"]),
        "notes": [[name, _fields(note)] for name, note in _items(record["notes"])],
        "fault": record["fault"] or record["error"],
        "version": record["policy_version"],
    }


def _turns_in(record: Line, sequence: int) -> list[int]:
    """Returns the indices of that sequence's turns among the episode's, which are in the order of their requests."""
    return [index for index, turn in enumerate(record["turns"]) if turn["sequence"] == sequence]


def _replies(messages: list[Message], turns: list[int]) -> dict[int, int]:
    """Maps the index of each sampled message to its turn. They are the last replies, as a prompt may hold some too."""
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    return dict(zip(replies[-len(turns) :], turns, strict=False))


def _sequence(sequence: Line, turns: list[int], tokens: TokenText | None) -> dict[str, Any]:
    replies = _replies(sequence["messages"], turns)
    messages = [_message(message) | {"turn": replies.get(n)} for n, message in enumerate(sequence["messages"])]
    start = min(replies, default=len(messages))
    return {"prompt": messages[:start], "messages": messages[start:], "runs": _runs(sequence, turns, tokens)}


def _items(value: Any) -> list[tuple[str, Any]]:
    return list(value.items()) if isinstance(value, dict) else [] if value is None else [("", value)]


def _fields(value: Any) -> list[list[str]]:
    return [[name, "null" if item is None else _text(item)] for name, item in _items(value)]


def _message(message: Message) -> dict[str, Any]:
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return {
        "role": message["role"],
        "name": _text(message.get("name")),
        "thinking": _text(message.get("reasoning_content")),
        "content": _text(message.get("content")),
        "calls": [[_text(call.get("name")), _text(call.get("arguments"))] for call in calls],
    }


def _text(value: Any) -> str:
    """Returns a value as text. That is done here, since JavaScript would round a large integer."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _runs(sequence: Line, turns: list[int], tokens: TokenText | None) -> list[dict[str, Any]]:
    """The ids, cut where the mask changes. Only a sampled run, which is a turn, has values for each token."""
    runs, start, indices = [], 0, iter(turns)
    for sampled, same in itertools.groupby(sequence["sampled"]):
        span = slice(start, start := start + len(list(same)))
        ids = sequence["token_ids"][span]
        run: dict[str, Any] = {"count": len(ids), "turn": next(indices, None) if sampled else None}
        if sampled:
            run["pieces"] = tokens and tokens.pieces(ids)
            for name in ("logprobs", "advantages"):  # significant digits, so that a small value does not become 0
                run[name] = [value and float(f"{value:.4g}") for value in sequence[name][span]]
        else:
            run["text"] = tokens and tokens.text(ids)
        runs.append(run)
    return runs
