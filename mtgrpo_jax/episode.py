"""Task, Turn, Branch and Episode: the plain data that every part speaks."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.packed import ListField, Packed

# A chat message as transformers' templates take it. Calls are under "tool_calls", each
# {"type": "function", "function": {"name": str, "arguments": dict}}.
Message = dict[str, Any]

# "done" is an end by a tool or the environment. "error" is a crash or a time-out that the model may have caused: the
# episode is scored, and ranks last. "fault" is never the model's doing, and leaves the episode unscored.
EndReason = Literal["answer", "done", "max_turns", "max_turn_tokens", "max_episode_tokens", "error", "fault"]

PerToken = Literal["token_ids", "logprobs", "advantages"]  # the fields with a value for each id

Metrics = dict[str, float]  # by name, as in metrics.jsonl

# 2 added "branches", "turns", "answer", "tools", "source", "extra" and "notes".
# 3 added "error", "task_digest" and a null "success".
EPISODE_FORMAT = 3


@dataclass(frozen=True)
class Task:
    """A prompt, the answers that count as right, and the other columns of its row."""

    id: str
    messages: list[Message]
    answers: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    source: str = field(default="", compare=False)  # the short name of the file or data set that it came from
    # The cells that became its id, messages and answers, as the row had them. They are for rewards, and not for agents.
    used_columns: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class Conversation:
    """A finished conversation for SFT. `place` says where it came from, for messages."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None  # None: the tools of the run
    place: str = ""


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote and the text that it got back. A malformed call has no name."""

    name: str
    arguments: dict[str, Any]
    result: str
    ok: bool
    confirmed: bool = True  # if not, `ok` only says that no failure is known: an agent's client may not mark errors


@dataclass
class Turn:
    """One assistant message. Its sampled ids, stop token included, are `token_ids[start:end]` of its sequence."""

    start: int
    end: int
    text: str = ""  # all that was sampled, without the stop token
    thinking: str = ""
    content: str = ""  # `text` without thinking and calls
    calls: list[ToolCall] = field(default_factory=list)
    reward: float = 0.0  # the weighted sum of `rewards`; 0 for a turn that got no reply
    rewards: dict[str, float] = field(default_factory=dict)
    sequence: int = 0  # its place in `Episode.sequences`
    ran_calls: bool = False  # not so in a turn that was cut off, or whose results nobody would have read


@dataclass
class Branch:
    """A further sequence of an episode. Ids that it takes over from another sequence are context, and no turn of it.

    A rollout's branches keep their numbers packed, and share their first ids. The lists are made when they are read.
    """

    messages: list[Message] = field(default_factory=list)
    token_ids: ListField = ListField()  # noqa: RUF009
    logprobs: ListField = ListField()  # noqa: RUF009
    advantages: ListField = ListField()  # noqa: RUF009
    tools: list[dict[str, Any]] | None = None  # the schemas in its prompt; None: those of the run

    def stored(self, name: PerToken) -> list[Any] | Packed:
        """Returns that field without making a list of it."""
        return vars(self)[name]


@dataclass(frozen=True)
class CommandResult:
    """What `Episode.run` gives."""

    output: str  # stdout and stderr together; beyond 1 MiB, its middle is left out
    status: int | None  # None if the command ran out of time

    @property
    def ok(self) -> bool:
        return self.status == 0

    def __bool__(self) -> bool:
        return self.ok


class CommandRunner(Protocol):
    """Runs commands in an episode's folder, on the event loop `loop`."""

    loop: asyncio.AbstractEventLoop

    async def run(
        self, command: str | Sequence[Any], files: Mapping[str, str | bytes], stdin: str, seconds: float
    ) -> CommandResult: ...


@dataclass
class Episode:
    """One attempt at a task: an append-only sequence of ids that ends at the last sampled one.

    A call to the model that does not continue a sequence starts a further one, in `branches`. `turns` are those of all
    sequences, in the order in which they were asked for.
    """

    task: Task
    group: int = 0
    index: int = 0
    messages: list[Message] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's, per id; 0 where not sampled
    turns: list[Turn] = field(default_factory=list)
    end_reason: EndReason = "answer"
    fault: str = ""  # why the episode is unscored
    policy_version: int = 0  # of the oldest weights that sampled in it
    reward: float | None = None  # the weighted sum of `rewards`; None when unscored
    rewards: dict[str, float] = field(default_factory=dict)
    success: bool | None = False  # None where no rule of success applies to the task
    advantages: list[float] = field(default_factory=list)  # per id; empty until the episode is trained on
    branches: list[Branch] = field(default_factory=list)
    given_answer: str | None = None  # what the user's agent returned
    notes: dict[str, Any] = field(default_factory=dict)  # by reward: why it gave its score, such as a judge's reason
    tools: list[dict[str, Any]] | None = None  # the schemas in the first sequence's prompt; None: those of the run
    error: str = ""  # the crash or time-out that ended it
    task_digest: str = ""  # of the task before any hook changed it; tells apart tasks that share an id
    folder: Path | None = None  # its own, if the run gives each episode one; it is removed after the rewards
    _commands: CommandRunner | None = field(default=None, repr=False, compare=False)  # while it has a folder

    @property
    def sequences(self) -> "list[Episode | Branch]":
        """The episode itself, and then its branches."""
        return [self, *self.branches]

    @property
    def lengths(self) -> list[int]:
        """The number of ids in each sequence."""
        return [len(self.token_ids), *(len(branch.stored("token_ids")) for branch in self.branches)]

    def per_token(self, sequence: int, name: PerToken) -> Sequence[Any]:
        """That field of a sequence, in the form that is quickest to make a NumPy array of."""
        values = self.branches[sequence - 1].stored(name) if sequence else getattr(self, name)
        return values.joined() if isinstance(values, Packed) else values

    @property
    def answer(self) -> str:
        """The agent's answer, or else the final reply without thinking; empty if that is a tool call."""
        if self.given_answer is not None:
            return self.given_answer
        return self.turns[-1].content if self.turns and not self.turns[-1].calls else ""

    @property
    def calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.calls]

    @property
    def sampled_positions(self) -> list[int]:
        """Those of the first sequence."""
        return self.sampled_in(0)

    def sampled_in(self, sequence: int) -> list[int]:
        return [at for turn in self.turns if turn.sequence == sequence for at in range(turn.start, turn.end)]

    @property
    def scored(self) -> bool:
        return self.reward is not None

    @property
    def total_reward(self) -> float:
        """The outcome reward and the rewards of all turns."""
        return (self.reward or 0.0) + sum(turn.reward for turn in self.turns)

    @property
    def cut_off(self) -> bool:
        return self.end_reason in ("max_turn_tokens", "max_episode_tokens")

    def run(
        self,
        command: str | Sequence[Any],
        *,
        files: Mapping[str, str | bytes] | None = None,
        stdin: str = "",
        timeout: float = 30.0,
    ) -> CommandResult:
        """Runs a shell line, or a program with its arguments, in the episode's folder and sandbox.

        `files`, such as hidden tests, are in the folder only while this command runs.
        """
        loop = self._command_runner().loop
        if asyncio._get_running_loop() is loop:
            raise RunStopped("episode.run() would block all episodes here. Write: await episode.run_async(...)")
        running = self.run_async(command, files=files, stdin=stdin, timeout=timeout)
        return asyncio.run_coroutine_threadsafe(running, loop).result()

    async def run_async(
        self,
        command: str | Sequence[Any],
        *,
        files: Mapping[str, str | bytes] | None = None,
        stdin: str = "",
        timeout: float = 30.0,
    ) -> CommandResult:
        """`run`, for async rewards, hooks and tools."""
        return await self._command_runner().run(command, files or {}, stdin, timeout)

    def _command_runner(self) -> CommandRunner:
        if self.folder is None:  # of a function tool's errors, only RunStopped reaches the user and not the model
            raise RunStopped("episode.run() needs a folder for each episode. Add --config.env.episode_folder=true")
        if self._commands is None:
            raise UserError("episode.run() came too late: an episode's folder is removed after its rewards.")
        return self._commands

    def record(self) -> dict[str, Any]:
        """The episode's line in `episodes/` and `eval/`."""
        first, *branches = map(self._sequence_record, range(len(self.sequences)))
        return {
            "format": EPISODE_FORMAT,
            "task_id": self.task.id,
            "task_digest": self.task_digest,
            "source": self.task.source,
            "group": self.group,
            "index": self.index,
            "messages": first.pop("messages"),
            "answer": self.answer,
            "expected_answers": list(self.task.answers),
            "reward": self.reward,
            "rewards": self.rewards,
            "turn_rewards": [turn.reward for turn in self.turns],
            "success": self.success,
            "end_reason": self.end_reason,
            "fault": self.fault,
            "error": self.error,
            "policy_version": self.policy_version,
            "extra": self.task.extra,
            "notes": self.notes,
            "turns": [
                {"sequence": turn.sequence, "start": turn.start, "end": turn.end, "rewards": turn.rewards}
                for turn in self.turns
            ],
            **first,
            "branches": branches,
        }

    def _sequence_record(self, number: int) -> dict[str, Any]:
        sequence = self.sequences[number]
        ids = sequence.token_ids
        sampled = [0] * len(ids)
        for turn in self.turns:
            if turn.sequence == number:
                sampled[turn.start : turn.end] = [1] * len(ids[turn.start : turn.end])
        return {
            "messages": sequence.messages,
            "tools": sequence.tools,
            "token_ids": ids,
            "sampled": sampled,
            "logprobs": sequence.logprobs,
            "advantages": sequence.advantages or [0.0] * len(ids),
        }
