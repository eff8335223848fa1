"""Refuses the calls that an episode's limits do not allow, and says when an agent that goes on asking must be ended."""

import asyncio
import contextlib
from collections.abc import Iterator

from mtgrpo_jax.agents.endpoint.calls import Call, ContextTooLong, Refusal
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import EndReason

GRACE_SECONDS = 2.0  # in which an agent that is out of turns may still return its answer
MAX_FUTILE_CALLS = 8  # too long and no shorter than the last; an agent may first try to have its history summarised


class Limits:
    def __init__(self, config: RolloutConfig) -> None:
        self._config = config
        self.reached: EndReason | None = None  # the limit that refused the last call
        self._too_long: dict[int, int] = {}  # the hash and length of each call that was refused since one was taken
        self._futile_calls = 0
        self._is_over = asyncio.Event()
        self._grace: asyncio.TimerHandle | None = None
        self._sampling = 0
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    @contextlib.contextmanager
    def admitting(self, call: Call, length: int, *, is_out_of_turns: bool) -> Iterator[None]:
        """Raises `Refusal`, or lets the block sample a reply to a context of `length` tokens."""
        config = self._config
        if is_out_of_turns:
            self._note_out_of_turns()
            raise Refusal(f"The episode has made all its calls to the model: rollout.max_turns={config.max_turns}.")
        if length >= config.max_episode_tokens:
            self.note_too_long(hash(repr(call)), length)
            raise ContextTooLong(length, config.max_episode_tokens)
        if self._is_over.is_set():
            raise Refusal(f"The episode has ended at rollout.{self.reached}.")

        if self._grace:  # a turn that was cancelled has made room again
            self._grace.cancel()
        self.reached = None
        self._too_long.clear()
        self._futile_calls = 0
        self._sampling += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self._sampling -= 1
            if not self._sampling:
                self._is_idle.set()

    async def wait_until_over(self) -> None:
        """Returns once the agent must be ended, and the turns that it was allowed have all been sampled."""
        await self._is_over.wait()
        await self._is_idle.wait()

    def _note_out_of_turns(self) -> None:
        if self.reached == "max_turns":
            self._is_over.set()
        else:
            self._grace = asyncio.get_running_loop().call_later(GRACE_SECONDS, self._is_over.set)
        self.reached = "max_turns"

    def note_too_long(self, request: int, length: int) -> None:
        """An agent may compact its history, in as many tries as it needs, but it may not just try again.

        `request` is a number that is the same for equal requests.
        """
        self._futile_calls += length >= next(reversed(self._too_long.values()), 0)
        if request in self._too_long or self._futile_calls >= MAX_FUTILE_CALLS:
            self._is_over.set()
        self._too_long[request] = length
        self.reached = "max_episode_tokens"
