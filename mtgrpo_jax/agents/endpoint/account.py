"""The calls that are made with one key: their retries, and what becomes of those whose client has gone."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mtgrpo_jax.agents.endpoint.calls import Call, Model, Refusal
from mtgrpo_jax.agents.endpoint.exchange import Answer
from mtgrpo_jax.agents.endpoint.repeats import Repeats, ToolList
from mtgrpo_jax.agents.endpoint.store import ResponseStore

KEPT_CALLS = 1024  # of one key, for retries


@dataclass(eq=False)
class _Try:
    digest: int
    task: "asyncio.Task[Answer | Exception]"
    waiting: int = 0
    is_delivered: bool = False
    timer: asyncio.TimerHandle | None = None

    @property
    def can_be_repeated(self) -> bool:
        """The model must hear of it if a request that it refused comes again."""
        task = self.task
        return not (task.cancelling() or task.cancelled() or (task.done() and isinstance(task.result(), Refusal)))


class Account:
    """All that belongs to one key. It keeps its calls, so that a retry gets its first try's reply and is no new turn.

    Sampling outlives a client that hangs up, since its retry may follow, but only until a new call comes.
    `patience` is for an account that all clients share: such a call then lasts at most so many seconds, and only if no
    other client is waiting.
    """

    def __init__(self, model: Model, tool_lists: list[ToolList], patience: float | None = None) -> None:
        self.model = model
        self.store = ResponseStore()
        self.repeats = Repeats(tool_lists)
        self.on_too_large: Callable[[int], None] | None = None
        self.is_open = True
        self._patience = patience
        self._recent: deque[_Try] = deque(maxlen=KEPT_CALLS)
        self._running: set[asyncio.Task[Answer | Exception]] = set()
        self._abandoned: set[asyncio.Task[Answer | Exception]] = set()  # those that no client waits for

    @contextlib.contextmanager
    def sampling(self, call: Call, digest: int, *, is_retry: bool) -> Iterator["asyncio.Task[Answer | Exception]"]:
        """The task that answers the request with this digest. Leaving without an exception counts as delivery.

        Not every client marks its retries, so a request also counts as one if its like was hung up on.
        """
        same = [each for each in self._recent if each.digest == digest and each.can_be_repeated]
        same = [each for each in same if is_retry or not (each.is_delivered or each.waiting)]
        if same:  # of equal requests, the one to be retried is the latest that nobody has received or waits for
            chosen = min(reversed(same), key=lambda each: (each.is_delivered, each.waiting))
        else:
            self._cancel_abandoned()
            self._recent.append(chosen := _Try(digest, asyncio.create_task(self._answer(call))))
            self._running.add(chosen.task)
            chosen.task.add_done_callback(self._running.discard)
            chosen.task.add_done_callback(self._abandoned.discard)
        self._abandoned.discard(chosen.task)
        if chosen.timer:
            chosen.timer.cancel()
        chosen.waiting += 1
        try:
            yield chosen.task
            chosen.is_delivered = True
        finally:
            chosen.waiting -= 1
            if not (chosen.waiting or chosen.task.done()):
                self._abandon(chosen)

    def close(self) -> None:
        self.is_open = False
        for task in self._running:
            task.cancel()

    def _abandon(self, hung_up: _Try) -> None:
        self._abandoned.add(hung_up.task)
        if self._patience is None:
            return
        if len(self._running) > len(self._abandoned):
            self._cancel_abandoned()
        else:
            hung_up.timer = asyncio.get_running_loop().call_later(self._patience, hung_up.task.cancel)

    def _cancel_abandoned(self) -> None:
        for task in self._abandoned:
            if not task.cancelling():
                task.cancel()

    async def _answer(self, call: Call) -> Answer | Exception:
        try:
            return Answer(await self.model.complete(call))
        except Exception as error:
            # The task is kept for long, and a refusal's frames hold the whole request.
            if isinstance(error, Refusal):
                error.__traceback__ = error.__context__ = error.__cause__ = None
            return error
