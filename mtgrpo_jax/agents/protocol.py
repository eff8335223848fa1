"""What the runner needs from an agent, whether that is a function or a command."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from mtgrpo_jax.episode import Task

MODEL_NAME = "policy"
_KEPT_CHARS = 2**16


@dataclass(frozen=True)
class AgentEndpoint:
    """Where an agent finds the model. The key names one episode, and is valid only while that runs."""

    base_url: str  # ends in /v1, which Anthropic's clients add themselves
    api_key: str = field(repr=False)
    model: str = MODEL_NAME
    folder: Path | None = None  # the episode's, if the run gives each episode one


class Crash(Exception):
    """The agent ended without an answer. The message completes the sentence "The agent ..."."""


class Output:
    """The end of what a command has printed, or the line at which a function hung."""

    def __init__(self) -> None:
        self.text = self.place = ""

    def add(self, text: str) -> None:
        self.text = (self.text + text)[-_KEPT_CHARS:]


class Agent(Protocol):
    limit: int  # how many may run at once
    why_no_call: str  # the likely cause, for an agent that never reaches the endpoint

    async def run(self, task: Task, endpoint: AgentEndpoint, output: Output) -> str | None:
        """The answer, or None for the model's last reply. Raises `Crash` or `ToolFault`. Cancelling ends the agent."""
