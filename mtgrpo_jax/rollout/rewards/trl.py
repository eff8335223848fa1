"""Calls a reward function that was written for TRL's GRPOTrainer: by keyword, with a list for each argument."""

import copy
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from mtgrpo_jax.chat.replies import END_THINK, THINK, reply_positions
from mtgrpo_jax.episode import Episode, Message, Task

_BATCH = ("prompts", "completions", "completion_ids")
_ALWAYS_GIVEN = (*_BATCH, "trainer_state", "log_extra", "log_metric")
_RESERVED_COLUMNS = ("prompt", "completion", "completion_ids")  # TRL does not pass these on
_ANSWER_COLUMNS = ("answer", "solution", "ground_truth")


class _Text(str):
    """A completion of a plain-text prompt. It is text as in TRL, and `[0]["content"]` gives that text too.

    Such a prompt gets the chat template here, so functions for either of TRL's forms are used with it.
    """

    def __getitem__(self, index: Any) -> str:
        return _Character(self, index) if isinstance(index, int) and index in (0, -1) else super().__getitem__(index)


class _Character(str):
    """The first or last character of a `_Text`, which also stands for its message."""

    _message: Message

    def __new__(cls, text: str, index: int = 0) -> "_Character":
        character = super().__new__(cls, str(text)[index] if text else "")
        character._message = {"role": "assistant", "content": str(text)}
        return character

    def __getitem__(self, index: Any) -> str:
        return self._message[index] if isinstance(index, str) else super().__getitem__(index)


def has_trl_signature(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    if parameters.keys() & {"episode", "episodes"}:
        return False
    if batch := [parameters[name] for name in _BATCH if name in parameters]:
        # In `reward(played, prompts=PROMPTS)` the name is a coincidence.
        return any(each.default is each.empty for each in batch) or not required_columns(function)
    return [each.kind for each in parameters.values()] == [inspect.Parameter.VAR_KEYWORD]


def required_columns(function: Callable[..., Any]) -> list[str]:
    """The function's parameters that stand for columns and have no default."""
    return [
        name
        for name, each in inspect.signature(function).parameters.items()
        if name not in _ALWAYS_GIVEN
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def missing_columns(required: Sequence[str], task: Task) -> list[str]:
    given = {*task.used_columns, *task.extra, *(_ANSWER_COLUMNS if task.answers else ())}
    return [name for name in required if name not in given]


def arguments_for(function: Callable[..., Any], episodes: Sequence[Episode], *, has_tools: bool) -> dict[str, Any]:
    """The keyword arguments for these episodes of one task. A function without `**kwargs` gets those that it names."""
    required = required_columns(function)
    rows = [_columns(episode.task, required) for episode in episodes]
    names = dict.fromkeys(name for row in rows for name in row)
    prompts = [_prompt(episode.task) for episode in episodes]
    completions = [_completion(episode, has_tools) for episode in episodes]

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for episode, value in zip(episodes, values, strict=False):
            episode.notes[column] = value

    arguments: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
    arguments |= {
        "prompts": prompts,
        "completions": [
            _Text(messages[0]["content"])
            if isinstance(prompt, str) and not has_tools and len(messages) == 1
            else messages
            for prompt, messages in zip(prompts, completions, strict=True)
        ],
        "completion_ids": list(map(_completion_ids, episodes)),
        "trainer_state": SimpleNamespace(global_step=min(episode.policy_version for episode in episodes)),
        "log_extra": log_extra,
        "log_metric": lambda name, value: log_extra(name, [value] * len(episodes)),
    }
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _columns(task: Task, required: Sequence[str]) -> dict[str, Any]:
    """The task's row. A required column that it lacks is its answer if the name says so, and otherwise None."""
    answer = next(iter(task.answers), None)
    lacking = {name: answer if name in _ANSWER_COLUMNS else None for name in required}
    row = lacking | task.used_columns | task.extra
    return {name: cell for name, cell in row.items() if isinstance(name, str) and name not in _RESERVED_COLUMNS}


def _prompt(task: Task) -> str | list[Message]:
    """Text if the column `prompt` is plain text, which is what TRL calls its standard format."""
    cell = task.used_columns.get("prompt")
    is_plain = isinstance(cell, str) and cell.strip() == task.messages[-1]["content"].strip()
    return str(cell) if is_plain else copy.deepcopy(task.messages)


def _completion(episode: Episode, has_tools: bool) -> list[Message]:
    """The messages from the model's first on. As in TRL, the thinking is a part of the text unless there are tools."""
    messages: list[Message] = []
    for number in _sequences_by_last_turn(episode):
        sequence, turns = episode.sequences[number], [turn for turn in episode.turns if turn.sequence == number]
        own, places = copy.deepcopy(sequence.messages), reply_positions(sequence.messages, len(turns))
        for place, turn in zip(places, turns, strict=False):
            if not (has_tools or sequence.tools or turn.calls) and (THINK in turn.text or END_THINK in turn.text):
                own[place] = {"role": "assistant", "content": turn.text}
        messages += own[places[0] :] if places else []
    return messages or [{"role": "assistant", "content": episode.answer}]


def _completion_ids(episode: Episode) -> list[int]:
    """As in TRL, they include the results between turns."""
    starts = {turn.sequence: turn.start for turn in reversed(episode.turns)}
    numbers = _sequences_by_last_turn(episode)
    return [token for number in numbers for token in episode.sequences[number].token_ids[starts[number] :]]


def _sequences_by_last_turn(episode: Episode) -> list[int]:
    """In this order, the final reply comes last."""
    return list(dict.fromkeys(turn.sequence for turn in reversed(episode.turns)))[::-1]
